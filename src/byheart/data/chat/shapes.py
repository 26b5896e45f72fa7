"""Reading a record of a fine-tuning set as a dialogue, and tracking which fields were used."""

import dataclasses
from collections.abc import Mapping
from contextlib import suppress
from itertools import groupby
from typing import Any, NamedTuple

from byheart.data.chat.cells import parse_cell, to_builtin
from byheart.data.chat.dialogues import Dialogue, Shape, find_in_order, visible_text
from byheart.data.chat.messages import Conversation, as_turns, field_as_message, read_messages
from byheart.errors import InputError, field_name

# In each list, the first that a record has counts.
CHAT_FIELDS = ("messages", "conversations")
_PREFERRED_FIELDS = ("chosen", "preferred_output", "chosen_response")
ANSWER_FIELDS = (
    *("completion", *_PREFERRED_FIELDS),
    *("output", "response", "solution", "answer", "reply", "assistant", "target", "targets", "outputs"),
)
REJECTED_FIELDS = ("rejected", "non_preferred_output", "rejected_response", "rejected_messages")
_PROMPT_FIELDS = ("instruction", "prompt", "question", "query", "problem", "user", "input", "inputs")
ANSWERS_TO_TEXT = ("completion", "output", "response", "answer", "reply")  # any other may be a class
_SYSTEM_FIELDS = ("system", "system_prompt", "systeminstruction", "system_instruction")
_NO_CHAT_FIELDS = (*REJECTED_FIELDS, *_SYSTEM_FIELDS)
_MEDIA_FIELDS = ("image", "images", "video", "videos", "audio", "audios")


class ParsedRecord(NamedTuple):
    dialogue: Dialogue
    fields: list[str]  # the main ones
    used: set[str]  # all, in lower case
    has_media: bool


def lowercase_keys(row: Mapping[Any, Any]) -> dict[str, Any]:
    return {str(name).strip().casefold(): value for name, value in row.items()}


def is_blank(value: Any) -> bool:
    if isinstance(value, float):
        return value != value  # pandas writes a missing value as NaN
    return value is None or (isinstance(value, str | list | dict) and not value)


def read_dialogue(row: Mapping[Any, Any], where: str, chat_field: str | None = None) -> ParsedRecord | None:
    """None for a record that is not a dialogue. `chat_field` is the list of messages that the user chose."""
    return _Record(row, where).read(chat_field and chat_field.casefold())


