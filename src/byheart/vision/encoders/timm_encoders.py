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
from byheart.vision.encoders.encoder import Encoder, Intake
from byheart.vision.encoders.image_processors import model_file

_KEPT_SETTINGS = ("first_conv", "classifier", "fixed_input_size", "interpolation", "crop_pct", "crop_mode")


def from_timm(name: str, config: dict[str, Any]) -> Encoder:
    model_file(name, "model.safetensors").stat()  # without it, timm would turn to a pickle
    with _refusing_missing_weights(name):
        net = timm().create_model(f"{'local-dir' if Path(name).is_dir() else 'hf-hub'}:{name}", True, num_classes=0)
    intake = timm_intake(net)
    options = {"in_chans": intake.channels, **(config.get("model_args") or {})}
    options.pop("num_classes", None)
    if net.pretrained_cfg.get("fixed_input_size"):
        options["img_size"] = intake.size
    return Encoder(net, name, intake, {"library": "timm", "architecture": config["architecture"], "options": options})


def timm_intake(net: nn.Module) -> Intake:
    """The preprocessing that a timm model names. Any other module names none."""
    net = getattr(net, "timm_model", net)  # inside transformers' wrapper
    if not getattr(net, "pretrained_cfg", None):
        return Intake()
    facts = timm().data.resolve_input_data_config(net)
    channels, height, width = facts["input_size"]
    first = next((each.in_channels for each in net.modules() if isinstance(each, nn.Conv2d)), None)
    if first in (1, 3) and first != channels:  # its stem was replaced, so the settings describe another model
        return Intake()
    return Intake((height, width), channels, tuple(facts["mean"]), tuple(facts["std"]))


def build_timm(recipe: dict[str, Any]) -> nn.Module:
    return timm().create_model(recipe["architecture"], **{"num_classes": 0, **recipe["options"]})


def timm_recipe(encoder: Encoder) -> dict[str, Any] | None:
    """How timm builds a module that was passed live, if it is timm's and has not been altered since."""
    net = encoder.net
    if not getattr(net, "pretrained_cfg", None):
        return None
    probe = encoder.noise()
    try:
        options = json.loads(json.dumps(timm().models.get_model_args(net)))
        recipe = {"library": "timm", "architecture": net.pretrained_cfg["architecture"], "options": options}
        with torch.random.fork_rng([]), torch.no_grad():
            rebuilt = build_timm(recipe).to(probe.device).eval()
            rebuilt.load_state_dict(net.state_dict())
            torch.testing.assert_close(rebuilt(probe), net(probe), rtol=1e-3, atol=1e-4)
    except Exception:  # any difference means that timm cannot build it
        return None
    return recipe


def timm_config(encoder: Encoder, recipe: dict[str, Any]) -> dict[str, Any]:
    """The config.json with which timm opens the saved folder."""
    intake, own, classes = encoder.intake, encoder.net.pretrained_cfg, recipe["options"].get("num_classes", 0)
    facts = {key: own[key] for key in _KEPT_SETTINGS if key in own} | {"num_classes": classes}
    facts |= {"input_size": [intake.channels, *(intake.size or ())], "mean": intake.mean, "std": intake.std}
    return {
        "architecture": recipe["architecture"],
        "num_classes": classes,
        "model_args": recipe["options"],
        "pretrained_cfg": facts,
    }


@contextmanager
def _refusing_missing_weights(name: str) -> Iterator[None]:
    """timm loads loosely when it drops the classifier, and returns no keys, so listen to the modules that it builds."""
    missing: set[str] = set()
    with ExitStack() as hooks:

        def listen(parent: nn.Module, *_: Any) -> None:
            hooks.enter_context(
                parent.register_load_state_dict_post_hook(lambda _, keys: missing.update(keys.missing_keys))
            )

        hooks.enter_context(nn.modules.module.register_module_module_registration_hook(listen))
        try:
            yield
        finally:  # a strict load fails too, but the first line of its message names no weight
            if missing:
                raise InputError(
                    f"{name} lacks {len(missing)} weights, such as {min(missing)}. Save the whole model again, with "
                    "no prefix before the weights' names."
                )
