"""How likely a model finds the answers of a record under one rendering or another."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from byheart.data.chat.renderer import TimeLimitError
from byheart.data.chat.settings import Rendering, Training
from byheart.data.marks import Marked
from byheart.data.tokenizer import leading_tokens
from byheart.data.tokens.tokenizing import Renderer
from byheart.errors import InputError
from byheart.lm.audit.rendering.sample import Drawn
from byheart.lm.backends.sampling import Sampling
from byheart.lm.backends.span_scorer import SpanScorer, Stretch
from byheart.lm.prompts import Ids
from byheart.models.causal import CausalModel

# A model that overfits is surest of the wrong token under the right rendering, on records that it never saw.
# With its loss capped, that cannot outweigh the records that it knows.
MOST_LOSS = 4.0
TELLING_TOKENS = 4  # a shorter answer may be right by luck
PREDICTED = np.log(2)  # a token with a lower loss is the model's first choice

_FLUENT = 0.4  # of the loss of a blind guess
_ANSWERS, _ANSWER_TOKENS, _PROMPT_TOKENS = 2, 64, 1024  # answers from each end of a chat, and tokens of each


class Scored(NamedTuple):
    """One answer, with the loss of each of its tokens, and where asked for of those of its prompt after the first."""

    prompt: Ids
    ids: Ids
    losses: NDArray[np.float64]
    prompt_losses: NDArray[np.float64]

    @property
    def is_reproduced(self) -> bool:
        return bool((self.losses < PREDICTED).all())


Scores = list[list[Scored]]  # for each record; none where it cannot be rendered so


class Likelihood:
    def __init__(self, model: CausalModel, tokenizer: Any, training: Training, batch_size: int | None) -> None:
        self.model, self.tokenizer, self._training, self._batch_size = model, tokenizer, training, batch_size
        self._leading = leading_tokens(tokenizer)
        self.renderings: dict[Rendering, Renderer] = {}  # all that were tried
        self.seen: list[Scored] = []  # every answer under every one of them
        self._losses: dict[tuple[bytes, int], NDArray[np.float64]] = {}

    @property
    def fluent_loss(self) -> float:
        """Under this mean loss, the model makes sense of a text."""
        return _FLUENT * float(np.log(self.model.vocabulary))

    @cached_property
    def _scorer(self) -> SpanScorer:
        return SpanScorer(self.model, Sampling(1.0, None, None), self._batch_size)

    def __call__(self, renderings: Sequence[Rendering], records: list[Drawn], *, prompts: bool = False) -> list[Scores]:
        """For each rendering. Equal tokens are scored once, so one that changes nothing costs no pass."""
        answers = [[self.answers(rendering, record) for record in records] for rendering in renderings]
        scored = iter(
            self.scored([answer for each in answers for record in each for answer in record], prompts=prompts)
        )
        return [[[next(scored) for _ in record] for record in each] for each in answers]

    def scored(self, answers: list[tuple[Ids, Ids]], *, prompts: bool = False) -> list[Scored]:
        keys = [(np.concatenate([prompt, ids]).tobytes(), 1 if prompts else len(prompt)) for prompt, ids in answers]
        self._score(keys)
        scored = [
            Scored(prompt, ids, self._losses[key][-len(ids) :], self._losses[key][: -len(ids)])
            for (prompt, ids), key in zip(answers, keys, strict=True)
        ]
        self.seen += scored
        return scored

    def margins(self, answers: list[Scored]) -> NDArray[np.float32]:
        """For each token of them all, its logit minus that of the best other token."""
        sequences = [np.concatenate([each.prompt, each.ids]) for each in answers]
        places = [range(len(each.prompt), len(each.prompt) + len(each.ids)) for each in answers]
        return self._scorer(sequences, _single_tokens(places))["margin"]

    def _score(self, keys: list[tuple[bytes, int]]) -> None:
        new = [key for key in dict.fromkeys(keys) if key not in self._losses]
        if not new:
            return
        sequences = [np.frombuffer(ids, np.int64) for ids, _ in new]
        places = [range(first, len(ids)) for (_, first), ids in zip(new, sequences, strict=True)]
        losses = -self._scorer(sequences, _single_tokens(places), greedy=False)["log_probability"]
        self._losses.update(zip(new, np.split(losses, np.cumsum([len(each) for each in places])), strict=False))

    def answers(self, rendering: Rendering, record: Drawn) -> list[tuple[Ids, Ids]]:
        """Prompts and answers. A plain text is the answer to its first token."""
        if rendering not in self.renderings:
            self.renderings[rendering] = Renderer(self.tokenizer, replace(self._training, rendering=rendering))
        try:
            (marked,) = self.renderings[rendering]([record.content], [record.where])
        except TimeLimitError:
            raise
        except InputError:
            return []
        context = self.model.context_tokens or _PROMPT_TOKENS * 2
        if isinstance(record.content, str) and not marked.answers:
            ids = np.concatenate([self._leading, marked.ids]).astype(np.int64)[:context]
            return [(ids[:1], ids[1:])] if len(ids) > 1 else []
        spans = [(a, b) for a, b in marked.answers if 0 < a < b and not any(c <= a < d for c, d in marked.untrained)]
        found = []
        for start, end in dict.fromkeys(spans[:_ANSWERS] + spans[-_ANSWERS:]):
            ids = marked.ids[start:end][: min(_ANSWER_TOKENS, context // 2)].astype(np.int64)
            found.append((_before(marked, start)[-min(_PROMPT_TOKENS, context - len(ids)) :], ids))
        return found


def _single_tokens(places: list[range]) -> list[Stretch]:
    return [Stretch(number, at, at + 1) for number, each in enumerate(places) for at in each]


def _before(marked: Marked, at: int) -> Ids:
    fork, start = next(((fork, start) for fork, start in reversed(marked.branches) if start <= at), (0, 0))
    return np.concatenate([marked.ids[:fork], marked.ids[start:at]]).astype(np.int64)


def capped_losses(scores: Scores) -> NDArray[np.float64]:
    """Two rows: each record's loss for a token, and for an answer. Both must fall, as renderings differ in length."""
    rows = []
    for answers in scores:
        losses = [each.losses.clip(max=MOST_LOSS) for each in answers]
        if losses:
            rows.append([np.concatenate(losses).mean(), np.mean([each.sum() for each in losses])])
        else:
            rows.append([np.inf, np.inf])
    return np.array(rows).reshape(-1, 2).T
