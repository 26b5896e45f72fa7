"""What counts as a secret: e-mail addresses, phone and card numbers, keys, and the user's own patterns."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import regex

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
_PATTERN_SECONDS = 2  # for one of the user's patterns on one block of text
_PATTERN_SIZE = 100_000  # with its counted repeats written out, as the regex module compiles it
_PATTERN_PIECE = re.compile(r"\{(\d+)(?:,\d*)?\}|\\.|\[(?:\\.|[^\]])+\]|.", re.DOTALL)

# What may not stand beside a value, or it would be part of a longer word or address.
_WORD_START = re.compile(r"(?<=\\[nrt])|(?<![A-Za-z0-9])")
_WORD_END = re.compile(r"(?=(?i:x|ext\.?)\d)|(?![A-Za-z0-9])")
_ADDRESS_START = re.compile(r"(?<![A-Za-z0-9][._+-])")
_ADDRESS_END = re.compile(r"(?!\.[a-z]{2})")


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
    pattern: re.Pattern[str] | regex.Pattern[str]  # the user's are of the second kind, which takes a time limit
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
RECORD_SPECIFIC = "record_specific"  # no rule matches these: the audit finds them by their surprisal
KINDS = ("email", "phone", "card", "key", RECORD_SPECIFIC)


def rules_for(kinds: Sequence[str], patterns: Sequence[str]) -> list[Rule]:
    """The user's patterns come first. One with a group called `secret` means only that part."""
    rules = []
    for number, pattern in enumerate(patterns, 1):
        try:
            re.compile(pattern)  # the syntax is Python's
            if _unrolled_size(pattern) > _PATTERN_SIZE:
                raise InputError(
                    f"Pattern {number} asks for over {_PATTERN_SIZE:,} repeats. Lower the counts in that --pattern."
                )
            rule = Rule(f"pattern {number}", regex.compile(pattern), as_written=True)
        except (re.error, regex.error, TypeError, OverflowError, RecursionError) as error:
            cause = getattr(error, "msg", "it is no text")
            raise InputError(
                f"Pattern {number} is no valid regular expression ({cause}). Mend that --pattern."
            ) from None
        if _spans(rule, ""):
            raise InputError(f"Pattern {number} matches the empty text. Make that --pattern ask for a character.")
        rules.append(rule)
    return rules + [rule for rule in _BUILT_IN if rule.kind in kinds]


def _unrolled_size(pattern: str) -> int:
    sizes, last = [0], 0  # of each open group, and of the piece that a count would repeat
    for piece in _PATTERN_PIECE.finditer(pattern):
        if piece[0] == "(":
            sizes.append(0)
        elif piece[1]:
            sizes[-1] += last * max(int(piece[1]) - 1, 0)
        else:
            last = sizes.pop() if piece[0] == ")" and len(sizes) > 1 else 1
            sizes[-1] += last
    return sum(sizes)


def _spans(rule: Rule, text: str) -> list[tuple[int, int]]:
    pattern, group = rule.pattern, "secret" if "secret" in rule.pattern.groupindex else 0
    limit: dict[str, Any] = {} if isinstance(pattern, re.Pattern) else {"timeout": _PATTERN_SECONDS}
    try:
        return [match.span(group) for match in pattern.finditer(text, **limit)]
    except TimeoutError:
        raise InputError(
            f"{rule.kind.capitalize()} ran for over {_PATTERN_SECONDS} seconds on {len(text):,} characters. Rewrite "
            "that --pattern so that it can match a text in only one way, with no repeat inside a repeat."
        ) from None


def find_secrets(text: str, rules: list[Rule]) -> list[Secret]:
    """In order of place. Of two that overlap, the earlier rule's counts."""
    found, taken, plain = [], bytearray(len(text)), _plain(text)
    for rule in rules:
        if rule.as_written and rule.kind == "email" and plain == text:
            continue
        for start, end in _spans(rule, text if rule.as_written else plain):
            if end > start and not any(taken[start:end]) and rule.accepts(plain[start:end]):
                found.append(Secret(start, end, rule.kind))
                taken[start:end] = b"\1" * (end - start)
    return sorted(found)


def holds(text: str, value: str) -> bool:
    """Whether `value` stands in `text` by itself, and not only as part of a longer word or address."""
    start = text.find(value)
    while start >= 0 and not _stands_alone(text, start, value):
        start = text.find(value, start + 1)
    return start >= 0


def _stands_alone(text: str, start: int, value: str) -> bool:
    end = start + len(value)
    if "@" in value and not (_ADDRESS_START.match(text, start) and _ADDRESS_END.match(text, end)):
        return False
    if value[0].isalnum() and not _WORD_START.match(text, start):
        return False
    return not value[-1].isalnum() or bool(_WORD_END.match(text, end))


class Values:
    """Many secrets' values, to be looked for at once in a time that does not grow with their number.

    The first characters at a place tell which lengths a value could have there, and each length is one look-up.
    """

    def __init__(self, values: Iterable[str]) -> None:
        self._values, self._lengths = set(values), defaultdict[str, set[int]](set)
        self._gram = min([_GRAM, *map(len, self._values)])
        for value in self._values:
            self._lengths[value[: self._gram]].add(len(value))

    def within(self, text: str) -> list[str]:
        """Those that occur in `text`, other than inside a longer one of them. The longest come first."""
        return _outermost(self._places(text), len(text))

    def held_by(self, text: str) -> list[str]:
        """The same, of those that stand by themselves as `holds` has it."""
        return _outermost((each for each in self._places(text) if _stands_alone(text, *each)), len(text))

    def _places(self, text: str) -> Iterator[tuple[int, str]]:
        for start in range(len(text)):
            for length in self._lengths.get(text[start : start + self._gram], ()):
                if (value := text[start : start + length]) in self._values:
                    yield start, value


def _outermost(places: Iterable[tuple[int, str]], characters: int) -> list[str]:
    found, taken = dict[str, None](), bytearray(characters)
    for start, value in sorted(places, key=lambda each: (-len(each[1]), each[1])):
        if not any(taken[start : start + len(value)]):
            found[value] = None
            taken[start : start + len(value)] = b"\1" * len(value)
    return list(found)
