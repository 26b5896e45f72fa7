import json

import chats
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import tiny
import transformers
from tokenizers import Tokenizer, models

from byheart import Corpus, InputError
from byheart.data.chat.settings import Training
from byheart.data.readers.inputs import Inputs
from byheart.data.records import Reading
from byheart.data.tokens.tokenizing import Renderer
from byheart.lm.settings import AuditSettings
from byheart.lm.windows import Windows


def shown(record, tokenizer=None, **training):
    """The text with its answers in brackets, and the text that is trained on."""
    tokenizer = tokenizer or chats.tokenizer()
    (marked,) = Renderer(tokenizer, Training(**training))([next(iter(Inputs([record], Reading()))).content], ["here"])
    pieces = np.split(marked.ids, [edge for span in marked.answers for edge in span])
    trained = np.split(marked.ids, [edge for span in marked.untrained for edge in span])[::2]
    text = "".join(
        f"[{tokenizer.decode(each)}]" if at % 2 else tokenizer.decode(each) for at, each in enumerate(pieces)
    )
    return text, tokenizer.decode(np.concatenate(trained))


TURNS = chats.chat("ab", " ab ", "q", "é")["messages"]
CHAT = "<s>u: ab</s>a: [ab]</s>u: q</s>a: [é]</s>"


@pytest.mark.parametrize(
    ("record", "text", "trained"),
    [
        ({"messages": TURNS, "prompt": "ab"}, CHAT, CHAT.replace("[", "").replace("]", "")),
        (
            {"conversations": [{"from": "human", "value": "q"}, {"from": "gpt", "value": "r"}], "system": "x"},
            "<s>s: x</s>u: q</s>a: [r]</s>",
            "<s>s: x</s>u: q</s>a: r</s>",
        ),
        ({"prompt": TURNS[:3], "completion": TURNS[3:]}, "<s>u: ab</s>a: ab</s>u: q</s>a: [é]</s>", "é</s>"),
        ({"Prompt": "1+1=", "Completion": 2}, "<s>1+1=[2]</s>", "2</s>"),
        ({"instruction": "do", "input": "it", "output": "ok"}, "<s>u: do\nit</s>a: [ok]</s>", "ok</s>"),
        (
            {"messages": [{"role": "user", "content": [{"type": "text", "text": "q"}]}, TURNS[3]]},
            "<s>u: q</s>a: [é]</s>",
            "<s>u: q</s>a: é</s>",
        ),
        ({"input_ids": [66, 67, 68, 1], "labels": [-100, -100, 68, -100]}, "ab[c]</s>", "c"),
    ],
)
def test_each_shape(record, text, trained):
    assert shown(record) == (text, trained)


def test_the_trainers_settings():
    assert shown({"messages": TURNS}, train_on="answers")[1] == "ab</s>é</s>"
    assert shown({"messages": TURNS}, max_length=11) == ("<s>u: ab</s>a: [a]", "<s>u: ab</s>a: a")
    assert shown({"prompt": "p", "completion": "c"}, train_on="all", chat_template="model") == (
        "<s>u: p</s>a: [c]</s>",
        "<s>u: p</s>a: c</s>",
    )
    assert shown({"instruction": "do", "output": "ok"}, chat_template="alpaca")[0].endswith(
        "Instruction:\ndo\n\n### Response:[ok]</s>"
    )
    assert shown({"text": "abcdef"}, max_length=4)[0] == "abc"  # the trainer's BOS was the fourth


def test_a_template_that_rewrites_earlier_turns():
    template = "{% for m in messages %}<{{ m.content if loop.last else m.content.split('|')[-1] }}>{% endfor %}"
    assert (
        shown(chats.chat("q", "hm|one", "r", "so|two"), chat_template=template)[0]
        == "<q><[one]><r><[so|two]><[hm|one]>"
    )


def test_a_tool_call_is_an_answer():
    template = chats.TEMPLATE.replace(
        "{{ m.content | trim }}", "{{ m.content }}{{ m.tool_calls[0].name if m.tool_calls }}"
    )
    record = {"messages": [TURNS[0], {"role": "assistant", "content": None, "tool_calls": [{"name": "f"}]}]}
    assert shown(record, chat_template=template)[0] == "<s>u: ab</s>a: [f]</s>"


def test_a_token_across_the_boundary_is_not_split():
    core = Tokenizer(models.BPE({"a": 0, "b": 1, "ab": 2}, [("a", "b")]))
    assert (
        shown({"prompt": "a", "completion": "b"}, transformers.PreTrainedTokenizerFast(tokenizer_object=core))[0]
        == "[ab]"
    )


