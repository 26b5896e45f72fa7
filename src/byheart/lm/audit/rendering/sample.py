"""The few records that renderings are tried on, drawn in one pass over the start of a corpus."""

import heapq
import zlib
from collections.abc import Callable
from itertools import islice
from typing import Any, NamedTuple

import numpy as np

from byheart.data.chat.dialogues import Dialogue
from byheart.data.chat.messages import is_masked
from byheart.data.readers.inputs import Inputs
from byheart.data.records import FileText

RECORDS = 16

_MOST_READ, _MOST_FILES = 20_000, 256
_PLAIN_RECORDS = 64  # a file that begins with this many records that offer no choice is left
_LONG_CHARACTERS = 8000  # a longer record is drawn only for want of shorter ones
_TEXT_CHARACTERS = 400  # of a text file, around its first carriage return


class Drawn(NamedTuple):
    content: Any
    where: str


def draw_records(inputs: Inputs, tests: dict[str, Callable[[Any], bool]], count: int) -> dict[str, list[Drawn]]:
    """For each name, `count` different records that pass its test. A hash of its text decides if a record is drawn."""
    kept: dict[str, dict[tuple[bool, int], Drawn]] = {name: {} for name in tests}
    for file in (files := _spread(inputs)):
        plain = 0
        for number, line, content in islice(file, _MOST_READ // len(files)):
            passed = [name for name, test in tests.items() if test(content)] if _can_tell(content) else []
            plain = 0 if passed or isinstance(content, Dialogue) else plain + 1
            if plain >= _PLAIN_RECORDS:
                break
            if passed and isinstance(content, str | Dialogue):
                if isinstance(content, FileText):
                    start = max(0, content.find("\r") - _TEXT_CHARACTERS // 4)
                    content = FileText(content[start : start + _TEXT_CHARACTERS])
                text = content if isinstance(content, str) else content.text()
                key = len(text) > _LONG_CHARACTERS, zlib.crc32(text.encode())
                for name in passed:
                    kept[name].setdefault(key, Drawn(content, file.sources[number].at(line)))
                    if len(kept[name]) > 2 * count:
                        kept[name] = dict(heapq.nsmallest(count, kept[name].items()))
    return {name: [each[key] for key in sorted(each)[:count]] for name, each in kept.items()}


def _spread(inputs: Inputs) -> list[Inputs]:
    """Files from all over the corpus, each on its own."""
    if not inputs.files:
        return [inputs]
    numbers = np.linspace(0, len(inputs.files) - 1, _MOST_FILES).astype(int)
    return [inputs.only(number) for number in np.unique(numbers).tolist()]


def _can_tell(content: Any) -> bool:
    """Only text that was trained on says how it was rendered."""
    if not isinstance(content, Dialogue):
        return isinstance(content, str)
    answers = (each for each in content.messages[content.first_answer :] if each["role"] == "assistant")
    return any(not is_masked(each) and (each["content"].strip() or "tool_calls" in each) for each in answers)
