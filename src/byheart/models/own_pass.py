"""Logits from a model's own forward pass, a few positions at a time, to bound their memory."""

import inspect
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from byheart.models.causal import CausalModel
from byheart.models.devices import evaluating, only_float32
from byheart.models.memory import ran_out

_CPU_LOGITS = 7 << 20  # at once; larger blocks are allocated anew each time, which is slow
_ACCELERATOR_LOGITS = 1 << 28
_PROBE_TOKENS = 5


class OwnPass:
    """Runs the body once, and then hands its states to the output layer in slices.

    Each later slice is injected into a pass over one token, so that the model's scaling or capping of logits applies.
    """

    def __init__(self, model: CausalModel) -> None:
        self._model = model
        self.rows = max(1, (_CPU_LOGITS if model.device.type == "cpu" else _ACCELERATOR_LOGITS) // model.vocabulary)
        probe = torch.arange(_PROBE_TOKENS) % model.vocabulary
        with only_float32(model.module):
            expected = own_logits(model, probe[None])[0]
        try:
            found = torch.cat(list(self._by_states(probe, probe >= 0, 2)))
        except (AttributeError, IndexError, RuntimeError) as error:
            if ran_out(error):
                raise
            self._takes_states = False
        else:
            self._takes_states = agree(found, expected, model)

    def __call__(self, tokens: Tensor, wanted: Tensor) -> Iterator[Tensor]:
        """Pieces (positions, vocabulary) of the logits after the `wanted` tokens of one sequence."""
        if self._takes_states:
            yield from self._by_states(tokens, wanted, self.rows)
            return
        # Without an output layer to hook, each slice takes a pass, if the model can leave the other positions out.
        step = self.rows if _keeps_logits(self._model) else len(tokens)
        for start in range(0, len(tokens), step):
            if (some := wanted[start : start + step]).any():
                yield own_logits(self._model, tokens[None, : start + step], len(some))[0, some]

    def _by_states(self, tokens: Tensor, wanted: Tensor, rows: int) -> Iterator[Tensor]:
        slices: list[Tensor] = []

        def swap(_: Any, inputs: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
            if not slices:  # prompt tuning puts positions of its own before the tokens
                slices.extend(inputs[0][:, -len(tokens) :][:, wanted].split(rows, 1))
            return slices[number], *inputs[1:]

        for number in range(-(-int(wanted.sum()) // rows)):
            with self._model.module.get_output_embeddings().register_forward_pre_hook(swap):
                logits = _run(self._model, tokens[None, :1] if number else tokens[None])
            yield logits[0].float()


def own_logits(model: CausalModel, tokens: Tensor, last: int | None = None) -> Tensor:
    """At the `last` positions or at all, in one piece."""
    last = last or tokens.shape[1]
    return _run(model, tokens, **({"logits_to_keep": last} if _keeps_logits(model) else {}))[:, -last:].float()


def agree(found: Tensor, expected: Tensor, model: CausalModel) -> bool:
    """Whether two computations of the same logits agree within the rounding error of the model's dtype."""
    share = max(1e-4, 8 * torch.finfo(getattr(torch, model.dtype)).eps)
    allowed = share * expected.nan_to_num(0, 0, 0).abs().max().clamp(min=1)
    return found.shape == expected.shape and not ((found - expected).abs() > allowed).any()


def _keeps_logits(model: CausalModel) -> bool:
    return "logits_to_keep" in inspect.signature(model.module.forward).parameters


def _run(model: CausalModel, tokens: Tensor, **options: Any) -> Tensor:
    tokens = tokens.to(model.device)
    with evaluating(model.module, model.device):
        return model.module(
            input_ids=tokens, attention_mask=torch.ones_like(tokens), use_cache=False, return_dict=True, **options
        ).logits
