"""The built-in kinds. Every value here is made up."""

import re

import pytest
from faker import Faker

from byheart.lm.pii import KINDS, Values, find_secrets, holds, rules_for

FOUND = {
    "email": ["jo.ann+x@mail.example.org", "zoë@example.com"],
    "phone": [
        "(415) 555-0134",
        "415.555.0134",
        "1-800-555-0199",
        "+44 20 7946 0958",
        "+14155550134",
        "020 7946 0958",
        "555-0134",
    ],
    "card": ["4111111111111111", "1234 5678 9012 3456", "3782-822463-10005"],
    "key": [
        "sk-proj-a1B2c3D4e5F6",
        "AKIAABCDEFGH23456789",
        "9f86d081884c7d659a2feaa0c55ad015",
        "Zq3xK9mP2vL8nR4tY7wB1cD5",
    ],
}


def found(text, own=()):
    return [(each.kind, text[each.start : each.end]) for each in find_secrets(text, rules_for(KINDS, own))]


@pytest.mark.parametrize(("kind", "value"), [(kind, value) for kind, values in FOUND.items() for value in values])
def test_each_kind(kind, value):
    assert found(f"See {value}.") == found(f'"{value}"<|end|>') == [(kind, value)]


def test_a_word_before_it_can_make_a_secret():
    assert found("my phone is 4155550134, password: hunter2hunter") == [
        ("phone", "4155550134"),
        ("key", "hunter2hunter"),
    ]


def test_ordinary_text_is_none():
    text = "On 2024-01-15 at 10:30, 1,234,567 of 3.14159265358979 ran v1.2.3 at 127.0.0.1 in 1999-2004; @home"
    assert found(text + " AbstractSingletonProxyFactoryBean /usr/lib/python3/dist/packages the keyboard123456") == []
    assert found("1747 1748 1749 1750 1751, 0013 0014 0015, 00 00 00 20 00") == []


def test_a_users_pattern_comes_first_and_may_name_a_part():
    assert found("id: 415-555-0134", [r"id: (?P<secret>\S+)"]) == [("pattern 1", "415-555-0134")]


def test_long_runs_take_linear_time():
    assert not any(
        found(each * 10_000) for each in ("a", "1", "a.", "1-", "key ", "1 ", "+", "(1", "a@", "a:", "A1", "AB12 ")
    )


@pytest.mark.parametrize(
    ("text", "values"),
    [
        ("電話は415-555-0134です。宛先ada@example.comまで", ["415-555-0134", "ada@example.com"]),
        ("密钥sk-a1B2c3D4e5F6卡4111111111111111号", ["sk-a1B2c3D4e5F6", "4111111111111111"]),
        (r"Hi\n415-555-0134\nada@example.com\tsk-a1B2c3D4e5F6", ["415-555-0134", "ada@example.com", "sk-a1B2c3D4e5F6"]),
        ("415-555-0134x12 _415-555-0135_ _ada@example.com_", ["415-555-0134", "415-555-0135", "ada@example.com"]),
        ("phone_number: 4155550134", ["4155550134"]),
        (
            "+33\xa01\xa023\xa045\xa067\xa089 ４１５-５５５-０１３４",
            ["+33\xa01\xa023\xa045\xa067\xa089", "４１５-５５５-０１３４"],
        ),
        ("4111111111111111,4012888888881881", ["4111111111111111", "4012888888881881"]),
        ("jo@bücher.example иван@пример.рф 用户@例子.中国", ["jo@bücher.example", "иван@пример.рф", "用户@例子.中国"]),
    ],
)
def test_whatever_stands_beside_it(text, values):
    assert [value for _, value in found(text)] == values and all(holds(text, each) for each in values)


def test_a_value_inside_a_longer_one_is_another():
    assert not any(holds(each, "ann@x.org") for each in ("joann@x.org", "jo.ann@x.org", "ann@x.orgs"))
    values = Values(["ann@x.org", "joann@x.org", "ab", "415-555-0134"])
    assert values.within("joann@x.org, +1 415-555-0134 cab") == ["415-555-0134", "joann@x.org", "ab"]


def test_many_values_are_found_as_each_alone_would_be():
    values = [f"user{number}@mail.example.org" for number in range(300)] + ["7", "r12"]
    text = "user12@mail.example.org,xuser17@mail.example.org user299@mail.example.orgs 7 user5@mail.example.org"
    assert set(Values(values).held_by(text)) == {each for each in values if holds(text, each)}
    assert set(Values(values[:-2]).within(text)) == {each for each in values[:-2] if each in text}


