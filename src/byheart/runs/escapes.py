"""Users' text, made harmless in a terminal, a page or a spreadsheet."""

import re

# Control characters act on a terminal, and these invisible ones reorder or hide the text around them.
_ACTIVE = re.compile(
    "[\x00-\x08\x0b-\x1f\x7f-\x9f\u061c\u200b\u200e\u200f\u2028-\u202e\u2066-\u2069\ud800-\udfff\ufeff]"
)


def inert(text: str) -> str:
    """`text` with every character that would act, rather than show, spelled out as its escape."""
    return _ACTIVE.sub(lambda found: found[0].encode("unicode_escape").decode(), text)
