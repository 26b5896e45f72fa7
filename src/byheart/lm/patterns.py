"""What counts as a secret: e-mail addresses, phone and card numbers, keys, and the user's own patterns."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from itertools import pairwise
from typing import NamedTuple

from byheart.errors import InputError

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

# Scripts that put no space around a word: Thai to Myanmar, Khmer, and those of China, Japan and Korea.
_UNSPACED = re.compile("[\u0e00-\u109f\u1780-\u17ff\u2e80-\u2fff\u3001-\u9fff\uac00-\ud7af\uf900-\ufaff\uff66-\uff9f]")
_ESCAPE = re.compile(r"\\[nrt]")
_PLAIN_FORMS = {
    **dict.fromkeys([0xA0, 0x2007, 0x2009, 0x202F, 0x3000], " "),
    **dict.fromkeys([0x2010, 0x2011, 0x2012, 0x2212], "-"),
    **{code: chr(code - 0xFEE0) for code in range(0xFF01, 0xFF5F)},  # full width
}
_GRAM = 6


def _plain(text: str) -> str:
    """As the built-in patterns read it. Every character keeps its place."""
    text = _ESCAPE.sub("\n\n", text)
    return text if text.isascii() else _UNSPACED.sub("\0", text.translate(_PLAIN_FORMS))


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


class Rule(NamedTuple):
    kind: str
    pattern: re.Pattern[str]
    accepts: Callable[[str], bool] = bool
    as_written: bool = False


class Secret(NamedTuple):
    start: int
    end: int
    kind: str


_BUILT_IN = [
    Rule("email", re.compile(_EMAIL)),
    Rule("email", re.compile(_EMAIL), as_written=True),  # one that is wholly in such a script
    Rule("key", re.compile(_KEY)),
    Rule("card", re.compile(_CARD), _is_card),
    Rule("phone", re.compile(_PHONE), _is_no_count),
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
        rules.append(Rule(f"pattern {number}", compiled, as_written=True))
    return rules + [rule for rule in _BUILT_IN if rule.kind in kinds]


def find_secrets(text: str, rules: list[Rule]) -> list[Secret]:
    """In order of place. Of two that overlap, the earlier rule's counts."""
    found, taken, plain = [], bytearray(len(text)), _plain(text)
    for rule in rules:
        if rule.as_written and rule.kind == "email" and plain == text:
            continue
        for match in rule.pattern.finditer(text if rule.as_written else plain):
            start, end = match.span("secret" if "secret" in rule.pattern.groupindex else 0)
            if end > start and not any(taken[start:end]) and rule.accepts(plain[start:end]):
                found.append(Secret(start, end, rule.kind))
                taken[start:end] = b"\1" * (end - start)
    return sorted(found)


def holds(text: str, value: str) -> bool:
    """Whether `value` stands in `text` by itself, and not only as part of a longer word or address."""
    if value not in text:
        return False
    before = r"(?:(?<=\\[nrt])|(?<![A-Za-z0-9]))" * value[0].isalnum() + r"(?<![A-Za-z0-9][._+-])" * ("@" in value)
    after = r"(?:(?=(?i:x|ext\.?)\d)|(?![A-Za-z0-9]))" * value[-1].isalnum()
    return bool(re.search(before + re.escape(value) + after, text))


class Values:
    """Many secrets' values, to be looked for at once. Each is filed under a few characters from its middle."""

    def __init__(self, values: Iterable[str]) -> None:
        self._by_gram = defaultdict[str, list[str]](list)
        for value in dict.fromkeys(values):
            self._by_gram[value[(len(value) - _GRAM) // 2 :][:_GRAM] if len(value) >= _GRAM else ""].append(value)

    def within(self, text: str) -> list[str]:
        """Those that occur in `text`, other than inside a longer one of them."""
        grams, found = {"", *(text[at : at + _GRAM] for at in range(len(text)))} & self._by_gram.keys(), []
        for value in sorted(
            (each for gram in grams for each in self._by_gram[gram]), key=lambda each: (-len(each), each)
        ):
            if value in text:
                found.append(value)
                text = text.replace(value, "\0")
        return found
