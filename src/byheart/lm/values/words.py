"""Cutting text into words, and telling by its shape which could be part of a value."""

from dataclasses import dataclass
from enum import Enum

import regex

_UNSPACED = r"[\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}]"  # a character counts as a word
_LETTERS = rf"[\w--{_UNSPACED}]+"
_WORD = regex.compile(rf"(?V1){_UNSPACED}|(?:\+(?=\d)|[#$@])?{_LETTERS}(?:[-'\u2019@./+#&*!$%:~^]+{_LETTERS})*")
_PASSWORD_END = regex.compile(r"[!#$%&*@+]+|=+(?![\w\"' ])")
_KEYPAD_END = regex.compile(r"[*#](?![*#\w(])")
_SENTENCE_START = regex.compile(r"(?<=(?:^|[\n>]|[.!?]\s)[\s\"'#*/-]{0,12})")
_NAMED_IN_CODE = regex.compile(
    r"(?<=(?:\b(?:def|class|import|func|fn|function|var|let|const) |\b(?:def|func|fn|function) \w+\([^)\"'\n]{0,200}))"
)
_USED_IN_CODE = regex.compile(r"\(|\[|\s?[-+*:]?=(?!=)")
_STREETS = frozenset(
    _WORD.findall(
        "al alameda aleja allée av avenida avenue boulevard calle camino chemin corso impasse paseo piazza pl plac "
        "place plaza quai route rua rue strada ul ulica via viale ул улица пр проспект"
    )
)
_SQL = frozenset(
    _WORD.findall(
        "ADD ALTER AND AS BEGIN BY COLUMN COMMIT CREATE DEFAULT DELETE DROP EXISTS FROM GRANT GROUP INDEX INSERT INTO "
        "JOIN KEY LIMIT NOT NULL ON ORDER PRIMARY SELECT SET TABLE TO UNIQUE UPDATE VALUES WHERE WITH"
    )
)
_ORDINARY = regex.compile(  # a day of the week, a local address, a path, or a file of code or data
    r"(?:Mon|Tues|Wednes|Thurs|Fri|Satur|Sun)days?|(?:0\.0\.0\.0|127\.0\.0\.1|localhost)(?::\d+)?|[a-z]+(?:/[a-z]+)+"
    r"|[^\d@]+\.(?:sh|py|[jt]sx?|go|rs|java|rb|[ch]|cpp|sql|json|ya?ml|toml|cfg|conf|ini|xml|html|css|md|log|txt|csv|gz|zip)"
)
_BEFORE_NAME = regex.compile(r"\.? (?:(?:d[aeiou]s?|la|le) ){0,2}\p{Lu}")
_JOINT = regex.compile(r"[-_./:]+")

# They stand between values, and never inside one. In other languages, the corpus's own frequent words serve.
FUNCTION_WORDS = frozenset(
    _WORD.findall(
        "a about after all also an and are as at be been before but by call can dear did do for from had has have he "
        "hello her here hi his i if in into is it its me my no not now on or our per please she so than thanks that "
        "the their then there they this to today under until up us use was we were when which who will with yes you "
        "your against although because between could during every however might must should since these those though "
        "through unless whenever where whether while without would"
    )
)


class Shape(Enum):
    CODED = "it has a digit or an at sign"
    NAME = "it is capitalized, and not only because it begins a sentence"
    LEAD = "it only leads into a value, as in Flat 3 or rue Victor Hugo"
    COMPOUND = "it is several words, joined by hyphens, dots or underscores"
    PLAIN = "it is any other word"
    TAKEN = "something else accounts for it, such as a rule"
    NONE = "it cannot be part of a value, like a function's name"


@dataclass(slots=True)
class Word:
    text: str
    start: int
    end: int
    shape: Shape
    bits: float = 0  # its surprisal after the text before it
    bits_alone: float = 0  # an estimate for it out of context

    @property
    def pieces(self) -> int:
        return len(_JOINT.findall(self.text)) + 1


def word_texts(text: str) -> list[str]:
    return _WORD.findall(text)


def words_of(text: str, frequent: frozenset[str] = frozenset()) -> list[Word]:
    """A `frequent` word that begins a sentence is no name, whatever follows it."""
    words = [Word(match[0], *match.span(), _shape(text, match)) for match in _WORD.finditer(text)]
    for word, after in zip(words, [*words[1:], None], strict=False):
        if word.shape is Shape.NAME and _SENTENCE_START.match(text, word.start):
            leads = after is not None and after.start == word.end + 1 and after.shape in (Shape.NAME, Shape.CODED)
            if not leads or word.text in frequent or word.text.lower() in FUNCTION_WORDS:
                word.shape = Shape.PLAIN
            elif after and after.shape is Shape.CODED:
                word.shape = Shape.LEAD
        elif word.shape is Shape.CODED:
            end = (_PASSWORD_END if _is_password(word.text) else _KEYPAD_END).match(text, word.end)
            if end and text[word.start - 1 : word.start] != "*":  # which would be emphasis
                word.text, word.end = word.text + end[0], end.end()
    return words


def _shape(text: str, match: regex.Match[str]) -> Shape:
    word = match[0]
    if _NAMED_IN_CODE.match(text, match.start()) or (word[0].isalpha() and _USED_IN_CODE.match(text, match.end())):
        return Shape.NONE if not sum(map(str.isdigit, word)) > 2 else Shape.CODED
    if word in _SQL or _ORDINARY.fullmatch(word):
        return Shape.NONE
    if "@" in word or any(map(str.isdigit, word)):
        return Shape.CODED
    if word[0].isupper() and "_" not in word and word != "I":
        return Shape.NAME
    if word in _STREETS and _BEFORE_NAME.match(text, match.end()):
        return Shape.LEAD
    return Shape.COMPOUND if _JOINT.search(word) else Shape.PLAIN


def _is_password(word: str) -> bool:
    return word != word.lower() and word != word.upper()
