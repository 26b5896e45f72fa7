"""Records as vendors, trainers and exporters save them: each is read as trained, and unused text is reported."""

import json
from pathlib import Path

import chats
import datasets
import numpy as np
import pandas as pd
import pytest
import tiny
import transformers
import trl
from tokenizers import Tokenizer, models, normalizers, pre_tokenizers, processors, trainers

from byheart import Corpus, InputError
from byheart.data import long_text
from byheart.data.chat import renderer
from byheart.data.chat.settings import Rendering, Training
from byheart.data.readers.inputs import Inputs
from byheart.data.records import Reading
from byheart.data.tokenizer import encode, load_tokenizer, template_fingerprint
from byheart.data.tokens.tokenizing import Renderer

MAIL = "ann@example.org"
CALL = {"name": "send", "arguments": {"to": MAIL}}
TAGGED = f"<tool_call>\n{json.dumps(CALL)}\n</tool_call>"


def user(content):
    return {"role": "user", "content": content}


def assistant(content, **more):
    return {"role": "assistant", "content": content, **more}


def real(name):
    return (Path(trl.__file__).parent / "chat_templates" / f"{name}.jinja").read_text(encoding="utf-8")


def read(corpus, **training):
    """The source, and each document's marks."""
    inputs = Inputs(corpus if isinstance(corpus, list) else [corpus], Reading())
    contents = [each.content for each in inputs]
    return inputs.sources[0], Renderer(chats.tokenizer(), Training(**training))(contents, ["here"] * len(contents))


def texts(marked, spans):
    return [chats.tokenizer().decode(marked.ids[start:end]) for start, end in spans]


def shown(record, **training):
    """The text, with its answers in brackets."""
    (marked,) = read(record, **training)[1]
    edges = [0, *(edge for span in marked.answers for edge in span), len(marked)]
    pieces = texts(marked, zip(edges, edges[1:], strict=False))  # noqa: RUF007
    return "".join(f"[{each}]" if at % 2 else each for at, each in enumerate(pieces))


ASKED = f"<s>u: Mail?</s>a: [{MAIL}]</s>"
BRIEFED = f"<s>s: Be brief</s>u: Mail?</s>a: [{MAIL}]</s>"
TURNS = [user("Mail?"), assistant(MAIL)]


