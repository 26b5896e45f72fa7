"""The built-in rules, in order of precedence. Raise the version of `SearchJob` whenever one of them changes."""

from byheart.lm.pii.kinds import card, credentials, email, iban, ip_address, key, national_id, phone
from byheart.lm.pii.rule import Rule

BUILT_IN = [
    Rule("key", credentials.in_urls),
    Rule("key", credentials.in_commands),
    Rule("email", email.addresses),
    Rule("key", key.prefixed),
    Rule("iban", iban.accounts),
    Rule("ip_address", ip_address.version_4),
    Rule("ip_address", ip_address.version_6),
    Rule("key", credentials.named),
    Rule("national_id", national_id.cued),
    Rule("card", card.cued),
    Rule("phone", phone.international),
    Rule("phone", phone.cued),
    Rule("national_id", national_id.by_layout),
    Rule("card", card.by_layout),
    Rule("phone", phone.by_layout),
    Rule("key", key.random_strings),
]
