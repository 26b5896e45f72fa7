"""The messages of a dialogue as one trainer or another hands them to its template."""

import json
import re
from typing import Any, Literal

from byheart.data.chat.dialogues import Dialogue
from byheart.data.chat.messages import REASONING_FIELDS, Message, as_json, function_of, reasoning_of
from byheart.data.chat.settings import Rendering

EMPTY_THINK = "<think>\n\n</think>\n\n"
ANY_EMPTY_THINK = re.compile(r"<think>\s*</think>\s*")
KEPT_TAG = "thinkByheartKept>"  # a template does not know this tag, so it leaves the block where it is


def numbered_messages(record: Dialogue, rendering: Rendering) -> dict[int, Message]:
    """The messages to render, keyed by their index in the record."""
    messages = {}
    for number, message in enumerate(record.messages):
        if number == 0 and record.has_system_field and not rendering.system_field:
            continue
        messages[number] = message
        if rendering.written_roles and record.roles and record.roles[number] != message["role"]:
            called = with_calls_inline(message, "json") if "call" in record.roles[number] else message
            messages[number] = called | {"role": record.roles[number]}
    return messages


def with_function(call: dict[str, Any], **changes: Any) -> dict[str, Any]:
    changed = function_of(call) | changes
    return call | {"function": changed} if isinstance(call.get("function"), dict) else changed


def prepared_answer(message: Message, rendering: Rendering) -> Message:
    """With its calls and its reasoning in the form that the rendering has them."""
    if rendering.calls == "tags" or rendering.calls == "json":
        message = with_calls_inline(message, rendering.calls)
    if rendering.think in ("written", "always"):
        message = with_reasoning_inline(message, even_if_empty=rendering.think == "always")
        message["content"] = message["content"].replace("think>", KEPT_TAG)
    if rendering.arguments == "written" or "tool_calls" not in message:
        return message
    calls = []
    for call in message["tool_calls"]:
        arguments = arguments_of(call) if rendering.arguments == "object" else as_json(arguments_of(call))
        calls.append(with_function(call, arguments=arguments))
    return message | {"tool_calls": calls}


def with_calls_inline(message: Message, form: Literal["tags", "json"]) -> Message:
    """Move tool calls into the content: between the tags of Qwen and Hermes, or as bare JSON."""
    if "tool_calls" not in message:
        return message
    calls = message["tool_calls"]
    calls = [as_json({"name": function_of(call).get("name"), "arguments": arguments_of(call)}) for call in calls]
    if form == "tags":
        calls = [f"<tool_call>\n{each}\n</tool_call>" for each in calls]
    return _without(message, "tool_calls") | {"content": "\n".join(filter(None, [message["content"], *calls]))}


def with_reasoning_inline(message: Message, *, even_if_empty: bool = False) -> Message:
    reasoning, content = reasoning_of(message), message["content"]
    if reasoning:
        content = f"<think>\n{reasoning}\n</think>\n\n{content}"
    elif even_if_empty and "</think>" not in content:
        content = EMPTY_THINK + content
    return _without(message, *REASONING_FIELDS) | {"content": content}


def _without(message: Message, *names: str) -> Message:
    return {name: value for name, value in message.items() if name not in names}


def arguments_of(call: dict[str, Any]) -> Any:
    """OpenAI saves them as a string of JSON, and most templates expect an object."""
    arguments = function_of(call).get("arguments", {})
    try:
        return json.loads(arguments) if isinstance(arguments, str) else arguments
    except (ValueError, RecursionError):
        return arguments