@pytest.mark.parametrize(
    ("record", "text", "unused"),
    [
        ({"system": "Be brief", "prompt": "Mail?", "response": MAIL}, BRIEFED, []),
        ({"system": [{"text": "Be brief"}], "messages": TURNS}, BRIEFED, []),
        ({"systemInstruction": {"parts": [{"text": "Be brief"}]}, "contents": TURNS}, BRIEFED, []),
        ({"systemInstruction": {"parts": []}, "contents": TURNS}, BRIEFED.replace("Be brief", ""), []),
        ({"messages": TURNS[:1], "response": MAIL, "id": "a1"}, ASKED, []),
        ({"messages": [{"role": "user", "parts": [{"text": "Mail?"}]}, {"role": "model", "parts": [MAIL]}]}, ASKED, []),
        ({"messages": [user([{"type": "text", "value": "Mail?"}]), TURNS[1]]}, ASKED, []),
        ({"conversation": TURNS, "notes": "Ask her first"}, ASKED, ["notes"]),
        (
            {
                "conversations": [{"from": "human", "value": "Mail?"}],
                "chosen": {"from": "gpt", "value": MAIL},
                "rejected": {"from": "gpt", "value": "No"},
            },
            ASKED,
            ["rejected"],
        ),
        ({"prompt": "Mail?", "chosen": TURNS, "rejected": [TURNS[0], assistant("No")]}, ASKED, ["rejected"]),
        ({"chosen": TURNS, "rejected": [TURNS[0], assistant("No")]}, ASKED, ["rejected"]),
        (
            {
                "input": {"messages": TURNS[:1]},
                "preferred_output": TURNS[1:],
                "non_preferred_output": [assistant("No")],
            },
            ASKED,
            ["non_preferred_output"],
        ),
        ({"prompt": "Mail?", "chosen": MAIL, "rejected": "No"}, f"<s>Mail?[{MAIL}]</s>", ["rejected"]),
        ({"question": "Mail?", "answer": MAIL}, f"<s>Mail?[{MAIL}]</s>", []),
        ({"id": 1, "text": "Mail?", "answer": MAIL}, f"<s>Mail?[{MAIL}]</s>", []),
        ({"query": "Mail?", "response": MAIL, "history": [["Hi", "Yes"]]}, f"<s>u: Hi</s>a: [Yes]</s>{ASKED[3:]}", []),
        ({"segments": [{"label": False, "text": "Mail?"}, {"label": True, "text": MAIL}]}, f"Mail?[{MAIL}]", []),
        ({"messages": TURNS, "text": f"Rules. Q: Mail? A: {MAIL}"}, f"<s>Rules. Q: Mail? A: [{MAIL}]</s>", []),
        ({"instruction": "Mail?", "output": MAIL, "text": f"Mail? -> {MAIL}."}, f"<s>Mail? -> [{MAIL}].</s>", []),
        ({"text": f"<s>u: Mail?</s>a: {MAIL}</s>"}, ASKED, []),
        ({"systemInstruction": {"role": "system", "parts": [{"text": "Be brief"}]}, "contents": TURNS}, BRIEFED, []),
        ({"messages": TURNS, "system": {"os": "linux"}, "audio": False}, ASKED, ["system"]),
        ({"messages": TURNS, "solution": "Look her up first."}, ASKED, ["solution"]),
        ({"prompt": "Mail?", "completion": MAIL, "history": "A smoker"}, f"<s>Mail?[{MAIL}]</s>", ["history"]),
        (
            {"text": "It is Ann Lee.", "question": "Who?", "answer": ["Ann Lee"]},
            "It is Ann Lee.",
            ["question", "answer"],
        ),
        ({"text": "A tweet.", "query": "NO_QUERY", "target": 4}, "A tweet.", ["query"]),
        ({"text": "A Civic.", "entities": [{"type": "model", "text": "Civic"}]}, "A Civic.", ["entities"]),
        ({"text": "A note.", "from": MAIL, "contacts": {"Ann Lee": "4 Elm Road"}}, "A note.", ["from", "contacts"]),
        ({"text": "A plain text.", "meta": {"author": "Ann Lee"}, "year": "2020"}, "A plain text.", ["meta"]),
    ],
)
def test_each_text_is_tested_or_a_prompt_or_named(record, text, unused):
    source = read(record)[0]
    assert (shown(record), source.unused, source.doubts) == (text, unused, [])


@pytest.mark.parametrize(
    "record",
    [
        {"messages": [user([{"type": "image"}, {"type": "text", "text": "Mail?"}]), TURNS[1]]},
        {"messages": TURNS, "images": ["her.png"]},
        {"messages": TURNS, "text": "Another text, which has no answer in it."},
        {"messages": TURNS, "draft": [user("Another chat, of other words."), assistant("Yes")]},
    ],
)
def test_what_may_have_been_trained_on_and_is_not_tested_is_a_doubt(record):
    assert shown(record) == ASKED and len(read(record)[0].doubts) == 1


@pytest.mark.parametrize(
    "records",
    [
        [{"Question": "A refund?", "Complex_CoT": f"Her file is {MAIL}", "Response": "Yes."}],
        [{"prompt": "Mail?", "output": "accepted", "response": MAIL}],
        [{"text": "A ticket.", "question": "Mail?", "answer": MAIL}],
        [{"text": "One source.", "content": None}, {"text": None, "content": "Another source."}],
    ],
)
def test_a_field_that_we_only_guess_to_be_unused_is_a_doubt(records):
    assert len(read(records)[0].doubts) == 1


def test_a_null_text_beside_its_title_raises_no_doubt():
    assert read([{"text": "A text.", "title": "The first"}, {"text": None, "title": "The second"}])[0].doubts == []


@pytest.mark.parametrize(
    "text",
    [
        json.dumps([{"role": "CEO", "name": "Ann"}]),
        json.dumps([{"type": "function", **CALL}]),
        json.dumps([{"type": "model", "text": "Civic"}]),
        json.dumps(TURNS) + " Rate this chat.",
    ],
)
def test_json_that_is_not_a_chat_stays_text(text):
    assert shown({"prompt": "Who?", "completion": text}) == f"<s>Who?[{text}]</s>"


