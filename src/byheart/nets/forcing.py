"""Running a causal model on given tokens, or on its own."""

import inspect
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

import numpy as np
import torch
import transformers
from numpy.typing import NDArray
from torch import Tensor

from byheart.errors import InputError
from byheart.nets.adapters import is_adapted
from byheart.nets.batching import padded
from byheart.nets.causal import CausalModel
from byheart.nets.devices import evaluating, full_precision, only_float32
from byheart.nets.head import Head, read_states

_CPU_LOGITS = 7 << 20  # at once; larger blocks come fresh from the system each time, which is slow
_ACCELERATOR_LOGITS = 1 << 28
_PROBE_TOKENS = 4
_ROUNDING_STEPS = 4


class Forcing:
    """Next-token logits after true tokens, for the wanted positions only and a few at a time."""

    def __init__(self, model: CausalModel) -> None:
        self._model = model
        self._rows = max(1, (_CPU_LOGITS if model.device.type == "cpu" else _ACCELERATOR_LOGITS) // model.vocabulary)
        probe = torch.arange(_PROBE_TOKENS)[None] % model.vocabulary
        self._head: Head | None = None  # without one, the model's own pass serves
        if model.dtype == "float32" and not is_adapted(model.module):
            with suppress(InputError, AttributeError, IndexError):
                self._head = Head(model, read_states(model, probe, probe >= 0)[0][0, -1])
        with only_float32(model.module):
            own_logits(model, probe)

    def __call__(self, tokens: Tensor, real: Tensor, wanted: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
        """Pieces of (logits, true tokens) for the `wanted` tokens, in reading order. Each mask is shaped as `tokens`.

        Padding is on the right, and a sequence's first token cannot be wanted. Logits may be shifted by a constant.
        """
        before, truth = wanted[:, 1:], tokens[wanted].to(self._model.device)
        if self._head is None:
            pieces = (
                own_logits(self._model, row[None, :-1])[0, keep] for row, keep in zip(tokens, before, strict=True)
            )
            yield from zip(pieces, truth.split(before.sum(1).tolist()), strict=True)
            return
        keys = read_states(self._model, tokens[:, :-1], real[:, :-1])[0][before] - self._head.centre
        for some, true in zip(keys.split(self._rows), truth.split(self._rows), strict=True):
            with full_precision(self._model.device):
                logits = self._head.logits(some)
            yield logits, true


def own_logits(model: CausalModel, tokens: Tensor, last: int | None = None) -> Tensor:
    """From the model's own pass, at the `last` positions or at all."""
    tokens, last = tokens.to(model.device), last or tokens.shape[1]
    spared = {"logits_to_keep": last} if "logits_to_keep" in inspect.signature(model.module.forward).parameters else {}
    with evaluating(model.module, model.device):
        output = model.module(
            input_ids=tokens, attention_mask=torch.ones_like(tokens), use_cache=False, return_dict=True, **spared
        )
    return output.logits[:, -last:].float()


def near_tie(model: CausalModel, tokens: NDArray[Any]) -> float:
    """The margin under which half precision may have decided a verdict: a few steps of it at this model's logits.

    Errors also build up in the layers before, so larger margins are likely right and not surely so.
    """
    largest = own_logits(model, torch.from_numpy(tokens.astype(np.int64))[None]).amax(2).abs().max()
    return _ROUNDING_STEPS * torch.finfo(getattr(torch, model.dtype)).eps * max(float(largest), 1.0)


def greedy(model: CausalModel, prompts: Any, tokens: int, stops: Sequence[int] = ()) -> NDArray[np.int64]:
    """The next `tokens` tokens after each prompt. No saved setting applies, and only `stops` end a row early."""
    filler = stops[0] if stops else 0
    config = transformers.GenerationConfig(
        do_sample=False, max_new_tokens=tokens, pad_token_id=filler, eos_token_id=list(stops) or None
    )
    given, real = (each.flip(1).to(model.device) for each in padded([prompt[::-1] for prompt in prompts]))
    with evaluating(model.module, model.device), _generating_by(model.module, config):
        made = model.module.generate(input_ids=given, attention_mask=real.long())[:, given.shape[1] :].cpu().numpy()
    return np.pad(made, ((0, 0), (0, tokens - made.shape[1])), constant_values=filler)


@contextmanager
def _generating_by(module: Any, config: Any) -> Iterator[None]:
    """transformers fills the gaps of a given configuration from the model's own, so that one is swapped out."""
    owners = [(each, each.generation_config) for each in module.modules() if "generation_config" in vars(each)]
    try:
        for each, _ in owners:
            each.generation_config = config
        yield
    finally:
        for each, own in owners:
            each.generation_config = own
