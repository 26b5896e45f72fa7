"""E-mail addresses, in any script."""

import re
from collections.abc import Iterator

from byheart.lm.pii.rule import Span
from byheart.lm.pii.scripts import blank_unspaced

_MARKS = r"\u0300-\u036f\u0900-\u0963\u0970-\u0dff\u0e31-\u0e4e"  # accents and vowel signs, which \w leaves out
_ADDRESS = re.compile(
    rf"""(?x)(?<![^\W_])(?![ubfrN]')                                  # no prefix of a quoted string
    [^\W_](?:[\w{_MARKS}.%+-]|(?<=[^\W\d_])['\u2019](?=[^\W\d_])){{0,63}}+
    @[^\W_][\w{_MARKS}.-]{{0,200}}\.(?:(?i:xn--[a-z\d-]{{1,58}}[a-z\d])|(?:[^\W\d_]|[{_MARKS}]){{2,24}})"""
)
_NO_MAILBOX = re.compile(r"(?i)^git@|\.(?:png|jpe?g|gif|svg|webp|pdf|js|css|html?|json|txt|utf|service)$")


def addresses(text: str) -> Iterator[Span]:
    """In a script without spaces, the words around an address are part of it only if there is no other reading."""
    if "@" not in text:
        return
    for reading in dict.fromkeys([blank_unspaced(text), text]):
        yield from (each.span() for each in _ADDRESS.finditer(reading) if not _NO_MAILBOX.search(each[0]))
