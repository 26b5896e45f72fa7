"""Vision models of transformers as encoders."""

import json
from pathlib import Path
from typing import Any

import safetensors
import torch
from torch import nn

from byheart.errors import InputError
from byheart.files import publish_json
from byheart.models.loading.hub import optional_file
from byheart.vision.encoders.encoder import PROJECTION, Encoder, Preprocessing
from byheart.vision.encoders.image_processors import PROCESSOR, model_file, processor_config, processor_preprocessing
from byheart.vision.encoders.outputs import IMAGE_TEXT_TYPES, POOLED, trains_its_pooler


def load(name: str, config: dict[str, Any]) -> Encoder:
    net = load_net(name)
    weight = stored_projection(name) if trains_its_pooler(net) else None
    encoder = _encoder(net, name, (config.get("architectures") or [""])[0], weight)
    encoder.intake, encoder.channel_order = processor_preprocessing(name, net.config)
    return encoder


def from_module(model: Any) -> Encoder:
    """The part of `model` that embeds images. It becomes the encoder's, so pass a copy."""
    name, projection = type(model).__name__, getattr(model, PROJECTION, None)
    net = getattr(model, "vision_model", model)
    weight = projection.weight if isinstance(projection, nn.Linear) and projection.bias is None else None
    return _encoder(getattr(net, "base_model", net), name, name, weight)


def _encoder(net: Any, name: str, architecture: str, projection: torch.Tensor | None) -> Encoder:
    encoder = Encoder(net, name, Preprocessing(), {"library": "transformers"})
    if projection is not None:
        add_projection(encoder, projection)
        encoder.output_key = POOLED
    if architecture.endswith("ForImageClassification"):  # which reads the patches, and leaves the pooler as it was
        encoder.prefers_pooler = False
    return encoder


def add_projection(encoder: Encoder, weight: torch.Tensor) -> None:
    """Attach an image-text model's projection to its vision tower, so that the tower's layers keep their names."""
    projection = nn.Linear(weight.shape[1], weight.shape[0], bias=False, device="meta")
    projection.weight = nn.Parameter(weight.detach().float())
    encoder.net.add_module(PROJECTION, projection)
    encoder.net.config.projection_dim = len(weight)
    encoder.projects = True


def stored_projection(name: str, variant: str | None = None) -> torch.Tensor | None:
    key, suffix = f"{PROJECTION}.weight", f".{variant}" if variant else ""
    index = optional_file(name, f"model.safetensors.index{suffix}.json")
    file = json.loads(Path(index).read_bytes())["weight_map"].get(key) if index else f"model{suffix}.safetensors"
    if file is None:
        return None
    with safetensors.safe_open(model_file(name, file), "pt") as weights:
        names = weights.keys()
        return weights.get_tensor(key) if key in names else None


def load_net(name: str, variant: str | None = None) -> Any:
    import transformers

    config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
    config = getattr(config, "vision_config", config)
    loader: Any = transformers.AutoModel
    if config.model_type.startswith(IMAGE_TEXT_TYPES):  # AutoModel knows only some of their towers
        loader = getattr(transformers, type(config).__name__.replace("Config", "Model"), loader)
    net, found = loader.from_pretrained(
        name,
        config=config,
        dtype=torch.float32,
        use_safetensors=True,
        trust_remote_code=False,
        output_loading_info=True,
        variant=variant,
    )
    if net.main_input_name != "pixel_values":
        raise InputError(f"{name} does not take images. Give a vision encoder.")
    if missing := sorted(key for key in found["missing_keys"] if not key.startswith("pooler.")):
        raise InputError(f"{name} lacks {len(missing)} weights, such as {missing[0]}. Save the whole model again.")
    if found["missing_keys"]:
        net.pooler = None  # a classifier's checkpoint has none, and the embedding does not use it
    return net


def save(encoder: Encoder, folder: Path, variant: str | None) -> None:
    net = encoder.net.to(memory_format=torch.contiguous_format)
    if encoder.projects:  # under the names that the classes with a projection read
        tensors = net.state_dict().items()
        named = {key if key.startswith(PROJECTION) else f"vision_model.{key}": each for key, each in tensors}
        net.save_pretrained(folder, variant=variant, state_dict=named, save_original_format=False)
    else:  # transformers then follows its own renaming of weights
        net.save_pretrained(folder, variant=variant)
    if config := processor_config(encoder.intake, encoder.channel_order):
        publish_json(folder / PROCESSOR, config)
