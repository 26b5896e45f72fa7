"""ResMem around a torch classifier."""

import inspect
import logging
import os
from collections.abc import Iterable, Mapping
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor, nn

from byheart.errors import InputError, first_line
from byheart.models.devices import evaluating
from byheart.models.hooks import first_tensor
from byheart.models.loading.fingerprints import weights_fingerprint, weights_stamp
from byheart.resmem.formulas import Array
from byheart.resmem.memory import ResMem
from byheart.resmem.store import read_facts

_log = logging.getLogger(__name__)

_LABEL_NAMES = ("labels", "label")
_MEMORY_FILE = "memory.resmem"
# These only describe the model. Any other method might predict or export, and would do so without the memory.
_FORWARDED_METHODS = {
    "can_generate",
    "floating_point_ops",
    "get_classifier",
    "get_input_embeddings",
    "get_memory_footprint",
    "get_output_embeddings",
    "num_parameters",
}


class _NotForwardedError(InputError, AttributeError):
    """It is an AttributeError too, so that `hasattr` answers no."""


class _Pass(NamedTuple):
    output: Any
    own: Tensor  # the part of it that is corrected
    is_probability: bool
    keys: Tensor
    logits: Tensor


class ResMemModule(nn.Module):
    """A classifier that is called like `model`, and whose logits are ResMem's log-probabilities.

    Keys are the input of the module named `layer`; by default, of the last linear layer that runs. `memory` is
    one to fit, or one that was saved from this model; by default, the one that `save_pretrained` put into the model's
    folder, or else a new one. The model always runs in eval mode, without gradients.
    """

    def __init__(self, model: nn.Module, memory: ResMem | None = None, *, layer: str | None = None) -> None:
        super().__init__()
        if not isinstance(model, nn.Module):
            raise InputError(f"The model is a {type(model).__name__}. Pass a torch module.")
        self.model, self.memory = model, _memory_beside(model, layer) if memory is None else memory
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
        found = self._run(inputs, named)
        return found.keys, found.logits

    def forward(self, *inputs: Any, **named: Any) -> Any:
        self._check_weights()
        labels = named.pop("labels", None)
        output, own, is_probability, keys, logits = self._run(inputs, named)
        logs = torch.from_numpy(self.memory.predict_log_proba(keys, logits))
        values = logs.exp() if is_probability else logs
        if own.shape != logs.shape:
            values = values[:, 1] if is_probability else logs[:, 1] - logs[:, 0]
        corrected = values.reshape(own.shape).to(own)
        if isinstance(output, Tensor):
            return corrected
        loss = {} if labels is None else {"loss": nn.functional.nll_loss(logs.to(own), labels.reshape(-1).long())}
        if isinstance(output, Mapping):
            return type(output)(**loss, **{name: corrected if each is own else each for name, each in output.items()})
        parts = [corrected if each is own else each for each in output]
        return output._make(parts) if hasattr(output, "_make") else type(output)([*loss.values(), *parts])

    def save_pretrained(self, save_directory: str | os.PathLike[str], **saving: Any) -> None:
        """Save the model with its own `save_pretrained`, and the memory beside it."""
        if not hasattr(self.model, "save_pretrained"):
            raise InputError(f"{type(self.model).__name__} has no save_pretrained. Save it, and call memory.save.")
        if saving.get("push_to_hub"):
            raise InputError("The memory holds training data and is not uploaded. Leave out push_to_hub.")
        folder = Path(save_directory).expanduser()
        if folder.is_file():
            raise InputError(f"{folder} is a file. Give a folder.")
        self._check_weights()
        model: Any = self.model
        model.save_pretrained(folder, **saving)
        if len(self.memory):
            self.memory.save(folder / _MEMORY_FILE)
            _log.info("Load %s with ResMemModule.from_pretrained: transformers alone loads only the model.", folder)
        else:
            (folder / _MEMORY_FILE).unlink(missing_ok=True)

    @classmethod
    def from_pretrained(cls, folder: str | os.PathLike[str], **loading: Any) -> Self:
        """A transformers model with its memory, from the folder of `save_pretrained`. `loading` is for the model."""
        import transformers  # other torch models need not wait for it

        path = Path(folder).expanduser()
        memory = ResMem.load(path / _MEMORY_FILE)
        try:
            config = transformers.AutoConfig.from_pretrained(path, trust_remote_code=False)
            kind = getattr(transformers, (config.architectures or [""])[0])
            model = kind.from_pretrained(path, **{"use_safetensors": True} | loading)
        except (OSError, ValueError, AttributeError) as error:
            raise InputError(
                f"Cannot load a transformers model from {path} ({first_line(error)}). Load it yourself, and call "
                f"ResMemModule(model, ResMem.load({str(path / _MEMORY_FILE)!r}))."
            ) from error
        return cls(model, memory)

    def __getattr__(self, name: str) -> Any:
        try:
            return super().__getattr__(name)
        except AttributeError:
            if name.startswith("_") or "model" not in self._modules:
                raise
        found = getattr(self.model, name)
        if inspect.isroutine(found) and name not in _FORWARDED_METHODS:
            raise _NotForwardedError(
                f"The model's {name} would run without the memory. Call the ResMemModule itself to predict, or "
                f".model.{name} for the model alone."
            )
        return found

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

    def _run(self, inputs: Any, named: dict[str, Any]) -> _Pass:
        layer, keys, linear = None, torch.empty(0), torch.empty(0)  # `linear` is the last linear layer's output

        def key_hook(name: str, _: nn.Module, *arguments: Any) -> None:
            nonlocal layer, keys
            if (tensor := first_tensor(arguments)) is not None:
                layer, keys = name, tensor.clone()  # the layer may work in place

        def output_hook(_: nn.Module, __: Any, output: Tensor) -> None:
            nonlocal linear
            linear = output.clone()

        with ExitStack() as stack:
            for name, module in self.model.named_modules():
                if name == self.layer or (self.layer is None and isinstance(module, nn.Linear)):
                    stack.enter_context(module.register_forward_pre_hook(partial(key_hook, name), with_kwargs=True))
                if isinstance(module, nn.Linear):
                    stack.enter_context(module.register_forward_hook(output_hook))
            with evaluating(self.model, self._device()):
                output = self.model(*inputs, **named)
        own = _logits_in(output, linear)
        if layer is None or own.numel() % max(len(keys), 1) or (own.ndim == 2 and len(own) != len(keys)):
            raise InputError("No linear layer gave one key for each example. Name a layer that does, with layer=.")
        self.layer, logits = layer, own.reshape(len(keys), -1)
        is_probability = _is_probability(logits, linear)
        if logits.shape[1] == 1:  # a binary classifier's probability or log-odds
            logits = torch.cat([1 - logits if is_probability else torch.zeros_like(logits), logits], 1)
        if is_probability:
            logits = logits.float().clamp(min=1e-12).log()
        return _Pass(output, own, is_probability, keys.flatten(1), logits)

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


