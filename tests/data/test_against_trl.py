"""Token ids and loss masks, beside those that TRL's SFTTrainer makes with the real chat templates that it ships."""

import copy
import re
from pathlib import Path

import datasets
import numpy as np
import pytest
import tiny
import trl

from byheart.data.chat.settings import Rendering, Training
from byheart.data.readers.inputs import Inputs
from byheart.data.records import Reading
from byheart.data.tokens.tokenizing import Renderer

TEMPLATES = ["qwen2_5", "qwen3", "qwen3_5_think", "llama3_1", "llama3_2", "gemma3", "phi3", "gptoss", "smollm2"]
WITH_TOOLS = ["qwen2_5", "qwen3", "qwen3_5_think", "llama3_1", "gptoss"]


def turns(*texts):
    return [{"role": ("user", "assistant")[at % 2], "content": text} for at, text in enumerate(texts)]


CHAT = [{"role": "system", "content": "Be brief."}, *turns("Mail?", "a", " And «hers»? ", "It is ann@example.org.\n")]
CALL = {"type": "function", "function": {"name": "send", "arguments": {"to": "ann@example.org"}}}
ADDRESS = {"type": "object", "properties": {"to": {"type": "string", "description": "Whom to write to."}}}
TOOLS = [{"type": "function", "function": {"name": "send", "description": "Send a mail.", "parameters": ADDRESS}}]
CALLING = [
    *turns("Write to her."),
    {"role": "assistant", "content": "", "tool_calls": [CALL]},
    {"role": "tool", "content": "Sent."},
    {"role": "assistant", "content": "Done."},
]


def tokenizer_with(name):
    made = tiny.tokenizer(bos=True)
    made.chat_template = (Path(trl.__file__).parent / "chat_templates" / f"{name}.jinja").read_text(encoding="utf-8")
    special = re.findall(r"<\|\w+\|>|</?think>|</?tool_call>|<(?:start|end)_of_turn>", made.chat_template)
    made.add_tokens(sorted(set(special)))
    return made


def assert_as_trained(record, tokenizer, tmp_path, training=None, **config):
    trainer = trl.SFTTrainer(
        tiny.model("llama", vocab_size=len(tokenizer)),
        trl.SFTConfig(tmp_path, use_cpu=True, bf16=False, report_to="none", **{"max_length": None} | config),
        train_dataset=datasets.Dataset.from_list([copy.deepcopy(record)], on_mixed_types="use_json"),
        processing_class=copy.deepcopy(tokenizer),
    )
    (ours,) = Renderer(tokenizer, training or Training())([next(iter(Inputs([record], Reading()))).content], ["here"])
    ours = ours.between(0, ours.branches[0][1]) if ours.branches else ours
    labels = np.array(ours.ids)
    for start, end in ours.untrained:
        labels[start:end] = -100
    theirs = trainer.train_dataset[0]
    assert tokenizer.decode(ours.ids) == tokenizer.decode(theirs["input_ids"])
    assert ours.ids.tolist() == theirs["input_ids"] and labels.tolist() == theirs["labels"]
    return [tokenizer.decode(ours.ids[start:end]) for start, end in ours.answers]


@pytest.mark.parametrize("name", TEMPLATES)
def test_chats_and_completions(name, tmp_path):
    tokenizer = tokenizer_with(name)
    answers = assert_as_trained({"messages": CHAT}, tokenizer, tmp_path)
    assert [each.strip() for each in answers] == ["a", "It is ann@example.org."]
    assert assert_as_trained({"prompt": CHAT[:-1], "completion": CHAT[-1:]}, tokenizer, tmp_path) == answers[1:]


@pytest.mark.parametrize("name", ["qwen2_5", "llama3_1", "gemma3", "smollm2"])
def test_a_loss_on_answers_alone(name, tmp_path):
    training = Training(train_on="answers")
    assert assert_as_trained({"messages": CHAT}, tokenizer_with(name), tmp_path, training, assistant_only_loss=True)


@pytest.mark.parametrize("name", WITH_TOOLS)
def test_tool_calls(name, tmp_path):
    record = {"prompt": CALLING[:1], "completion": CALLING[1:], "tools": TOOLS}
    call, reply = assert_as_trained(record, tokenizer_with(name), tmp_path)
    assert "send" in call and call.endswith(("}", "</tool_call>")) and "ann@example.org" in call and reply == "Done."


def test_variables_of_the_template_and_reasoning(tmp_path):
    messages = [CHAT[1], CHAT[-1] | {"thinking": "She is Ann."}]
    record = {"messages": messages, "chat_template_kwargs": {"reasoning_effort": "high"}}
    (answer,) = assert_as_trained(record, tokenizer_with("gptoss"), tmp_path)
    assert answer.startswith("<|channel|>analysis<|message|>She is Ann.") and "ann@example.org" in answer


def test_plain_strings_a_length_limit_and_roles_as_written(tmp_path):
    tokenizer = tokenizer_with("smollm2")
    assert assert_as_trained({"prompt": "Mail?", "completion": " No"}, tokenizer, tmp_path) == [" No"]
    assert assert_as_trained({"messages": CHAT}, tokenizer, tmp_path, Training(max_length=50), max_length=50) == ["a"]
    shared = {"conversations": [{"from": "human", "value": "Mail?"}, {"from": "gpt", "value": "No"}]}
    assert assert_as_trained(shared, tokenizer, tmp_path, Training(rendering=Rendering(written_roles=True))) == ["No"]