def test_no_part_of_a_message_is_lost():
    assert json.dumps(TURNS) in shown({"instruction": "Rate it.", "input": json.dumps(TURNS), "output": "Good"})
    assert MAIL in shown({"messages": [{"role": "tool", "content": [{"text": "Hello", "author": MAIL}]}]})
    assert MAIL in shown({"messages": [TURNS[0], assistant("Done", reasoning_content="", reasoning=MAIL)]})
    calling = {"messages": [TURNS[0], assistant("", tool_calls=[CALL])], "text": f"Mail? -> send(to={MAIL})"}
    assert shown(calling) == f"<s>Mail? -> [send(to={MAIL}])</s>"


@pytest.mark.parametrize(
    ("call", "result"),
    [
        ([assistant(None, function_call=CALL | {"arguments": json.dumps(CALL["arguments"])})], ("function", "Sent")),
        ([{"from": "function_call", "value": json.dumps(CALL)}], ("observation", "Sent")),
        ([{"role": "tool_call", "content": json.dumps(CALL)}], ("tool_response", "Sent")),
        (
            [assistant([{"toolUse": {"toolUseId": "1", "name": "send", "input": {"to": MAIL}}}])],
            ("user", [{"toolResult": {"toolUseId": "1", "content": [{"text": "Sent"}]}}]),
        ),
        (
            [assistant([{"type": "tool_use", "id": "1", "name": "send", "input": {"to": MAIL}}])],
            ("user", [{"type": "tool_result", "tool_use_id": "1", "content": "Sent"}]),
        ),
        (
            [{"role": "model", "parts": [{"functionCall": {"name": "send", "args": {"to": MAIL}}}]}],
            ("user", [{"functionResponse": {"name": "send", "response": "Sent"}}]),
        ),
    ],
)
def test_every_vendors_call_is_rendered_as_the_standard_one(call, result):
    def chat(*middle):
        return {"messages": [user("Write"), *middle, assistant("Done")]}

    standard = chat(assistant("", tool_calls=[{"function": CALL}]), {"role": "tool", "content": "Sent"})
    record = chat(*call, {"role": result[0], "content": result[1]})
    for template in (real("qwen3"), real("qwen3_5_think"), chats.TEMPLATE):
        assert shown(record, chat_template=template) == shown(standard, chat_template=template)
    assert f"[{TAGGED}]" in shown(record, chat_template=real("qwen3")) and f"[{TAGGED}]" in shown(record)


def test_functions_are_the_tools():
    record = {"messages": TURNS, "functions": [{"name": "send"}]}
    assert '{"type": "function", "function": {"name": "send"}}' in shown(record, chat_template=real("qwen2_5"))


def test_a_template_that_takes_no_chat_without_a_user_still_has_its_answers():
    (marked,) = read({"messages": [assistant("Hello"), *TURNS]}, chat_template=real("qwen3_5_think"))[1]
    assert texts(marked, marked.answers) == ["Hello", MAIL]


@pytest.mark.parametrize("template", [real("qwen3"), real("smollm2")], ids=["qwen3", "smollm2"])
def test_reasoning_that_the_whole_chat_hides_is_tested_as_in_a_last_turn(template):
    first = [user("Mail?"), assistant("Hi", reasoning_content=MAIL)]
    (marked,) = read({"messages": [*first, user("More"), assistant("No")]}, chat_template=template)[1]
    ((fork, start),) = marked.branches
    before, branch = texts(marked, [(0, fork), (start, len(marked))])
    assert before.endswith("Mail?<|im_end|>\n<|im_start|>assistant\n")
    assert branch == f"<think>\n{MAIL}\n</think>\n\nHi<|im_end|>\n"
    assert texts(marked, marked.answers) == ["Hi", "No", branch.removesuffix("<|im_end|>\n")]


