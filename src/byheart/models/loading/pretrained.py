"""The files of a causal model in a folder or on the hub: which there are, their commit, and loading them."""

import copy
import os
import re
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import transformers

from byheart.errors import InputError
from byheart.models.loading.hub import check_exists, loading, optional_file

_WEIGHTS = ["model.safetensors", "model.safetensors.index.json", "pytorch_model.bin.index.json", "pytorch_model.bin"]


@dataclass(frozen=True)
class Pretrained:
    place: str  # a folder or a hub name
    revision: str | None
    name: str  # for messages
    allow_pickle: bool
    trust_remote_code: bool

    def file(self, name: str) -> str | None:
        """The local path of this file, or None if there is none."""
        with self.loading():
            return optional_file(self.place, name, self.revision)

    def commit(self) -> str | None:
        """The commit that the revision stands for at present. A folder has none."""
        check_exists(self.place)
        if os.path.exists(self.place):
            return None
        file = self.file("config.json") or self.file("adapter_config.json")
        return Path(file).parent.name if file else None  # the hub's cache names each snapshot by its commit

    def has_weights(self) -> bool:
        """Whether a whole model is saved here, and not only an adapter."""
        return bool(self.file("config.json")) and any(map(self.file, _WEIGHTS))

    def config(self) -> Any:
        path = Path(self.place)
        if path.is_file():
            raise InputError(f"{path} is a file. The model comes first: a hub name, or a folder with config.json.")
        if path.is_dir() and not (path / "config.json").exists():
            latest = max(path.glob("checkpoint-*"), key=lambda each: (len(each.name), each.name), default=None)
            wanted = f"one of its checkpoints, such as {latest}" if latest else "a folder that save_pretrained wrote"
            raise InputError(f"{path} has no config.json. Give {wanted}.")
        with self.loading():
            return transformers.AutoConfig.from_pretrained(
                self.place, revision=self.revision, trust_remote_code=self.trust_remote_code
            )

    def weights(self, config: Any, dtype: torch.dtype) -> Any:
        """The model with the weights that are saved here, without any adapter that lies beside them."""
        loader: Any = transformers.AutoModelForCausalLM
        with self.loading(), self._without_adapter() as (place, options):
            model, found = loader.from_pretrained(
                place,
                config=copy.deepcopy(config),
                revision=self.revision,
                dtype=dtype,
                use_safetensors=None if self.allow_pickle else True,
                trust_remote_code=self.trust_remote_code,
                ignore_mismatched_sizes=True,  # so that they are named below
                output_loading_info=True,
                **options,
            )
        unusable = sorted([*found["missing_keys"], *(entry[0] for entry in found["mismatched_keys"])])
        if unusable:
            raise InputError(
                f"{self.name} has {len(unusable)} weights that are missing or of the wrong shape, such as "
                f"{unusable[0]}. Random ones in their place would reproduce nothing. Save the whole model again."
            )
        # Stored attention masks and rotary tables are harmless leftovers; learned weights are not.
        unused = sorted(key for key in found["unexpected_keys"] if _is_part_of(model, key))
        if unused:
            raise InputError(
                f"{self.name} has {len(unused)} weights that its configuration has no place for, such as "
                f"{unused[0]}. Save it again with the config.json that it was trained with."
            )
        return model

    @contextmanager
    def _without_adapter(self) -> Iterator[tuple[str, dict[str, Any]]]:
        """A place and options for `from_pretrained`, which adds any adapter that it sees and has no switch for that."""
        if not self.file("adapter_config.json"):
            yield self.place, {}
        elif os.path.isdir(self.place):
            with tempfile.TemporaryDirectory() as view:
                for entry in Path(self.place).absolute().iterdir():
                    if entry.name != "adapter_config.json":
                        Path(view, entry.name).symlink_to(entry)
                yield view, {}
        else:
            yield self.place, {"adapter_kwargs": {"subfolder": "no-adapter"}}

    @contextmanager
    def loading(self) -> Iterator[None]:
        """Turn any failure to load from here into an `InputError`."""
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


def _is_part_of(model: Any, key: str) -> bool:
    """Whether an unused checkpoint entry is a learned weight of this model, not of a head or tower beside it."""
    if not key.endswith((".weight", ".bias")) or re.search(r"\.(attn|attention)\.bias$", key):
        return False
    return key.partition(".")[0] in {name for each in (model, model.base_model) for name, _ in each.named_children()}