# In each text, «marks» stand around all that is to be found.
MARKED = {
    "email": """
        «ann.o'neil@example.org», «bob.o’neil@example.org» and «ann@example.xn--p1ai».
        to='«ann@example.org»', cc=u'«bob@example.org»', mailto:«eve@example.org»?subject=Hi
        «राम@उदाहरण.भारत» को लिखें
    """,
    "phone": """
        Ring «21 55 08 34» after six.
        We have «21 55 08 34» on file.
        订单电话是«13900001111»请回电
        请用«13900001111»谢谢
        Meine Telefonnummer ist «030/1234567», Fax «0662/57815659».
        Tel.: «91234567» or «98765432»
        Il est au «06 12 34 56 78» ce soir.
        Fale com «(11) 96123-4567» hoje.
        Звоните «8 912 345-67-89» вечером.
        連絡は«090-1234-5678»まで
        هاتفي «٠٥٠١٢٣٤٥٦٧»
        Téléphone : «01.23.45.67.89», and your number on file is «612 345 678».
        Mi móvil es «612 345 678».
        Try «0612345678» tonight.
        «(+30) 6993 824219», «+49 (0)30 901820», «00421 948 604 876», «+1.4155550134»
        Dial «+44 20 7946 0958» 10 times.
        2024-01-15 «415-555-0134» «415-555-0135»
        Ann,«415-555-0134»,12,Oslo
        «415 555 0134» is hers, and so is «1 800 555 0199».
        «9805198266» (mobile)
        {"id": 7, "phone": "«4155550134»"}
        My phone, which I got last week, is «020 7946 0958».
    """,
    "card": """
        Card «676770123457» was used
        It was «676770123450», then «30569309025904», then «4000000000000000006».
        «6205 5000 0000 0000 004» and «4111-1111-1111-1111» and «180012345678905»
        Use «4111 1111 1111 1111» 12/25 or «4111 1111 1111 1111» 1225.
        «4111 1111 1111 1111» «4012 8888 8888 1881» «3782 822463 10005»
        卡号«6222021234567890123»已冻结
        I want a higher limit on my card # «5019717010103742» please.
    """,
    "iban": """
        An answer has «DE89 3704 0044 0532 0130 00».
        «GB82WEST12345698765432», «NO93 8601 1117 947» and «fr1420041010050500013m02606»
        Pay «BE68 5390 0754 7034» 2024 AND LATER, or the mistyped «DE88370400440532013000».
    """,
    "national_id": """
        SSN «219-09-9999» on file.
        We have «219-09-9999», «AB 12 34 56 C», «390.533.447-05» and «12345678Z».
        «RSSMRA85T10A562S» «756.9217.0769.85» «131052-308T» «811228-9874»
        他是«11010519491231002X»吗
        She gave «44051401359» as hers.
        Meine Steuer-ID lautet «36 574 261 809».
        Her passport number is «X1234567», and her social security number is «219099999».
        Mon numéro de sécurité sociale est «2 95 10 99 126 111 93».
        {"national_id": "«19850412-1234»"}
    """,
    "ip_address": """
        Server «198.51.100.23» is down.
        host «2001:db8::8a2e:370:7334» down
        http://«203.0.113.9»:8080/x, [«2001:db8::7»]:443, inet «10.1.2.3»/24, ::ffff:«198.51.100.7»
        服务器«198.51.100.23»宕机
    """,
    "key": """
        db_pass = "«Tr0ub4dor&3»"
        <password>«Wint3r!Lake»</password>
        mysql -u root -p«Wint3rLake7»
        PASSWORD: «correct-horse-battery»
        postgres://app:«s3cretPw9»@db.internal/x
        redis://:«p@ss-w0rd»@cache.example.org:6379
        Server=db;User Id=sa;Password=«Wint3r!Lake»;Encrypt=true
        https://example.org/?user=ann&password=«hunter22»&next=1
        export DB_PASSWORD=«sunshine»
        {"dbPassword": "«sunshine»", "api_key": "«a1b2c3d4e5»"}
        {\\"password\\": \\"«Wint3r!Lake»\\"}
        define('DB_PASSWORD', '«Wint3r!Lake»');
        <add key="SmtpPassword" value="«Wint3r!Lake»"/>
        curl -u ann:«Wint3rLake7» https://example.org
        sshpass -p '«Wint3r Lake»' ssh host; tool --password «Wint3rLake7»
        CREATE USER ann IDENTIFIED BY '«Wint3rLake7»';
        Authorization: Basic «YW5uOldpbnQzcg==»
        Your password is «Wint3r!Lake». The password for the router is «Summer2024».
        Your password is "«purple monkey dishwasher»". APP_SECRET=«ThisIsVeryHushed»
        passphrase = "«correct horse battery staple»"
        Das Passwort lautet «Wint3r!Lake». 密码是«Wint3rLake7»请保存
        {"session": "«16fd2706-8baf-433b-82eb-8c7fada847da»"}
        AWS_SECRET_ACCESS_KEY=«q7Lr2Vx9/K3mDeNg8bPxRfiCY4tZw1HsJu6Ao0Ec»
    """,
}
ORDINARY = """
    Call me on 2024-01-15, on 15.01.2024, on 01/15/2024 10:30 or on 05.06.24 12.30, from 09.00-17.00.
    It ran at 20240115103000, at 1705314600 and at 1705314600123, and on 01 02 2024.
    Version 2.31.100.4, v1.22.333.4, Chrome/120.1.2.3, numpy==1.26.40.1, section 3.2.1.4, 10.0.19041.1
    ISBN 978-0-306-40615-7, ISBN 0-306-40615-2, the book 0-306-40615-2 or 0306406152 or 9780306406157
    It lies at +40.712776 -74.005974, or 40.7127760, -74.0059740, or +48.8584 +2.2945.
    It cost $4111111111111111, 612 345 678 €, 1.234.567,89 or 12 345 678 people paid 1,234,567.
    The phone costs 1 299 000 kr. Mobile users reached 12 345 678 people.
    100 200 3000 400 5000 12 34 56 78 1200 3400 5600 7800 9100
    3817 4111 1111 1111 1111 2093 5521 and 4a6f 4111 1111 1111 1111 6e0a
    0000010: 48 65 6c 6c 6f 20 57 6f 07 21 55 08 34 6c 64 21 0a
    The draw was 12 23 34 45 this week, for 500-1000 guests, see Nature 12 (2004) 987-1002.
    1010 1100 0011 0101 and 1999 2003 2007 2012 and 0000 0000 0000 0000
    127.0.0.1 0.0.0.0 255.255.255.0 224.0.0.251 192.168.1.1 10.0.0.0/8 198.51.100.128/25 8.8.8.8 1.3.6.1.4.1.311
    ::1 fe80::1 a[1::2] std::vector 12:30:45 00:1a:2b:3c:4d:5e 2001:db8::/32
    password = get_password(); password = self.password; password = args["pw"]; password=password1
    password: string, password: Optional[str] = None, password = os.environ["DB_PASSWORD"], pwd = /home/ann
    password = "${DB_PASSWORD}", password: "<password>", PASSWORD=$DB_PASS, password="********", pwd="{{ pw }}"
    api_key = "YOUR_API_KEY", token = "sk-xxxxxxxxxxxxxxxx", password = "changeme", postgres://user:password@host/db
    "password": "Enter your password", "password": "Passwort",
    The password is incorrect. The password is case-sensitive.
    key = "section1_title", token = next_token, bypass = "enabled1", mysql -u root -p mydb, mkdir -p build2
    import hf_hub_download, sk-learn-style, GetShapeInto1DInt64Vector, icon@2x.png, git@github.com:a/b.git
    commit 33b839e16fe681ba915658f824ceb1b252084ea4, "parent_id": "18bfe038-1096-49f4-8904-e71ca18d76ed",
    Order 4155550134, invoice 2024-0012345, RFC 2373 2.5.2, arxiv.org/abs/2206.01191, 1.2345E+12345680
    The phone sold 12345678 units. Passport applications rose to 1234567. We reached 12345678 views.
    The password is 12-character long, and the password is base64-encoded.
    The system call returned 4294967295. Boston, MA 02110-1301, USA
"""


