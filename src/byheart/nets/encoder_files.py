"""Opening encoders, however they are given, and saving them. docs/run-folder.md has the format."""

import json
import os
from dataclasses import asdict
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import nn

from byheart.errors import InputError
from byheart.files import check_version, publish_json, publishing
from byheart.nets.backbones import build_backbone
from byheart.nets.encoder import Encoder, Intake, copied
from byheart.nets.loading import check_exists, loading, timm
from byheart.nets.taps import Mask

FORMAT_VERSION = 1
INDEX = "encoder.json"
WEIGHTS = "model.safetensors"


def open_encoder(given: Any) -> Encoder:
    """A float32 encoder in eval mode that is ours to change."""
    if isinstance(given, str | os.PathLike):
        with torch.random.fork_rng([]):
            return _by_name(os.path.expanduser(given)).float().eval()
    given = getattr(given, "_orig_mod", given)  # hooks do not reach inside a compiled module
    if not isinstance(given, nn.Module) or isinstance(given, torch.jit.ScriptModule):
        raise InputError(
            f"The encoder is a {type(given).__name__}. Pass a torch module that is not scripted, a timm or "
            "Hugging Face name, or a folder."
        )
    if isinstance(given, Encoder):
        return given.copy().float().eval()
    net, recipe = copied(given), {"library": "own", "class": type(given).__name__}
    if type(net).__module__.startswith("transformers.models.") and hasattr(net, "base_model"):
        net, recipe = net.base_model, {"library": "transformers"}
    return Encoder(net, type(given).__name__, Intake(), recipe).float().eval()


def load_encoder(path: str | os.PathLike[str], into: nn.Module | None = None) -> Encoder:
    """An encoder that byheart saved, as a module from images (N, C, H, W) in [0, 1] to embeddings.

    Its `net` is the network itself. For a class of your own, pass an instance as `into`; it is copied.
    """
    folder = Path(path).expanduser()
    if not (folder / INDEX).exists():
        raise InputError(f"{folder} has no {INDEX}. Give a folder inside a run's encoders/ folder.")
    with loading(str(folder)), torch.random.fork_rng([]):
        index = json.loads((folder / INDEX).read_bytes())
        check_version(index, FORMAT_VERSION, folder)
        recipe = index["recipe"]
        if recipe["library"] == "transformers":
            net = _transformers_net(str(folder))
        else:
            net = _build(recipe, into, folder).float()
            net.load_state_dict(safetensors.torch.load_file(folder / WEIGHTS))
        intake: Any = {key: tuple(each) if isinstance(each, list) else each for key, each in index["intake"].items()}
        encoder = Encoder(net, str(folder), Intake(**intake), recipe)
        for mask in index["masks"]:
            encoder.add_mask(Mask(**mask))
    return encoder.eval()


