"""Find out what a model knows by heart.

The names below are the whole public interface. They load on first use, so importing byheart is instant.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from byheart.api import audit, demo
    from byheart.data.corpus import Corpus
    from byheart.errors import InputError
    from byheart.lm.templates import detect_template
    from byheart.runs.run import Run

__all__ = ["Corpus", "InputError", "Run", "audit", "demo", "detect_template"]

_HOMES = {
    "Corpus": "data.corpus",
    "InputError": "errors",
    "Run": "runs.run",
    "audit": "api",
    "demo": "api",
    "detect_template": "lm.templates",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'byheart' has no attribute {name!r}")
    return getattr(importlib.import_module(f"byheart.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