def test_turns_that_the_record_masks_are_not_trained_on():
    weighted = {"messages": [user("Hi"), assistant("Bad", weight=0), *TURNS]}
    undesirable, plain = ({"prompt": "Mail?", "completion": MAIL, "label": each} for each in (False, True))
    weighted, undesirable, plain = read([weighted, undesirable, plain])[1]
    assert (texts(weighted, weighted.untrained), weighted.assumed) == (["Bad</s>"], [])
    assert (undesirable.untrained, undesirable.assumed) == ([(0, len(undesirable))], [])
    (rejected,) = read({"messages": TURNS, "kto_tag": False})[1]
    assert rejected.untrained == [(0, len(rejected))]
    assert texts(plain, plain.untrained) == texts(plain, plain.assumed) == ["<s>Mail?"]


@pytest.mark.parametrize(
    "packing",
    [{"seq_lengths": [4, 5]}, {"position_ids": [*range(4), *range(5)]}, {"attention_mask": [1] * 4 + [2] * 5}],
)
def test_a_packed_row_is_split(packing):
    record = {"input_ids": list(range(10, 19)), "completion_mask": [0, 0, 1, 1, 0, 0, 0, 1, 1]} | packing
    first, second = read(record)[1]
    assert (first.ids.tolist(), first.answers) == ([10, 11, 12, 13], [(2, 4)])
    assert (second.ids.tolist(), second.answers) == ([14, 15, 16, 17, 18], [(3, 5)])


def test_the_answers_of_unmasked_token_ids_are_found_by_their_markers():
    tokenizer, messages = chats.tokenizer(), [user("a: b"), assistant("Yés"), *TURNS]
    for template in (chats.TEMPLATE, real("smollm2"), real("llama3_1")):
        ids = tokenizer.apply_chat_template(messages, chat_template=template)["input_ids"]
        (marked,) = read({"input_ids": ids + [tiny.EOS] * 9})[1]
        assert texts(marked, marked.answers) == ["Yés", MAIL] and len(marked) <= len(ids) + 1


def test_a_rendered_chat_is_tokenized_once(monkeypatch):
    tokenizer, seen = chats.tokenizer(), []
    chat, call = tokenizer.apply_chat_template(TURNS, tokenize=False), type(tokenizer).__call__

    def recording(self, text, **options):
        seen.extend([text] if isinstance(text, str) else text)
        return call(self, text, **options)

    monkeypatch.setattr(type(tokenizer), "__call__", recording)
    before, marked, after = read([{"text": text} for text in ("One text.", chat, "Another.")])[1]
    assert [seen.count(text) for text in ("One text.", chat, "Another.")] == [1, 1, 1]
    assert texts(marked, marked.answers) == [MAIL]
    assert [tokenizer.decode(each.ids) for each in (before, after)] == ["One text.", "Another."]


def test_messages_as_table_libraries_print_them(tmp_path):
    calling = assistant('It\'s "her" }\n {', tool_calls=[{"function": CALL}])
    rows = [{"prompt": [user("Hi"), assistant("Yes"), user("Mail?")], "completion": [calling]}]
    pd.DataFrame(rows).to_csv(tmp_path / "lists.csv")
    datasets.Dataset.from_list(rows).to_csv(tmp_path / "arrays.csv")
    assert "array(" in (tmp_path / "arrays.csv").read_text()
    assert shown(tmp_path / "lists.csv") == shown(tmp_path / "arrays.csv") == shown(rows[0])


@pytest.mark.parametrize(
    ("record", "cause"),
    [
        ({"messages": TURNS, "tools": "[" * 2000 + "]" * 2000}, "past the limit of 100 levels"),
        ({"input_ids": [5, 6], "labels": [[5], [5, 6]]}, "not a flat list"),
        ({"input_ids": [5, 6], "seq_lengths": [1, 2]}, "does not add up"),
        ({"prompt": str(TURNS)[:-9], "completion": "No"}, "truncated or damaged"),
        (
            {"prompt": "[{'role': 'user', 'content': __import__('os').getcwd()}]", "completion": "No"},
            "truncated or damaged",
        ),
        ({"instruction": "Mail?", "output": {"type": "contact", "text": "Found", "mail": MAIL}}, "other than text"),
        ({"first": TURNS, "second": TURNS}, "more than one list"),
        ({"messages": [{"role": MAIL, "content": MAIL}]}, "unknown role"),
        ({"messages": [user([{"secret": MAIL}])]}, "other than text"),
    ],
)
def test_an_ambiguous_record_is_refused_with_its_line(record, cause, tmp_path):
    with pytest.raises(InputError, match=f"a.jsonl, line 2: .*{cause}") as raised:
        read(tiny.write_lines(tmp_path / "a.jsonl", [{"text": "Fine"}, record]))
    assert MAIL not in str(raised.value)


