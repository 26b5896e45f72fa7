"""Turning records into the tokens that the trainer saw: the rendering, the padding, the loss mask and the limit."""

from collections import Counter
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from byheart.data.chat.dialogues import Dialogue
from byheart.data.chat.renderer import DialogueRenderer
from byheart.data.chat.settings import Training
from byheart.data.chat.token_chats import ChatFinder
from byheart.data.long_text import PIECE_CHARACTERS, encode_long, encode_with_offsets
from byheart.data.marks import Marked, Span
from byheart.data.records import FileText
from byheart.data.tokenizer import encode
from byheart.data.tokens.padding import unpadded
from byheart.errors import InputError


class Renderer:
    """`counts` adds up what the length limit took away, and the records with each kind of problem."""

    def __init__(self, tokenizer: Any, training: Training) -> None:
        self._tokenizer, self._training = tokenizer, training
        self._dialogues = DialogueRenderer(tokenizer, training)
        self._chats = ChatFinder(tokenizer, training.own_template)
        self._is_fast = getattr(tokenizer, "is_fast", False)
        self.counts: Counter[str] = Counter()

    def __call__(self, contents: list[Any], locations: list[str]) -> list[Marked]:
        """`locations` name the records in errors."""
        for content, where in zip(contents, locations, strict=True):
            if self._tokenizer is None and isinstance(content, str | Dialogue) and len(content):
                raise InputError(
                    f"{where} is text, and no tokenizer could be loaded. Name the one used in training "
                    "with --tokenizer (tokenizer= in Python), or give records with input_ids."
                )
        contents = [self._with_line_ends(each) if isinstance(each, FileText) else each for each in contents]
        answers = [self._chats.in_text(each) if isinstance(each, str) and self._is_fast else [] for each in contents]
        batched = {at: each for at, each in enumerate(contents) if self._is_batched(each) and not answers[at]}
        encoded = dict(zip(batched, encode(self._tokenizer, list(batched.values())), strict=True))
        results = []
        for at, (content, where) in enumerate(zip(contents, locations, strict=True)):
            if not len(content):
                marked = Marked(np.empty(0, np.int64))
            elif answers[at]:
                marked = self._rendered_chat(content, answers[at])
            elif isinstance(content, str):
                ids = np.array(encoded[at], np.int64) if at in encoded else encode_long(self._tokenizer, content)
                marked = self._text(ids)
            elif isinstance(content, Dialogue):
                marked = self._dialogue(content, where)
            else:
                marked = self._ids(content if isinstance(content, Marked) else Marked(content))
            results.append(replace(marked, untrained=[], assumed=[]) if self._training.train_on == "all" else marked)
        return results

    def _with_line_ends(self, text: str) -> str:
        if "\r" not in text:
            return text
        self.counts["carriage_returns"] += 1
        return text if self._training.rendering.carriage_returns else text.replace("\r\n", "\n").replace("\r", "\n")

    def _is_batched(self, content: Any) -> bool:
        """A long text is tokenized in pieces instead, which takes the offsets of a fast tokenizer."""
        return isinstance(content, str) and bool(content) and (len(content) <= PIECE_CHARACTERS or not self._is_fast)

    def _rendered_chat(self, text: str, answers: list[Span]) -> Marked:
        encoded = encode_with_offsets(self._tokenizer, text)
        bos = self._dialogues.bos_to_add(encoded, has_bos=True)
        spans = [(len(bos) + first, len(bos) + last) for first, last in map(encoded.tokens, answers)]
        ids = np.concatenate([np.array(bos, np.int32), encoded.ids])
        return self._truncated(Marked(ids, answers=spans), self._training.max_length)

    def _text(self, ids: NDArray[Any]) -> Marked:
        limit = self._training.max_length
        if limit and ids[: len(bos := self._dialogues.bos)].tolist() != bos:  # the trainer's BOS took a position
            limit = max(limit - len(bos), 0)
        return self._truncated(Marked(ids), limit)

    def _ids(self, record: Marked) -> Marked:
        kept = unpadded(record.ids, self._tokenizer)
        if kept.stop - kept.start < len(record) and not record.branches:
            self.counts["padded"] += 1
            record = record.between(kept.start, kept.stop)
            if kept.start:  # what followed masked padding has no prompt
                record = replace(record, answers=[each for each in record.answers if each[0] > 1])
        if self._tokenizer is not None and not record.answers and all(end <= 1 for _, end in record.untrained):
            answers = self._chats.in_ids(record.ids)
            self.counts["unmarked"] += 1
            if answers is None:
                self.counts["unknown_markers"] += 1
            record = replace(record, answers=answers or [])
        return self._truncated(record, self._training.max_length)

    def _dialogue(self, record: Dialogue, where: str) -> Marked:
        layout, limit = self._dialogues.layout(record, where), self._training.max_length
        if layout.drops_text:
            self.counts["unshown"] += 1
        if layout.drops_tools:
            self.counts["unshown_tools"] += 1
        if record.has_system_field and not self._training.rendering.system_field:
            self.counts["unshown_system"] += 1
        whole, branches = self._dialogues.marked(record, layout, where)
        if limit is not None:
            branches = [(fork, branch.between(0, limit - fork)) for fork, branch in branches if fork < limit]
        return self._truncated(whole, limit).with_branches(branches)

    def _truncated(self, record: Marked, limit: int | None) -> Marked:
        if limit is None or len(record) <= limit:
            return record
        kept = record.between(0, limit)
        self.counts.update(documents=1, tokens=len(record) - limit, answers=len(record.answers) - len(kept.answers))
        self.counts["shortened"] += sum(start < limit < end for start, end in record.answers)
        return kept