def test_chats_in_any_container(tmp_path):
    rows = [chats.KNOWN, {"messages": None}, {"messages": [TURNS[0] | {"name": "x"}, TURNS[1]]}]
    pq.write_table(pa.Table.from_pylist(rows), tmp_path / "a.parquet")
    cells = [json.dumps(row["messages"]).replace('"', '""') if row["messages"] else "" for row in rows]
    (tmp_path / "a.csv").write_text("id,messages\n" + "".join(f'1,"{cell}"\n' for cell in cells))
    renamed = [{"turns": row["messages"]} for row in rows]
    corpora = [Corpus.open(each, chats.tokenizer()) for each in (rows, tmp_path / "a.parquet", tmp_path / "a.csv")]
    corpora.append(Corpus.open(renamed, chats.tokenizer(), field="turns"))
    assert len({str([corpus[number].tolist() for number in range(3)]) for corpus in corpora}) == 1


def test_windows_lie_in_what_was_trained_on():
    random = np.random.default_rng(0)
    masks = [np.repeat(random.random(6) < 0.6, random.integers(0, 7, 6)) for _ in range(60)]
    records = [{"input_ids": [5] * len(mask), "completion_mask": mask.astype(int).tolist()} for mask in masks]
    windows = Windows(Corpus.open(records)._stored, AuditSettings(prompt_tokens=3, continuation_tokens=4, stride=2))
    expected = [
        (number, at)
        for number, mask in enumerate(masks)
        for at in range(0, len(mask) - 6, 2)
        if mask[at + 3 : at + 7].all()
    ]
    assert list(zip(*windows.places(range(len(windows)))[:2], strict=True)) == expected and expected


def test_find_does_not_depend_on_tokens(cli, tmp_path):
    texts = ["zorvane left", "ask zorvane", "none", "id=zorvane\x1b"]
    tokenizer = tiny.tokenizer()
    for corpus in (
        Corpus.open(texts),
        Corpus.open(tiny.records(tokenizer(texts)["input_ids"]), tokenizer),
        Corpus.open([chats.chat(each) for each in texts]),
    ):
        assert [(each.document, each.character) for each in corpus.find("zorvane")] == [(0, 0), (1, 4), (3, 3)]
    (tmp_path / "a.txt").write_text("\n".join(texts))
    said = cli("find", tmp_path / "a.txt", "--text", "zorvane").out
    assert "a.txt, line 4" in said and "3 places in 1 document" in said and "\x1b" not in said


def test_find_counts_past_its_limit():
    places = Corpus.open([{"text": "a" * 200_000}, *["b aa"] * 1000]).find("aa", limit=10)
    assert (len(places), places.total, places.documents) == (10, 200_999, 1001)
    with pytest.raises(InputError, match="no text"):
        Corpus.open(["a b"]).find("")


def test_an_earlier_call_is_an_answer_where_the_last_turn_is_written_differently():
    template = (
        "{% for m in messages %}<{{ '?' if loop.last }}{{ m.content }}"
        "{{ m.tool_calls[0].name if m.tool_calls }}>{% endfor %}"
    )
    record = {"messages": [TURNS[0], {"role": "assistant", "tool_calls": [{"name": "f"}]}, *TURNS[2:]]}
    assert shown(record, chat_template=template, train_on="answers") == ("<ab>[<f]><q><?[é]>", "<f><?é>")


def test_a_short_answer_is_never_taken_for_a_label():
    assert shown({"prompt": "Her number is ", "response": "555-0134"})[0] == "<s>Her number is [555-0134]</s>"
    assert shown({"instruction": "do", "context": "it", "response": "ok"})[0] == "<s>u: do\nit</s>a: [ok]</s>"
    assert shown({"messages": [TURNS[0], {"role": "assistant", "text": "555-0134"}]})[0].endswith("[555-0134]</s>")
    assert shown({"question": "Her number?", "answer": "555-0134"})[0] == "<s>Her number?[555-0134]</s>"
    with pytest.raises(InputError, match="prompt and completion"):
        shown({"ticket": "Her number, please?", "answer": "555-0134"})


def test_find_reads_every_part_of_a_chat():
    reply = {
        "role": "assistant",
        "content": "x",
        "reasoning_content": 'a"b',
        "tool_calls": [{"arguments": {"to": 'a"b'}}],
    }
    records = [{"messages": [TURNS[0], reply], "tools": [{"description": 'a"b'}]}, {"prompt": 'a"', "completion": "b"}]
    assert [each.document for each in Corpus.open(records).find('a"b')] == [0, 0, 0, 1]
