"""The words before a number that say what it is, in many languages."""

# ruff: noqa: RUF001

import re

_REACH = 48  # characters

# Stems, which may begin or end a longer word.
_STEMS = {
    "national_id": r"""social.?security|social.insurance|national.?(?:id|insurance|identi|regist)|identity.(?:card|n)
        |id.card|passport|driver.{0,3}licen[cs]e|driving.licen[cs]e|(?<!syn)tax.?(?:id|payer|number|file)|aadhaa?r
        |personal.(?:id|code|number)|personnummer|f[øo]dselsnummer|henkilötunnus|isikukood|asmens.kod|personas.kod
        |kennitala|rodné.číslo|személyi|steuer.?id|steuernummer|identifikationsn|versicherungsn|ausweis|reisepass
        |burgerservice|rijksregister|sécurité.sociale|passeport|carte.d.identité|codice.fiscale|passaport|pasaport
        |seguridad.social|seguro.social|c[ée]dula|kimlik|paszport|паспорт|снилс|رقم.الهوية|الرقم.الوطني|کد.ملی|ת["״]ז
        |תעודת.זהות|आधार|บัตรประชาชน|ประจำตัว|身份证
        |身分證|身份證|护照|護照|マイナンバー|個人番号|주민.?(?:등록)?.?번호""",
    "card": r"""(?:credit|debit|master).?card|card.?n(?:o|um)|kreditkart|kartenn|kortnum|kaartnum|tarjeta|cartão
        |карт[аыуео]|κάρτα|بطاقة|کارت|כרטיס|कार्ड|บัตรเครดิต|卡号|卡號|信用卡|银行卡|カード|카드""",
    "phone": r"""(?<!micro)(?<!head)(?<!smart)(?<!\bi)phone|t[eé]l[eé](?:f[oó]+n|phon)|whatsapp|hotline
        |helpline|rufnummer
        |mobil(?:nummer|funk|e.?n)|puhelin|tālrun|simu\b|điện.thoại|telepon|телефон|τηλέφων|հեռախոս|ტელეფონ|هاتف|جوال
        |تلفن|טלפון|फ़?ोन|मोबाइल|ফোন|โทร|电话|電話|手机|手機|致电|拨打|传真|携帯|連絡先|전화|휴대폰|연락처""",
}
# Whole words. These also have other meanings, so only small words may stand between one and its number.
_WORDS = {
    "national_id": r"""ssn|ss\#|sin|nino|ni.number|nhs|itin|tin|tfn|nric|cnic|nik|cpf|rg|curp|rut|cui[lt]|dni|nie
        |nif|nss|nir|insee|bsn|pesel|cnp|egn|егн|jmbg|јмбг|emšo|oib|amka|αμκα|afm|αφμ|ahv|avs|cpr|hetu|ppsn?|tckn
        |инн|іпн|рнокпп|cccd|cmnd|id.number""",
    "card": r"""cards?|cc|ccn|visa|amex|maestro|discover|jcb|diners|unionpay|carte|karte|carta|kaart
        |kort|kart[ayı]?|kartu""",
    "phone": r"""t[eé]l|tlf|tfno?|telf|(?<!-)ph|mob|mobile?|cell|fax|call(?:ed|ing)?|ring|dial|(?<!the.)text
        |sms|reach(?:ed.(?:at|on))?|contact
        |messages?|registered|(?:my|his|her|your|our|their).(?:new.)?number|handy|ruf(?:en)?|anrufen|erreichbar|portable
        |appele[rz]|m[oó]vil|celular|ll[aá]m[ae]\w{0,3}|ligue|cellulare|chiama\w{0,2}|bel|gsm|zadzwoń|puh|hp|тел|моб
        |(?:по)?звони(?:те)?|τηλ|(?:office|desk|home|work|direct|[tmpf])(?=:)""",
    "other": r"""isbn(?:-1[03])?|issn|doi|ean|upc|gtin|imei|sku|order|invoice|ticket|tracking|serial|part|ref|reference
        |version|build|patent|pages?|pp|timestamp|id|msgid|uid|seed|total|price|amount|rfc|standard|isin|cas
        |case|zip""",
}
_SMALL = r"""is|was|it|s|at|on|to|me|us|him|her|them|back|now|free|toll|directly|no|nr|num|number|n[°º]|be|reads
    |file|record|listed|as|we|have|for|you|account|ending(?:.in)?
    |ist|lautet|sie|mich|uns|unter|an|nummer|est|le|moi|nous|au|numéro|es|el|al|n[uú]mero|é|è|il|para|op|mij|på|er|är
    |pod|numer|номер|по|мне"""
_CUE = re.compile(
    "(?x)"
    + "|".join(f"(?P<{kind}>{stems})" for kind, stems in _STEMS.items())
    + r"|(?<![a-zà-ɏα-я])(?:"
    + "|".join(f"(?P<{kind}__word>{words})" for kind, words in _WORDS.items())
    + r")(?![a-zà-ɏα-я])"
)
_SMALL_GAP = re.compile(rf"(?x)[\W_]{{0,6}}+(?:(?:{_SMALL})(?![^\W_])[\W_]{{0,6}}+){{0,4}}")
_AMOUNT = re.compile(r"\b(?:sold|paid|reached|costs?|has|had|(?:rose|fell|grew|up|down) to|of|by|than|about|over) $")
_NEW_THOUGHT = re.compile(r"\w{4}[.!;]\s+(?!(?:the |its |my )?number|it)\w|\n\s*\w|[,;]\s*\W?\w+\W?\s*[:=]")


def cue_before(text: str, start: int, since: int = 0) -> str | None:
    """The kind that the nearest cue names, or "other" for such things as ISBNs. It looks no further than `since`."""
    before = text[max(start - _REACH, since) : start].lower()
    for match in reversed(list(_CUE.finditer(before))):
        kind, _, is_word = str(match.lastgroup).partition("__")
        gap = before[match.end() :]
        if _AMOUNT.search(gap):
            return None
        if _SMALL_GAP.fullmatch(gap) if is_word else not re.search(r"\d{3}", gap):
            return kind if is_word or not _NEW_THOUGHT.search(before, max(match.end() - 4, 0)) else None
    return None
