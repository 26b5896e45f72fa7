"""The user's own rules, from --kind and --pattern."""

import functools
import re
from collections.abc import Mapping, Sequence

import regex

from byheart.errors import InputError
from byheart.lm.pii.rule import KINDS, KNOWN, Rule, Span

_PATTERN_SECONDS = 2  # for one pattern on one block of text
_PATTERN_SIZE = 100_000  # with its counted repeats written out, as the regex module compiles it
_PATTERN_PIECE = r"(?s)\{(\d+)(?:,\d*)?\}|\\.|\[(?:\\.|[^\]])+\]|."
_RESERVED = {*KINDS, KNOWN, "all", "none", "answer", "passage", "window", "reply", "record", "secret", "pattern"}


def kinds_from(named: Mapping[str, str]) -> list[str]:
    """As --kind takes them."""
    if not all(isinstance(name, str) and "=" not in name and isinstance(each, str) for name, each in named.items()):
        raise InputError("--kind maps names to regular expressions. Give each as a string, with no = in a name.")
    return [f"{name}={pattern}" for name, pattern in named.items()]


def own_rules(kinds: Sequence[str], patterns: Sequence[str]) -> list[Rule]:
    """A pattern with a group called `secret` means only that part. Several may share a kind."""
    rules = []
    for number, given in enumerate(kinds, 1):
        name, pattern = _named(number, given)
        rules.append(_rule(name, pattern, f"Kind {number}", "--kind"))
    for number, pattern in enumerate(patterns, 1):
        rules.append(_rule(f"pattern {number}", pattern, f"Pattern {number}", "--pattern"))
    return rules


def _named(number: int, given: str) -> tuple[str, str]:
    name, equals, pattern = str(given).partition("=")
    if not equals or not re.fullmatch(r"[^\W\d_][\w-]{0,39}", name):
        raise InputError(
            f"Kind {number} is not NAME=REGEX. Begin that --kind with a name of up to 40 letters, digits, _ and -, "
            r"as in --kind 'mrn=MRN-\d{7}'."
        )
    if name.lower() in _RESERVED:
        raise InputError(f"byheart uses the name {name.lower()} itself. Give that --kind another, such as my_{name}.")
    return name, pattern


def _rule(kind: str, pattern: str, title: str, flag: str) -> Rule:
    try:
        re.compile(pattern)  # the syntax is Python's
        if _unrolled_size(pattern) > _PATTERN_SIZE:
            raise InputError(f"{title} asks for over {_PATTERN_SIZE:,} repeats. Lower the counts in that {flag}.")
        find = functools.partial(_spans, regex.compile(pattern), title, flag)  # that module takes a time limit
    except (re.error, regex.error, TypeError, OverflowError, RecursionError) as error:
        cause = getattr(error, "msg", "it is no text")
        raise InputError(f"{title} is no valid regular expression ({cause}). Mend that {flag}.") from None
    if find(""):
        raise InputError(f"{title} matches the empty text. Make that {flag} ask for a character.")
    return Rule(kind, find, pattern, as_written=True)


def _unrolled_size(pattern: str) -> int:
    sizes, last = [0], 0  # of each open group, and of the piece that a count would repeat
    for piece in re.finditer(_PATTERN_PIECE, pattern):
        if piece[0] == "(":
            sizes.append(0)
        elif piece[1]:
            sizes[-1] += last * max(int(piece[1]) - 1, 0)
        else:
            last = sizes.pop() if piece[0] == ")" and len(sizes) > 1 else 1
            sizes[-1] += last
    return sum(sizes)


def _spans(pattern: regex.Pattern[str], title: str, flag: str, text: str) -> list[Span]:
    group = "secret" if "secret" in pattern.groupindex else 0
    try:
        return [match.span(group) for match in pattern.finditer(text, timeout=_PATTERN_SECONDS)]
    except TimeoutError:
        raise InputError(
            f"{title} ran for over {_PATTERN_SECONDS} seconds on {len(text):,} characters. Rewrite "
            f"that {flag} so that it can match a text in only one way, with no repeat inside a repeat."
        ) from None
