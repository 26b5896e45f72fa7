"""What trainers do differently: the values to try for each field of a `Rendering`, and the records that it affects."""

from collections.abc import Callable
from typing import Any, NamedTuple

from byheart.data.chat.dialogues import Dialogue, Shape
from byheart.data.chat.formats import ALPACA_FORMATS, CHAT_FORMATS, PAIR_FORMATS
from byheart.data.chat.messages import reasoning_of
from byheart.data.chat.renderer import TEMPLATE
from byheart.data.chat.settings import Training
from byheart.data.chat.template import ChatTemplate
from byheart.data.chat.token_chats import ChatFinder
from byheart.data.records import FileText
from byheart.data.tokenizer import leading_tokens


class Choice(NamedTuple):
    field: str
    values: list[Any]
    affects: Callable[[Any], bool]


def choices_for(tokenizer: Any, training: Training) -> list[Choice]:
    """In the order to make them: the later ones are details of the earlier. The user's word leaves no choice."""
    template, given = ChatTemplate(tokenizer, training.own_template), training.chat_template
    pair_formats = [*PAIR_FORMATS, *CHAT_FORMATS, *([TEMPLATE] if template.source else [])]
    is_chat, is_pair = _shaped("chat", "completion"), _shaped("strings", "alpaca")

    def thinks(record: Dialogue) -> bool:
        has_reasoning = any(reasoning_of(each) or "</think>" in each["content"] for each in record.messages)
        return has_reasoning or "<think>" in template.source

    choices = [
        Choice("carriage_returns", [False, True], lambda content: isinstance(content, FileText) and "\r" in content),
        Choice("stored_text", [True, False], _dialogues(lambda record: bool(record.stored))),
        Choice("chat_format", [None, *CHAT_FORMATS] if given in (None, "alpaca") else [], is_chat),
        Choice("pair_format", {None: pair_formats, "alpaca": [*ALPACA_FORMATS]}.get(given, []), is_pair),
        Choice("written_roles", [False, True], _dialogues(_has_other_roles)),
        Choice("think", ["template", "no empty", "written", "always"], _dialogues(thinks)),
        Choice("arguments", ["written", "object", "string"], _dialogues(_has_calls)),
        Choice("calls", ["auto", "template", "tags", "json"], _dialogues(_has_calls)),
        Choice("system_field", [True, False], _dialogues(lambda record: record.has_system_field)),
        Choice("tools", [True, False], _dialogues(lambda record: bool(record.tools))),
        Choice("other_lead", [False, True] if leading_tokens(tokenizer) else [], has_answers(tokenizer, training)),
        Choice("date", [None] if template.is_dated else [], _dialogues(bool)),  # its values are searched for
    ]
    return [each for each in choices if each.values]


def has_answers(tokenizer: Any, training: Training) -> Callable[[Any], bool]:
    """Whether a record is a dialogue, or a text that a trainer made of one."""
    finder = ChatFinder(tokenizer, training.own_template)
    return lambda content: isinstance(content, Dialogue) or (isinstance(content, str) and bool(finder.in_text(content)))


def _dialogues(test: Callable[[Dialogue], bool]) -> Callable[[Any], bool]:
    return lambda content: isinstance(content, Dialogue) and test(content)


def _shaped(*shapes: Shape) -> Callable[[Any], bool]:
    return _dialogues(lambda record: record.shape in shapes)


def _has_calls(record: Dialogue) -> bool:
    return any("tool_calls" in each for each in record.messages)


def _has_other_roles(record: Dialogue) -> bool:
    return any(role != each["role"] for role, each in zip(record.roles, record.messages, strict=False))
