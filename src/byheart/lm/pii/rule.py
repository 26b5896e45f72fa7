"""The kinds of secret, and a rule that finds one."""

from collections.abc import Callable, Iterable
from typing import NamedTuple

KNOWN = "known"  # a value from --values that no rule matches
RECORD_SPECIFIC = "record_specific"  # no rule matches these: the audit finds them by their surprisal
KINDS = ("email", "phone", "card", "key", "iban", "national_id", "ip_address", RECORD_SPECIFIC)

Span = tuple[int, int]


class Rule(NamedTuple):
    kind: str
    find: Callable[[str], Iterable[Span]]
    pattern: str | None = None  # of the user's own
    as_written: bool = False  # it reads the text itself, and not its plain form
