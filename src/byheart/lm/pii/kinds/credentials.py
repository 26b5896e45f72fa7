"""Passwords and keys that show by their place: after a name, in a URL or on a command line."""

import re
from collections.abc import Iterator

from byheart.lm.pii.kinds.key import is_name, is_placeholder
from byheart.lm.pii.rule import Span

_URL = re.compile(r"://[^\s:/@\"'<>]{0,64}:([^\s/\"'<>]{1,128})@[\w\[]")
_VALUE = r"""(?:\\?(?P<quote>["'`])(?P<quoted>[^\n]{1,200}?)\\?(?P=quote)|(?P<bare>[^\s"'`<>\0]{1,200}))"""
_COMMAND = re.compile(
    r"""(?x)(?:mysql\w{0,5}\ [^\n]{0,120}?(?<=\ )-p|mariadb\ [^\n]{0,120}?(?<=\ )-p|sshpass\ -p\ ?
    |login\ [^\n]{0,120}?(?<=\ )-p\ |mongo\w{0,7}\ [^\n]{0,120}?(?<=\ )-p\ |redis-cli\ [^\n]{0,120}?(?<=\ )-a[ ]
    |sqlcmd\ [^\n]{0,120}?(?<=\ )-P\ ?|curl\ [^\n]{0,200}?(?<=\ )(?:-u\ ?|--user\ )["']?[^\s:]{1,64}:
    |--password\ |IDENTIFIED\ BY\ |identified\ by\ (?=')|PASSWORD\ (?='))"""
    + _VALUE
)
_PASSWORD = (
    r"pass(?:w(?:or)?d|wort|code|.?phrase|)|pwd?|kennwort|wachtwoord|mot.de.passe|contraseña|senha|lösenord|adgangskode"
    r"|passord|salasana|hasło|heslo|jelszó|şifre|parola|пароль|密码|密碼|パスワード|비밀번호|كلمة.المرور"
)
_NAME = re.compile(rf"(?:{_PASSWORD}|secret|token|key|bearer|basic|credentials?|密钥)(?![a-z])")
_ORDINARY_NAMES = ("key", "token", "basic", "pass", "pw")
_NOT_PASSWORD = re.compile(r"(?:by|com|sur|tres|under|over|low|high|band|render|first|second|multi|\w[ ])[_-]?$")
_SECRET_KEY = re.compile(
    r"(?:api|access|secret|private|auth|licen[cs]e|app|client|account|refresh|session|bot|ization:).?$"
)
_NOT_SECRET = re.compile(r"(?:pub(?:lic)?|recv|primary|foreign|cache|sort)[ _-]?(?:key)?$|\? ?[\"']$")
_AFTER_NAME = re.compile(
    r"""(?x)(?:[_-]?\d{1,2})?(?:
        (?P<tag>(?:\s[^<>\n]{0,60})?>(?:<!\[CDATA\[)?)(?=[^<>\n]{1,200}(?:\]\]>)?</)
      | \\?["']\s+value=(?=["']) | (?P<call>["'],\s?|\()(?=["'])
      | (?:\\?["']\]?|\*\*)?(?::\s?str)?[ \t]{0,24}(?P<sign>=>|:=|[:=])(?:\*\*(?=\s))?[ \t]{0,24}
      | (?P<prose>(?:\ (?:for|of|to)(?:\ [\w.@-]{1,30}){1,3}?)?
          \ (?:is|was|to|ist|lautet|est|es|é|è|är|er)(?:\ now)?:?\s|\s?[是为は는]:?\s?|[ ])
    )"""
    + _VALUE
)
_VARIABLE = re.compile(r"^[$%@]\(?[A-Za-z_]+\)?%?$|^\$[A-Z_\d]+$|[$#%]?\{.*\}|^<.*>$|^\[.*\]$|^%\(|^%s|^~?\.{0,2}/|://")
_MENTION = re.compile(
    r"(?i)(?:(?:my|the|new|old|db|user|some|test)[\W_]?)?(?:pass(?:w(?:or)?d|phrase)?|pwd?|secret|token|key)s?"
    r"|none|null|true|false|string|text|required|optional|hidden|value|test|dummy|foo|bar|foobar|empty|unknown"
)
_MESSAGE = re.compile(r"(?i)\b(?:pass\w*|enter|your|the|is|must|not|invalid|wrong|required|here|to|for|of)\b")
_CODE = re.compile(r"[a-z_$]\w*(?:(?:\.|::)[A-Za-z_]\w*)+[)\]}:]*|\$?\w+-|0x\w+|[\[{\\].*|\([\w.()]*")


def in_urls(text: str) -> Iterator[Span]:
    return (each.span(1) for each in _URL.finditer(text) if not _stands_for_one(each[1]))


