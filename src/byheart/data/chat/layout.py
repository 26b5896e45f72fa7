"""A rendered dialogue: its text, and the spans of the assistant's turns."""

import os
from dataclasses import dataclass, field
from typing import NamedTuple

from byheart.data.chat.dialogues import Dialogue, find_in_order, leaves, visible_text
from byheart.data.chat.messages import Message
from byheart.data.chat.variants import arguments_of
from byheart.data.marks import Span

_CALL_CHARACTERS = 4096


class Turn(NamedTuple):
    message: int
    opening: int = 0  # the end of the header that all the assistant's turns share
    loss: Span = (0, 0)  # what a loss on answers covers: from the generation prompt through the end of the turn
    answer: Span = (0, 0)  # what the model must generate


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


def shared_start(first: str, second: str) -> str:
    return os.path.commonprefix([first, second])  # noqa: RUF071 (by character, as wanted)


def stored_layout(record: Dialogue, end_token: str) -> Layout:
    """The record's own `text`, which a trainer reads as any other: after a BOS, and before an end token."""
    text = record.stored.removesuffix(end_token) + end_token
    spoken = {number: each for number, each in enumerate(record.messages) if each["role"] in ("user", "assistant")}
    spans, turns = find_in_order(text, list(map(visible_text, spoken.values()))), []
    for (number, message), span in zip(spoken.items(), spans, strict=True):
        if message["role"] != "assistant":
            continue
        content = message["content"].strip()
        if span and not content:  # a call, as far as the last of its arguments that can be found
            span = span[0], _end_of_call(text, span[1], message)
        elif span and text.endswith(content, 0, span[1]):  # with its reasoning
            span = span[1] - len(content), span[1]
        turns.append(Turn(number, span[0], span, span) if span else Turn(number))
    return Layout(text, turns, has_bos=True)


def _end_of_call(text: str, start: int, message: Message) -> int:
    arguments = list(leaves(arguments_of(message["tool_calls"][-1])))
    spans = find_in_order(text[start : start + _CALL_CHARACTERS], arguments)
    return start + max((span[1] for span in spans if span), default=0)
