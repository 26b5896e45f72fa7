"""Running a causal model on given tokens, or on its own."""

import copy
import inspect
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
import transformers
from numpy.typing import NDArray
from torch import Tensor

from byheart.errors import InputError
from byheart.nets.causal import CausalModel
from byheart.nets.devices import evaluating, only_float32
from byheart.nets.head import Head, read_states

_CPU_LOGITS = 7 << 20  # at once; larger blocks come fresh from the system each time, which is slow
_ACCELERATOR_LOGITS = 1 << 28
_PROBE_TOKENS = 4


class Forcing:
    """Next-token logits after true tokens, for the wanted positions only and a few at a time."""

    def __init__(self, model: CausalModel) -> None:
        self._model = model
        self._rows = max(1, (_CPU_LOGITS if model.device.type == "cpu" else _ACCELERATOR_LOGITS) // model.vocabulary)
        probe = torch.arange(_PROBE_TOKENS)[None] % model.vocabulary
        try:
            self._head: Head | None = Head(model, read_states(model, probe, probe >= 0)[0][0, -1])
        except (InputError, AttributeError, IndexError):  # the model's own pass serves any head
            self._head = None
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
            with evaluating(torch.nn.Identity(), self._model.device):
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


def greedy(model: CausalModel, prompts: NDArray[Any], tokens: int) -> NDArray[np.int64]:
    """The next `tokens` tokens after prompts of one length. No saved setting applies, and an end token ends nothing."""
    bare, given = copy.copy(model.module), torch.from_numpy(prompts).to(model.device)
    bare.generation_config = transformers.GenerationConfig(do_sample=False, max_new_tokens=tokens, pad_token_id=0)
    with evaluating(model.module, model.device):
        return bare.generate(given, attention_mask=torch.ones_like(given))[:, -tokens:].cpu().numpy()