def in_commands(text: str) -> Iterator[Span]:
    for match in _COMMAND.finditer(text):
        start, end = _value(match)
        is_word = match["bare"] and text[start - 1] == " " and re.fullmatch(r"[a-z]+|[A-Z_]+|-.*", text[start:end])
        if not is_word and not _stands_for_one(text[start:end]):
            yield start, end


def named(text: str) -> Iterator[Span]:
    lower = text.replace("İ", "i").lower()  # which is the only letter to grow longer
    for name in _NAME.finditer(lower):
        if not (match := _AFTER_NAME.match(text, name.end())):
            continue
        start, end = (match.start("bare"), text.index("<", match.end("tag"))) if _is_element(match) else _value(match)
        before, value = lower[max(name.start() - 12, 0) : name.start()], text[start:end]
        if _stands_for_one(value) or _NOT_SECRET.search(before):
            continue
        if match["bare"] and not match["tag"] and _is_code(match["bare"].rstrip(".,;")):
            continue
        if _means_password(name[0], before):
            is_secret = _is_password(value, match, text[name.start() : name.end()])
        else:
            is_secret = _is_key(value, match, name[0] not in _ORDINARY_NAMES or bool(_SECRET_KEY.search(before)))
        if is_secret:
            yield start, end


def _is_code(value: str) -> bool:
    called = re.match(r"[$*&!]?([A-Za-z_][\w.:-]*)[(\[{]", value)
    return is_name(called[1]) if called else bool(_CODE.fullmatch(value))


def _is_element(match: re.Match[str]) -> bool:
    return bool(match["tag"] and match["bare"] and "CDATA" not in match["tag"])


def _value(match: re.Match[str]) -> Span:
    """Without quotes, it ends before the punctuation of its sentence and the next field of its URL."""
    if match["quoted"]:
        return match.span("quoted")
    value = re.split(r"[&;,][\w ]+=|\]\]$|(?<=[!-~])[^\0-\u052f]", match["bare"])[0].rstrip(".,;:)]}?\\")
    return match.start("bare"), match.start("bare") + len(value)


def _stands_for_one(value: str) -> bool:
    return len(value) < 4 or is_placeholder(value) or bool(_VARIABLE.search(value) or _MENTION.fullmatch(value))


def _means_password(name: str, before: str) -> bool:
    if name in ("pass", "pw"):
        return not _NOT_PASSWORD.search(before)
    return bool(re.fullmatch(_PASSWORD, name))


def _is_password(value: str, match: re.Match[str], name: str) -> bool:
    """The looser its tie to the name, the less it may look like a word or a variable."""
    has_digit, is_spoken = bool(re.search(r"\d", value)), match["prose"] or match["call"]
    if " " in value:
        is_phrase = re.fullmatch(r"[a-z]+(?: [a-z\d]+){2,7}|(?=.*[A-Za-z]\d)\S+(?: \S+){1,3}", value)
        return bool(is_phrase and not _MESSAGE.search(value) and not match["call"] and match["prose"] != " ")
    if match["prose"] and re.fullmatch(r"(?i)(?:\d+-|base64|sha-?\d+|md5|utf-?8)[a-z-]*", value):
        return False
    if match["prose"] == " " or (is_spoken and name.lower() in ("pass", "pw")):
        return has_digit and len(value) >= 8 and bool(re.search("[A-Za-z]{2}", value)) and name.lower() != "pass"
    if re.fullmatch(r"[A-Za-z]+(?:-[A-Za-z]+){2,}", value):
        return True
    is_word = re.fullmatch(r"[^\W\d]+(?:[/.'-][^\W\d]+)*!?", value) and is_name(value)
    if not is_word:
        return (has_digit or len(value) >= 6) and not re.fullmatch(r"(?i)\w*(?:pass|pwd)[a-z_]*\d", value)
    if "pass" in value.lower() or "_" in value or not value.isascii() or match["call"]:
        return False
    is_setting = name.isupper() and match[0].startswith("=" + value)  # as in a .env file
    is_label = match["sign"] == ":" and value.istitle()  # as in a table of translations
    return bool((match["quoted"] and not is_label) or match["tag"] or is_setting)


def _is_key(value: str, match: re.Match[str], is_secret: bool) -> bool:
    """Programs call many things a key or a token, so the value must be unlike a name."""
    if len(value) < 8 or not re.fullmatch(r"(?a)[\w+/!@#$%&*.^()=~-]+", value):
        return False
    if is_secret:
        is_setting = match.string[match.start() - 1].isupper() and match[0].startswith("=" + value)
        return not is_name(value) or ("_" not in value and bool(is_setting or re.search(r"\d", value)))
    if len(value) < 16 and (match["prose"] == " " or value.startswith("0x")):
        return False
    changes = len(re.findall(r"[A-Za-z]\d|\d[A-Za-z]", value))
    return changes >= 2 and not is_name(value) and "." not in value
