"""The plain form of a text, in which one pattern serves every script."""

import functools
import re
import unicodedata

# Scripts that put no space around a word: Thai to Myanmar, Khmer, and those of China, Japan and Korea.
_UNSPACED = "[\u0e00-\u109f\u1780-\u17ff\u2e80-\u2fff\u3001-\u9fff\uac00-\ud7af\uf900-\ufaff\uff66-\uff9f]"


def is_unspaced(character: str) -> bool:
    return not character.isascii() and bool(re.match(_UNSPACED, character))


def plain(text: str) -> str:
    """With ASCII's digits, spaces and hyphens, and escaped line ends as real ones. Every character keeps its place."""
    text = re.sub(r"\\[nrt]", "\n\n", text)
    return text if text.isascii() else re.sub(r"[^\0-\x7f]+", lambda match: match[0].translate(_plain_forms()), text)


@functools.cache
def _plain_forms() -> dict[int, str]:
    return {
        **{code: str(unicodedata.decimal(chr(code))) for code in range(0x660, 0x1A00) if chr(code).isdecimal()},
        **dict.fromkeys([0xA0, 0x2007, 0x2009, 0x202F, 0x3000], " "),
        **dict.fromkeys([0x2010, 0x2011, 0x2012, 0x2212], "-"),
        **{code: chr(code - 0xFEE0) for code in range(0xFF01, 0xFF5F)},  # full width
    }


def blank_unspaced(text: str) -> str:
    return text if text.isascii() else re.sub(_UNSPACED + "+", lambda match: "\0" * len(match[0]), text)
