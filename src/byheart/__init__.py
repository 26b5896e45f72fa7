"""Find out what a model knows by heart.

The names below are the whole public interface. They load on first use, so importing byheart is instant.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from byheart.api.demos import demo
    from byheart.api.lm import audit, compare, explain, export, forecast, replay, train_classifier
    from byheart.api.resmem import resmem_eval, resmem_study
    from byheart.api.vision import finetune, localize, prune, study, swap_layers, train_pair
    from byheart.data.corpus import Corpus
    from byheart.errors import InputError
    from byheart.lm.explain.code.classifier import code_probability
    from byheart.lm.repetition import detect_template
    from byheart.resmem.estimators import ResMemClassifier, ResMemRegressor
    from byheart.resmem.language import ResMemLM
    from byheart.resmem.memory import ResMem
    from byheart.resmem.module import ResMemModule
    from byheart.runs.run import Run
    from byheart.vision.encoders.store import load_encoder

    __version__: str

__all__ = [
    "Corpus",
    "InputError",
    "ResMem",
    "ResMemClassifier",
    "ResMemLM",
    "ResMemModule",
    "ResMemRegressor",
    "Run",
    "audit",
    "code_probability",
    "compare",
    "demo",
    "detect_template",
    "explain",
    "export",
    "finetune",
    "forecast",
    "load_encoder",
    "localize",
    "prune",
    "replay",
    "resmem_eval",
    "resmem_study",
    "study",
    "swap_layers",
    "train_classifier",
    "train_pair",
]

_HOMES = {
    "Corpus": "data.corpus",
    "InputError": "errors",
    "ResMem": "resmem.memory",
    "ResMemLM": "resmem.language",
    "ResMemModule": "resmem.module",
    **dict.fromkeys(["ResMemClassifier", "ResMemRegressor"], "resmem.estimators"),
    **dict.fromkeys(["resmem_eval", "resmem_study"], "api.resmem"),
    "Run": "runs.run",
    **dict.fromkeys(["audit", "compare", "explain", "export", "forecast", "replay", "train_classifier"], "api.lm"),
    "code_probability": "lm.explain.code.classifier",
    "demo": "api.demos",
    "detect_template": "lm.repetition",
    "load_encoder": "vision.encoders.store",
    **dict.fromkeys(["finetune", "localize", "prune", "study", "swap_layers", "train_pair"], "api.vision"),
}


def __getattr__(name: str) -> Any:
    if name == "__version__":
        return importlib.import_module("importlib.metadata").version("byheart")
    if name not in _HOMES:
        raise AttributeError(f"module 'byheart' has no attribute {name!r}")
    return getattr(importlib.import_module(f"byheart.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
