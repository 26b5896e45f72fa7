"""Finding the answers in chats that a trainer has rendered already, as text or as token ids, by their markers."""

import re
from contextlib import suppress
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from byheart.data.chat.formats import CHAT_FORMATS
from byheart.data.chat.template import SECONDS, ChatTemplate, Markers, TemplateTimeoutError, time_limit
from byheart.data.chat.variants import ANY_EMPTY_THINK
from byheart.data.marks import Span
from byheart.data.tokenizer import decode

_PROBED_TOKENS = 8192  # a chat's first answer begins within them
_MIN_MARKER = 3  # characters; a shorter one is in any text
_LIKE_A_CHAT = re.compile(r"(?i)[<\[|｜▁_#]\s?(assistant|/inst|im_start|start_of_turn|response:)|\n(assistant|gpt)\s?:")  # noqa: RUF001


class ChatFinder:
    def __init__(self, tokenizer: Any, template: str | None = None) -> None:
        self._tokenizer, self._template, self._pieces = tokenizer, template, dict[int, str]()

    @cached_property
    def _known(self) -> list[Markers]:
        """The markers of the tokenizer's template, then those of other formats that cannot occur in prose."""
        known, end_token = [], self._tokenizer.eos_token or ""
        with suppress(TemplateTimeoutError), time_limit(SECONDS):
            own = ChatTemplate(self._tokenizer, self._template).markers({})
            if len((own.user_end + own.header).strip()) >= _MIN_MARKER:
                known.append(own)
        for form in CHAT_FORMATS.values():
            if form.header.startswith(("<", "[")):
                beginning, _, user_end = form.user.replace("{eos}", end_token).partition("{}")
                end = form.end.replace("{eos}", end_token)
                known.append(Markers(beginning, user_end, form.header, "", end, end))
        return list(dict.fromkeys(known))

    def in_text(self, text: str) -> list[Span]:
        """Only in a text that also begins as a chat does: a document may quote one."""
        bos = self._tokenizer.bos_token or ""
        for markers in self._known:
            opening = markers.beginning.removeprefix(bos)[:_MIN_MARKER]
            if text.startswith((opening, bos + opening)) and markers.user_end + markers.header in text:
                return _answers(text, markers)
        return []

    def in_ids(self, ids: NDArray[Any]) -> list[Span] | None:
        """None for ids that look like a chat whose markers are unknown."""
        start = "".join(self._token_texts(ids[:_PROBED_TOKENS]))
        markers = next((each for each in self._known if each.user_end + each.header in start), None)
        if markers is None:
            return None if _LIKE_A_CHAT.search(start) else []
        pieces = self._token_texts(ids)
        ends = np.cumsum([len(each) for each in pieces])
        return [
            (int(np.searchsorted(ends, first, "right")), int(np.searchsorted(ends, last, "left")) + 1)
            for first, last in _answers("".join(pieces), markers)
        ]

    def _token_texts(self, ids: NDArray[Any]) -> list[str]:
        """Each token's text. Alone, a token would lose the space before it."""
        tokens = ids.tolist()
        for token in set(tokens) - self._pieces.keys():
            if 0 <= token < self._vocabulary:
                once, twice = (decode(self._tokenizer, np.array([token] * count)) for count in (1, 2))
                self._pieces[token] = twice[len(once) :] or once
            else:
                self._pieces[token] = "?"  # the store refuses it, and names the record
        return [self._pieces[token] for token in tokens]

    @cached_property
    def _vocabulary(self) -> int:
        return len(self._tokenizer)


def _answers(text: str, markers: Markers) -> list[Span]:
    endings = [re.escape(each.strip() or each) for each in (markers.end, markers.last_end) if each]
    ending, spans = re.compile("|".join([*endings, r"\Z"])), []
    header, end = markers.user_end + markers.header, 0
    while (at := text.find(header, end)) >= 0:
        start = at + len(header)
        if empty := ANY_EMPTY_THINK.match(text, start):
            start = empty.end()
        end = found.start() if (found := ending.search(text, start)) else len(text)
        if end > start:
            spans.append((start, end))
        if len(markers.header.strip()) >= _MIN_MARKER:  # one as short as "a: " counts only after the end of a turn
            header = markers.header
    return spans


def holds_chats(ids: NDArray[Any], tokenizer: Any) -> bool:
    return tokenizer is not None and ChatFinder(tokenizer).in_ids(ids[:_PROBED_TOKENS]) != []
