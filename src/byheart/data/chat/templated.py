"""Laying a dialogue out by a Jinja chat template. The whole chat is rendered a fixed number of times."""

import re
from contextlib import suppress
from dataclasses import replace
from typing import Any, get_args

from byheart.data.chat.dialogues import Dialogue, leaves
from byheart.data.chat.layout import Branch, Layout, Turn, shared_start
from byheart.data.chat.messages import Message, function_of
from byheart.data.chat.parts import rendered_parts
from byheart.data.chat.settings import Arguments, Rendering
from byheart.data.chat.template import ChatTemplate, Markers, TemplateFailedError
from byheart.data.chat.variants import ANY_EMPTY_THINK, KEPT_TAG, numbered_messages, prepared_answer
from byheart.data.marks import Span

_END_TOKEN = re.compile(r"<[^<>\s]+>\s*")
_LAST_TOKEN = re.compile(r"<\|[^<>\s]+\|>\s*$")
_WORD = re.compile(r"[A-Za-z]{3,}")
_PLACEHOLDER = {"role": "user", "content": "Go on."}


def template_layout(template: ChatTemplate, record: Dialogue, rendering: Rendering) -> Layout:
    """Tool calls take the first form that the template accepts and shows."""
    renderings = [rendering]
    if any("tool_calls" in each for each in record.messages) and rendering.calls in ("auto", "template"):
        renderings += [replace(rendering, arguments=to) for to in get_args(Arguments) if to != rendering.arguments]
        if rendering.calls == "auto":
            renderings.append(replace(rendering, calls="tags"))
    attempts, failures = [], []
    for each in renderings:
        try:
            attempts.append(attempt := _Attempt(template, record, each))
        except TemplateFailedError as failure:
            failures.append(failure)
            continue
        if not attempt.hides_calls:
            return attempt.layout()
    if not attempts:
        raise failures[0]
    return attempts[0].layout()


class _Attempt:
    def __init__(self, template: ChatTemplate, record: Dialogue, rendering: Rendering) -> None:
        self._template, self._record, self._rendering = template, record, rendering
        self._options: dict[str, Any] = {"tools": record.tools if rendering.tools else None} | record.options
        self._markers = template.markers(record.options)
        self._answers = {number for number, each in enumerate(record.messages) if each["role"] == "assistant"}
        self._messages = {
            number: prepared_answer(message, rendering) if number in self._answers else message
            for number, message in numbered_messages(record, rendering).items()
        }
        self.text, self._parts = rendered_parts(self._messages, self._render)
        self.turns = self._turns()
        self.hides_calls = any(map(self._hides_call, self.turns))

    def layout(self) -> Layout:
        hidden = {number for number, parts in self._parts.items() if not all(part.is_whole for part in parts)}
        branches = [self._branch(turn) for turn in self.turns if turn.message in hidden and turn.opening]
        unbranched = hidden - {turn.message for turn in self.turns if turn.opening}
        dropped = (part.kind == "content" and part.span is None for at in unbranched for part in self._parts[at])
        return Layout(
            self.text,
            self.turns,
            branches=[each for each in branches if each],
            drops_text=self.hides_calls or any(dropped) or not all(branches),
            drops_tools=bool(self._record.tools) and not (self._rendering.tools and "tools" in self._template.source),
        )

    def _render(self, messages: list[Message]) -> str:
        text = self._template(messages, self._options)
        if self._rendering.think == "template":
            return text
        return ANY_EMPTY_THINK.sub("", text).replace(KEPT_TAG, "think>")

    def _turns(self) -> list[Turn]:
        turns, at = [], 0
        for number, parts in self._parts.items():
            spans = [part.span for part in parts if part.span]
            if number in self._answers:
                turns.append(self._turn(number, spans, at) if spans else self._hidden_turn(number, at))
                at = max(at, turns[-1].loss[1])
            elif spans:
                at = max(at, *(end for _, end in spans))
        return turns

    def _hidden_turn(self, number: int, after: int) -> Turn:
        """A turn that the template leaves out entirely. It may still have a branch."""
        header = self._markers.header
        found = self.text.find(header, after) if header and self._parts[number] else -1
        return Turn(number, found + len(header) if found >= 0 else 0)

    def _turn(self, number: int, spans: list[Span], after: int) -> Turn:
        text, markers, content = self.text, self._markers, self._messages[number]["content"]
        shown = {part.kind for part in self._parts[number] if part.span}
        start, end = min(first for first, _ in spans), max(last for _, last in spans)
        found = text.rfind(markers.header, min(after, start), start) if markers.header else -1
        opening = prompt_end = found + len(markers.header) if found >= 0 else start
        if text.startswith(markers.prefill, opening, start + 1):
            prompt_end = min(opening + len(markers.prefill), start)
        if shown != {"content"}:
            start = prompt_end
        elif text.endswith(space := content[: len(content) - len(content.lstrip())], prompt_end, start):
            start -= len(space)
        if "call" in shown:
            expected = self._after_calls(number)
            end += len(shared_start(text[end : end + len(expected)], expected))
        elif text.startswith(space := content[len(content.rstrip()) :], end):
            end += len(space)
        loss_end = len(text) if number == len(self._record.messages) - 1 else _turn_end(text, end, markers)
        return Turn(number, opening, (prompt_end, loss_end), (start, end))

    def _after_calls(self, number: int) -> str:
        """What follows the last name of a call, up to the end of the turn: seen where that turn is the last."""
        with suppress(TemplateFailedError):
            text, parts = rendered_parts({-1: _PLACEHOLDER, number: self._messages[number]}, self._render)
            rest = text[max((part.span[1] for part in parts[number] if part.span), default=len(text)) :]
            last_end = self._markers.last_end
            return rest.removesuffix(last_end) if rest.endswith(last_end) else _LAST_TOKEN.sub("", rest)
        return ""

    def _hides_call(self, turn: Turn) -> bool:
        """A template may skip a call, or arguments in a form that it does not expect."""
        if any(part.kind == "call" and part.span is None for part in self._parts[turn.message]):
            return True
        written = self.text[slice(*turn.answer)]
        for call in self._messages[turn.message].get("tool_calls", []):
            texts = leaves(function_of(call).get("arguments"))
            words = [word for text in texts for word in _WORD.findall(re.sub(r"\\(u....|.)", " ", text))]
            if words and not any(word in written for word in words):
                return True
        return False

    def _branch(self, turn: Turn) -> Branch | None:
        """The turn rendered as the last one, or with a think block if the template drops its reasoning even there."""
        alone = Dialogue([_PLACEHOLDER, self._record.messages[turn.message]], "chat", options=self._record.options)
        for rendering in (self._rendering, replace(self._rendering, think="written", calls="tags")):
            with suppress(TemplateFailedError):
                last = _Attempt(self._template, alone, rendering)
                if all(part.is_whole for part in last._parts[1]):
                    _, opening, (_, end), answer = last.turns[0]
                    return Branch(turn.opening, last.text[opening:end], (answer[0] - opening, answer[1] - opening))
        return None


def _turn_end(text: str, at: int, markers: Markers) -> int:
    if text.startswith(markers.end, at):
        return at + len(markers.end)
    token = _END_TOKEN.match(text, at)  # a call may end in a token of its own
    return token.end() if token else at
