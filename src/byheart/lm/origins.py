"""Where an audit's inputs came from, so that later commands find them again."""

from typing import Any

from byheart.data.inputs import Inputs
from byheart.data.paths import anchored
from byheart.nets.causal import CausalModel


def input_names(model: CausalModel, tokenizer: Any, inputs: Inputs) -> dict[str, Any]:
    """Where the inputs can be found again, from any working folder."""
    named = getattr(tokenizer, "name_or_path", None)
    origins = {
        "model": anchored(model.origin),
        "revision": model.revision,
        "adapter_base": anchored(model.adapter_base),
        "tokenizer": anchored(named),
        "corpus": inputs.files,
    }
    return {"model": model.name, "tokenizer": named, "origins": origins}
