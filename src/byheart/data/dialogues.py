"""Records of fine-tuning sets: chats, ShareGPT, prompt and completion, Alpaca, and token ids with a loss mask."""

import json
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from byheart.errors import InputError

_ROLES = {
    **{role: role for role in ("system", "developer", "user", "assistant", "tool", "function", "ipython")},
    **{"human": "user", "gpt": "assistant", "function_call": "assistant", "observation": "tool"},  # ShareGPT's
}
_SHAPES = [("messages",), ("conversations",), ("prompt", "completion")]
_RAW_SHAPES = [("instruction", "output"), ("instruction", "response"), ("prompt", "response")]
_MASKS = ["labels", "completion_mask", "assistant_masks"]
_IGNORED_LABEL = -100


@dataclass(frozen=True)
class Dialogue:
    messages: list[dict[str, Any]]
    shape: str  # "chat", "completion" (of messages), "strings" (a plain prompt and completion) or "alpaca"
    first_answer: int = 0  # earlier messages are all prompt
    tools: Any = None
    alpaca: tuple[str, str] = ("", "")  # the instruction and the input, apart

    def __len__(self) -> int:
        return sum(len(each["content"]) + len(str(each.get("tool_calls", ""))) for each in self.messages)

    def text(self) -> str:
        """All that a template could show of it, a line for each piece. A plain completion follows its prompt."""
        others = [
            {name: value for name, value in each.items() if name not in ("role", "content")} for each in self.messages
        ]
        contents = ("" if self.shape == "strings" else "\n").join(each["content"] for each in self.messages)
        return "\n".join([contents, *_leaves([others, self.tools])])

    def tobytes(self) -> bytes:
        return json.dumps(vars(self), default=str).encode()


def _leaves(value: Any) -> Iterator[str]:
    waiting = [value]
    while waiting:
        if isinstance(value := waiting.pop(), Mapping | list):
            waiting += list(value.values() if isinstance(value, Mapping) else value)[::-1]
        elif value is not None:
            yield str(value)


def _lowered(row: Mapping[Any, Any]) -> dict[str, Any]:
    return {str(name).strip().casefold(): value for name, value in row.items() if not _is_missing(value)}


def _is_missing(value: Any) -> bool:
    return value is None or (isinstance(value, float) and value != value)


def shape_of(row: Mapping[Any, Any]) -> tuple[str, ...] | None:
    """The fields that make the record a dialogue. Alpaca sets often bring their rendered text, which then counts."""
    names = {str(name).strip().casefold() for name in row}
    filled = {name for name, value in _lowered(row).items() if not isinstance(value, str | list) or len(value)}
    shapes = _SHAPES if "text" in filled else _SHAPES + _RAW_SHAPES
    found = next((shape for shape in shapes if filled & set(shape) and names >= set(shape)), None)
    return None if "input_ids" in filled else found


def as_turns(value: Any) -> list[Any] | None:
    """`value` as a list of messages, if it is one. A table's cell holds it as JSON."""
    if isinstance(value, str) and value.lstrip().startswith("["):
        try:
            value = json.loads(value)
        except (ValueError, RecursionError):
            return None
    value = value.tolist() if isinstance(value, np.ndarray) and value.dtype == object else value
    is_turns = isinstance(value, list) and value and isinstance(value[0], Mapping) and {"role", "from"} & set(value[0])
    return value if is_turns else None


