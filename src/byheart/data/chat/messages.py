"""Messages as vendors and trainers save them, in the one form that chat templates take.

That form is a `role` and a string as `content`, with `tool_calls` and `reasoning_content` where there are any.
"""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from byheart.data.chat.cells import parse_cell
from byheart.errors import InputError

Message = dict[str, Any]

REASONING_FIELDS = ("reasoning_content", "thinking", "reasoning")

_CALLING_ROLES = ("function_call", "tool_call")
_ROLES = {
    **{role: role for role in ("system", "developer", "user", "assistant", "tool", "ipython")},
    **dict.fromkeys(["human", "prompter"], "user"),
    **dict.fromkeys(["gpt", "model", "ai", "bot", "chatbot", "chatgpt", *_CALLING_ROLES], "assistant"),
    **dict.fromkeys(["function", "observation", "tool_response", "function_response", "function_call_output"], "tool"),
}
_ROLE_FIELDS = ("role", "from", "speaker", "type")
_CONTENT_FIELDS = ("content", "value", "text", "parts", "message", "output", "refusal")
_LOSS_FIELDS = {"weight": False, "train": False, "training": False, "loss": False, "masked": True}  # -> masks it
_KNOWN_FIELDS = {"role", "content", "name", "id", "type", "tool_calls", "tool_call_id", "call_id"}
_CALL_PARTS = ("toolUse", "functionCall", "function_call")
_RESULT_PARTS = ("toolResult", "functionResponse", "function_response")
_SIGNATURES = ("signature", "thoughtSignature", "thought_signature")
_PART_DETAILS = {"id", "cache_control", "annotations", "citations", *_SIGNATURES}
_MEDIA = re.compile("(?i)image|audio|video|file|document|inline_?data")
_LIKE_MESSAGES = re.compile(
    r"""\s*\[\s*\{.{0,4096}?['"](role|from)['"]\s*:\s*['"](user|human|system|assistant)""", re.S
)


@dataclass
class Conversation:
    messages: list[Message] = field(default_factory=list)
    roles: list[str] = field(default_factory=list)  # as the record spells them
    has_media: bool = False

    def add(self, message: Message, role: str | None = None) -> None:
        self.messages.append(message)
        self.roles.append(role or message["role"])

    def __add__(self, other: "Conversation") -> "Conversation":
        return Conversation(self.messages + other.messages, self.roles + other.roles, self.has_media or other.has_media)


def as_turns(value: Any, where: str, *, any_role: bool = False) -> list[Any] | None:
    """`value` as a list of messages, if it is one, or is a message. A table's cell holds it as text.

    Unless `any_role`, the first must have a known role: an answer may be JSON about people and their roles.
    """
    if not _may_hold_messages(value):
        return None
    found = parse_cell(value, where)
    is_whole = isinstance(found, str) and "}]" in found and not found.rstrip().endswith("]")  # with prose after it
    if isinstance(found, str) and not is_whole and _LIKE_MESSAGES.match(found):
        raise InputError(
            f"{where}: a cell begins like a list of messages, and is truncated or damaged. Save it as JSON."
        )
    turns = [found] if isinstance(found, Mapping) and not isinstance(value, str) else found
    if not (isinstance(turns, list) and turns and isinstance(turns[0], Mapping)):
        return None
    first, role = turns[0], _role_of(turns[0]).strip().lower()
    if {"role", "from", "speaker"}.isdisjoint(first):  # much else has a type, so it counts only as LangChain writes it
        return turns if role in ("human", "ai") and "content" in first else None
    has_content = any(name in first for name in (*_CONTENT_FIELDS, "tool_calls", "function_call"))
    return turns if any_role or (role in _ROLES and has_content) else None


def _may_hold_messages(value: Any) -> bool:
    """A quick check that avoids parsing a long text, or converting a long list of numbers."""
    if isinstance(value, str | Mapping):
        return any(name in value for name in _ROLE_FIELDS)
    return hasattr(value, "__len__") and getattr(value, "ndim", 1) == 1 and isinstance(next(iter(value), 0), Mapping)


