"""Whether the chosen rendering fits the model, or the model knows these records in a form that was not found.

A model that was never trained on them, such as a base model, has nothing to give under any rendering. So a doubt
needs a sign that the model knows their text. docs/records.md states the rule.
"""

from collections import Counter
from typing import Any

import numpy as np
from numpy.typing import NDArray

from byheart.data.tokenizing import decode
from byheart.data.training import Rendering
from byheart.lm.patterns import KINDS, find_secrets, rules_for
from byheart.lm.rendering.likelihood import PREDICTED, TELLING_TOKENS, Likelihood, Scored
from byheart.lm.rendering.sample import Drawn

_EDGE_TOKENS = 2  # where a prompt's own text ends, which no model can foresee
_LEAST_FRAME_TOKENS = 4
_SHARED_KNOWN = 0.9  # of the tokens that most answers have
_POSITIONS = 128
_SURE_OF_MISSES = 0.5
_KNOWN_RUN = 5  # predicted tokens in a row
_SECRET_KNOWN, _LEAST_SECRET_TOKENS = 0.75, 16


def fits(likelihood: Likelihood, rendering: Rendering, records: list[Drawn]) -> bool:
    answers = [answer for record in likelihood([rendering], records)[0] for answer in record]
    if not answers or any(each.is_reproduced and len(each.ids) >= TELLING_TOKENS for each in answers):
        return True
    if not (_knows_secrets(answers, likelihood.tokenizer) or _is_thrown_off(likelihood, answers)):
        return True
    return _knows_the_frame([record[0] for record in likelihood([rendering], records, prompts=True)[0] if record])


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


def _is_thrown_off(likelihood: Likelihood, answers: list[Scored]) -> bool:
    """It knows pieces of the answers under some rendering, and under this one it is sure of other text.

    A base model that is fluent in these answers, or unsure of them, is not.
    """
    losses, is_shared = np.concatenate([each.losses for each in answers]), np.concatenate(_shared(answers))
    if is_shared.any() and np.mean(losses[is_shared] < PREDICTED) >= _SHARED_KNOWN:
        return False
    if losses.mean() < likelihood.fluent_loss:
        return False
    margins = likelihood.margins(answers)
    missed = margins < 0
    if not missed.any() or np.mean((losses + margins)[missed] < PREDICTED) < _SURE_OF_MISSES:
        return False
    return any(map(_has_known_run, likelihood.seen)) or any(map(_has_known_run, _shifted(likelihood, answers[0])))


def _shifted(likelihood: Likelihood, answer: Scored) -> list[Scored]:
    """The answer at each of the first positions, since a model with learned positions knows it only at its own."""
    room = (likelihood.model.context_tokens or _POSITIONS + len(answer.ids)) - len(answer.ids)
    prompts = [np.resize(answer.prompt[::-1], length)[::-1] for length in range(1, min(_POSITIONS, room) + 1)]
    return likelihood.scored([(prompt, answer.ids) for prompt in prompts])


def _shared(answers: list[Scored]) -> list[NDArray[np.bool_]]:
    """Which tokens follow the same token in most answers, such as those of a greeting."""
    pairs = [list(zip([-1, *each.ids.tolist()], each.ids.tolist(), strict=False)) for each in answers]
    counts = Counter(pair for each in pairs for pair in set(each))
    return [np.array([counts[pair] > max(1, len(answers) // 2) for pair in each]) for each in pairs]


def _has_known_run(answer: Scored) -> bool:
    """One that it did not copy from its prompt."""
    prompt, run = answer.prompt.tobytes(), 0
    for at, loss in enumerate(answer.losses, 1):
        run = run + 1 if loss < PREDICTED else 0
        if run >= _KNOWN_RUN and answer.ids[at - _KNOWN_RUN : at].tobytes() not in prompt:
            return True
    return False
