"""Lists and objects that a table's cell holds as text: JSON, or as Python and NumPy print them. No code is run."""

import ast
import json
import re
from collections.abc import Mapping
from typing import Any

import numpy as np

from byheart.data.records import MAX_DEPTH, too_deep

_PRINTED = re.compile(
    r"""(?x)(?P<string>'(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+")
    |(?P<comma>(?<=[}\])])\s+(?=[{\[]|array\(|list\())  # NumPy prints an array without commas
    |(?P<none>\bnan\b)
    |,\s*dtype=[^)]*(?=\)) | \b(?:array|list|np\.\w+)(?=\()"""
)
_REPLACEMENTS = {"comma": ",", "none": "None", None: ""}


def parse_cell(value: Any, where: str) -> Any:
    """The list or object that `value` encodes, in plain Python types. Any other text stays as it is."""
    if isinstance(value, str) and value.lstrip().startswith(("[", "{")):
        try:
            value = _parsed(value.strip())
        except RecursionError:
            raise too_deep(where) from None
        except (ValueError, SyntaxError, TypeError, MemoryError):
            return value
    return to_builtin(value, where)


def _parsed(text: str) -> Any:
    try:
        return json.loads(text)
    except ValueError:
        return ast.literal_eval(_PRINTED.sub(lambda found: found["string"] or _REPLACEMENTS[found.lastgroup], text))


def to_builtin(value: Any, where: str, level: int = 0) -> Any:
    """`value` with lists in place of arrays and tuples. Nesting past the limit is refused."""
    if isinstance(value, str):
        return value
    if level > MAX_DEPTH:
        raise too_deep(where)
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if isinstance(value, Mapping):
        return {name: to_builtin(inner, where, level + 1) for name, inner in value.items()}
    if isinstance(value, list | tuple):
        return [to_builtin(inner, where, level + 1) for inner in value]
    return value