def _role_of(turn: Mapping[Any, Any]) -> str:
    role = next((turn[name] for name in _ROLE_FIELDS if turn.get(name)), "")
    return role if isinstance(role, str) else ""


def is_masked(message: Message) -> bool:
    """Whether the message itself says that the loss leaves it out."""
    return any(
        isinstance(message.get(name), int | float) and bool(message[name]) == masks
        for name, masks in _LOSS_FIELDS.items()
    )


def function_of(call: dict[str, Any]) -> dict[str, Any]:
    return call["function"] if isinstance(call.get("function"), dict) else call


def reasoning_of(message: Message) -> str:
    values = map(message.get, REASONING_FIELDS)
    return next((each for each in values if isinstance(each, str) and each), "").strip("\n")


def other_fields(message: Message) -> dict[str, Any]:
    """The fields that templates are not known to render."""
    reasoning = reasoning_of(message)
    return {
        name: value
        for name, value in message.items()
        if name not in _KNOWN_FIELDS and not (name in REASONING_FIELDS and str(value).strip("\n") == reasoning)
    }


def read_messages(turns: list[Any], where: str) -> Conversation:
    read = Conversation()
    for number, turn in enumerate(turns, 1):
        turn = {name: each for name, each in turn.items() if each not in (None, [])} if isinstance(turn, dict) else {}
        written, what = _role_of(turn), f"{where}: message {number}"
        if written.strip().lower() not in _ROLES:
            cause = "an unknown role" if written else "no role"
            raise InputError(f"{what} has {cause}. Use system, user, assistant or tool.")
        del turn[next(name for name in _ROLE_FIELDS if turn.get(name))]
        _read_message(turn, written, read, what)
    return read


def field_as_message(role: str, content: Any, where: str) -> Conversation:
    """One message from a field of a record, in any form that a message's content can have."""
    read = Conversation()
    if isinstance(content, str) and re.match(r"""\s*\[\s*\{\s*['"](text|type)['"]""", content) and role == "system":
        content = parse_cell(content, where)
    _read_message({"content": "" if content is None else content}, role, read, f"{where}: the {role}'s text")
    return read


def _read_message(turn: Message, written: str, read: Conversation, what: str) -> None:
    kind = written.strip().lower()
    role, name = _ROLES[kind], next((name for name in _CONTENT_FIELDS if turn.get(name, "") != ""), "content")
    content, calls = turn.pop(name, ""), _listed(parse_cell(turn.pop("tool_calls", []), what))
    calls += map(_call, _listed(parse_cell(turn.pop("function_call", []), what)))
    if kind in _CALLING_ROLES:
        given = _listed(parse_cell(content, what)) if content else [turn]
        if all(isinstance(each, dict) and "name" in each for each in given):
            calls, turn, content = [*calls, *map(_call, given)], turn if content else {}, ""
    if not all(isinstance(each, dict) for each in calls):
        raise InputError(f"{what} has a tool call that is not an object. Give each a name and arguments.")
    parts = _Parts(_as_result(content) if role == "tool" else content, what)
    read.has_media |= parts.has_media
    for result in parts.results:
        read.add(result)
    message = turn | {"role": role, "content": "".join(parts.texts)}
    if calls or parts.calls:
        message["tool_calls"] = [*calls, *parts.calls]
    if parts.reasoning:
        message["reasoning_content"] = "".join(parts.reasoning)
    if reasoning_of(message):  # a template takes the first that it finds, even an empty one
        message = {name: each for name, each in message.items() if each != "" or name not in REASONING_FIELDS}
    is_empty = not message["content"] and "tool_calls" not in message
    if is_empty and any(isinstance(each, str) and " " in each for each in other_fields(message).values()):
        raise InputError(f'{what} keeps its text in another field. Name it "content".')
    if kind in _CALLING_ROLES and not message["content"] and read.messages and read.messages[-1]["role"] == role:
        before = read.messages[-1]  # calls that follow a reply, or each other, are one turn
        before["tool_calls"] = [*before.get("tool_calls", []), *message.get("tool_calls", [])]
    elif not (is_empty and parts.results):
        read.add(message, written)


