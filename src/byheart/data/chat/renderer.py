"""From a dialogue to its tokens, its answers and its loss mask, in the way that a `Training` describes."""

from typing import Any

import numpy as np

from byheart.data.chat.dialogues import Dialogue
from byheart.data.chat.formats import ALPACA, FORMATS, JOINED, SEGMENTS, format_layout
from byheart.data.chat.layout import Layout, stored_layout
from byheart.data.chat.messages import is_masked
from byheart.data.chat.settings import Training
from byheart.data.chat.template import SECONDS, ChatTemplate, TemplateFailedError, TemplateTimeoutError, time_limit
from byheart.data.chat.templated import template_layout
from byheart.data.long_text import Encoded, encode_with_offsets
from byheart.data.marks import Marked, Span, runs_of
from byheart.data.records import MAX_RECORD_CHARACTERS, too_large
from byheart.data.tokenizer import leading_tokens
from byheart.errors import InputError

TEMPLATE, STORED = "model", "stored"
_SECONDS_A_MESSAGE = 0.002


class DialogueRenderer:
    def __init__(self, tokenizer: Any, training: Training) -> None:
        self._tokenizer, self._training, self._rendering = tokenizer, training, training.rendering
        self._template = ChatTemplate(tokenizer, training.own_template, training.rendering.date)
        self.bos = leading_tokens(tokenizer)

    def format_of(self, record: Dialogue) -> str:
        """`STORED`, `TEMPLATE` for the chat template, or a name from `FORMATS`."""
        given, rendering = self._training.chat_template, self._rendering
        if record.shape == "segments":
            return JOINED
        if record.stored and rendering.stored_text:
            return STORED
        if record.shape in ("chat", "completion"):
            return rendering.chat_format or TEMPLATE
        if rendering.pair_format:
            return rendering.pair_format
        if given not in (None, "alpaca"):
            return TEMPLATE
        if record.shape == "alpaca":
            return TEMPLATE if self._template.source and given is None else ALPACA
        return TEMPLATE if self._template.source and len(record.messages) > 2 else JOINED

    def layout(self, record: Dialogue, where: str) -> Layout:
        name, end_token = self.format_of(record), self._tokenizer.eos_token or ""
        if name == STORED:
            return stored_layout(record, end_token)
        if name != TEMPLATE:
            form = SEGMENTS if record.shape == "segments" else FORMATS[name]
            return format_layout(form, record, self._rendering, end_token)
        if not self._template.source:
            raise InputError(
                f"{where} needs a chat template, and the tokenizer has none. Pass the trainer's Jinja file as "
                "--chat-template."
            )
        seconds, way = SECONDS + _SECONDS_A_MESSAGE * len(record.messages), "the trainer's template as --chat-template"
        try:
            with time_limit(seconds):
                layout = template_layout(self._template, record, self._rendering)
        except TemplateFailedError as error:
            raise InputError(
                f"{where}: the chat template fails on it ({error}). Fix the record, or give {way}."
            ) from None
        except TemplateTimeoutError:
            raise TimeLimitError(
                f"{where}: the chat template ran over its limit of {seconds:.0f} seconds. Fix it, or give {way}."
            ) from None
        if len(layout.text) > 2 * MAX_RECORD_CHARACTERS:
            raise too_large(where)
        return layout

    def marked(self, record: Dialogue, layout: Layout, where: str) -> tuple[Marked, list[tuple[int, Marked]]]:
        """The tokens and spans of the whole chat, and each branch with the number of tokens that it follows."""
        if not getattr(self._tokenizer, "is_fast", False):
            raise InputError(
                f"{where}: this tokenizer cannot say where an answer begins. Give one with a tokenizer.json."
            )
        encoded = encode_with_offsets(self._tokenizer, layout.text)
        bos = self.bos_to_add(encoded, has_bos=layout.has_bos)

        def tokens(span: Span) -> Span:
            first, last = encoded.tokens(span)
            return len(bos) + first, len(bos) + last

        ids = np.concatenate([np.array(bos, np.int32), encoded.ids])
        turns = [turn for turn in layout.turns if turn.message >= record.first_answer]
        is_auto = self._training.train_on == "auto"
        is_whole = record.shape == "chat" or record.is_text or self.format_of(record) == STORED
        trained, masked = np.full(len(ids), is_auto and is_whole), np.zeros(len(ids), bool)
        for turn in turns:
            trained[slice(*tokens(turn.loss))] = True
        if is_auto and record.shape == "completion" and trained.any():
            trained[trained.argmax() :] = True  # with the results of tools, as TRL's completion mask
        skipped = {turn for turn in layout.turns if is_masked(record.messages[turn.message])}
        for turn in skipped:
            masked[slice(*tokens(turn.loss))] = True
        if turns and skipped.issuperset(turns):
            masked[:] = True
        trained &= ~masked
        is_guess = is_auto and record.shape != "segments" and trained.any()
        assumed = runs_of(~trained & ~masked) if is_guess else []
        whole = Marked(ids, runs_of(~trained), [tokens(turn.answer) for turn in turns], assumed)
        tested, left_out = {turn.opening for turn in turns}, {turn.opening for turn in skipped}
        branches = []
        for fork, text, answer in layout.branches:
            if fork in left_out or (self._training.train_on == "answers" and fork not in tested):
                continue
            at = encoded.tokens((fork, fork))[0]
            before = layout.text[encoded.starts[at] : fork] if at < len(encoded.ids) else ""  # of a token across it
            own = encode_with_offsets(self._tokenizer, before + text)
            if fork in tested:
                branch = Marked(own.ids, answers=[own.tokens((len(before) + answer[0], len(before) + answer[1]))])
            else:  # a turn of the prompt
                branch = Marked(own.ids, untrained=[(0, len(own.ids))], assumed=[(0, len(own.ids))])
            branches.append((len(bos) + at, branch))
        return whole, branches

    def bos_to_add(self, encoded: Encoded, *, has_bos: bool) -> list[int]:
        """A trainer that tokenizes a rendered chat as plain text adds a BOS even where the template wrote one."""
        is_missing = has_bos and encoded.ids[: len(self.bos)].tolist() != self.bos
        return self.bos if is_missing != self._rendering.other_lead else []


class TimeLimitError(InputError):
    """The chat template timed out. Other renderings of the record are not tried, as they would time out too."""