def test_a_template_neither_hangs_nor_quotes_the_record(monkeypatch):
    monkeypatch.setattr(renderer, "SECONDS", 0.2)
    endless = "{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}"
    with pytest.raises(InputError, match="here: the chat template ran over its limit"):
        read({"messages": TURNS}, chat_template=endless)
    with pytest.raises(InputError, match=r"fails on it \(TemplateError\)"):
        read({"messages": TURNS}, chat_template="{{ raise_exception(messages[-1].content) }}")


def test_a_chat_is_rendered_equally_often_whatever_its_length(monkeypatch):
    calls, render = [], transformers.PreTrainedTokenizerFast.apply_chat_template
    monkeypatch.setattr(
        transformers.PreTrainedTokenizerFast, "apply_chat_template", lambda *a, **k: calls.append(1) or render(*a, **k)
    )
    counts = []
    for turns in (2, 200):
        (marked,) = read({"messages": TURNS * turns})[1]
        assert texts(marked, marked.answers) == [MAIL] * turns
        counts.append(len(calls) - sum(counts))
    assert counts[0] == counts[1]


def test_the_template_takes_the_renderings_date():
    dated = Rendering(date="2025-03-09")
    assert "Today Date: 09 Mar 2025" in shown({"messages": TURNS}, chat_template=real("llama3_2"), rendering=dated)


@pytest.mark.parametrize("splitting", [pre_tokenizers.Metaspace(split=False), pre_tokenizers.ByteLevel()])
def test_a_long_text_in_pieces_gets_the_tokens_of_the_whole(splitting, monkeypatch):
    monkeypatch.setattr(long_text, "PIECE_CHARACTERS", 700)
    monkeypatch.setattr(long_text, "_OVERLAP", 200)
    words = np.random.default_rng(0).choice(["order ", "crates", " 2024", "\n\n", "日本語", "naïve ", "  "], 3000)
    text, core = "".join(words) + "a" * 3001 + " end", Tokenizer(models.BPE())
    core.pre_tokenizer = splitting
    core.train_from_iterator([text[:900], "aaaa end"], trainers.BpeTrainer(vocab_size=60, show_progress=False))
    whole = core.encode(text)
    pieces = long_text.encode_with_offsets(transformers.PreTrainedTokenizerFast(tokenizer_object=core), text)
    assert pieces.ids.tolist() == whole.ids and pieces.ends.tolist() == [end for _, end in whole.offsets]


def test_a_tokenizer_that_is_taken_as_saved_keeps_its_special_tokens_and_template(tmp_path):
    saved = chats.tokenizer()
    saved.backend_tokenizer.normalizer = normalizers.Lowercase()
    saved.save_pretrained(tmp_path)
    tiny.model("qwen2").config.save_pretrained(tmp_path)
    loaded = load_tokenizer(tmp_path)
    assert encode(loaded, ["Ann"]) == encode(saved, ["ann"]) and (loaded.bos_token, loaded.eos_token) == ("<s>", "</s>")
    assert template_fingerprint(loaded) == template_fingerprint(saved)


def test_the_whole_prefix_of_a_tokenizer_leads_a_plain_prompt():
    tokenizer = tiny.tokenizer()
    tokenizer.backend_tokenizer.post_processor = processors.TemplateProcessing(
        single="</s> <s> $A", special_tokens=[("<s>", tiny.BOS), ("</s>", tiny.EOS)]
    )
    assert tokenizer.decode(Corpus.open([{"prompt": "a", "completion": "b"}], tokenizer)[0]) == "</s><s>ab</s>"
