"""Reporting the fields whose text is neither tested nor used as a prompt, so that none is silently dropped."""

import re
from collections.abc import Container, Iterator, Mapping
from typing import Any

from byheart.data.chat.dialogues import leaves
from byheart.data.chat.messages import as_turns
from byheart.data.chat.shapes import ANSWER_FIELDS, ANSWERS_TO_TEXT, CHAT_FIELDS, REJECTED_FIELDS
from byheart.data.records import Source
from byheart.errors import field_name

_MAX_NAMES = 32
_MAX_ITEMS, _MAX_LEVELS = 64, 8
IDENTIFIER = re.compile(r"(?i)(^|[._ ])(id|idx|uuid|index|role|from|type)$|^column 1$|^unnamed: 0$")
_REASONING = re.compile(r"reasoning|rationale|think|thought|generation|(^|[_ ])cot$")
_NUMBER = re.compile(r"[-+]?\d{0,6}(\.\d*)?")
_MIN_REPEATED = 8  # characters; shorter text is in what was read by accident


def strings(value: Any, path: str = "", level: int = 0) -> Iterator[tuple[str, str]]:
    """Each string inside `value`, with its path."""
    if isinstance(value, str):
        yield path, value
    elif isinstance(value, Mapping) and level < _MAX_LEVELS:
        for name, inner in value.items():
            yield from strings(inner, f"{path}.{name}" if path else str(name), level + 1)
    elif isinstance(value, list) and level < _MAX_LEVELS:
        for inner in value[:_MAX_ITEMS]:
            yield from strings(inner, f"{path}[]", level + 1)


def report_unused(row: Mapping[Any, Any], used: Container[str], read: str, source: Source) -> None:
    """`used` has the names of the fields that were read, in lower case, and `read` is their text."""

    def is_unused(path: str, text: str) -> bool:
        if path.casefold() in used or (IDENTIFIER.search(path) and "@" not in text) or _NUMBER.fullmatch(text.strip()):
            return False
        return len(text) < _MIN_REPEATED or text.strip() not in read

    for name, value in row.items():
        if str(name).strip().casefold() in used or len(source.unused) >= _MAX_NAMES:
            continue
        shown = field_name(name).strip("'")  # never the keys inside it, which may be data
        if shown not in source.unused and any(is_unused(*each) for each in strings(value, str(name))):
            source.unused.append(shown)


class FallbackFields:
    """Fields that hold prose only where the field that is read is null, as in a table merged from two sources."""

    def __init__(self) -> None:
        self._instead, self._beside = set[Any](), set[Any]()

    def see(self, row: Mapping[Any, Any], *, is_empty: bool) -> None:
        for name, value in row.items():
            if isinstance(value, str) and value and not is_empty:
                self._beside.add(name)
            elif isinstance(value, str) and " " in value.strip():
                self._instead.add(name)

    def doubt(self, source: Source) -> None:
        for name in sorted(self._instead - self._beside, key=str):
            _doubt(name, source)


def doubt_unused(values: Mapping[str, Any], read: str, fields: list[str], source: Source) -> None:
    """Add a doubt for each of the unused `values` that the trainer may have read instead of `fields`.

    Trainers agree on `messages`, and on a `prompt` with its `completion`, so an extra answer beside those raises none.
    """
    is_standard = fields[0] in CHAT_FIELDS or fields == ["prompt", "completion"]
    answers = ANSWERS_TO_TEXT if fields == ["text"] else ANSWER_FIELDS
    for name, value in values.items():
        is_answer = not is_standard and (name in answers or (fields != ["text"] and _REASONING.search(name)))
        if name not in REJECTED_FIELDS and (turns := as_turns(value, source.name)):
            texts = [text for turn in turns for text in leaves(turn) if len(text) >= 2 * _MIN_REPEATED]
        elif isinstance(value, str) and (name == "text" or (is_answer and len(value) >= _MIN_REPEATED)):
            texts = [value]
        else:
            continue
        if any(text.strip() not in read for text in texts):
            _doubt(name, source)


def _doubt(name: Any, source: Source) -> None:
    source.doubt(
        f"Field {field_name(name)} holds text that may have been trained on and was not tested. "
        "Name the field that the trainer read with --field, or remove this one if it was not trained on."
    )
