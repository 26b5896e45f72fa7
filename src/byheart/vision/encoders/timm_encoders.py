"""Models of timm as encoders."""

import json
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import nn

from byheart.errors import InputError
from byheart.models.loading.hub import timm
from byheart.vision.encoders.encoder import Encoder, Preprocessing
from byheart.vision.encoders.image_processors import model_file
from byheart.vision.encoders.layers import stem_channels

_KEPT_SETTINGS = ("first_conv", "classifier", "fixed_input_size", "interpolation", "crop_pct", "crop_mode")


def load(name: str, config: dict[str, Any]) -> Encoder:
    model_file(name, "model.safetensors").stat()  # without it, timm would turn to a pickle
    with _refusing_missing_weights(name):
        net = timm().create_model(f"{'local-dir' if Path(name).is_dir() else 'hf-hub'}:{name}", True, num_classes=0)
    preprocessing = preprocessing_of(net)
    options = {"in_chans": preprocessing.channels, **(config.get("model_args") or {})}
    options.pop("num_classes", None)
    if net.pretrained_cfg.get("fixed_input_size"):
        options["img_size"] = preprocessing.size
    spec = {"library": "timm", "architecture": config["architecture"], "options": options}
    return Encoder(net, name, preprocessing, spec)


def preprocessing_of(net: nn.Module) -> Preprocessing:
    """The preprocessing in a timm model's `pretrained_cfg`. Any other module has none."""
    net = getattr(net, "timm_model", net)  # inside transformers' wrapper
    if not getattr(net, "pretrained_cfg", None):
        return Preprocessing()
    config = timm().data.resolve_input_data_config(net)
    channels, height, width = config["input_size"]
    if stem_channels(net) not in (None, channels):  # its stem was replaced, so the settings describe another model
        return Preprocessing()
    return Preprocessing((height, width), channels, tuple(config["mean"]), tuple(config["std"]))


def build(spec: dict[str, Any]) -> nn.Module:
    return timm().create_model(spec["architecture"], **{"num_classes": 0, **spec["options"]})


def architecture_of(encoder: Encoder) -> dict[str, Any] | None:
    """How timm builds a module that was passed live, if it is timm's and has not been altered since."""
    net = encoder.net
    if not getattr(net, "pretrained_cfg", None):
        return None
    example = encoder.example_input()
    try:
        options = json.loads(json.dumps(timm().models.get_model_args(net)))
        spec = {"library": "timm", "architecture": net.pretrained_cfg["architecture"], "options": options}
        with torch.random.fork_rng([]), torch.no_grad():
            rebuilt = build(spec).to(example.device).eval()
            rebuilt.load_state_dict(net.state_dict())
            torch.testing.assert_close(rebuilt(example), net(example), rtol=1e-3, atol=1e-4)
    except Exception:  # any difference means that timm cannot build it
        return None
    return spec


def config_of(encoder: Encoder, spec: dict[str, Any]) -> dict[str, Any]:
    """The config.json with which timm opens the saved folder."""
    preprocessing, own, classes = encoder.intake, encoder.net.pretrained_cfg, spec["options"].get("num_classes", 0)
    config = {key: own[key] for key in _KEPT_SETTINGS if key in own} | {"num_classes": classes}
    config["input_size"] = [preprocessing.channels, *(preprocessing.size or ())]
    config |= {"mean": preprocessing.mean, "std": preprocessing.std}
    model = {"architecture": spec["architecture"], "num_classes": classes, "model_args": spec["options"]}
    return model | {"pretrained_cfg": config}


@contextmanager
def _refusing_missing_weights(name: str) -> Iterator[None]:
    """timm loads loosely when it drops the classifier, and returns no keys, so hook the modules that it builds."""
    missing: set[str] = set()
    with ExitStack() as hooks:

        def add_hook(parent: nn.Module, *_: Any) -> None:
            hook = parent.register_load_state_dict_post_hook(lambda _, keys: missing.update(keys.missing_keys))
            hooks.enter_context(hook)

        hooks.enter_context(nn.modules.module.register_module_module_registration_hook(add_hook))
        try:
            yield
        finally:  # a strict load fails too, but the first line of its message names no weight
            if missing:
                raise InputError(
                    f"{name} lacks {len(missing)} weights, such as {min(missing)}. Save the whole model again, with "
                    "no prefix before the weights' names."
                )