def dialogue(row: Mapping[Any, Any], shape: tuple[str, ...], where: str) -> Dialogue:
    values = _lowered(row)
    if len(shape) == 1:
        if (turns := as_turns(values.get(shape[0].casefold()))) is None:
            raise InputError(f"{where}: {shape[0]} is no list of messages. Give each a role and a content, as JSON.")
        messages = _messages(turns, where)
        return Dialogue(
            messages if messages[0]["role"] == "system" else _system(values, where) + messages,
            "chat",
            0,
            _tools(values),
        )
    first, second = (values.get(name, "") for name in shape)
    if shape[0] == "instruction":
        asked = _text(first, where), _text(values.get("input") or values.get("context", ""), where)
        history = values.get("history") or []
        if not isinstance(history, list) or not all(isinstance(pair, list) and len(pair) == 2 for pair in history):
            raise InputError(f"{where}: history is no list of [instruction, output] pairs. Mend or remove it.")
        pairs = [*history, ["\n".join(filter(None, asked)), second]]
        messages = [
            _said(role, text, where) for pair in pairs for role, text in zip(("user", "assistant"), pair, strict=True)
        ]
        return Dialogue(_system(values, where) + messages, "alpaca", alpaca=asked)
    turned = as_turns(first), as_turns(second)
    prompt = _messages(turned[0], where) if turned[0] else [_said("user", first, where)]
    completion = _messages(turned[1], where) if turned[1] else [_said("assistant", second, where)]
    return Dialogue(prompt + completion, "completion" if any(turned) else "strings", len(prompt), _tools(values))


def _system(values: dict[str, Any], where: str) -> list[dict[str, Any]]:
    return (
        [_said("system", values["system"], where)] if isinstance(values.get("system"), str) and values["system"] else []
    )


def _tools(values: dict[str, Any]) -> Any:
    tools = values.get("tools")
    try:
        return (json.loads(tools) if isinstance(tools, str) else tools) or None
    except ValueError:
        return None


def _said(role: str, content: Any, where: str) -> dict[str, Any]:
    return {"role": role, "content": _text(content, where)}


def _messages(turns: list[Any], where: str) -> list[dict[str, Any]]:
    messages = []
    for number, turn in enumerate(turns, 1):
        turn = {name: value for name, value in turn.items() if value is not None} if isinstance(turn, Mapping) else {}
        role = turn.pop("role", None) or turn.pop("from", None)
        if not isinstance(role, str) or role.strip().lower() not in _ROLES:
            has = "no role" if role is None else "an unknown role"
            raise InputError(f"{where}: message {number} has {has}. Use one of {', '.join(_ROLES)}.")
        content = turn.pop("content", None) or turn.pop("value", None) or turn.pop("text", "")
        if (
            not content
            and any(isinstance(each, str) and " " in each for each in turn.values())
            and "tool_calls" not in turn
        ):
            raise InputError(f'{where}: message {number} keeps its text in another field. Name it "content".')
        turn = {name: value for name, value in turn.items() if value != []}
        messages.append(turn | _said(_ROLES[role.strip().lower()], content, where))
    return messages


def _text(content: Any, where: str) -> str:
    if isinstance(content, list) and all(
        isinstance(part, Mapping) and isinstance(part.get("text"), str) for part in content
    ):
        content = "".join(part["text"] for part in content)
    if isinstance(content, int | float):
        return str(content)
    if not isinstance(content, str):
        raise InputError(f"{where}: a message holds something other than text. Give its content as a string.")
    try:
        content.encode()
    except UnicodeEncodeError:
        raise InputError(f"{where}: the text holds half of a Unicode surrogate pair. Repair or remove it.") from None
    return content


def trained_flags(row: Mapping[Any, Any], tokens: int, parse: Any, where: str) -> NDArray[np.bool_]:
    """Which of a record's ids count in the loss, by its labels and masks."""
    trained, values = np.ones(tokens, bool), _lowered(row)
    for name in _MASKS:
        value: Any = values.get(name)
        value = parse(value) if isinstance(value, str) and value.lstrip().startswith("[") else value
        if np.ndim(np.asarray(value, dtype=object)) == 1:  # else it is absent, or a class
            if len(value) != tokens:
                raise InputError(f"{where}: {name} and input_ids differ in length. Fix or remove {name}.")
            trained &= np.asarray(value) != (_IGNORED_LABEL if name == "labels" else 0)
    return trained