def _listed(value: Any) -> list[Any]:
    return list(value) if isinstance(value, list) else [value] if value else []


def _call(given: Any) -> Any:
    if not isinstance(given, dict):
        return given
    arguments: Any = next((given[name] for name in ("arguments", "input", "args", "parameters") if name in given), {})
    call = {"type": "function", "function": {"name": str(given.get("name", "")), "arguments": arguments}}
    identifier = given.get("toolUseId") or given.get("call_id") or given.get("id")
    return call | {"id": identifier} if identifier else call


def as_json(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)


def _as_result(content: Any) -> Any:
    """A tool's result is a list of parts, or else any JSON."""
    names = {"type", "text", "json", "image", "source", *_RESULT_PARTS, *_PART_DETAILS}
    are_parts = isinstance(content, list) and all(
        isinstance(part, dict) and (set(part) <= names or part.get("type") == "tool_result") for part in content
    )
    return content if are_parts else as_json(content)


class _Parts:
    """What the parts of one message's content hold."""

    def __init__(self, content: Any, what: str) -> None:
        self._what, self.has_media = what, False
        self.texts: list[str] = []
        self.reasoning: list[str] = []
        self.calls: list[Any] = []
        self.results: list[Message] = []
        self._read(content)

    def _read(self, content: Any) -> None:
        if isinstance(content, list):
            for part in content:
                self._read(part)
        elif isinstance(content, dict):
            self._read_part({name: value for name, value in content.items() if value is not None})
        elif isinstance(content, str | int | float):
            self.texts.append(str(content))
        else:
            raise self._unknown()

    def _read_part(self, part: dict[str, Any]) -> None:
        kind = str(part.get("type", ""))
        call = next((part[name] for name in _CALL_PARTS if name in part), None)
        result = next((part[name] for name in _RESULT_PARTS if name in part), None)
        text = next((part[name] for name in (kind, "text", "value", "content") if name in part), None)
        if isinstance(call, dict) or kind in ("tool_use", "tool_call", "function_call"):
            self.calls.append(_call(call or part.get("function") or part))
        elif isinstance(result, dict) or kind == "tool_result":
            self._read_result(result or part)
        elif _MEDIA.search(kind or " ".join(map(str, part))):
            self.has_media = True
        elif "parts" in part:  # Gemini's system instruction
            self.texts += _Parts(part["parts"], self._what).texts
        elif "reasoningContent" in part:  # Bedrock's
            reasoning = part["reasoningContent"]
            while isinstance(reasoning, dict):
                reasoning = reasoning.get("reasoningText", reasoning.get("text", ""))
            self.reasoning += _Parts(reasoning, self._what).texts
        elif "json" in part:
            self.texts.append(as_json(part["json"]))
        elif isinstance(text, str) and not _has_other_text(part, text):
            (self.reasoning if kind in REASONING_FIELDS or part.get("thought") else self.texts).append(text)
        elif kind != "redacted_thinking" and "cachePoint" not in part:
            raise self._unknown()

    def _read_result(self, result: dict[str, Any]) -> None:
        inner = _Parts(_as_result(result.get("content", result.get("response", ""))), self._what)
        self.has_media |= inner.has_media
        names = {"name": result.get("name"), "tool_call_id": result.get("toolUseId") or result.get("tool_use_id")}
        known = {name: value for name, value in names.items() if value}
        self.results.append(known | {"role": "tool", "content": "".join(inner.texts)})

    def _unknown(self) -> InputError:
        return InputError(f"{self._what} holds something other than text. Give its content as a string.")


def _has_other_text(part: dict[str, Any], text: str) -> bool:
    others = (value for name, value in part.items() if name not in ("type", "role", *_PART_DETAILS))
    return any(isinstance(each, str | list | dict) and each and each != text for each in others)
