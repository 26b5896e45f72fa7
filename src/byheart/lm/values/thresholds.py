"""How many bits a span of words must cost, beyond what such words usually do, to be more than a guess."""

import regex

from byheart.lm.values.words import Shape, Word

# What a word of each shape may cost without being remarkable. A compound has it for each of its pieces.
_USUAL_BITS = {Shape.CODED: 1.0, Shape.NAME: 2.0, Shape.COMPOUND: 7.0, Shape.PLAIN: 9.0}
_LEAD_BITS = 16.0

_BITS = 15.0
_SHORT_CODE_BITS = 10.0  # for what reads like a PIN or a date of birth
_NAME_BITS = 13.0  # for two or more capitalized words
_WORDS_BITS = 24.0  # for so few words that prose could be as odd
_PAIR_BITS = 36.0  # for two, which a title or a setting may be
_CUE_CHARACTERS = 100

_AMOUNT = regex.compile(r"\$[\d.]+|\d{1,3}\.\d{1,2}|\d\d?:\d\d(?:[ap]m)?")
_OLD_YEAR = regex.compile(r"\b(?:19\d|200)\d\b")
_CODE_CUE = regex.compile(
    r"(?i)(?:\b|_)(?:[a-z]*code|pin|pass[a-z]*|key|id|secret|otp|combination|born)\b[^\n\d]{1,12}$"
)
_WORDS_CUE = regex.compile(r"(?i)pass|phrase|secret|words?\b|unlock|recover|mnemonic|user|login|sign.?in|host|handle")
_SERIAL_CUE = regex.compile(
    r"(?i)(?:(?:order|ticket|invoice|issue|item|batch|build|version|port|room|page|model|flight|total|size|limit)s?"
    r"(?: number| no\.?| is| of)*\W{1,4}|=\s?|#)$"
)
_CLAUSE_END = regex.compile(r"[.,;!?]?(?:$|\n|<)|[.,;!?] |[\"')]")


def gain(text: str, word: Word, is_copied: bool) -> float:
    """Its bits above the usual. A base pays nothing for what it can copy, so that is judged out of context."""
    if word.shape is Shape.NONE or _AMOUNT.fullmatch(text, word.start, word.end):
        return 0
    bits = word.bits_alone if is_copied and word.shape is not Shape.PLAIN else word.bits
    if word.shape is Shape.LEAD:
        return max(bits - _LEAD_BITS, 0)
    return bits - _USUAL_BITS[word.shape] * (word.pieces if word.shape is Shape.COMPOUND else 1)


def least_gain(text: str, words: list[Word], seen: str) -> float:
    """For these `words` of the `text`. `seen` is all that precedes the run that they belong to."""
    first, pieces, lead = words[0], sum(word.pieces for word in words), seen[-_CUE_CHARACTERS:]
    shapes = {word.shape for word in words}
    if Shape.CODED in shapes:
        is_date = pieces == 3 and _OLD_YEAR.search(text, first.start, words[-1].end)
        is_cued = first.shape is Shape.CODED and _CODE_CUE.search(text[max(first.start - 32, 0) : first.start] or lead)
        ends_clause = len(words) == 1 and first.text.isdigit() and _CLAUSE_END.match(text, first.end)
        is_short = is_date or is_cued or (ends_clause and not _SERIAL_CUE.search(lead))
        return _SHORT_CODE_BITS if is_short else _BITS
    if Shape.NAME in shapes and Shape.COMPOUND not in shapes:
        return _NAME_BITS if len(words) > 1 else _WORDS_BITS
    if pieces > 3 or (pieces > 1 and _WORDS_CUE.search(lead)) or (pieces == 3 and Shape.COMPOUND in shapes):
        return _BITS
    return _PAIR_BITS if pieces == 2 else _WORDS_BITS
