"""From a record to its content: which field holds the text or the token ids, and whether they are sound."""

import re
from collections.abc import Iterator, Mapping
from itertools import chain, islice
from typing import Any

import numpy as np
from numpy.typing import NDArray

from byheart.data.dialogues import Dialogue, as_turns, dialogue, shape_of, trained_flags
from byheart.data.marks import Marked, runs_of
from byheart.data.records import MAX_RECORD_CHARACTERS, Record, Source, too_large
from byheart.errors import InputError, field_name

Content = str | NDArray[np.int64] | Dialogue | Marked

USUAL_FIELDS = ["input_ids", "text"]

_ANSWER_FIELDS = {"answer", "completion", "output", "reply", "response"}
_SAMPLE_RECORDS = 64
_MOST_NOTES = 5
_SURROGATE = re.compile("[\ud800-\udfff]")
_LABEL = re.compile(r"[!-~]{0,128}|[\d\s\W]{0,40}")  # an id, a tag, an address, a number or a date
_WRITTEN_IDS = re.compile(r"[\[(]?[-\d\s,]*[\])]?", re.ASCII)
_ABSENT = object()


def contents(records: Iterator[Record], source: Source, field: str | None) -> Iterator[tuple[int, Content]]:
    """The line and content of each record. Null and missing content is the empty string."""
    sample = list(islice(records, 1))
    if sample and isinstance(sample[0].value, Mapping | None):
        sample += islice(records, _SAMPLE_RECORDS - 1)
    rows = [record.value for record in sample if isinstance(record.value, Mapping)]
    if rows:
        source.field = _check_field(rows, field, source) if field else _choose_field(rows, source)
    tried = [field] if field else list(dict.fromkeys(["input_ids", source.field or "text", "text"]))
    for line, value in chain(sample, records):
        where = source.at(line)
        if isinstance(value, Mapping) and (shape := _dialogue_fields(value, field)):
            content: Content = dialogue({field: _lookup(value, field)} | dict(value) if field else value, shape, where)
            if len(content) > MAX_RECORD_CHARACTERS:
                raise too_large(where)
            yield line, content
        elif not field and (turns := as_turns(value) if isinstance(value, list) else None):
            yield line, dialogue({"messages": turns}, ("messages",), where)
        elif isinstance(value, Mapping):
            content = _from_fields(value, tried, source, where)
            if not field and (not len(content) or source.field not in USUAL_FIELDS):
                _note_other_text(value, tried, source)
            yield line, content
        else:
            yield line, _content(value, where, "the record")


def _dialogue_fields(row: Mapping[Any, Any], field: str | None) -> tuple[str, ...] | None:
    if field:
        return (field,) if as_turns(_lookup(row, field)) else None
    return shape_of(row)


def _note_other_text(row: Mapping[Any, Any], tried: list[str], source: Source) -> None:
    """Where the field was our guess, the reader must hear of text that it leaves untested."""
    for name, text in _strings(row):
        if (
            len(source.notes) < _MOST_NOTES
            and _is_text(name, text)
            and not any(same_name(name, each) for each in tried)
        ):
            source.note(f"some records have text in field {field_name(name)}, which was not tested (see --field)")


def _is_text(name: str, text: str) -> bool:
    """An answer may be one word or a number, which in any other field is taken for a label."""
    return not _LABEL.fullmatch(text) or (bool(text) and name.strip().casefold() in _ANSWER_FIELDS)


def same_name(a: Any, b: str) -> bool:
    return isinstance(a, str) and a.strip().casefold() == b.strip().casefold()


def _lookup(row: Any, field: str) -> Any:
    """The value of a field, whatever its case, or of a dotted path to a nested one."""
    if not isinstance(row, Mapping):
        return _ABSENT if row is not None else None
    if field in row:
        return row[field]
    for name in row:
        if same_name(name, field):
            return row[name]
    outer, dot, inner = field.partition(".")
    return _lookup(_lookup(row, outer), inner) if dot else _ABSENT


def _check_field(rows: list[Mapping[Any, Any]], field: str, source: Source) -> str:
    if all(_lookup(row, field) is _ABSENT for row in rows):
        raise InputError(
            f"{source.name} has no field {field!r}. Its fields are {_listed(_names(rows))}. "
            "Pass one of them as --field."
        )
    return field


def _choose_field(rows: list[Mapping[Any, Any]], source: Source) -> str:
    if shape := next(filter(None, map(shape_of, rows)), None):
        return " and ".join(shape)
    present = [name for name in USUAL_FIELDS if any(_lookup(row, name) is not _ABSENT for row in rows)]
    if present:
        filled = [name for name in present if any(not _is_blank(_lookup(row, name)) for row in rows)]
        return (filled or present)[0]
    strings = [(name, text) for row in rows for name, text in _strings(row)]
    prose = list(dict.fromkeys(name for name, text in strings if _is_text(name, text)))
    candidates = prose or list(dict.fromkeys(name for name, _ in strings))
    if len(candidates) == 1 and "[]" not in candidates[0]:
        return candidates[0]
    if any("[]" in name for name in candidates):
        raise InputError(
            f"{source.name} keeps text inside lists ({_listed(candidates)}). Name a list of messages with --field, "
            "or write one record a document, with the text that the model was trained on under 'text'."
        )
    if not candidates:
        raise InputError(
            f"{source.name} has no text in its fields ({_listed(_names(rows))}). "
            "If one of them holds token ids, pass it as --field."
        )
    raise InputError(
        f"{source.name} has more than one field that could be the text: {_listed(candidates)}. Choose one with "
        "--field, "
        "or name a question and its answer prompt and completion."
    )


