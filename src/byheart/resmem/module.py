"""ResMem around a torch classifier."""

from collections.abc import Iterable, Mapping
from contextlib import ExitStack
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn

from byheart.errors import InputError
from byheart.nets.devices import evaluating
from byheart.nets.fingerprints import weights_fingerprint, weights_stamp
from byheart.nets.taps import first_tensor
from byheart.resmem.formulas import Array
from byheart.resmem.memory import ResMem

_LABEL_NAMES = ("labels", "label")


class ResMemModule(nn.Module):
    """A classifier that is called like `model`, and whose logits are ResMem's log-probabilities.

    Keys are the input of the module named `layer`; by default, of the last linear layer that runs. `memory` is
    one to fit, or one that was saved from this model. The model always runs in eval mode, without gradients.
    """

    def __init__(self, model: nn.Module, memory: ResMem | None = None, *, layer: str | None = None) -> None:
        super().__init__()
        if not isinstance(model, nn.Module):
            raise InputError(f"The model is a {type(model).__name__}. Pass a torch module.")
        self.model, self.memory = model, ResMem() if memory is None else memory
        self.layer = layer if layer is not None else self.memory._about.get("layer")
        names = [name for name, _ in model.named_modules()]
        if self.layer not in (None, *names):
            raise InputError(f"The model has no layer {self.layer!r}. Its last ones are {', '.join(names[1:][-6:])}.")
        self._checked: Any = None
        self._check_weights()

    def fit(self, loader: Iterable[Any], validation: Iterable[Any] | None = None) -> Self:
        """Store the training examples, without augmentation, and tune on `validation` if it is given.

        A batch is (inputs..., labels), or a dict of the model's arguments with "labels".
        """
        self.memory.fit(*self._rows(loader))
        self.memory._about |= {"layer": self.layer, "weights": weights_fingerprint(self.model, buffers=True)}
        if validation is not None:
            self.memory.tune(*self._rows(validation))
        return self

    def embed(self, *inputs: Any, **named: Any) -> tuple[Tensor, Tensor]:
        """The keys and the model's own logits, as the methods of `memory` take them."""
        return self._run(inputs, named)[1:]

    def forward(self, *inputs: Any, **named: Any) -> Any:
        self._check_weights()
        labels = named.pop("labels", None)
        output, keys, logits = self._run(inputs, named)
        own = _logits_in(output)
        logs = torch.from_numpy(self.memory.predict_log_proba(keys, logits))
        corrected = (logs if own.shape == logs.shape else logs[:, 1] - logs[:, 0]).reshape(own.shape).to(own)
        if isinstance(output, Tensor):
            return corrected
        if not isinstance(output, Mapping):
            parts = [corrected if each is own else each for each in output]
            return output._make(parts) if hasattr(output, "_make") else type(output)(parts)
        entries = {name: corrected if each is own else each for name, each in output.items()}
        if labels is not None:
            entries = {"loss": nn.functional.nll_loss(logs.to(own), labels.reshape(-1).long()), **entries}
        return type(output)(**entries)

    def __getattr__(self, name: str) -> Any:
        try:
            return super().__getattr__(name)
        except AttributeError:
            if name.startswith("_") or "model" not in self._modules:
                raise
            return getattr(self.model, name)

    def _check_weights(self) -> None:
        """Hashing is slow, so it is repeated only after a tensor was replaced or written to."""
        about = self.memory._about
        state = dict(about), self.layer, weights_stamp(self.model)
        if "weights" in about and state != self._checked:
            if about["weights"] != weights_fingerprint(self.model, buffers=True):
                raise InputError("The memory was made for other weights. Fit it again, or load the weights it had.")
            if about["layer"] != self.layer:
                raise InputError(f"The memory's keys come from the layer {about['layer']!r}. Leave out layer=.")
        self._checked = state

    def _run(self, inputs: Any, named: dict[str, Any]) -> tuple[Any, Tensor, Tensor]:
        heard: list[Any] = []

        def listener(name: str) -> Any:
            def listen(_: nn.Module, inputs: Any, named: Any) -> None:
                if (tensor := first_tensor([inputs, named])) is not None:
                    heard[:] = name, tensor.clone()  # the layer may work in place

            return listen

        with ExitStack() as stack:
            for name, module in self.model.named_modules():
                if name == self.layer or (self.layer is None and isinstance(module, nn.Linear)):
                    stack.enter_context(module.register_forward_pre_hook(listener(name), with_kwargs=True))
            with evaluating(self.model, self._device()):
                output = self.model(*inputs, **named)
        logits = _logits_in(output)
        if not heard or len(heard[1]) != len(logits):
            raise InputError("No linear layer gave one key for each example. Name a layer that does, with layer=.")
        self.layer = heard[0]
        if logits.shape[1:] in ((), (1,)):  # the log-odds of a binary classifier
            logits = torch.stack([torch.zeros_like(logits.flatten()), logits.flatten()], 1)
        return output, heard[1].flatten(1), logits

    def _device(self) -> torch.device:
        return next(self.model.parameters(), torch.empty(0)).device

    def _rows(self, loader: Iterable[Any]) -> list[Array]:
        def moved(value: Any) -> Any:
            return value.to(self._device()) if isinstance(value, Tensor) else value

        batches = []
        for batch in loader:
            inputs, named, labels = _split(batch)
            found = self.embed(*map(moved, inputs), **{name: moved(each) for name, each in named.items()})
            batches.append([*(each.float().cpu() for each in found), torch.as_tensor(labels).cpu()])
        if not batches:
            raise InputError("The loader gave no batch, so the memory would be empty. Check its dataset.")
        if len({batch[0].shape[1] for batch in batches}) > 1:
            raise InputError(f"The input of {self.layer!r} changes its size between batches. Name another layer=.")
        return [np.concatenate(each) for each in zip(*batches, strict=True)]


def _split(batch: Any) -> tuple[list[Any], dict[str, Any], Any]:
    """The model's arguments, and the labels."""
    if isinstance(batch, Mapping) and (name := next((each for each in _LABEL_NAMES if each in batch), None)):
        return [], {key: value for key, value in batch.items() if key != name}, batch[name]
    if isinstance(batch, list | tuple) and len(batch) > 1:
        *inputs, labels = batch
        return ([], dict(inputs[0]), labels) if isinstance(inputs[0], Mapping) else (inputs, {}, labels)
    raise InputError('A batch has no labels. Give (inputs, labels), or a dict with "labels".')


def _logits_in(output: Any) -> Tensor:
    logits = output["logits"] if isinstance(output, Mapping) and "logits" in output else first_tensor(output)
    if logits is None or logits.ndim not in (1, 2):
        raise InputError("The model gives no logits of the shape (examples, classes). For text, use ResMemLM.")
    return logits
