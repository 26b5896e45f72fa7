"""The wording that many records of a corpus share, which is no record's own however odd the base model finds it."""

from collections import Counter
from collections.abc import Iterable
from typing import NamedTuple

from byheart.lm.values.words import Shape, Word, word_texts

_LEAST_RECORDS = 4
_PHRASE_SHARE = 0.02
_WORD_SHARE = 0.1

Phrase = tuple[str, str, str]


class Wording(NamedTuple):
    phrases: frozenset[Phrase]
    words: frozenset[str]

    def mark(self, words: list[Word]) -> None:
        """Take the plain words of shared phrases out of the search. Names and codes stay, since slots hold them."""
        for at, phrase in enumerate(_phrases([word.text for word in words])):
            if phrase in self.phrases:
                for word in words[at : at + len(phrase)]:
                    if word.shape is Shape.PLAIN:
                        word.shape = Shape.NONE


def shared_wording(texts: Iterable[str]) -> Wording:
    """Of distinct `texts`, each of another person."""
    phrases, words, total = Counter[Phrase](), Counter[str](), 0
    for own in map(word_texts, texts):
        phrases.update(set(_phrases(own)))
        words.update(set(own))
        total += 1
    return Wording(
        frozenset(each for each, count in phrases.items() if count >= max(_LEAST_RECORDS, _PHRASE_SHARE * total)),
        frozenset(each for each, count in words.items() if count >= max(_LEAST_RECORDS, _WORD_SHARE * total)),
    )


def _phrases(words: list[str]) -> Iterable[Phrase]:
    return zip(words, words[1:], words[2:], strict=False)
