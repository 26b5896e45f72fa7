"""Teacher-forced matches and scores for spans of sequences that differ in length."""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from byheart.lm.backends.sampling import log_probabilities
from byheart.models.batching import by_length, padded
from byheart.models.causal import CausalModel
from byheart.models.language_model import Ids, Matches, Sampling, Spans, TokenScores
from byheart.models.logits import TeacherForcing
from byheart.models.margins import not_finite, own_and_best_other
from byheart.models.memory import Halving

_CPU_BATCH_TOKENS = 2048
_ACCELERATOR_BATCH_TOKENS = 16_384
_NEAR_TIE = 0.02  # what float32 can lose at the largest logits seen, Pythia's


class SpanScorer:
    def __init__(self, model: CausalModel, batch_size: int | None) -> None:
        self._model, self._batch_size, self._forcing = model, batch_size, TeacherForcing(model)
        self._halving = Halving()

    def match(self, spans: Spans) -> Matches:
        matches = [
            self._match(self._model.readable(spans.sequences[number][:end]), scores.margin)
            for number, end, scores in zip(spans.numbers, spans.ends, self.score(spans, None), strict=True)
        ]
        matched, margin = np.array(matches).reshape(-1, 2).T
        return Matches(matched.astype(np.int32), margin.astype(np.float32))

    def score(self, spans: Spans, sampling: Sampling | None) -> list[TokenScores]:
        """Without `sampling`, only the margins are computed. Copies of a sequence are read once."""
        numbers: dict[bytes, int] = {}
        sequences = [self._model.readable(each) for each in spans.sequences]
        first = [numbers.setdefault(each.tobytes(), number) for number, each in enumerate(sequences)]
        places = [(first[number], slice(start, end)) for number, start, end in zip(*spans[1:], strict=True)]
        wanted = {number: np.zeros(len(sequences[number]), bool) for number in numbers.values()}
        for number, tokens in places:
            wanted[number][tokens] = True
        results = {number: np.zeros((len(mask), 2)) for number, mask in wanted.items()}  # log-probability and margin

        def score(batch: Ids) -> None:
            tokens, real = padded([sequences[each] for each in batch])
            mask = padded([wanted[each] for each in batch])[0].bool()
            if not mask.any():
                return
            pieces = [_of_logits(*piece, sampling) for piece in self._forcing(tokens, real, mask)]
            found = torch.cat(pieces).cpu().numpy()
            for number, some in zip(batch, np.split(found, mask.sum(1).cumsum(0)[:-1].tolist()), strict=True):
                results[number][wanted[number]] = some

        distinct, lengths = np.array(list(wanted)), np.array([len(mask) for mask in wanted.values()])
        budget = _CPU_BATCH_TOKENS if self._model.device.type == "cpu" else _ACCELERATOR_BATCH_TOKENS
        for batch in by_length(lengths, budget, self._batch_size):
            self._halving(distinct[batch], score, lengths[batch[0]])
        return [TokenScores(*results[number][tokens].T) for number, tokens in places]

    def _match(self, sequence: Ids, margins: NDArray[np.float64]) -> tuple[int, float]:
        """The matched tokens and the margin. A near-tie goes to the model's own pass on this sequence alone."""
        matched = int((margins > 0).cumprod().sum())
        if abs(margins[: matched + 1]).min() <= _NEAR_TIE:
            tokens, matched, pieces = torch.from_numpy(sequence), 0, []
            for logits, truth in self._forcing.alone(tokens, torch.arange(len(tokens)) >= len(tokens) - len(margins)):
                right = logits.argmax(1) == truth  # an exact tie goes to the lower id, as in `generate`
                matched += int(right.cumprod(0).sum())
                pieces.append(_margins(logits, truth).cpu().numpy())
                if not right.all():
                    break
            margins = np.concatenate(pieces)
        return matched, float(margins[: matched + 1].min())


def _margins(logits: Tensor, truth: Tensor) -> Tensor:
    own, best_other = own_and_best_other(logits, truth)
    return own - best_other


def _of_logits(logits: Tensor, truth: Tensor, sampling: Sampling | None) -> Tensor:
    margin = _margins(logits, truth)
    log_probability = log_probabilities(logits, truth, sampling) if sampling else torch.zeros_like(margin)
    if not margin.isfinite().all() or log_probability.isnan().any():
        raise not_finite()
    return torch.stack([log_probability, margin], 1)
