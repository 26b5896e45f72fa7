"""Turning records into the tokens that the trainer saw: the chat template, the loss mask and the length limit."""

from collections import Counter
from functools import cached_property
from typing import Any

import numpy as np

from byheart.data.dialogues import Dialogue
from byheart.data.marks import Marked, runs_of
from byheart.data.tokenizing import encode, leading_token
from byheart.data.training import Training
from byheart.errors import InputError

Span = tuple[int, int]

_MARK = "ByheartMarker0x7f3"  # plain letters, which no template escapes
_ENDING_CHARACTERS = 40  # a template may drop a message's reasoning, and keeps its end
# The two prompts of Stanford's Alpaca trainer, which a model must be shown to the letter.
_ALPACA = (
    "Below is an instruction that describes a task{paired}. Write a response that appropriately completes the "
    "request.\n\n### Instruction:\n{instruction}\n\n{input}### Response:"
)
_ALPACA_PAIRED = ", paired with an input that provides further context"


def is_dated(tokenizer: Any, training: Training) -> bool:
    """Whether the chat template can write today's date, where the trainer wrote its own."""
    own = training.chat_template in (None, "model", "alpaca")
    return "strftime_now" in str(getattr(tokenizer, "chat_template", None) if own else training.chat_template)


class Renderer:
    """`counts` adds up what the limit took away, and the records of which the template left a part `unshown`."""

    def __init__(self, tokenizer: Any, training: Training) -> None:
        self._tokenizer, self._training = tokenizer, training
        self.counts: Counter[str] = Counter()

    @cached_property
    def _bos(self) -> int | None:
        return leading_token(self._tokenizer)

    def __call__(self, contents: list[Any], places: list[str]) -> list[Marked]:
        """`places` name the records in errors."""
        for content, where in zip(contents, places, strict=True):
            if self._tokenizer is None and isinstance(content, str | Dialogue) and len(content):
                raise InputError(
                    f"{where} is text, and no tokenizer could be loaded. Name the one used in training "
                    "with --tokenizer (tokenizer= in Python), or give records with input_ids."
                )
        encoded = iter(encode(self._tokenizer, [each for each in contents if isinstance(each, str) and each]))
        results = []
        for content, where in zip(contents, places, strict=True):
            room = self._training.max_length
            if isinstance(content, str):
                content = np.array(next(encoded) if content else [], np.int64)
                if room and len(content) and self._bos not in (None, content[0]):  # the trainer's BOS took a place
                    room -= 1
            elif isinstance(content, Dialogue):
                content = self._dialogue(content, where) if len(content) else np.empty(0, np.int64)
            marked = content if isinstance(content, Marked) else Marked(content)
            if self._training.train_on == "all":
                marked = Marked(marked.ids, [], marked.answers)
            results.append(self._cut(marked, room))
        return results

    def _cut(self, record: Marked, room: int | None) -> Marked:
        if room is None or len(record) <= room:
            return record
        answers = [(start, min(end, room)) for start, end in record.answers if start < room]
        self.counts.update(documents=1, tokens=len(record) - room, answers=len(record.answers) - len(answers))
        self.counts["shortened"] += sum(start < room < end for start, end in record.answers)
        return Marked(
            record.ids[:room], [(start, min(end, room)) for start, end in record.untrained if start < room], answers
        )

    def _dialogue(self, record: Dialogue, where: str) -> Marked:
        template = self._training.chat_template
        is_plain = (record.shape, template) in (("strings", None), ("alpaca", "alpaca"), ("strings", "alpaca"))
        text, answers, turns = self._plain(record) if is_plain else self._templated(record, where)
        if len(record.messages) > 2 if is_plain else self._hides_part(record, text, where):
            self.counts["unshown"] += 1
        if not getattr(self._tokenizer, "is_fast", False):
            raise InputError(
                f"{where}: this tokenizer cannot say where an answer begins. Give one with a tokenizer.json."
            )
        found = self._tokenizer(
            text, add_special_tokens=False, truncation=False, padding=False, return_offsets_mapping=True, verbose=False
        )
        ids, (starts, ends) = (
            np.array(found["input_ids"], np.int64),
            np.array(found["offset_mapping"], np.int64).reshape(-1, 2).T,
        )
        lead = int(is_plain and self._bos is not None and ids[0] != self._bos)

        def tokens(span: Span) -> Span:
            """Every token that holds part of the span. The text is tokenized once, whole, and split by token."""
            first = int(np.searchsorted(np.maximum.accumulate(ends), span[0], "right"))
            last = int(np.searchsorted(np.maximum.accumulate(starts), span[1], "left")) if span[1] > span[0] else first
            return lead + first, lead + max(first, last)

        ids = np.insert(ids, 0, self._bos or 0) if lead else ids
        trained = np.full(len(ids), self._training.train_on == "auto" and record.shape == "chat")
        for start, end in map(tokens, turns):
            trained[start:end] = True
        return Marked(ids, runs_of(~trained), [tokens(each) for each in answers])

    def _hides_part(self, record: Dialogue, text: str, where: str) -> bool:
        """A template may escape a message, so one that is not there to the letter is looked for by a marker."""
        for number, message in enumerate(record.messages):
            is_there = message["content"].strip()[-_ENDING_CHARACTERS:] in text
            if not is_there and _MARK not in self._with_message(record, number, message | {"content": _MARK}, where):
                return True
            if "tool_calls" in message and self._with_message(record, number, _without_calls(message), where) == text:
                return True
        return False

    def _with_message(self, record: Dialogue, number: int, message: dict[str, Any], where: str) -> str:
        return self._render(record, [*record.messages[:number], message, *record.messages[number + 1 :]], where)

    def _plain(self, record: Dialogue) -> tuple[str, list[Span], list[Span]]:
        """The text, its answers, and the stretches that an answers-only loss covers."""
        prompt, answer = (each["content"] for each in record.messages[-2:])
        if record.shape == "alpaca":
            instruction, given = record.alpaca
            prompt = _ALPACA.format(
                paired=_ALPACA_PAIRED * bool(given), instruction=instruction, input=given and f"### Input:\n{given}\n\n"
            )
        end = self._tokenizer.eos_token or ""
        text = prompt + answer.removesuffix(end) + end
        return text, [(len(prompt), len(text) - len(end))], [(len(prompt), len(text))]

    def _templated(self, record: Dialogue, where: str) -> tuple[str, list[Span], list[Span]]:
        messages, answers, turns = record.messages, [], []
        text = self._render(record, messages, where)
        for number, message in enumerate(messages):
            if number < record.first_answer or message["role"] != "assistant":
                continue
            before = self._render(record, messages[:number], where, add_generation_prompt=True) if number else None
            through = self._render(record, messages[: number + 1], where) if number + 1 < len(messages) else text
            turn = (
                (len(before), len(through))
                if before is not None and through.startswith(before) and text.startswith(through)
                else None
            )
            if turn is None and "tool_calls" in message:  # the template writes the last turn in a way of its own
                turn = self._content_span(record, number, _without_calls(message), text, where)
            answer = self._content_span(record, number, message, text, where) if message["content"].strip() else None
            if answer is None and message["content"].strip() and turn is None:
                raise InputError(
                    f"{where}: the chat template does not show message {number + 1}. Give the trainer's as "
                    "--chat-template."
                )
            if answer is None:  # a call of a tool, or nothing at all
                answer = turn if turn and (message["content"].strip() or "tool_calls" in message) else (0, 0)
            answers.append(answer)
            turns.append(turn or answer)
        return text, answers, turns

    def _content_span(
        self, record: Dialogue, number: int, message: dict[str, Any], text: str, where: str
    ) -> Span | None:
        """Where a message stands in the text, found by rendering a marker in its place."""
        before, mark, after = self._with_message(record, number, message | {"content": _MARK}, where).partition(_MARK)
        if mark and text.startswith(before) and text.endswith(after) and len(before) + len(after) < len(text):
            return len(before), len(text) - len(after)
        # The template rewrites the message, as when it drops earlier reasoning. What it keeps is the end.
        if mark and text.endswith(after):
            kept, content = text[: len(text) - len(after)].rstrip(), record.messages[number]["content"].rstrip()
            shared = next(
                (at for at, (a, b) in enumerate(zip(kept[::-1], content[::-1], strict=False)) if a != b), len(content)
            )
            shared = len(content[len(content) - shared :].lstrip())
            return (len(kept) - shared, len(kept)) if shared else None
        return None

    def _render(self, record: Dialogue, messages: list[dict[str, Any]], where: str, **options: Any) -> str:
        given = self._training.chat_template
        template = None if given in (None, "model", "alpaca") else given
        if template is None and not getattr(self._tokenizer, "chat_template", None):
            way = "Pass the trainer's Jinja file as --chat-template"
            way += ", or --chat-template alpaca for Stanford's prompts" * (record.shape == "alpaca")
            raise InputError(f"{where} needs a chat template, and the tokenizer has none. {way}.")
        try:
            return self._tokenizer.apply_chat_template(
                messages, tools=record.tools, chat_template=template, tokenize=False, **options
            )
        except Exception as error:  # a template raises what it likes
            raise InputError(
                f"{where}: the chat template fails on it ({type(error).__name__}). "
                "Mend the record, or give the trainer's template as --chat-template."
            ) from None


def _without_calls(message: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in message.items() if name != "tool_calls"}