class _Record:
    def __init__(self, row: Mapping[Any, Any], where: str) -> None:
        self._where, self._names, self._used = where, lowercase_keys(row), set[str]()
        self._values = {name: value for name, value in self._names.items() if not is_blank(value)}

    def read(self, chat_field: str | None) -> ParsedRecord | None:
        if "input_ids" in self._values and not chat_field:
            return None
        if chat_field or (chat_field := self._first(CHAT_FIELDS)):
            return self._chat(chat_field)
        if not isinstance(self._values.get("text"), str) or {"prompt", "completion"} <= self._values.keys():
            return self._by_other_fields()
        # Beside a text, other fields are mostly about it. They count if it was made of them, or one answers it.
        try:
            read = self._by_other_fields()
        except InputError:
            return None
        return read if read and (read.dialogue.stored or read.dialogue.is_text) else None

    def _by_other_fields(self) -> ParsedRecord | None:
        if "segments" in self._values and (read := self._segments()):
            return read
        answer = self._first(ANSWER_FIELDS) or next((each for each in ANSWER_FIELDS if each in self._names), None)
        prompt = self._prompt_field(answer)
        if prompt and answer and (prompt in self._values or answer in self._values):
            return self._pair(prompt, answer)
        others = [name for name in list(self._values) if name not in _NO_CHAT_FIELDS and self._turns(name)]
        if len(chats := [name for name in others if name != answer] or others) > 1:
            raise InputError(
                f"{self._where}: the record has more than one list of messages: {', '.join(map(field_name, chats))}. "
                "Choose one with --field."
            )
        return self._chat(chats[0]) if chats else None

    def _first(self, names: tuple[str, ...]) -> str | None:
        return next((name for name in names if name in self._values), None)

    def _take(self, name: str | None) -> Any:
        self._used.add(name or "")
        return self._values.get(name or "")

    def _prompt_field(self, answer: str | None) -> str | None:
        if answer == "completion" and "prompt" in self._names:
            return "prompt"
        named = self._first(_PROMPT_FIELDS)
        has_answer = answer in ANSWERS_TO_TEXT and isinstance(self._values.get(answer or ""), str)
        if isinstance(self._values.get("text"), str) and named in (None, "user"):  # there, a user is its author
            return "text" if has_answer else None
        if named == "user" and answer != "assistant":
            return None
        return named or next((name for name in _PROMPT_FIELDS if name in self._names), None)

    def _turns(self, name: str, *, any_role: bool = False) -> list[Any] | None:
        value = self._values.get(name)
        if isinstance(value, Mapping) and (inner := next((each for each in CHAT_FIELDS if each in value), None)):
            self._values |= {each: value[each] for each in ("tools", "system") if each in value}  # as OpenAI's input
            value = value[inner]
        return as_turns(value, self._where, any_role=any_role)

    def _prompt_or_answer(self, name: str, role: str) -> tuple[Conversation, bool]:
        """A prompt or an answer, and whether it was saved as messages."""
        turns, value = self._turns(name), self._take(name)
        if turns:
            return read_messages(turns, self._where), True
        if isinstance(value, Mapping | list):
            value = to_builtin(value, self._where)
            items = value if isinstance(value, list) else [value]
            if not all(isinstance(each, dict) and {"type", "text", "parts"} & set(each) for each in items):
                raise InputError(
                    f"{self._where}: field {field_name(name)} holds neither text nor messages. Give it as a string, "
                    "or name the text to test with --field."
                )
        return field_as_message(role, value, self._where), False

    def _chat(self, name: str) -> ParsedRecord:
        turns, value = self._turns(name, any_role=True), self._take(name)
        if turns is None and parse_cell(value, self._where) != []:
            raise InputError(
                f"{self._where}: {field_name(name)} is not a list of messages. Give each a role and a content, as JSON."
            )
        chat, answer = read_messages(turns or [], self._where), self._first(ANSWER_FIELDS)
        fields, first_answer = [name], len(chat.messages) - 1
        if answer and answer != name and chat.messages and chat.messages[-1]["role"] != "assistant":
            fields, first_answer = [name, answer], len(chat.messages)
            chat = _continued(chat, self._prompt_or_answer(answer, "assistant")[0])
        if fields[-1] in _PREFERRED_FIELDS:
            return self._build(chat, "completion", fields, first_answer)
        return self._build(chat, "chat", fields)

    def _pair(self, prompt_field: str, answer_field: str) -> ParsedRecord:
        prompt, is_chat = self._prompt_or_answer(prompt_field, "user")
        answer, is_reply = self._prompt_or_answer(answer_field, "assistant")
        fields = [prompt_field, answer_field]
        if is_chat or is_reply:
            whole = _continued(prompt, answer)
            return self._build(whole, "completion", fields, min(len(prompt.messages), len(whole.messages) - 1))
        question, given = prompt.messages[0]["content"], ""
        if prompt_field in ("instruction", "question", "query", "problem"):
            extra = to_builtin(self._take(self._first(("input", "context"))), self._where)
            given = field_as_message("user", extra, self._where).messages[0]["content"]
            prompt.messages[0]["content"] = "\n".join(filter(None, [question, given]))
        whole = self._history() + prompt + answer
        if prompt_field == "instruction":
            return self._build(whole, "alpaca", fields, alpaca=(question, given))
        first_answer = 1  # the answers of a history were trained on too
        return self._build(whole, "strings", fields, first_answer, is_text=prompt_field == "text")

    def _history(self) -> Conversation:
        if turns := self._turns("history"):
            self._take("history")
            return read_messages(turns, self._where)
        history, read = parse_cell(self._values.get("history"), self._where), Conversation()
        if not isinstance(history, list):
            return read
        self._take("history")
        if not all(isinstance(pair, list) and len(pair) == 2 for pair in history):
            raise InputError(f"{self._where}: history is not a list of [instruction, output] pairs. Fix or remove it.")
        for pair in history:
            for role, text in zip(("user", "assistant"), pair, strict=True):
                read.add(field_as_message(role, text, self._where).messages[0])
        return read

    def _segments(self) -> ParsedRecord | None:
        """axolotl's template-free records: pieces of text, each with a label that says if it is trained on."""
        segments = parse_cell(self._values["segments"], self._where)
        if not isinstance(segments, list) or not all(_is_segment(each) for each in segments):
            return None
        self._take("segments")
        runs = groupby(segments, lambda each: "assistant" if each["label"] else "user")
        messages = [{"role": role, "content": "".join(each["text"] for each in run)} for role, run in runs]
        return ParsedRecord(Dialogue(messages, "segments"), ["segments"], self._used, False)

    def _build(
        self, chat: Conversation, shape: Shape, fields: list[str], first_answer: int = 0, **rest: Any
    ) -> ParsedRecord:
        """Build the dialogue, adding the fields that any shape may have: system prompt, tools and template options."""
        system = self._first(_SYSTEM_FIELDS)
        if system and chat.messages and chat.messages[0]["role"] != "system":
            with suppress(InputError):  # it may say which computer the chat is about
                chat = field_as_message("system", to_builtin(self._values[system], self._where), self._where) + chat
                first_answer = first_answer + 1 if first_answer else 0
                rest["has_system_field"] = True
                self._take(system)
        if self._is_undesirable():
            for message in chat.messages[first_answer or -1 :]:
                message["weight"] = 0
        dialogue = Dialogue(
            chat.messages, shape, first_answer, self._tools(), options=self._options(), roles=tuple(chat.roles), **rest
        )
        if "text" not in self._used and _is_rendered(dialogue, self._values.get("text")):
            dialogue = dataclasses.replace(dialogue, stored=self._take("text"))
        media = [name for name in _MEDIA_FIELDS if not isinstance(self._values.get(name, 0), int)]
        has_media = chat.has_media or (shape in ("chat", "completion") and bool(media))
        return ParsedRecord(dialogue, fields, self._used, has_media)

    def _is_undesirable(self) -> bool:
        """Whether a KTO label marks the answer as undesirable. A numeric label may be a class, and is ignored."""
        name = self._first(("label", "kto_tag"))
        if name and str(self._values[name]).strip().lower() in ("true", "false"):
            return str(self._take(name)).strip().lower() == "false"
        return False

    def _tools(self) -> Any:
        name = self._first(("tools", "functions", "toolconfig"))
        tools = parse_cell(self._values.get(name or ""), self._where)
        tools = tools.get("tools", [tools]) if isinstance(tools, dict) else tools
        if not isinstance(tools, list) or not all(isinstance(each, dict) for each in tools):
            return None
        self._take(name)
        if name == "functions":
            return [{"type": "function", "function": each} for each in tools] or None
        return [tool for each in tools for tool in _declared(each)] or None

    def _options(self) -> dict[str, Any]:
        given = parse_cell(self._take("chat_template_kwargs"), self._where) or {}
        if not isinstance(given, dict):
            raise InputError(f"{self._where}: chat_template_kwargs is not an object. Give it as JSON, or remove it.")
        return {str(name): value for name, value in given.items() if value is not None}


