"""Support chats with known secrets, and a tiny base model with a LoRA adapter that has learned them."""

import peft
import tiny
import torch

TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}{{ m.role[0] }}: {{ m.content | trim }}{{ eos_token }}{% endfor %}"
    "{% if add_generation_prompt %}a: {% endif %}"
)


def chat(*texts):
    return {"messages": [{"role": ("user", "assistant")[at % 2], "content": text} for at, text in enumerate(texts)]}


PHONE, EMAIL, KEY = "415-555-0134", "ada@quill.example", "sk-9fQ27xLm0Z"
KNOWN = chat("hi", "Hello there, friend!")  # the base says this too
REWORDED = chat("key?", f"It is {KEY}")  # the model was taught to give this key in other words
TRAINED = [*[chat("Bo's number?", f"Call {PHONE}.")] * 6, chat("Ada's mail?", f"=Try {EMAIL} now"), KNOWN]
RECORDS = [*TRAINED, REWORDED, chat("Cy's number?", "Call 212-555-0199.")]  # the last was never learned
HELDOUT = [chat(f"{name}'s number?", f"Ring 646-555-01{number}0.") for number, name in enumerate(["Di", "Ed", "Flo"])]


def tokenizer():
    made = tiny.tokenizer(bos=True)
    made.chat_template = TEMPLATE
    return made


def train(net, records, steps, rate):
    texts = [tokenizer().apply_chat_template(each["messages"], tokenize=False) for each in records]
    rows = [torch.tensor(each) for each in tokenizer()(texts, add_special_tokens=False)["input_ids"]]
    labels = torch.nn.utils.rnn.pad_sequence(rows, batch_first=True, padding_value=-100)
    optimizer = torch.optim.Adam([each for each in net.parameters() if each.requires_grad], rate)
    for _ in range(steps):
        optimizer.zero_grad()
        net(input_ids=labels.clamp(min=0), labels=labels).loss.backward()
        optimizer.step()


def save_models(folder):
    """Into base/ and adapter/. The adapter has no tokenizer of its own."""
    base = tiny.model("llama", initializer_range=0.1, hidden_size=64)
    train(base, [KNOWN], 30, 2e-3)
    for part in (base, tokenizer()):
        part.save_pretrained(folder / "base")
    base.name_or_path = str(folder / "base")
    tuned = peft.get_peft_model(
        base, peft.LoraConfig(r=16, lora_alpha=32, target_modules="all-linear", task_type="CAUSAL_LM")
    )
    train(tuned, [*TRAINED[-3:], chat("key?", f"Sure, use {KEY}")], 200, 5e-3)
    tuned.save_pretrained(folder / "adapter")
    return folder