def save_encoder(encoder: Encoder, folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    (folder / INDEX).unlink(missing_ok=True)
    if encoder.recipe["library"] == "transformers":  # which then follows its own renaming of weights
        encoder.net.to(memory_format=torch.contiguous_format).save_pretrained(folder)
    else:
        save_tensors(encoder.net.state_dict(), folder / WEIGHTS)
    about = {"recipe": encoder.recipe, "intake": asdict(encoder.intake), "masks": list(map(asdict, encoder.masks))}
    publish_json(folder / INDEX, {"format": "byheart-encoder", "format_version": FORMAT_VERSION, **about})


def save_tensors(tensors: dict[str, torch.Tensor], path: Path) -> None:
    own = {name: each.detach().cpu().clone(memory_format=torch.contiguous_format) for name, each in tensors.items()}
    with publishing(path) as file:
        file.write(safetensors.torch.save(own))


def _build(recipe: dict[str, Any], into: nn.Module | None, folder: Path) -> nn.Module:
    if recipe["library"] == "byheart":
        return build_backbone(**recipe["options"])
    if recipe["library"] == "timm":
        return timm().create_model(recipe["architecture"], num_classes=0, **recipe["options"])
    if into is None:
        raise InputError(
            f"{folder} holds weights for your own class {recipe['class']}. In Python, load them with "
            f"byheart.load_encoder(path, into={recipe['class']}(...))."
        )
    return copied(into)


def _by_name(name: str) -> Encoder:
    if (Path(name) / INDEX).exists():
        return load_encoder(name)
    if Path(name).is_file():
        raise InputError(f"{name} is a file. The encoder comes first, as a name or a folder; in Python, a module.")
    check_exists(name)
    if (Path(name) / "encoders").is_dir():
        raise InputError(f"{name} holds several encoders. Name one of the folders in {Path(name) / 'encoders'}.")
    if Path(name).is_dir() and not (Path(name) / "config.json").exists():
        raise InputError(f"{name} has no config.json or {INDEX}. The encoder comes first, then the images.")
    if "/" not in name and not Path(name).exists():
        if not timm().is_model(name) or not (hub := timm().get_pretrained_cfg_value(name, "hf_hub_id")):
            raise InputError(f"{name} is no folder and no trained timm model. A hub name looks like owner/name.")
        name = hub
    with loading(name):
        config = json.loads(_file(name, "config.json").read_bytes())
        return _from_timm(name, config) if "pretrained_cfg" in config else _from_transformers(name)


def _file(name: str, file: str) -> Path:
    from huggingface_hub import hf_hub_download

    return Path(name) / file if Path(name).is_dir() else Path(hf_hub_download(name, file))


def _from_timm(name: str, config: dict[str, Any]) -> Encoder:
    _file(name, WEIGHTS).stat()  # without it, timm would turn to a pickle
    net = timm().create_model(f"{'local-dir' if Path(name).is_dir() else 'hf-hub'}:{name}", True, num_classes=0)
    facts = net.pretrained_cfg
    channels, *size = facts["input_size"]
    options = {"in_chans": channels, **config.get("model_args", {})}
    options |= {"img_size": size} if facts.get("fixed_input_size") else {}
    recipe = {"library": "timm", "architecture": config["architecture"], "options": options}
    return Encoder(net, name, Intake(tuple(size), channels, tuple(facts["mean"]), tuple(facts["std"])), recipe)


def _transformers_net(name: str) -> Any:
    import transformers

    config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
    loader: Any = transformers.AutoModel
    net, found = loader.from_pretrained(
        name,
        config=getattr(config, "vision_config", config),
        dtype=torch.float32,
        use_safetensors=True,
        trust_remote_code=False,
        output_loading_info=True,
    )
    if net.main_input_name != "pixel_values":
        raise InputError(f"{name} does not take images. Give a vision encoder.")
    if missing := sorted(key for key in found["missing_keys"] if not key.startswith("pooler.")):
        raise InputError(f"{name} lacks {len(missing)} weights, such as {missing[0]}. Save the whole model again.")
    if found["missing_keys"]:
        net.pooler = None  # a classifier's checkpoint has none, and the embedding does not use it
    return net


def _from_transformers(name: str) -> Encoder:
    net = _transformers_net(name)
    try:
        facts = json.loads(_file(name, "preprocessor_config.json").read_bytes())
    except FileNotFoundError:
        facts = {}
    size: Any = (facts.get("do_center_crop") and facts.get("crop_size")) or facts.get("size")
    size = size or getattr(net.config, "image_size", None)
    if isinstance(size, dict):
        size = size.get("shortest_edge") or (size["height"], size["width"])
    normalizes = facts.get("do_normalize", True) and "image_mean" in facts
    mean, std = (tuple(facts[key]) if normalizes else None for key in ("image_mean", "image_std"))
    size = (size, size) if isinstance(size, int) else size and tuple(size)
    intake = Intake(size, getattr(net.config, "num_channels", 3), mean, std)
    return Encoder(net, name, intake, {"library": "transformers"})
