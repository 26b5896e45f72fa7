"""Teacher-forced verdicts and sampling chances for stretches of sequences that differ in length."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from byheart.lm.backends.sampling import Sampling, log_probabilities
from byheart.models.batching import by_length, padded
from byheart.models.causal import CausalModel
from byheart.models.logits import TeacherForcing
from byheart.models.margins import not_finite
from byheart.models.memory import Halving

Array = NDArray[Any]

_CPU_BATCH_TOKENS = 2048
_ACCELERATOR_BATCH_TOKENS = 16_384
_NEAR_TIE = 0.02  # what float32 can lose at the largest logits seen, Pythia's


class Stretch(NamedTuple):
    sequence: int
    start: int
    end: int


class SpanScorer:
    def __init__(self, model: CausalModel, sampling: Sampling | None, batch_size: int | None) -> None:
        self._model, self._sampling, self._batch_size, self._forcing = (
            model,
            sampling,
            batch_size,
            TeacherForcing(model),
        )
        self._halving = Halving()

    def __call__(
        self, sequences: Sequence[Array], stretches: Sequence[Stretch], *, greedy: bool = True
    ) -> dict[str, Array]:
        """For each stretch: with `greedy`, its verdict; and with sampling, its `log_probability`."""
        numbers: dict[bytes, int] = {}
        sequences = [self._model.readable(each) for each in sequences]
        first = [
            numbers.setdefault(each.tobytes(), number) for number, each in enumerate(sequences)
        ]  # copies are read once
        wanted = {number: np.zeros(len(sequences[number]), bool) for number in numbers.values()}
        for sequence, start, end in stretches:
            wanted[first[sequence]][start:end] = True
        scores = dict(
            zip(
                wanted,
                self._token_scores([sequences[each] for each in wanted], list(wanted.values()), greedy),
                strict=True,
            )
        )
        own = [scores[first[sequence]][start:end] for sequence, start, end in stretches]
        columns = {"log_probability": np.array([each[:, 1].sum() for each in own])} if self._sampling else {}
        if not greedy:
            return columns
        verdicts = [
            self._verdict(sequences[each.sequence][: each.end], found[:, 0])
            for each, found in zip(stretches, own, strict=True)
        ]
        matched, margin = np.array(verdicts).reshape(-1, 2).T
        return {
            "extracted": matched == list(map(len, own)),
            "matched_tokens": matched.astype(np.int32),
            "margin": margin.astype(np.float32),
        } | columns

    def _token_scores(self, sequences: list[Array], wanted: list[Array], greedy: bool) -> list[Array]:
        """For each sequence, (tokens, 2): the lead of each wanted token over its best rival, and its log-chance."""
        lengths, results = np.array([len(each) for each in sequences]), [np.zeros((len(each), 2)) for each in sequences]
        budget = _CPU_BATCH_TOKENS if self._model.device.type == "cpu" else _ACCELERATOR_BATCH_TOKENS

        def score(batch: Array) -> None:
            tokens, real = padded([sequences[each] for each in batch])
            mask = padded([wanted[each] for each in batch])[0].bool()
            if not mask.any():
                return
            found = (
                torch.cat([self._of_logits(*piece, greedy) for piece in self._forcing(tokens, real, mask)])
                .cpu()
                .numpy()
            )
            for number, some in zip(batch, np.split(found, mask.sum(1).cumsum(0)[:-1].tolist()), strict=True):
                results[number][wanted[number]] = some

        for batch in by_length(lengths, budget, self._batch_size):
            self._halving(batch, score, lengths[batch[0]])
        return results

    def _of_logits(self, logits: Tensor, truth: Tensor, greedy: bool) -> Tensor:
        lead = leads(logits, truth) if greedy else logits.new_zeros(len(logits))
        chance = log_probabilities(logits, truth, self._sampling) if self._sampling else torch.zeros_like(lead)
        if not lead.isfinite().all() or chance.isnan().any():
            raise not_finite()
        return torch.stack([lead, chance], 1)

    def _verdict(self, sequence: Array, lead: Array) -> tuple[int, float]:
        """The matched tokens and the margin. A near-tie goes to the model's own pass on this sequence alone."""
        matched = int((lead > 0).cumprod().sum())
        if abs(lead[: matched + 1]).min() <= _NEAR_TIE:
            tokens, matched, pieces = torch.from_numpy(sequence), 0, []
            for logits, truth in self._forcing.alone(tokens, torch.arange(len(tokens)) >= len(tokens) - len(lead)):
                right = logits.argmax(1) == truth  # an exact tie goes to the lower id, as in `generate`
                matched += int(right.cumprod(0).sum())
                pieces.append(leads(logits, truth).cpu().numpy())
                if not right.all():
                    break
            lead = np.concatenate(pieces)
        return matched, float(lead[: matched + 1].min())


def leads(logits: Tensor, truth: Tensor) -> Tensor:
    own = logits.gather(1, truth[:, None])
    rival = logits.scatter_(1, truth[:, None], -torch.inf).amax(1)
    logits.scatter_(1, truth[:, None], own)
    return own[:, 0] - rival
