"""The common form of every record that has answers, whatever shape it was saved in."""

import json
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from byheart.data.chat.messages import Message, function_of
from byheart.data.marks import Span

# A whole chat; a prompt and a completion made of messages, or of plain strings; an instruction; labelled pieces.
Shape = Literal["chat", "completion", "strings", "alpaca", "segments"]

_NEAR_CHARACTERS = 4096  # how far past the message before it a short message is looked for as a word of its own


@dataclass(frozen=True)
class Dialogue:
    messages: list[Message]
    shape: Shape
    first_answer: int = 0  # earlier messages are all prompt
    tools: Any = None
    alpaca: tuple[str, str] = ("", "")  # the instruction and the input
    options: dict[str, Any] = field(default_factory=dict)  # variables for the template
    stored: str = ""  # the text that a trainer made of it, where the record has that too
    is_text: bool = False  # its prompt is a document in its own right
    roles: tuple[str, ...] = ()  # as the record spells them
    has_system_field: bool = False  # the first message came from a field of its own, which some trainers ignore

    def __len__(self) -> int:
        values = [value for each in self.messages for name, value in each.items() if name != "role"]
        return sum(map(len, leaves(values))) + len(self.stored)

    def text(self) -> str:
        """All that a template could show of it, a line for each piece. A plain completion follows its prompt."""
        if self.stored:
            return self.stored
        contents = [each["content"] for each in self.messages]
        others = [value for each in self.messages for name, value in each.items() if name not in ("role", "content")]
        if self.shape == "segments":
            contents = ["".join(contents)]
        elif self.shape == "strings":
            contents[-2:] = ["".join(contents[-2:])]
        return "\n".join([*contents, *leaves([others, self.tools, self.options])])

    def tobytes(self) -> bytes:
        """For fingerprints, which are stored: a field that most records lack counts only where it is set."""
        always = {name: getattr(self, name) for name in ("messages", "shape", "first_answer", "tools", "alpaca")}
        rare = {name: value for name in ("options", "stored", "is_text") if (value := getattr(self, name))}
        return json.dumps(always | rare, default=str).encode()


def leaves(value: Any) -> Iterator[str]:
    waiting = [value]
    while waiting:
        if isinstance(value := waiting.pop(), Mapping | list):
            waiting += list(value.values() if isinstance(value, Mapping) else value)[::-1]
        elif value is not None:
            yield str(value)


def visible_text(message: Message) -> str:
    """What any rendering shows of a message: its text without reasoning, or else the name of its first call."""
    call: dict[str, Any] = next(iter(message.get("tool_calls", [])), {})
    return message["content"].rpartition("</think>")[2].strip() or str(function_of(call).get("name", ""))


def find_in_order(text: str, pieces: list[str]) -> list[Span | None]:
    """The span of each piece in `text`, after the one before it and without its outer white space."""
    spans: list[Span | None] = []
    at = 0
    for piece in map(str.strip, pieces):
        start = text.find(piece, at) if piece else -1
        if start >= 0 and len(piece) < 16:  # "No" is also in "Note", and "a" in "assistant"
            alone = re.compile(rf"(?<![^\W_]){re.escape(piece)}(?![^\W_])").search(text, at, at + _NEAR_CHARACTERS)
            start = alone.start() if alone else start
        spans.append((start, start + len(piece)) if start >= 0 else None)
        if start >= 0:
            at = start + len(piece)
    return spans
