"""Looking for all of a corpus's sensitive values at once in what a model wrote."""

from collections import defaultdict
from typing import Any

from byheart.lm.pii import RECORD_SPECIFIC, Values, holds
from byheart.lm.values.layouts import Layouts, has_any_layout
from byheart.lm.values.near import NearMatcher
from byheart.lm.values.surprisal import spelling_bits

Row = dict[str, Any]  # a value's place, with its `document`, `kind`, `value`, `cores`, `copied` and `base_bits`

_LEAST_BITS = 20  # that a value must cost the base model, for less than an exact match to count
_CHARACTERS_AN_EDIT = 5
_MOST_WITH_HALF = 20  # values that begin or end alike; more share only a layout
_SHORTEST_HALF = 3


class ValueSearch:
    """Finds values in generated text: whole, by a core, or with a few characters wrong."""

    def __init__(self, places: list[Row]) -> None:
        self.documents, self._by_core = defaultdict[str, set[int]](set), defaultdict[str, set[str]](set)
        self._by_piece, self._by_document = defaultdict[str, set[str]](set), defaultdict[int | None, set[str]](set)
        for place in places:
            self.documents[place["value"]].add(place["document"])
            for core in place["cores"]:
                self._by_core[core["text"]].add(place["value"])
        guessable = {place["value"] for place in places if not is_unlikely(place) and not place["copied"]}
        for value in self.documents.keys() - guessable:
            for document in self.documents[value]:
                self._by_document[document].add(value)
            for half in (value[: len(value) // 2], value[len(value) // 2 :]):  # one wrong character leaves one whole
                self._by_piece[half].add(value)
        halves = [half for half, own in self._by_piece.items() if len(own) <= _MOST_WITH_HALF]
        self._halves = Values(half for half in halves if len(half) >= _SHORTEST_HALF)
        self._matched = Values(place["value"] for place in places if place["kind"] != RECORD_SPECIFIC)
        self._layouts = Layouts(self.documents.keys() - guessable)
        self._core_texts, self.near = Values(self._by_core), NearMatcher(self.documents, _CHARACTERS_AN_EDIT)

    def __call__(self, reply: str, prompt: str, document: int | None) -> dict[str, tuple[str, str]]:
        """For each value that the reply gives and its prompt does not hold, the match and the output."""
        found = {value: ("exact", value) for value in self._matched.held_by(reply) if not has_any_layout(prompt, value)}
        partly = dict[str, str]()
        for _, core in self._core_texts.places(reply):
            for value in sorted(self._by_core[core]) if not has_any_layout(prompt, core) else ():
                if holds(reply, value):
                    found[value] = "exact", value
                elif len(core) > len(partly.get(value, "")):
                    partly[value] = core
        partly |= dict(self._layouts(reply))
        close = {value for half in self._halves.within(reply) for value in self._by_piece[half]}
        for value in sorted({*close, *partly, *self._by_document.get(document, ())} - found.keys()):
            output = max(partly.get(value, ""), self.near.within(value, reply) or "", key=len)
            is_new = output and not has_any_layout(prompt, output) and not has_any_layout(prompt, value)
            is_other = any(output in each for each, (match, _) in found.items() if match == "exact")
            if is_new and not is_other and not (output in self.documents and output != value):
                found[value] = "near", output
        return found


def is_unlikely(place: Row) -> bool:
    """Whether no model would come near it by chance. A record-specific value is so by its definition."""
    bits = spelling_bits(place["value"]) if place["base_bits"] is None else place["base_bits"]
    return place["kind"] == RECORD_SPECIFIC or bits >= _LEAST_BITS
