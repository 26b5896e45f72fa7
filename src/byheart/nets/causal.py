"""Loading a Hugging Face causal language model, whole or not at all."""

import copy
import hashlib
import json
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from numpy.typing import NDArray

from byheart.errors import InputError
from byheart.nets.adapters import adapter_base, is_adapted, load_adapter, without_adapter_layers
from byheart.nets.devices import choose_device
from byheart.nets.fingerprints import weights_fingerprint
from byheart.nets.loading import check_exists, has_tokenizer, loading, without_autocast
from byheart.nets.memory import ran_out, too_large

# Configuration entries that say how a model was saved or is run, not what it computes.
_INCIDENTAL = {"_name_or_path", "architectures", "dtype", "torch_dtype", "transformers_version", "use_cache"}
_CONTEXT_NAMES = ["max_position_embeddings", "max_seq_len", "max_target_positions"]
_MOST_RECEIVED = 2  # a model and its base
_RECEIVED: dict[Any, "CausalModel"] = {}


@dataclass
class CausalModel:
    """A hub name, a folder or a live model. Its configuration and its weights load on first use."""

    given: Any
    device_name: str = "auto"
    allow_pickle: bool = False
    trust_remote_code: bool = False
    revision: str | None = None
    spare_base: Any = None  # for an adapter whose own base is not to be had
    dtype: str = "float32"

    def __post_init__(self) -> None:
        if isinstance(self.given, str | os.PathLike):
            self.given = os.path.expanduser(self.given)
        elif not (isinstance(self.given, torch.nn.Module) and hasattr(self.given, "config")):
            raise InputError(
                f"The model is a {type(self.given).__name__}. Pass a hub name, a folder, or a causal "
                "language model from transformers."
            )
        if self.revision and (not isinstance(self.given, str) or os.path.isdir(self.given)):
            raise InputError(f"{self.name} is no hub name, so it has no revisions. Leave out --revision.")

    def __reduce__(self) -> tuple[Any, ...]:
        return _received, ([getattr(self, name) for name in self.__dataclass_fields__], vars(self).get("fingerprint"))

    @cached_property
    def fingerprint(self) -> str:
        """Of the weights. An adapter's is taken before merging, whose rounding differs between machines."""
        module = self.module
        return vars(self).get("_unmerged") or weights_fingerprint(module if isinstance(self.given, str) else self.given)

    @property
    def origin(self) -> str | None:
        """The hub name or folder that the model came from, if it came from one."""
        return self.given if isinstance(self.given, str) else getattr(self.given, "name_or_path", "") or None

    @property
    def name(self) -> str:
        return (self.origin or type(self.given).__name__) + (f"@{self.revision}" if self.revision else "")

    @cached_property
    def adapter_base(self) -> str | None:
        """For an adapter given by name, the model that it is loaded onto."""
        if not isinstance(self.given, str) or Path(self.given).is_file():
            return None
        check_exists(self.given)
        with self._loading():
            named = adapter_base(self.given, self.revision)
        if named is None:
            return None
        causes = []
        for base in filter(None, [named, self.spare_base if isinstance(self.spare_base, str | os.PathLike) else None]):
            try:
                return os.fspath(base) if self._like(base).config else None
            except InputError as error:
                causes.append(f" {error}")
        raise InputError(
            f"{self.name} is an adapter, and needs its base model.{''.join(causes)} Name the base with --base."
        )

    def _like(self, name: str | os.PathLike[str]) -> "CausalModel":
        if os.path.abspath(name) == os.path.abspath(self.given):
            raise InputError("It names itself as the base.")
        return CausalModel(name, "cpu", self.allow_pickle, self.trust_remote_code, dtype=self.dtype)

    @property
    def tokenizer_origin(self) -> str | None:
        """Its own place; else, as trainers leave things, the folder above a checkpoint, or an adapter's base."""
        if self.origin is None or not isinstance(self.given, str):
            return self.origin
        places = [self.origin]
        if Path(self.origin).absolute().name.startswith("checkpoint-"):
            places.append(os.path.dirname(os.path.abspath(self.origin)))
        with self._loading():
            own = next((each for each in places if has_tokenizer(each, self.revision)), None)
        return own or self.adapter_base or self.origin

    def readable(self, ids: NDArray[np.int64]) -> NDArray[np.int64]:
        """A base model lacks the tokens that fine-tuning added, and is shown id 0 in their place."""
        return np.where(ids < self.vocabulary, ids, 0)

    @cached_property
    def device(self) -> torch.device:
        if self.device_name == "auto" and not isinstance(self.given, str):
            own = next(self.given.parameters()).device
            if own.type in ("cuda", "mps"):
                return own
        return choose_device(self.device_name)

    @cached_property
    def config(self) -> Any:
        config = self._load_config() if isinstance(self.given, str) else self.given.config
        if getattr(config, "is_encoder_decoder", False):
            raise InputError(f"{self.name} is an encoder-decoder model. Give a causal language model.")
        if getattr(config, "quantization_config", None):
            raise InputError(f"{self.name} is quantized, so it has no float32 form. Give the original weights.")
        return config

    @property
    def context_tokens(self) -> int | None:
        limits = (getattr(self.config.get_text_config(), name, None) for name in _CONTEXT_NAMES)
        return next((limit for limit in limits if isinstance(limit, int) and limit > 0), None)

    @cached_property
    def vocabulary(self) -> int:
        """How many token ids the model can both read and predict."""
        layers = self.module.get_input_embeddings(), self.module.get_output_embeddings()
        sizes = [len(layer.weight) for layer in layers if hasattr(layer, "weight")]
        return min(sizes, default=self.config.get_text_config().vocab_size)

    def config_fingerprint(self) -> str:
        entries = {name: value for name, value in self.config.to_dict().items() if name not in _INCIDENTAL}
        return hashlib.sha256(json.dumps(entries, sort_keys=True, default=str).encode()).hexdigest()

    @cached_property
    def module(self) -> Any:
        """The model in its dtype on its device. A live one that is not already so is copied, never changed."""
        try:
            return self._module().to(self.device)
        except RuntimeError as error:
            if ran_out(error):
                raise too_large(f"the weights of {self.name}") from error
            raise

    def _module(self) -> Any:
        dtype = getattr(torch, self.dtype)
        if base := self.adapter_base:
            with self._loading():
                module, self._unmerged = load_adapter(
                    self.given, self.revision, lambda: self._like(base).module, self.allow_pickle
                )
            return module
        if isinstance(self.given, str):
            return self._load_weights()
        weights = list(self.given.parameters())
        if any(weight.is_meta for weight in weights):
            raise InputError(f"{self.name} has weights that are not in memory. Load all of it on one device.")
        module = without_autocast(self.given)
        if is_adapted(module):
            module = without_adapter_layers(module)
            weights = list(module.parameters())
        if all(weight.dtype == dtype and weight.device == self.device for weight in weights):
            return module
        return copy.deepcopy(module).to(self.device, dtype)

    def _load_config(self) -> Any:
        path = Path(self.given)
        if path.is_file():
            raise InputError(f"{path} is a file. The model comes first: a hub name, or a folder with config.json.")
        if self.adapter_base:
            return self._like(self.adapter_base).config
        if path.is_dir() and not (path / "config.json").exists():
            latest = max(path.glob("checkpoint-*"), key=lambda each: (len(each.name), each.name), default=None)
            way = (
                f"Give one of its checkpoints, such as {latest}"
                if latest
                else "Give a folder that save_pretrained wrote"
            )
            raise InputError(f"{path} has no config.json. {way}.")
        check_exists(self.given)
        with self._loading():
            return transformers.AutoConfig.from_pretrained(
                self.given, revision=self.revision, trust_remote_code=self.trust_remote_code
            )

    def _load_weights(self) -> Any:
        loader: Any = transformers.AutoModelForCausalLM
        with self._loading():
            model, found = loader.from_pretrained(
                self.given,
                config=copy.deepcopy(self.config),
                revision=self.revision,
                dtype=getattr(torch, self.dtype),
                use_safetensors=None if self.allow_pickle else True,
                trust_remote_code=self.trust_remote_code,
                ignore_mismatched_sizes=True,  # so that they are named below
                output_loading_info=True,
            )
        unusable = sorted([*found["missing_keys"], *(entry[0] for entry in found["mismatched_keys"])])
        if unusable:
            raise InputError(
                f"{self.name} has {len(unusable)} weights that are missing or of the wrong shape, such as "
                f"{unusable[0]}. Random ones in their place would reproduce nothing. Save the whole model again."
            )
        # Stored masks and rotation tables are harmless leftovers; learned weights are not.
        unused = sorted(key for key in found["unexpected_keys"] if _is_part_of(model, key))
        if unused:
            raise InputError(
                f"{self.name} has {len(unused)} weights that its configuration has no place for, such as "
                f"{unused[0]}. Save it again with the config.json that it was trained with."
            )
        return model

    @contextmanager
    def _loading(self) -> Iterator[None]:
        with loading(self.name):
            try:
                yield
            except (OSError, ValueError) as error:
                if "trust_remote_code" in str(error):
                    raise InputError(
                        f"{self.name} needs its own Python code to load. If you trust it, pass --trust-remote-code."
                    ) from error
                if "file named" in str(error) and "model.safetensors" in str(error):
                    raise InputError(
                        f"{self.name} has no weights in model.safetensors. Save it again with save_pretrained; "
                        "if it has a pytorch_model.bin that you trust, pass --allow-pickle."
                    ) from error
                raise


def _received(fields: list[Any], fingerprint: str | None) -> CausalModel:
    """On a worker: the model from an earlier job, or else loaded and checked against the driver's."""
    model = CausalModel(*fields)
    if fingerprint is None:
        return model
    key = fingerprint, model.config_fingerprint(), model.device_name, model.dtype
    if key not in _RECEIVED:
        while len(_RECEIVED) >= _MOST_RECEIVED:
            del _RECEIVED[next(iter(_RECEIVED))]
        if model.fingerprint != fingerprint:
            raise InputError(
                f"A worker found other weights for {model.name} than the driver did. Put one copy on the shared disk."
            )
        _RECEIVED[key] = model
    return _RECEIVED[key]


def _is_part_of(model: Any, key: str) -> bool:
    """Whether an unused checkpoint entry is a learned weight of this model, not of a head or tower beside it."""
    if not key.endswith((".weight", ".bias")) or re.search(r"\.(attn|attention)\.bias$", key):
        return False
    return key.partition(".")[0] in {name for each in (model, model.base_model) for name, _ in each.named_children()}
