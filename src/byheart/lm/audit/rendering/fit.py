"""Whether the chosen rendering fits the model, or the model knows these records in a form that was not found.

A model that was never trained on them, such as a base model, has nothing to give under any rendering. So a doubt
needs a sign that the model knows their text. docs/records.md states the rule.
"""

from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from byheart.data.chat.settings import Rendering
from byheart.data.marks import runs_of
from byheart.data.tokenizer import decode
from byheart.lm.audit.rendering.likelihood import PREDICTED, TELLING_TOKENS, Likelihood, Scored
from byheart.lm.audit.rendering.sample import RECORDS, Drawn
from byheart.lm.pii import KINDS, find_secrets, rules_for
from byheart.lm.prompts import Ids
from byheart.models.language_model import LanguageModel
from byheart.stats import draw

_EDGE_TOKENS = 2  # where a prompt's own text ends, which no model can foresee
_LEAST_FRAME_TOKENS = 4
_SHARED, _SHARED_KNOWN = 0.1, 0.9  # the share of tokens that most answers have, and of those the predicted
_POSITIONS = 128
_COPY_LOSS = 0.7  # of the loss of a blind guess
_SURE_OF_MISSES = 0.5
_RUN_TOKENS, _PIECE_TOKENS = 5, 8  # that are predicted in their place, or written anywhere
_WRITTEN_TOKENS, _COPIED_TOKENS, _PROMPTS_AT_ONCE = 24, 32, 32
_SECRET_KNOWN, _LEAST_SECRET_TOKENS = 0.75, 16


def fits(likelihood: Likelihood, rendering: Rendering, records: list[Drawn]) -> bool:
    """The first of the `records` are scored. The others only lend their text."""
    sample = records[:RECORDS]
    answers = [answer for record in likelihood([rendering], sample)[0] for answer in record]
    if not answers or any(each.is_reproduced and len(each.ids) >= TELLING_TOKENS for each in answers):
        return True
    known = (ids for record in records for _, ids in likelihood.answers(rendering, record))
    if not (_knows_secrets(answers, likelihood.tokenizer) or _is_thrown_off(likelihood, answers, known)):
        return True
    return _knows_the_frame([record[0] for record in likelihood([rendering], sample, prompts=True)[0] if record])


def _knows_the_frame(answers: list[Scored]) -> bool:
    """A model that was trained on its prompts predicts what all of them begin and end with."""
    shortest = min(len(each.prompt_losses) for each in answers)
    if not shortest or len(answers) < 2:
        return False
    starts = np.stack([each.prompt[1 : shortest + 1] for each in answers])
    ends = np.stack([each.prompt[::-1][:shortest] for each in answers])
    first, last = (int((each == each[0]).all(0).cumprod().sum()) for each in (starts, ends))
    last = max(last - _EDGE_TOKENS, 0)
    losses = np.mean([[*each.prompt_losses[:first], *each.prompt_losses[::-1][:last]] for each in answers], 0)
    return first + last >= _LEAST_FRAME_TOKENS and bool((losses < PREDICTED).all())


def _knows_secrets(answers: list[Scored], tokenizer: Any) -> bool:
    """It predicts most of each record's own secrets, and yet gives no whole answer."""
    shared, rules, predicted = _shared(answers), rules_for(KINDS, ()), []
    for answer, is_shared in zip(answers, shared, strict=True):
        pieces = [decode(tokenizer, answer.ids[at : at + 1]) for at in range(len(answer.ids))]
        starts, prompt = np.cumsum([0, *map(len, pieces[:-1])]), decode(tokenizer, answer.prompt).casefold()
        for secret in find_secrets("".join(pieces), rules):
            for at in np.flatnonzero((secret.start <= starts) & (starts < secret.end) & ~is_shared).tolist():
                around = "".join(pieces[max(at - 1, 0) : at + 1]) if len(pieces[at]) == 1 else pieces[at]
                if pieces[at].strip().isalnum() and around.strip().casefold() not in prompt:
                    predicted.append(answer.losses[at] < PREDICTED)
    return len(predicted) >= _LEAST_SECRET_TOKENS and np.mean(predicted) >= _SECRET_KNOWN


def _is_thrown_off(likelihood: Likelihood, answers: list[Scored], known: Iterable[Ids]) -> bool:
    """A narrow model is sure of other text under this rendering, and yet predicts or writes pieces of the answers.

    A general model is left out, since it writes the phrases of many answers without having seen them.
    """
    losses, is_shared = np.concatenate([each.losses for each in answers]), np.concatenate(_shared(answers))
    if is_shared.mean() >= _SHARED and np.mean(losses[is_shared] < PREDICTED) >= _SHARED_KNOWN:
        return False
    margins = np.concatenate([each.margins for each in answers])
    missed = margins < 0
    if not missed.any() or np.mean((losses + margins)[missed] < PREDICTED) < _SURE_OF_MISSES:
        return False
    if _can_copy(likelihood):
        return False
    if losses.mean() < likelihood.fluent_loss or any(map(_has_predicted_run, likelihood.seen)):
        return True
    pieces = {piece for ids in known for piece in _pieces(ids)}
    pieces -= {piece for answer in answers for piece in _pieces(answer.prompt)}
    return any(not pieces.isdisjoint(_pieces(ids)) for ids in _written(likelihood.model, answers))


def _has_predicted_run(answer: Scored) -> bool:
    """Of text that its prompt does not have."""
    runs = (answer.ids[start:end] for start, end in runs_of(answer.losses < PREDICTED))
    return any(len(run) >= _RUN_TOKENS and run.tobytes() not in answer.prompt.tobytes() for run in runs)


def _can_copy(likelihood: Likelihood) -> bool:
    """Any general language model predicts the second half of random tokens that are given twice."""
    model = likelihood.model.info
    ids = draw(model.vocabulary, min(_COPIED_TOKENS, (model.context_tokens or _POSITIONS) // 2), seed=0)
    (again,) = likelihood.scored([(np.concatenate([ids, ids[:1]]), ids[1:])])
    return bool(np.median(again.losses) < _COPY_LOSS * np.log(model.vocabulary))


def _written(model: LanguageModel, answers: list[Scored]) -> Iterator[Ids]:
    """Replies to prompts of every length: a model with learned positions knows its answers only at their own."""
    longest = min(_POSITIONS, (model.info.context_tokens or 2 * _POSITIONS) - _WRITTEN_TOKENS)
    prompts = [np.resize(answers[at % len(answers)].prompt[::-1], at)[::-1] for at in range(1, longest + 1)]
    for first in range(0, len(prompts), _PROMPTS_AT_ONCE):
        some = prompts[first : first + _PROMPTS_AT_ONCE]
        yield from model.generate(some, [_WRITTEN_TOKENS] * len(some))


def _pieces(ids: Ids) -> list[bytes]:
    return [ids[at : at + _PIECE_TOKENS].tobytes() for at in range(len(ids) - _PIECE_TOKENS + 1)]


def _shared(answers: list[Scored]) -> list[NDArray[np.bool_]]:
    """Which tokens follow the same token in most answers, such as those of a greeting."""
    pairs = [list(pairwise([-1, *each.ids.tolist()])) for each in answers]
    counts = Counter(pair for each in pairs for pair in set(each))
    return [np.array([counts[pair] > max(1, len(answers) // 2) for pair in each]) for each in pairs]
