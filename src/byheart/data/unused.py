"""Naming the text of a record that is neither tested nor used as a prompt, so that none is dropped in silence."""

import re
from collections.abc import Callable, Container, Iterator, Mapping
from typing import Any

from byheart.data.chat.messages import as_turns
from byheart.data.chat.shapes import REJECTED_FIELDS
from byheart.data.dialogues import leaves
from byheart.data.records import Source
from byheart.errors import field_name

_MOST_NAMES = 32
_MOST_ITEMS, _MOST_LEVELS = 64, 8
_IDENTIFIER = re.compile(r"(?i)(^|[._ ])(id|idx|uuid|index|role|from|type)$|^column 1$|^unnamed: 0$")
_NUMBER = re.compile(r"[-+]?\d{0,6}(\.\d*)?")
_LEAST_REPEATED = 8  # characters; shorter text is in what was read by accident


def strings(value: Any, path: str = "", level: int = 0) -> Iterator[tuple[str, str]]:
    """Each string inside `value`, with its path."""
    if isinstance(value, str):
        yield path, value
    elif isinstance(value, Mapping) and level < _MOST_LEVELS:
        for name, inner in value.items():
            yield from strings(inner, f"{path}.{name}" if path else str(name), level + 1)
    elif isinstance(value, list) and level < _MOST_LEVELS:
        for inner in value[:_MOST_ITEMS]:
            yield from strings(inner, f"{path}[]", level + 1)


def name_unused(row: Mapping[Any, Any], used: Container[str], read: Callable[[], str], source: Source) -> None:
    """`used` has the names of the fields that were read, in lower case, and `read` gives their text."""
    for name, value in row.items():
        if str(name).strip().casefold() in used:
            continue
        for path, text in strings(value, str(name)):
            if len(source.unused) >= _MOST_NAMES:
                return
            shown = field_name(path.partition("[]")[0]).strip("'")
            if shown in source.unused or path.casefold() in used or _IDENTIFIER.search(path):
                continue
            if not _NUMBER.fullmatch(text.strip()) and (len(text) < _LEAST_REPEATED or text.strip() not in read()):
                source.unused.append(shown)


def doubt_unused(values: Mapping[str, Any], read: Callable[[], str], source: Source, where: str) -> None:
    """Among the unused `values`, a `text` or a chat may be what the trainer took, where we guessed otherwise."""
    for name, value in values.items():
        turns = None if name in REJECTED_FIELDS else as_turns(value, where)
        if turns:
            texts = [text for turn in turns for text in leaves(turn) if len(text) >= 2 * _LEAST_REPEATED]
        elif name == "text" and isinstance(value, str):
            texts = [value]
        else:
            continue
        doubt = (
            f"Field {field_name(name)} holds text that may have been trained on and was not tested. "
            "Name the field that the trainer read with --field."
        )
        if doubt not in source.doubts and any(text.strip() not in read() for text in texts):
            source.doubts.append(doubt)
