"""transformers' `generate` with none of the model's saved settings, and which prompts may share a batch of it."""

from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any, Literal
from weakref import WeakKeyDictionary

import numpy as np
import torch
import transformers
from torch import Tensor

from byheart.models.batching import padded
from byheart.models.causal import CausalModel
from byheart.models.devices import evaluating
from byheart.models.language_model import Ids
from byheart.models.memory import ran_out
from byheart.models.own_pass import agree

_PROBE_PROMPT_TOKENS = 6
_PROBE_STEPS = 2  # the second reads the cache

_Batching = Literal["any", "one length", "none"]  # which prompts get the logits in one batch that each gets alone
_PROBED: WeakKeyDictionary[Any, _Batching] = WeakKeyDictionary()


def greedy(model: CausalModel, prompts: Sequence[Ids], tokens: int, stops: Sequence[int] = ()) -> Ids:
    """The next `tokens` tokens after each prompt, as if it were alone.

    No saved setting applies, and only `stops` end a row early.
    """
    made = np.full((len(prompts), tokens), stops[0] if stops else 0, np.int64)
    lengths, limit = np.array([len(each) for each in prompts]), model.short_rope_tokens
    for rows in batches(model, lengths, tokens):
        longest = int(lengths[rows].max())
        first = min(tokens, limit - longest + 1) if limit and longest <= limit else tokens
        made[rows, :first] = _generate(model, [prompts[row] for row in rows], first, stops)
        # Past the limit every position is rotated anew, so the cache is of no use and the rest starts afresh.
        going = rows[~np.isin(made[rows, :first], stops).any(1)]
        if first < tokens and len(going):
            longer = [np.concatenate([prompts[row], made[row, :first]]) for row in going]
            made[going, first:] = _generate(model, longer, tokens - first, stops)
    return made


def _generate(model: CausalModel, prompts: list[Ids], tokens: int, stops: Sequence[int], processor: Any = None) -> Ids:
    """Greedy decoding of one batch, padded on the left. A row that has ended is filled with the first stop."""
    pad_id = stops[0] if stops else 0
    config = transformers.GenerationConfig(
        do_sample=False, max_new_tokens=tokens, pad_token_id=pad_id, eos_token_id=list(stops) or None
    )
    given, real = (each.flip(1).to(model.device) for each in padded([prompt[::-1] for prompt in prompts]))
    with evaluating(model.module, model.device), ExitStack() as stack:
        for each in model.module.modules():  # transformers would fill the unset fields from the model's own
            if "generation_config" in vars(each):
                stack.callback(setattr, each, "generation_config", each.generation_config)
                each.generation_config = config
        output = model.module.generate(
            input_ids=given,
            attention_mask=real.long(),
            generation_config=config,
            logits_processor=[processor] if processor else None,
        )
    made = output[:, given.shape[1] :].cpu().numpy()
    return np.pad(made, ((0, 0), (0, tokens - made.shape[1])), constant_values=pad_id)


def batches(model: CausalModel, lengths: Ids, tokens: int) -> list[Ids]:
    """The indices of the prompts with these `lengths`, in groups that can write `tokens` more tokens together."""
    batching = _batching(model) if len(lengths) > 1 else "none"
    if batching == "none":
        keys = np.arange(len(lengths))
    elif batching == "one length":
        keys = lengths
    elif limit := model.short_rope_tokens:  # prompts that cross the limit must do so at the same step
        keys = lengths.clip(limit - tokens + 1, limit + 1)
    else:
        keys = np.zeros_like(lengths)
    return [np.flatnonzero(keys == key) for key in np.unique(keys)]


def _batching(model: CausalModel) -> _Batching:
    """Recurrent models may read padding in spite of the mask, and some mix up the rows of their cache."""
    if model.module not in _PROBED:
        first, second = np.random.default_rng(0).integers(model.vocabulary, size=(2, _PROBE_PROMPT_TOKENS))
        if _matches_unbatched(model, [first, second[:1]]):
            _PROBED[model.module] = "any"
        else:
            _PROBED[model.module] = "one length" if _matches_unbatched(model, [first, second]) else "none"
    return _PROBED[model.module]


def _matches_unbatched(model: CausalModel, prompts: list[Ids]) -> bool:
    try:
        together = _step_logits(model, prompts)
        return agree(together, torch.cat([_step_logits(model, [each]) for each in prompts]), model)
    except (IndexError, RuntimeError, ValueError) as error:
        if ran_out(error):
            raise
        return False


def _step_logits(model: CausalModel, prompts: list[Ids]) -> Tensor:
    """As (prompts, steps, vocabulary). Every step writes the same token, so that no near-tie makes runs diverge."""
    steps = []

    def record(_: Tensor, logits: Tensor) -> Tensor:
        steps.append(logits.clone())
        return torch.zeros_like(logits)

    _generate(model, prompts, _PROBE_STEPS, (), record)
    return torch.stack(steps, 1)
