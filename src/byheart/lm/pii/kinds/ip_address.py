"""IP addresses of particular hosts: no loopback, netmask, network, multicast group or well-known default."""

import ipaddress
import re
from collections.abc import Iterator

from byheart.lm.pii.rule import Span

_FOUR = re.compile(r"(?a)\d(?<![^\W_].)(?<!\d\..)\d{0,2}(?:\.\d{1,3}){3}(?![^\W_]|\.\d)")
_SIX = re.compile(r"(?ai)(?<![^\W_])(?<!\b[\da-f]{2}:)[\da-f]{1,4}(?::[\da-f]{0,4}){2,7}(?<!:)(?![^\W_]|:[\da-f]|\.\d)")
_VERSION = re.compile(
    r"(?i)(?:versi[oó]n\w*|\b(?:ver|v|rev|release|build|firmware|update|upgraded?|section|chapter|clause|table|figure|"
    r"oid|ec)|§)(?:\W{0,4}| (?:is|to) )$|[~<>]=\s?$|\w==$"
)
_PRODUCT = re.compile(r"[A-Za-z][/_-]$")  # as in Chrome/120.1.2.3
_HOST = re.compile(r"(?i)(?<![a-z])(?:ip(?:v4)?|addr|address|host|server|client|inet|ping|ssh|dns)(?![a-z])|//$|@$")
_RESOLVERS = {"1.1.1.1", "1.0.0.1", "8.8.8.8", "8.8.4.4", "9.9.9.9", "208.67.222.222", "208.67.220.220", "1.2.3.4"}


def version_4(text: str) -> Iterator[Span]:
    for match in _FOUR.finditer(text):
        before = text[max(match.start() - 24, 0) : match.start()]
        if _is_host(match[0]) and not _is_network(match) and not _VERSION.search(before):
            like_version = _PRODUCT.search(before) or _has_small_parts(match[0])
            if not like_version or _HOST.search(before):
                yield match.span()


def _is_host(written: str) -> bool:
    try:
        address = ipaddress.IPv4Address(written)
    except ValueError:
        return False
    first, *_, last = address.packed
    if first in (0, 127) or first >= 224 or address.is_link_local or written in _RESOLVERS:
        return False
    return last not in (0, 255) and not re.fullmatch(r"(?:192\.168\.[01]|10\.0\.0|172\.1[67]\.0)\.1", written)


def _is_network(match: re.Match[str]) -> bool:
    """Its prefix length leaves no bit for a host, unlike in 10.1.2.3/24."""
    address = ipaddress.ip_address(match[0])
    length = re.match(r"/(\d{1,3})\b", match.string[match.end() : match.end() + 5])
    bits = address.max_prefixlen - int(length[1]) if length else 0
    return bits > 0 and int(address) % (1 << bits) == 0


def _has_small_parts(written: str) -> bool:
    """As versions and the numbers of sections have."""
    first, second, third, last = map(int, written.split("."))
    return first != 10 and (max(first, second, third, last) <= 30 or (first < 20 and second < 10 and third < 10))


def version_6(text: str) -> Iterator[Span]:
    if "::" not in text and text.count(":") < 7:
        return
    for match in _SIX.finditer(text):
        groups = re.findall(r"\w+", match[0])
        is_unicast = len(groups) >= 3 and re.match(r"(?i)(?:[23]\w{3}|f[cd]\w\w|fe80):", match[0])
        if is_unicast or sum(len(each) > 2 for each in groups) >= 6:
            try:
                is_host = not _is_network(match) and not ipaddress.IPv6Address(match[0]).is_multicast
            except ValueError:
                continue
            if is_host:
                yield match.span()
