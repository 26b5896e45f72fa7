"""Choosing the back end that runs an audit's model."""

from typing import Any

from byheart.data.tokenizer import load_tokenizer
from byheart.errors import InputError
from byheart.lm.settings import AuditSettings
from byheart.models.language_model import LanguageModel, Models
from byheart.runs.executors import DeviceName


def open_models(
    model: Any, base: Any, tokenizer: Any, settings: AuditSettings, device: DeviceName, needs_tokenizer: bool
) -> Models:
    """The first three are as the user gave them. A back end is imported only once it is chosen."""
    if isinstance(model, LanguageModel):
        if base == "auto":
            raise InputError(f"{model.info.name} is no adapter, so its base is unknown. Pass the model as base.")
        base = None if base == "none" else base
        origins = dict.fromkeys(["model", "revision", "adapter_base", "tokenizer", "base"])
        commits = dict.fromkeys(["model", "adapter_base", "base", "tokenizer"])
        return Models(
            model, base, None if tokenizer is None else load_tokenizer(tokenizer), origins | {"commits": commits}
        )
    from byheart.lm.backends.huggingface_loading import open_huggingface

    return open_huggingface(model, base, tokenizer, settings, device, needs_tokenizer)
