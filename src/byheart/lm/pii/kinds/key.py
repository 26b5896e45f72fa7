"""Keys that show by their own form: a known prefix, or randomness."""

import re
from collections.abc import Iterator

from byheart.lm.pii.kinds.numbers import is_in_prose
from byheart.lm.pii.rule import Span

_PREFIXED = re.compile(
    r"""(?ax)(?<![^\W_])(?<!-)(?<![^\W_]_)(?:
      (?:[sprw]k|gh[pousr]|github_pat|glpat|hf|xox[a-z]|xapp|npm|whsec|gsk|pypi|shpat|dop_v1)[_-](?P<tail>[\w-]{8,300})
    | (?:AKIA|ASIA)[A-Z0-9]{16} | AIza[\w-]{35} | ya29\.[\w-]{20,400} | SG\.[\w-]{20,30}\.[\w-]{30,50}
    | eyJ[\w-]{8,200}\.[\w-]{8,800}\.[\w-]{8,700} | \d{8,10}:AA[\w-]{33}
    | (?<=hooks\.slack\.com/services/)T\w{8,12}/B\w{8,12}/\w{24}
    | (?P<uuid>[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12})
)(?![^\W_]|-)"""
)
_RANDOM = re.compile(r"(?a)(?<![\w+/])[A-Za-z0-9+/]{24,200}+={0,2}(?![\w+/])")
_PUBLIC = re.compile(
    r"(?i)(?:(?<![a-z])(?:commit|sha-?\d*(?:sum)?|md5(?:sum)?|checksum|hash|digest|integrity|revision|rev|etag|index)"
    r"|guid|clsid|base64,)[\W_]{0,6}$|\.\.$"
)
_COMMIT_DIGITS = 40
_IN_LINK = re.compile(r"(?:://|www\.)[^\s\"'<>]*$")
_SECRET_WORD = re.compile(
    r"(?i)hooks?[./]|token|key|secret|auth(?!or\b)|\bsig|session|reset|cookie|api[_ ]|licen[cs]e|salt"
)
_PLACEHOLDER = re.compile(r"(?i)xxxx|\*\*\*|\.\.\.|(?<![a-z])your|example|placeholder|redacted|changeme|change.me|0{8}")


def prefixed(text: str) -> Iterator[Span]:
    for match in _PREFIXED.finditer(text):
        if match["tail"] and (is_placeholder(match[0]) or is_name(match["tail"])):
            continue
        if not match["uuid"] or (len(set(match[0])) > 6 and not _is_public(match)):
            yield match.span()


def random_strings(text: str) -> Iterator[Span]:
    for match in _RANDOM.finditer(text):
        if _looks_random(match[0]) and not _is_public(match):
            yield match.span()


def is_placeholder(value: str) -> bool:
    return len(set(value)) < 3 or bool(_PLACEHOLDER.search(value))


def is_name(value: str) -> bool:
    """Words as a program's names have them, with a short number at most."""
    words = re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])|\d+", value)
    counts = [each for each in words if each.isdigit()]
    if len(counts) > 1 or any(len(each) > 3 for each in counts) or any(len(each) > 15 for each in words):
        return False
    return sum(len(each) < 3 for each in words) <= max(len(words) / 3, 1)


def _looks_random(value: str) -> bool:
    """It changes between capitals, small letters and digits far more often than names and paths do."""
    runs = re.findall(r"[A-Z]?[a-z]+|[A-Z]+|\d+", value)
    in_words = sum(map(len, re.findall(r"(?:[A-Z]|^(?=[a-z]+[A-Z]))[a-z]{2,}", value)))
    if in_words > 0.65 * len(value) or re.search(r"^0x|(?:^|/)[a-z]{5,}/", value) or value.count("/") >= 4:
        return False
    return len(runs) > len(value) / 3.5 and len(re.findall(r"\d+", value)) > 1 and len(set(value)) > 8


def _is_public(match: re.Match[str]) -> bool:
    """A checksum, a commit, a part of an ordinary link, or one of the hexadecimal ids that code and data abound in."""
    text, start = match.string, match.start()
    if _PUBLIC.search(text, max(start - 20, 0), start):
        return True
    if link := _IN_LINK.search(text, max(start - 200, 0), start):
        return not _SECRET_WORD.search(link[0])
    line = text[max(start - 40, 0) : start].rpartition("\n")[2]
    if not re.fullmatch(r"[\da-fA-F-]+", match[0]) or _SECRET_WORD.search(line):
        return False
    return len(match[0]) == _COMMIT_DIGITS or not is_in_prose(text, *match.span())