def _memory_beside(model: nn.Module, layer: str | None) -> ResMem:
    """The memory in the folder that the model was loaded from, if it suits the model as it is. Else a new one."""
    folder = getattr(model, "name_or_path", None)
    if not folder or not (path := Path(folder) / _MEMORY_FILE).is_file():
        return ResMem()
    about = read_facts(path)["about"]
    suits = about.get("weights") == weights_fingerprint(model, buffers=True) and layer in (None, about.get("layer"))
    return ResMem.load(path) if suits else ResMem()


def _split(batch: Any) -> tuple[list[Any], dict[str, Any], Any]:
    """The model's arguments, and the labels."""
    if isinstance(batch, Mapping) and (name := next((each for each in _LABEL_NAMES if each in batch), None)):
        return [], {key: value for key, value in batch.items() if key != name}, batch[name]
    if isinstance(batch, list | tuple) and len(batch) > 1:
        *inputs, labels = batch
        return ([], dict(inputs[0]), labels) if isinstance(inputs[0], Mapping) else (inputs, {}, labels)
    raise InputError('A batch has no labels. Give (inputs, labels), or a dict with "labels".')


def _logits_in(output: Any, linear: Tensor) -> Tensor:
    """Among several results, the one called logits, or else the one of the last linear layer's size."""
    if isinstance(output, Mapping):
        output = [output["logits"]] if "logits" in output else list(output.values())
    parts = output if isinstance(output, list | tuple) else [output]
    found = [each for each in parts if isinstance(each, Tensor) and each.is_floating_point() and each.ndim <= 2]
    if len(found) > 1:
        found = [each for each in found if each.numel() == linear.numel()]
        found = [each for each in found if torch.equal(each.flatten(), linear.flatten())][:1] or found
    if len(found) != 1:
        raise InputError(
            "Cannot find logits of the shape (examples, classes) in the model's output. Return them alone, or "
            'in a dict under "logits". For a language model, use ResMemLM.'
        )
    return found[0]


def _is_probability(given: Tensor, linear: Tensor) -> bool:
    """Whether the model ends in a sigmoid or a softmax."""
    if linear.numel() != given.numel():
        return False
    linear = linear.reshape(given.shape).float()
    activated = linear.sigmoid() if given.shape[1] == 1 else linear.softmax(1)
    return not torch.equal(given.float(), linear) and torch.allclose(given.float(), activated, atol=1e-2)
