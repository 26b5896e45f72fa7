"""transformers' `generate` with none of the model's saved settings, and which prompts may share a batch of it."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from enum import Enum, auto
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import torch
import transformers
from numpy.typing import NDArray
from torch import Tensor

from byheart.models.batching import padded
from byheart.models.causal import CausalModel
from byheart.models.devices import evaluating
from byheart.models.memory import ran_out
from byheart.models.own_pass import agree

Array = NDArray[np.int64]

_PROBE_PROMPT_TOKENS = 6
_PROBE_STEPS = 2  # the second reads the cache


class _Batching(Enum):
    """Which prompts get the logits in one batch that each would get alone."""

    ANY = auto()
    ONE_LENGTH = auto()
    NONE = auto()


_PROBED: WeakKeyDictionary[Any, _Batching] = WeakKeyDictionary()


def generate(
    model: CausalModel, prompts: Sequence[Array], tokens: int, stops: Sequence[int] = (), processor: Any = None
) -> Array:
    """Greedy decoding of one batch, padded on the left. A row that has ended is filled with the first stop."""
    pad_id = stops[0] if stops else 0
    config = transformers.GenerationConfig(
        do_sample=False, max_new_tokens=tokens, pad_token_id=pad_id, eos_token_id=list(stops) or None
    )
    given, real = (each.flip(1).to(model.device) for each in padded([prompt[::-1] for prompt in prompts]))
    with evaluating(model.module, model.device), _using_config(model.module, config):
        output = model.module.generate(
            input_ids=given,
            attention_mask=real.long(),
            generation_config=config,
            logits_processor=[processor] if processor else None,
        )
    made = output[:, given.shape[1] :].cpu().numpy()
    return np.pad(made, ((0, 0), (0, tokens - made.shape[1])), constant_values=pad_id)


def batches(model: CausalModel, lengths: Array, tokens: int) -> list[Array]:
    """The indices of the prompts with these `lengths`, in groups that can write `tokens` more tokens together."""
    batching = _batching(model) if len(lengths) > 1 else _Batching.NONE
    if batching is _Batching.NONE:
        keys = np.arange(len(lengths))
    elif batching is _Batching.ONE_LENGTH:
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
            _PROBED[model.module] = _Batching.ANY
        elif _matches_unbatched(model, [first, second]):
            _PROBED[model.module] = _Batching.ONE_LENGTH
        else:
            _PROBED[model.module] = _Batching.NONE
    return _PROBED[model.module]


def _matches_unbatched(model: CausalModel, prompts: list[Array]) -> bool:
    try:
        together = _step_logits(model, prompts)
        return agree(together, torch.cat([_step_logits(model, [each]) for each in prompts]), model)
    except (IndexError, RuntimeError, ValueError) as error:
        if ran_out(error):
            raise
        return False


def _step_logits(model: CausalModel, prompts: list[Array]) -> Tensor:
    """As (prompts, steps, vocabulary). Every step writes the same token, so that no near-tie makes runs diverge."""
    steps = []

    def record(_: Tensor, logits: Tensor) -> Tensor:
        steps.append(logits.clone())
        return torch.zeros_like(logits)

    generate(model, prompts, _PROBE_STEPS, processor=record)
    return torch.stack(steps, 1)


@contextmanager
def _using_config(module: Any, config: Any) -> Iterator[None]:
    """transformers fills the unset fields of a given configuration from the model's own, so that one is swapped out."""
    owners = [(each, each.generation_config) for each in module.modules() if "generation_config" in vars(each)]
    try:
        for each, _ in owners:
            each.generation_config = config
        yield
    finally:
        for each, own in owners:
            each.generation_config = own
