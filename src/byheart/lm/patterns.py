"""What counts as a secret: e-mail addresses, phone and card numbers, keys, and the user's own patterns."""

import re
from collections.abc import Callable, Sequence
from typing import NamedTuple

from byheart.errors import InputError

_EMAIL = r"(?<![\w.%+-])[\w.%+-]{1,64}@[A-Za-z0-9][A-Za-z0-9.-]{0,200}\.[A-Za-z]{2,24}"
_CARD = (
    r"(?<![\w+-])(?<!\d[.,])(?:\d{4}([ -])\d{4}\1\d{4}\1\d{4}|\d{4}([ -])\d{6}\2\d{4,5}|[2-6]\d{12,18})(?!\w|[.-]\d)"
)
_PHONE = r"""(?x)(?<![\w+])(?<!\d[.-])(?:
      \+\d(?:[ .()-]{0,2}\d){7,14}                                   # with a country code
    | (?:1[ .-])?(?:\(\d{3}\)[ .-]?|\d{3}[ .-])\d{3}[ .-]\d{4}       # North American
    | \(?0\d{1,4}\)?[ /-]\d{3,4}[ -]?\d{3,4} | 0\d(?:[ .]\d\d){4}    # with a trunk zero
    | [2-9]\d\d-\d{4}                                                # local
)(?!\w|[.-]\d)"""
_NAMED_PHONE = (
    r"(?i)\b(?:phone|tel|telephone|mobile|cell|fax|call)\b[^\d\n]{0,24}(?P<secret>\d(?:[ .-]?\d){6,14})(?!\w)"
)
_KEY = r"""(?x)(?<![\w-])(?:
      (?:[sprw]k|gh[pousr]|github_pat|glpat|hf|xox[a-z]|npm|whsec)[_-](?=[\w-]{0,200}(?:\d|[A-Z]))[\w-]{8,200}
    | (?:AKIA|ASIA)[A-Z0-9]{16} | AIza[\w-]{35} | eyJ[\w-]{8,200}\.[\w-]{8,400}\.[\w-]{8,400}
    | [0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}
)(?![\w-])"""
_NAMED_KEY = (
    r"(?i)(?:key|token|secret|passw(?:or)?d|passcode|\bpwd|\bbearer)[\"']?(?:\s{0,4}[:=]|\s+is:?)?\s{0,4}[\"']?(?<![a-z])"
    r"(?P<secret>(?=[\w+/!@#$%&*-]{0,200}\d)[\w+/!@#$%&*-]{8,200}={0,2})"
)
_RANDOM = r"(?<![\w+/])[A-Za-z0-9+/]{24,200}={0,2}(?![\w+/])"


def _is_card(text: str) -> bool:
    """Digits in a card's groups count as they are. A bare run must pass Luhn's check."""
    if not text.isdigit():
        return True
    return sum(sum(divmod(int(digit) * (1 + place % 2), 10)) for place, digit in enumerate(reversed(text))) % 10 == 0


def _looks_random(text: str) -> bool:
    """It changes between capitals, small letters and digits far more often than names and paths do."""
    runs = re.findall(r"[A-Z]?[a-z]+|[A-Z]+|\d+", text)
    return len(runs) > len(text) / 3.5 and len(re.findall(r"\d+", text)) > 1 and text.count("/") < 4


class Rule(NamedTuple):
    kind: str
    pattern: re.Pattern[str]
    accepts: Callable[[str], bool] = bool


class Secret(NamedTuple):
    start: int
    end: int
    kind: str


_BUILT_IN = [
    Rule("email", re.compile(_EMAIL)),
    Rule("key", re.compile(_KEY)),
    Rule("card", re.compile(_CARD), _is_card),
    Rule("phone", re.compile(_PHONE)),
    Rule("phone", re.compile(_NAMED_PHONE)),
    Rule("key", re.compile(_NAMED_KEY)),
    Rule("key", re.compile(_RANDOM), _looks_random),
]
KINDS = ("email", "phone", "card", "key")


def rules_for(kinds: Sequence[str], patterns: Sequence[str]) -> list[Rule]:
    """The user's patterns come first. One with a group called `secret` means only that part."""
    rules = []
    for number, pattern in enumerate(patterns, 1):
        try:
            compiled = re.compile(pattern)
        except (re.error, TypeError, OverflowError, RecursionError) as error:
            cause = getattr(error, "msg", "it is no text")
            raise InputError(
                f"Pattern {number} is no valid regular expression ({cause}). Mend that --pattern."
            ) from None
        if compiled.fullmatch(""):
            raise InputError(f"Pattern {number} matches the empty text. Make that --pattern ask for a character.")
        rules.append(Rule(f"pattern {number}", compiled))
    return rules + [rule for rule in _BUILT_IN if rule.kind in kinds]


def find_secrets(text: str, rules: list[Rule]) -> list[Secret]:
    """In order of place. Of two that overlap, the earlier rule's counts."""
    found, taken = [], bytearray(len(text))
    for rule in rules:
        for match in rule.pattern.finditer(text):
            start, end = match.span("secret" if "secret" in rule.pattern.groupindex else 0)
            if end > start and not any(taken[start:end]) and rule.accepts(text[start:end]):
                found.append(Secret(start, end, rule.kind))
                taken[start:end] = b"\1" * (end - start)
    return sorted(found)
