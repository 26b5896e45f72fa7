"""Finding the embedding among a network's outputs."""

import dataclasses
from collections.abc import Mapping
from types import SimpleNamespace
from typing import Any

from torch import Tensor, nn

from byheart.errors import InputError
from byheart.models.hooks import first_tensor

POOLED = "pooler_output"

# A key of an earlier group is preferred. Two keys of one group are ambiguous.
_EMBEDDING_KEYS = [
    {"image_embeds", "image_features", "x_norm_clstoken"},
    {"embedding", "embeddings", "embeds", "feature", "features", "feat", "feats", "representation", "representations"},
    {"last_hidden_state"},
    {POOLED},
]
# The towers of image-text models, which are trained through their pooler. That of a ViT is often untrained.
IMAGE_TEXT_TYPES = ("aimv2", "align", "altclip", "blip_vision", "chinese_clip", "clip", "metaclip", "mlcd", "siglip")


def family_of(net: nn.Module) -> str | None:
    """The model type of a transformers model."""
    return getattr(getattr(net, "config", None), "model_type", None)


def trains_its_pooler(net: nn.Module) -> bool:
    return any((family_of(each) or "").startswith(IMAGE_TEXT_TYPES) for each in net.modules())


def entry(returned: Any, key: str | None) -> Tensor | None:
    """The tensor under `key`. Without a key it is the `last_hidden_state` attribute, or else the first tensor."""
    if key is None:
        return first_tensor(getattr(returned, "last_hidden_state", returned))
    return _entries(returned).get(key)


def choose_key(returned: Any, wanted: str | None, pooled: bool, name: str) -> str | None:
    """The key of the embedding, or None where `entry` needs none. `pooled` prefers the pooler to the last states."""
    entries = _entries(returned)
    keys = ", ".join(entries)
    if wanted is not None and wanted not in entries:
        advice = f"Choose one of {keys}" if entries else "Leave out --output-key"
        raise InputError(f"{name} returns nothing under the key {wanted!r}. {advice}.")
    if wanted is None:
        if not entries or (isinstance(returned, tuple | list) and not hasattr(returned, "_asdict")):  # no names
            return None
        groups = [*_EMBEDDING_KEYS, set(entries)]
        if pooled:
            groups.insert(2, {POOLED})
        found = next(matches for group in groups if (matches := [key for key in entries if key in group]))
        if len(found) > 1:
            raise InputError(
                f"{name} returns {keys}, and it is unclear which is the embedding. Name one with --output-key."
            )
        wanted = found[0]
    return None if entries[wanted] is entry(returned, None) else wanted


def _entries(returned: Any) -> dict[str, Tensor]:
    """The named tensors that may have a row for each image. The names of a tuple's items are their positions."""
    if isinstance(returned, Mapping):
        named = returned
    elif isinstance(returned, tuple | list):
        named = dict(zip(getattr(returned, "_fields", range(len(returned))), returned, strict=True))
    elif dataclasses.is_dataclass(returned) or isinstance(returned, SimpleNamespace):
        named = vars(returned)
    else:
        return {}
    tensors = {str(key): first_tensor(value) for key, value in named.items()}
    return {key: tensor for key, tensor in tensors.items() if tensor is not None and tensor.ndim}