def _strings(value: Any, path: str = "", depth: int = 0) -> Iterator[tuple[str, str]]:
    """Each string inside `value`, with its path."""
    if isinstance(value, str):
        yield path, value
    elif isinstance(value, Mapping) and depth < 8:
        for name, inner in value.items():
            yield from _strings(inner, f"{path}.{name}" if path else str(name), depth + 1)
    elif isinstance(value, list) and depth < 8:
        for inner in value[:_SAMPLE_RECORDS]:
            yield from _strings(inner, f"{path}[]", depth + 1)


def _from_fields(row: Mapping[Any, Any], tried: list[str], source: Source, where: str) -> Content:
    values = {name: _lookup(row, name) for name in tried}
    for name, value in values.items():
        if not _is_blank(value):
            is_ids = same_name(name, "input_ids")
            content = _content(_parse_ids(value, where) if is_ids else value, where, f"field {field_name(name)}")
            return content if isinstance(content, str) else _masked(content, row, source, where)
    if len(tried) > 1 and all(value is _ABSENT for value in values.values()):
        # Counting this record as empty would leave its text untested, on the strength of our own guess.
        others = list(dict.fromkeys(name for name, text in _strings(row) if _is_text(name, text)))
        if others:
            raise InputError(
                f"{where}: the record has no field {field_name(source.field or 'text')}, but has text in "
                f"{_listed(others)}. Give all records one shape, or name the field to test with --field."
            )
    return ""


def _is_blank(value: Any) -> bool:
    if isinstance(value, float):
        return value != value  # pandas writes a missing value as NaN
    return value is None or value is _ABSENT or (isinstance(value, str | list) and not value)


def _content(value: Any, where: str, what: str) -> str | NDArray[np.int64]:
    if _is_blank(value):
        return ""
    if isinstance(value, str):
        if len(value) > MAX_RECORD_CHARACTERS:
            raise too_large(where)
        if not value.isascii() and _SURROGATE.search(value):
            raise InputError(f"{where}: the text holds half of a Unicode surrogate pair. Repair or remove it.")
        return value
    ids = token_ids(value)
    if ids is None:
        raise InputError(
            f"{where}: {what} holds {_kind(value)}, not text or a list of token ids. "
            "Fix the record, or choose another field with --field."
        )
    if len(ids) > MAX_RECORD_CHARACTERS:
        raise too_large(where)
    return ids


def token_ids(value: Any) -> NDArray[np.int64] | None:
    """`value` as a flat array of integers, or None if it is anything else."""
    try:
        ids = np.asarray(value)
    except (ValueError, TypeError):
        return None
    return ids.astype(np.int64) if ids.ndim == 1 and (ids.dtype.kind in "iu" or not ids.size) else None


def _parse_ids(value: Any, where: str) -> Any:
    """A table's cell holds a list as text: "[1, 2]" or "[1 2]"."""
    if not isinstance(value, str):
        return value
    if not _WRITTEN_IDS.fullmatch(value.strip()):
        raise InputError(f"{where}: input_ids holds text, not token ids. Write them as [1, 2, 3].")
    return [int(number) for number in re.findall(r"-?\d{1,30}", value)]


def _masked(ids: NDArray[np.int64], row: Mapping[Any, Any], source: Source, where: str) -> Content:
    """Padding was never trained on, and a run of it would pass for memorized text."""
    trained = trained_flags(row, len(ids), lambda value: _parse_ids(value, where), where)
    if not _is_blank(mask := _lookup(row, "attention_mask")):
        kept = np.asarray(_parse_ids(mask, where), dtype=object) != 0
        if kept.shape != ids.shape:
            raise InputError(f"{where}: attention_mask and input_ids differ in length. Fix or remove the mask.")
        if not kept.all():
            source.note("padding marked by attention_mask was left out")
        ids, trained = ids[kept], trained[kept]
    if trained.all():
        return ids
    # Some trainers mask only the first token, which has nothing before it. That makes no prompt.
    return Marked(ids, runs_of(~trained), [run for run in runs_of(trained) if run[0] > 1])


def _kind(value: Any) -> str:
    if isinstance(value, list):
        return "a list of other things than whole numbers"
    return "a number" if isinstance(value, int | float) else f"a value of type {type(value).__name__}"


def _names(rows: list[Mapping[Any, Any]]) -> list[str]:
    return list(dict.fromkeys(str(name) for row in rows for name in row))


def _listed(names: list[str]) -> str:
    shown = ", ".join(field_name(name) for name in names[:12])
    return f"{shown} and {len(names) - 12} more" if len(names) > 12 else shown or "none"
