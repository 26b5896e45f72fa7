"""A rendered dialogue: its text, and the spans of the assistant's turns."""

import os
from dataclasses import dataclass, field
from typing import NamedTuple

from byheart.data.chat.dialogues import Dialogue, find_in_order, leaves, visible_text
from byheart.data.chat.messages import Message, function_of
from byheart.data.chat.variants import with_arguments
from byheart.data.marks import Span

_CALL_CHARACTERS = 4096


class Turn(NamedTuple):
    message: int
    opening: int  # the end of the header that all the assistant's turns share
    loss: Span  # what a loss on answers covers: all that follows the generation prompt, with the end of the turn
    answer: Span  # what the model must generate


class Branch(NamedTuple):
    """A turn as it is written when it is the last, to follow the first `fork` characters of the whole text."""

    fork: int
    text: str
    answer: Span


@dataclass
class Layout:
    text: str
    turns: list[Turn]
    has_bos: bool = False  # the tokenizer's BOS goes before it
    branches: list[Branch] = field(default_factory=list)
    drops_text: bool = False  # a message or a tool call is nowhere in it
    drops_tools: bool = False


def empty_turn(message: int) -> Turn:
    return Turn(message, 0, (0, 0), (0, 0))


def shared_start(first: str, second: str) -> str:
    return os.path.commonprefix([first, second])  # noqa: RUF071 (by character, as wanted)


def stored_layout(record: Dialogue, end_token: str) -> Layout:
    """The record's own `text`, which a trainer reads as any other: after a BOS, and before an end token."""
    text = record.stored.removesuffix(end_token) + end_token
    numbers = [number for number, each in enumerate(record.messages) if each["role"] in ("user", "assistant")]
    contents = [record.messages[number]["content"].strip() for number in numbers]
    pieces = [visible_text(record.messages[number]) for number in numbers]
    turns = []
    for number, content, span in zip(numbers, contents, find_in_order(text, pieces), strict=True):
        if record.messages[number]["role"] != "assistant":
            continue
        if span and not content:  # a call, as far as the last of its arguments that can be found
            span = span[0], _end_of_call(text, span[1], record.messages[number])
        elif span and text.endswith(content, 0, span[1]):  # with its reasoning
            span = span[1] - len(content), span[1]
        turns.append(Turn(number, span[0], span, span) if span else empty_turn(number))
    return Layout(text, turns, has_bos=True)


def _end_of_call(text: str, start: int, message: Message) -> int:
    arguments = list(leaves(function_of(with_arguments(message, "object")["tool_calls"][-1]).get("arguments")))
    spans = find_in_order(text[start : start + _CALL_CHARACTERS], arguments)
    return start + max((span[1] for span in spans if span), default=0)
