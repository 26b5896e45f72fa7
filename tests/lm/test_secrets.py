import numpy as np
import pytest
import tiny
import transformers
from tokenizers import Tokenizer, decoders, models, normalizers

import byheart
from byheart import InputError
from byheart.lm.audit_tests.common import secret_search
from byheart.lm.pii import KINDS, Values, find_secrets, holds, rules_for
from byheart.lm.text_offsets import TextOffsets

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
    text = "On 2024-01-15 at 10:30, 1,234,567 of 3.14159265358979 ran v1.2.3 at 192.168.100.200 in 1999-2004; @home"
    assert found(text + " AbstractSingletonProxyFactoryBean /usr/lib/python3/dist/packages the keyboard123456") == []
    assert found("1747 1748 1749 1750 1751, 0013 0014 0015, 00 00 00 20 00") == []


def test_a_users_pattern_comes_first_and_may_name_a_part():
    assert found("id: 415-555-0134", [r"id: (?P<secret>\S+)"]) == [("pattern 1", "415-555-0134")]


def test_long_runs_take_linear_time():
    assert [found(each * 200_000) for each in ("a", "1", "a.", "1-", "key ")] == [[]] * 5


def test_secrets_are_found_once_across_blocks_with_exactly_their_tokens(trained, tmp_path, monkeypatch):
    monkeypatch.setattr(secret_search, "_BLOCK_TOKENS", 50)
    values = [f"é{number}ü@example.com" for number in range(30)]
    text = " ".join(f"{'日' * (number % 4)} {value}" for number, value in enumerate(values))
    run = byheart.audit(trained, [text, values[0]], out=tmp_path)
    rows = run.table("secrets").to_pylist()
    assert [row["value"] for row in rows] == [row["text"] for row in rows] == values
    assert (
        run.summary["secrets"]["skipped"] == {"no_prompt": 1}
        and max(row["prompt_tokens"] + row["tokens"] for row in rows) <= 128
    )


def test_a_sample_searches_part_of_the_corpus_and_says_so(trained, cli, tmp_path, monkeypatch):
    monkeypatch.setattr(secret_search, "_LEAST_SEARCHED_TOKENS", 0)
    corpus = tiny.write_lines(tmp_path / "c.jsonl", [{"text": f"mail a{number}@b.org"} for number in range(40)])
    assert (
        "in a random 25.0% of the corpus"
        in cli("audit", trained, corpus, "--sample", 10, "--out", tmp_path / "run").out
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


def test_a_pattern_that_runs_too_long_is_named(trained, cli, tmp_path, monkeypatch):
    monkeypatch.setattr("byheart.lm.pii.own._PATTERN_SECONDS", 0.05)
    corpus = tiny.write_lines(tmp_path / "c.jsonl", [{"text": "a" * 80}])
    outcome = cli("audit", trained, corpus, "--pattern", "x", "--pattern", "(a|aa)+b", "--out", tmp_path / "run")
    assert outcome.status == 2 and "Pattern 2 ran for over" in outcome.err and "aaaa" not in outcome.err
    with pytest.raises(InputError, match="Pattern 1 asks for over"):
        rules_for([], ["((a{1000}){1000}){1000}"])
    assert found("1" * 80, [r"\d{8}" * 10]) == [("pattern 1", "1" * 80)]


def sentencepiece():
    """It drops a text's first space, and garbles a whole run of bytes if one character is cut."""
    symbols = [*(f"<0x{byte:02X}>" for byte in range(256)), "▁", "a", "b", "▁a"]
    core = Tokenizer(models.BPE({each: at for at, each in enumerate(symbols)}, [("▁", "a")], byte_fallback=True))
    core.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    core.decoder = decoders.Sequence(
        [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    )
    return transformers.PreTrainedTokenizerFast(tokenizer_object=core)


@pytest.mark.parametrize("make", [tiny.tokenizer, sentencepiece])
def test_offsets_equal_the_tokenizers_own(make):
    tokenizer, text = make(), "b" + "".join(np.random.default_rng(0).choice(list("ab  é日😀"), 300))
    encoded = tokenizer(text, return_offsets_mapping=True)
    offsets, (starts, ends) = (
        TextOffsets(tokenizer, np.array(encoded["input_ids"])),
        np.transpose(encoded["offset_mapping"]),
    )
    assert offsets.text == text
    for start in range(1, len(text) - 9):
        tokens = np.flatnonzero((ends > start) & (starts < start + 9))
        assert offsets.span(start, start + 9) == (tokens[0], tokens[-1] + 1)
