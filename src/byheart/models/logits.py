"""Running a causal model on given tokens."""

from collections.abc import Callable, Iterator
from contextlib import suppress

import torch
from torch import Tensor

from byheart.errors import InputError
from byheart.models.causal import CausalModel
from byheart.models.devices import full_precision
from byheart.models.head import Head, read_states
from byheart.models.loading.adapters import is_adapted
from byheart.models.own_pass import OwnPass

_PROBE_TOKENS = 4

Pieces = Iterator[tuple[Tensor, Tensor]]  # of logits and their true tokens, in reading order


class TeacherForcing:
    """Next-token logits after true tokens, for the wanted positions only and a few at a time.

    A token's logits are those of a pass that ends just before it, whatever else is in its sequence or batch.
    """

    def __init__(self, model: CausalModel) -> None:
        self._model, self._own = model, OwnPass(model)
        probe = torch.arange(_PROBE_TOKENS)[None] % model.vocabulary
        self._head: Head | None = None  # without one, the model's own pass serves
        if model.dtype == "float32" and not is_adapted(model.module):
            with suppress(InputError, AttributeError, IndexError, TypeError):
                self._head = Head(model, read_states(model, probe, probe >= 0)[0][0, -1])

    @property
    def keeps_states(self) -> bool:
        """If not, each request for logits takes another pass."""
        return self._head is not None

    def read(self, tokens: Tensor, real: Tensor, wanted: Tensor) -> Callable[[Tensor], Pieces]:
        """A function from a mask of some of the `wanted` tokens to their logits. Each mask is shaped as `tokens`.

        Padding is on the right, and a sequence's first token cannot be wanted. Logits may be shifted by a constant.
        """
        head, device = self._head, self._model.device
        if head is None:
            return lambda mask: (piece for row in zip(tokens, mask, strict=True) for piece in self.alone(*row))
        before, keys = wanted[:, 1:], head.centre.new_empty(int(wanted.sum()), len(head.centre))
        for part, end in self._passes(before):
            rows = part.any(1)
            states = read_states(self._model, tokens[rows, :end], real[rows, :end])[0]
            keys[part[before]] = states[part[rows, :end]] - head.centre

        def pieces(mask: Tensor) -> Pieces:
            places, truth = mask[wanted].nonzero()[:, 0].to(device), tokens[mask].to(device)
            for some, true in zip(places.split(self._own.rows), truth.split(self._own.rows), strict=True):
                with full_precision(device):
                    logits = head.logits(keys[some])
                yield logits, true

        return pieces

    def alone(self, tokens: Tensor, wanted: Tensor) -> Pieces:
        """The logits of the `wanted` tokens of one sequence, from the model's own pass on it."""
        truth = tokens[wanted].to(self._model.device)
        for part, end in self._passes(wanted[None, 1:]):
            for logits in self._own(tokens[:end], part[0, :end]):
                yield logits, truth[: len(logits)]
                truth = truth[len(logits) :]

    def _passes(self, before: Tensor) -> list[tuple[Tensor, int]]:
        """The positions of `before` (sequences, positions) that each pass serves, and the length of that pass."""
        short = torch.arange(before.shape[1]) < (self._model.short_rope_tokens or before.shape[1])
        return [
            (part, int(part.any(0).nonzero().max()) + 1) for part in (before & short, before & ~short) if part.any()
        ]
