"""Where an audit's inputs came from, so that later commands find them again."""

import os
from pathlib import Path
from typing import Any

from huggingface_hub import try_to_load_from_cache
from huggingface_hub.errors import HFValidationError

from byheart.data.paths import anchored
from byheart.data.readers.inputs import Inputs
from byheart.models.causal import CausalModel


def input_names(model: CausalModel, tokenizer: Any, inputs: Inputs, base: CausalModel | None = None) -> dict[str, Any]:
    """Where the inputs can be found again, from any working folder. `base` is the model that serves as control."""
    named = getattr(tokenizer, "name_or_path", None)
    origins = {
        "model": anchored(model.origin),
        "revision": model.revision,
        "adapter_base": anchored(model.adapter_base),
        "tokenizer": anchored(named),
        "corpus": inputs.files,
        "base": anchored(base.origin) if base else None,
        "commits": {
            "model": model.commit,
            "adapter_base": model.base_commit,
            "base": base.commit if base else None,
            "tokenizer": model.revision_of(named) or _cached_commit(named),
        },
    }
    return {"model": model.name, "tokenizer": named, "origins": origins}


def _cached_commit(tokenizer: str | None) -> str | None:
    """The commit from which the tokenizer with this hub name was last loaded."""
    if not tokenizer or os.path.exists(tokenizer):
        return None
    try:
        files = [try_to_load_from_cache(tokenizer, each) for each in ("tokenizer_config.json", "tokenizer.json")]
    except HFValidationError:  # a live tokenizer can have any name
        return None
    return next((Path(each).parent.name for each in files if isinstance(each, str)), None)
