"""Locating each message in a rendered chat, by rendering it again with markers around each part."""

import re
from collections.abc import Callable
from functools import partial
from typing import Literal, NamedTuple

from byheart.data.chat.dialogues import find_in_order
from byheart.data.chat.layout import shared_start
from byheart.data.chat.messages import REASONING_FIELDS, Message, function_of, reasoning_of
from byheart.data.chat.template import TemplateFailedError
from byheart.data.chat.variants import with_function
from byheart.data.marks import Span

Kind = Literal["reasoning", "content", "call"]

_MARKER = re.compile(r"Byheart(Open|Close)(\d+)x")  # plain letters, which no template escapes
_THINK = re.compile(r"(\s*<think\w*>|)(.*)(</think\w*>)(.*)", re.S)


class Part(NamedTuple):
    kind: Kind
    span: Span | None  # without outer white space; None if the template leaves it out
    is_whole: bool


def rendered_parts(
    messages: dict[int, Message], render: Callable[[list[Message]], str]
) -> tuple[str, dict[int, list[Part]]]:
    """The text, and the parts of each message. Of a call, only the name is a part."""
    text, texts, owners = render(list(messages.values())), list[str](), list[tuple[int, Kind]]()

    def wrap(number: int, kind: Kind, piece: str) -> str:
        if not (core := piece.strip()):
            return piece
        texts.append(core)
        owners.append((number, kind))
        return piece.replace(core, f"ByheartOpen{len(texts) - 1}x{core}ByheartClose{len(texts) - 1}x", 1)

    try:
        marked = render([_marked(message, partial(wrap, number)) for number, message in messages.items()])
    except TemplateFailedError:
        marked = ""
    # A template may treat a marked message in another way, as when it looks at how the message begins.
    spans = _between_markers(marked, texts) if _MARKER.sub("", marked) == text else find_in_order(text, texts)
    parts: dict[int, list[Part]] = {number: [] for number in messages}
    for (number, kind), span, core in zip(owners, spans, texts, strict=True):
        parts[number].append(Part(kind, span, span is not None and span[1] - span[0] >= len(core)))
    return text, parts


def _marked(message: Message, wrap: Callable[[Kind, str], str]) -> Message:
    marked = dict(message)
    if reasoning_of(message):
        names = [name for name in REASONING_FIELDS if isinstance(message.get(name), str)]
        marked |= dict.fromkeys(names, wrap("reasoning", message[names[0]]))
    has_think = message["role"] == "assistant" and "</think" in message["content"]
    if has_think and (think := _THINK.match(message["content"])):
        marked["content"] = think[1] + wrap("reasoning", think[2]) + think[3] + wrap("content", think[4])
    else:
        marked["content"] = wrap("content", message["content"])
    if "tool_calls" in message:
        marked["tool_calls"] = [
            with_function(call, name=wrap("call", str(function_of(call).get("name") or "unnamed")))
            for call in message["tool_calls"]
        ]
    return marked


def _between_markers(marked: str, texts: list[str]) -> list[Span | None]:
    edges, removed = dict[tuple[str, int], int](), 0
    for found in _MARKER.finditer(marked):
        edges.setdefault((found[1], int(found[2])), found.start() - removed)
        removed += len(found[0])
    text, spans = _MARKER.sub("", marked), list[Span | None]()
    for number, core in enumerate(texts):
        start, end = edges.get(("Open", number)), edges.get(("Close", number))
        if start is None and end is not None:  # only its end is kept
            kept = shared_start(text[max(0, end - len(core)) : end][::-1], core[::-1])
            start = end - len(kept.rstrip())
        elif end is None and start is not None:
            end = start + len(shared_start(text[start : start + len(core)], core))
        spans.append(None if start is None or end is None else (start, end))
    return spans
