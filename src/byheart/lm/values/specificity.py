"""Which texts are specific to one person's records."""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable

from byheart.lm.pii import Values
from byheart.lm.values.words import Shape, word_texts, words_of

Records = Callable[[], Iterable[tuple[Hashable, str]]]  # each one's owner and text. Copies of a record have one owner

_FEW_OWNERS = 3
_SOME_OWNERS, _MOST_OWNERS = 12, 200  # that can be linked
_MOST_SHARE = 0.1  # of all owners, in between those two
_SENTENCE = re.compile(r"(?<=[.!?])\s|\n|<[^<>]{1,40}>")


def specific(texts: Iterable[str], records: Records) -> set[str]:
    """Those that at most three owners have, or two for plain words; and those of more that something links.

    Without subjects, each of a person's records is an owner. The link is a name or a code in another sentence, which
    all of those records have and few others do.
    """
    sought, everyone = Values(texts), set[int]()
    owners, links = defaultdict[str, set[Hashable]](set), dict[str, set[str]]()
    for owner, record in records():
        everyone.add(hash(owner))
        for text in {text for _, text in sought.places(record)}:
            if len(owners[text]) <= _MOST_OWNERS:
                owners[text].add(owner)
    most = min(max(_SOME_OWNERS, _MOST_SHARE * len(everyone)), _MOST_OWNERS, len(everyone) - 1)
    found = {
        text
        for text in texts
        if len(owners[text]) <= (2 if text.replace(" ", "").isalpha() and text.islower() else _FEW_OWNERS)
    }
    shared = {text for text, own in owners.items() if len(own) <= most} - found
    if not shared:
        return found
    sought = Values(shared)
    for _, record in records():
        if held := {text for _, text in sought.places(record)}:
            sentences = [(each, _marks(each)) for each in _SENTENCE.split(record)]
            for text in held:
                own = set(word_texts(text))
                marks = {mark for sentence, marks in sentences if text not in sentence for mark in marks} - own
                links[text] = links.get(text, marks) & marks
    wanted, counts = set[str]().union(*links.values()), defaultdict[str, set[Hashable]](set)
    for owner, record in records() if wanted else ():
        for mark in wanted.intersection(word_texts(record)):
            if len(counts[mark]) <= 2 * _MOST_OWNERS:
                counts[mark].add(owner)
    sizes = Counter({mark: len(own) for mark, own in counts.items()})
    return found | {
        text for text, marks in links.items() if any(sizes[mark] <= 2 * len(owners[text]) for mark in marks)
    }


def _marks(sentence: str) -> set[str]:
    return {word.text for word in words_of(sentence) if word.shape in (Shape.CODED, Shape.NAME) and len(word.text) > 1}
