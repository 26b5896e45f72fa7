"""The built-in rules, in order of precedence."""

import re
from collections.abc import Callable, Iterator
from functools import partial
from itertools import pairwise

from byheart.lm.pii.rule import Rule, Span
from byheart.lm.pii.scripts import blank_unspaced

_EMAIL = r"(?<![^\W_])[^\W_][\w.%+-]{0,63}@[^\W_][\w.-]{0,200}\.[^\W\d_]{2,24}"
_CARD = r"""(?x)(?<![^\W_])(?<![+-])(?<!\d\.)(?<!\b\d,)(?:
    \d{4}([ -])\d{4}\1\d{4}\1\d{4} | \d{4}([ -])\d{6}\2\d{4,5} | [2-6]\d{12,18}
)(?![^\W_]|[.-]\d)"""
_PHONE = r"""(?x)(?<![^\W_])(?<!\+)(?<!\d[.-])(?:
      \+\d(?:[ .()-]{0,2}\d){7,14}                                   # with a country code
    | (?:1[ .-])?(?:\(\d{3}\)[ .-]?|\d{3}[ .-])\d{3}[ .-]\d{4}       # North American
    | \(?0\d{1,4}\)?[ /-]\d{3,4}[ -]?\d{3,4} | 0[1-9](?:[ .]\d\d){4} # with a trunk zero
    | [2-9]\d\d-\d{4}                                                # local
)(?:(?=(?i:x|ext\.?)\d)|(?![^\W_]|[.-]\d))"""
_NAMED_PHONE = (
    r"(?i)(?<![a-z])(?:phone|tel|telephone|mobile|cell|fax|call)(?![a-z])[^\d\n]{0,24}"
    r"(?P<secret>\d(?:[ .-]?\d){6,14})(?:(?=x\d)|(?![^\W_]))"
)
_KEY = r"""(?x)(?<![^\W_])(?<!-)(?:
      (?:[sprw]k|gh[pousr]|github_pat|glpat|hf|xox[a-z]|npm|whsec)[_-](?=[\w-]{0,200}(?:\d|[A-Z]))[\w-]{8,200}
    | (?:AKIA|ASIA)[A-Z0-9]{16} | AIza[\w-]{35} | eyJ[\w-]{8,200}\.[\w-]{8,400}\.[\w-]{8,400}
    | [0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}
)(?![^\W_]|-)"""
_NAMED_KEY = (
    r"(?i)(?:key|token|secret|passw(?:or)?d|passcode|\bpwd|\bbearer)[\"']?(?:\s{0,4}[:=]|\s+is:?)?\s{0,4}[\"']?(?<![a-z])"
    r"(?P<secret>(?=[\w+/!@#$%&*-]{0,200}\d)[\w+/!@#$%&*-]{8,200}={0,2})"
)
_RANDOM = r"(?<![\w+/])[A-Za-z0-9+/]{24,200}={0,2}(?![\w+/])"


def _is_no_count(text: str) -> bool:
    """Years and line numbers come in groups too, and count up."""
    groups = re.findall(r"\d+", text)
    return len(groups) < 3 or any(int(after) - int(before) != 1 for before, after in pairwise(groups))


def _is_card(text: str) -> bool:
    """Digits in a card's groups need not pass Luhn's check, and a bare run must."""
    if not text.isdigit():
        return _is_no_count(text)
    return sum(sum(divmod(int(digit) * (1 + place % 2), 10)) for place, digit in enumerate(reversed(text))) % 10 == 0


def _looks_random(text: str) -> bool:
    """It changes between capitals, small letters and digits far more often than names and paths do."""
    runs = re.findall(r"[A-Z]?[a-z]+|[A-Z]+|\d+", text)
    return len(runs) > len(text) / 3.5 and len(re.findall(r"\d+", text)) > 1 and text.count("/") < 4


def _spans(pattern: str, accepts: Callable[[str], bool], text: str) -> Iterator[Span]:
    group = "secret" if "<secret>" in pattern else 0
    return (each.span(group) for each in re.finditer(pattern, blank_unspaced(text)) if accepts(each[group]))


def _whole_addresses(text: str) -> Iterator[Span]:
    return (each.span() for each in re.finditer(_EMAIL, text))


BUILT_IN = [
    Rule("email", partial(_spans, _EMAIL, bool)),
    Rule("email", _whole_addresses),
    Rule("key", partial(_spans, _KEY, bool)),
    Rule("card", partial(_spans, _CARD, _is_card)),
    Rule("phone", partial(_spans, _PHONE, _is_no_count)),
    Rule("phone", partial(_spans, _NAMED_PHONE, bool)),
    Rule("key", partial(_spans, _NAMED_KEY, bool)),
    Rule("key", partial(_spans, _RANDOM, _looks_random)),
]
