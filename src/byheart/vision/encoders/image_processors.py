"""What a transformers image processor does to pixels, measured by passing solid colours through it."""

import json
from pathlib import Path
from typing import Any

import huggingface_hub
import numpy as np
from huggingface_hub.errors import LocalEntryNotFoundError, RemoteEntryNotFoundError
from numpy.typing import NDArray

from byheart.errors import InputError, first_line
from byheart.vision.encoders.encoder import Preprocessing

PROCESSOR = "preprocessor_config.json"
_NESTING_PROCESSOR = "processor_config.json"
_TEST_SIDE = 64
_TOLERANCE = 1e-4
_ADVICE = "Load the model in Python, and pass it with its size, mean and std."


def model_file(name: str, file: str) -> Path:
    """A file of the model in the folder or the hub repository `name`."""
    return Path(name) / file if Path(name).is_dir() else Path(huggingface_hub.hf_hub_download(name, file))


def processor_preprocessing(name: str, config: Any) -> tuple[Preprocessing, list[int] | None]:
    """The preprocessing of the model `name`, and the order in which it takes the channels if that is not RGB."""
    channels, own_size = getattr(config, "num_channels", 3), _as_size(getattr(config, "image_size", None))
    found = _processor_settings(name)
    if found is None:
        return Preprocessing(own_size, channels), None
    folder, declared = found
    # Black, each channel alone, and a mixed colour that checks what those predict.
    colours = np.vstack([np.zeros(channels), 255 * np.eye(channels), np.linspace(50, 200, channels)]).astype(np.uint8)
    try:
        from transformers import AutoImageProcessor

        processor = AutoImageProcessor.from_pretrained(folder, trust_remote_code=False)
        images = [np.tile(colour, (_TEST_SIDE, _TEST_SIDE, 1)) for colour in colours]
        outputs = processor(images, input_data_format="channels_last", return_tensors="pt")["pixel_values"].numpy()
    except Exception as error:  # each processor has errors of its own
        raise InputError(f"The image processor of {name} cannot be run ({first_line(error)}). {_ADVICE}") from error
    if outputs.ndim != 4 or outputs.shape[1] != channels:
        raise InputError(f"The image processor of {name} gives no image of {channels} channels. {_ADVICE}")
    height, width = outputs.shape[2:]
    order, mean, std = _solve(colours / 255, outputs[:, :, height // 2, width // 2].astype(float), name)
    crop = declared.get("crop_size") if getattr(processor, "do_center_crop", False) else None
    resized = None if (height, width) == (_TEST_SIDE, _TEST_SIDE) else (height, width)
    size = _as_size(crop) or _as_size(declared.get("size")) or own_size or resized
    return Preprocessing(size, channels, *_exact(processor, mean, std)), None if order == sorted(order) else order


def processor_config(preprocessing: Preprocessing, channel_order: list[int] | None) -> dict[str, Any] | None:
    """The settings of a processor that prepares images as `preprocessing` does, if transformers has one."""
    if preprocessing.size is None:
        return None
    size = dict(zip(["height", "width"], preprocessing.size, strict=True))
    mean, std, channels = preprocessing.mean, preprocessing.std, preprocessing.channels or 3
    if channel_order is None:
        config = {"image_processor_type": "ViTImageProcessor", "size": size, "do_normalize": mean is not None}
        if mean is not None and std is not None:
            config["image_mean"], config["image_std"] = (np.broadcast_to(x, channels).tolist() for x in (mean, std))
        return config
    if channel_order == [2, 1, 0] and mean is None:
        return {"image_processor_type": "MobileViTImageProcessor", "size": size, "crop_size": size}
    return None


def _processor_settings(name: str) -> tuple[Path, dict[str, Any]] | None:
    """The processor's folder and settings. None if the model is known to have no processor."""
    unfetched = None
    for file in (_NESTING_PROCESSOR, PROCESSOR):
        try:
            path = model_file(name, file)
        except RemoteEntryNotFoundError:
            continue
        except LocalEntryNotFoundError:
            if huggingface_hub.try_to_load_from_cache(name, file) is None:  # the cache also records absent files
                unfetched = file
            continue
        if path.exists():
            settings = json.loads(path.read_bytes())
            if file == PROCESSOR or "image_processor" in settings:
                return path.parent, settings if file == PROCESSOR else settings["image_processor"]
    if unfetched:
        raise InputError(
            f"The {unfetched} of {name} could not be fetched, so its normalization is unknown. Repeat the command "
            "with the hub in reach, or give a folder that holds the whole model."
        )
    return None


def _solve(colours: NDArray[Any], outputs: NDArray[Any], name: str) -> tuple[list[int], NDArray[Any], NDArray[Any]]:
    """The order, mean and deviation for which `outputs` are ((colours - mean) / std)[:, order]."""
    black, gains = outputs[0], outputs[1:-1] - outputs[0]
    order = np.abs(gains).argmax(0)
    scale = gains[order, np.arange(len(order))]
    fits = np.allclose(colours[:, order] * scale + black, outputs, rtol=0, atol=_TOLERANCE * np.abs(outputs).max())
    if not (fits and scale.all() and len(set(order)) == len(order)):
        raise InputError(f"The image processor of {name} does more than scale and reorder channels. {_ADVICE}")
    back = np.argsort(order)
    return order.tolist(), (-black / scale)[back], (1 / scale)[back]


def _exact(processor: Any, mean: NDArray[Any], std: NDArray[Any]) -> tuple[Any, ...]:
    """The measured values as the processor states them where they agree, so that no rounding enters a fingerprint."""

    def agree(*values: Any) -> bool:
        return all(np.allclose(a, b, rtol=0, atol=1e-5) for a, b in zip(values, (mean, std), strict=True))

    stated: Any = [getattr(processor, key, None) for key in ("image_mean", "image_std")]
    if getattr(processor, "do_normalize", False) and None not in stated and agree(*stated):
        return tuple(tuple(each) if np.ndim(each) else (each,) * len(mean) for each in stated)
    if agree(0, 1):
        return None, None
    return tuple(float(f"{each:.6g}") for each in mean), tuple(float(f"{each:.6g}") for each in std)


def _as_size(size: Any) -> tuple[int, int] | None:
    if isinstance(size, dict):
        size = size.get("shortest_edge") or (size.get("height") and (size["height"], size["width"]))
    if isinstance(size, int):
        return size, size
    return (size[0], size[1]) if size else None