def _is_segment(value: Any) -> bool:
    return isinstance(value, dict) and isinstance(value.get("text"), str) and value.get("label") in (True, False)


def _continued(prompt: Conversation, answer: Conversation) -> Conversation:
    """A preferred answer is often saved with its prompt before it."""
    if len(answer.messages) > 1 and answer.messages[0]["role"] in ("system", "user"):
        asked = [each["content"] for each in answer.messages]
        if all(each["content"] in asked for each in prompt.messages):
            return answer
    return prompt + answer


def _declared(tool: dict[str, Any]) -> list[Any]:
    """Bedrock's and Gemini's declarations in OpenAI's form. Any other stays as it is, as trainers pass it on."""
    functions = tool.get("functionDeclarations") or tool.get("function_declarations")
    if isinstance(spec := tool.get("toolSpec"), dict):
        schema = spec.get("inputSchema")
        function = {name: value for name, value in spec.items() if name != "inputSchema"}
        functions = [function | {"parameters": schema.get("json", schema) if isinstance(schema, dict) else {}}]
    if not (functions and isinstance(functions, list)):
        return [tool]
    return [{"type": "function", "function": each} for each in functions]


def _is_rendered(dialogue: Dialogue, text: Any) -> bool:
    """Whether `text` is what a trainer made of the dialogue: it has every answer, and a prompt before the last."""
    if not isinstance(text, str):
        return False
    spoken = [each for each in dialogue.messages if each["role"] in ("user", "assistant") and visible_text(each)]
    pieces = list(map(visible_text, spoken))
    if dialogue.shape == "alpaca" and len(pieces) > 1:
        pieces[-2] = dialogue.alpaca[0] or dialogue.alpaca[1]
    spans = find_in_order(text, pieces)
    answers = [span for span, each in zip(spans, spoken, strict=True) if each["role"] == "assistant"]
    return bool(answers) and all(answers) and sum(map(bool, spans)) > len(answers)