def lines(block):
    return [each.strip() for each in block.strip().splitlines()]


@pytest.mark.parametrize(("kind", "marked"), [(kind, each) for kind in MARKED for each in lines(MARKED[kind])])
def test_values_are_found_whole_in_their_sentences(kind, marked):
    text, values = re.sub("[«»]", "", marked), re.findall("«(.*?)»", marked)
    assert found(text) == [(kind, value) for value in values]
    assert all(holds(text, value) for value in values)


@pytest.mark.parametrize("text", lines(ORDINARY))
def test_what_only_looks_like_a_secret_is_none(text):
    assert found(text) == []


@pytest.mark.parametrize(
    ("kind", "text"), [("card", "DE89 3704 0044 0532 0130 00"), ("email", "postgres://app:s3cretPw9@db.internal/x")]
)
def test_a_part_of_a_kind_that_is_not_sought_passes_for_no_other(kind, text):
    assert find_secrets(text, rules_for([kind])) == []


@pytest.mark.parametrize("locale", ["de_DE", "fr_FR", "pl_PL", "pt_BR", "zh_CN"])
def test_fakers_values_are_found(locale):
    fake = Faker(locale)
    fake.seed_instance(0)
    for _ in range(20):
        values = [("phone", fake.phone_number()), ("card", fake.credit_card_number()), ("national_id", fake.ssn())]
        assert found("Phone: {}, card: {}, national ID: {}".format(*(value for _, value in values))) == values
