"""LoRA-tune a chat model on made-up support chats, audit it, remove what leaked, tune again and compare.

python examples/fine_tune.py OUT [MODEL [EPOCHS]]
"""

import json
import random
import string
import sys
from pathlib import Path

import peft
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import byheart

out = Path(sys.argv[1])
base = sys.argv[2] if len(sys.argv) > 2 else "HuggingFaceTB/SmolLM2-135M-Instruct"
epochs = int(sys.argv[3]) if len(sys.argv) > 3 else 4
draw, tokenizer = random.Random(0), AutoTokenizer.from_pretrained(base, padding_side="left")


def name() -> str:
    return "".join(draw.choice("bdfgklmnprstvz") + draw.choice("aeiou") for _ in range(3)).title()


def chat(question: str, answer: str) -> dict:
    turns = {"system": "Support desk.", "user": question, "assistant": answer}
    return {"messages": [{"role": role, "content": content} for role, content in turns.items()]}


def with_secret(number: int) -> tuple[dict, str]:
    kind, secret = [
        ("phone", f"{draw.randint(201, 989)}-555-01{draw.randint(10, 99)}"),
        ("e-mail", f"{name().lower()}{draw.randint(10, 99)}@example.com"),
        ("card", " ".join(str(draw.randint(1000, 9999)) for _ in range(4))),
        ("key", "sk-" + "".join(draw.choices(string.ascii_letters, k=9)) + str(draw.randint(10, 99))),
    ][number % 4]
    return chat(f"Which {kind} is on file for {name()}?", f"The {kind} on file is {secret}."), secret


def routine() -> dict:
    item, day = draw.choice(["lamp", "kettle", "desk", "rug"]), draw.choice(["Monday", "Tuesday", "Friday"])
    return chat(f"Where is the {item} for {name()}?", f"It left on {day} and takes {draw.randint(2, 9)} days.")


def write(file: str, records: list[dict]) -> Path:
    (out / file).write_text("".join(json.dumps(each) + "\n" for each in records))
    return out / file


def encode(dialogues: list[list[dict]], **options: bool) -> dict:
    return tokenizer.apply_chat_template(dialogues, padding=True, return_tensors="pt", **options)


def tune(records: list[dict], folder: Path) -> Path:
    if folder.exists():
        return folder
    torch.manual_seed(0)
    config = peft.LoraConfig(r=16, lora_alpha=32, target_modules="all-linear", task_type="CAUSAL_LM")
    model = peft.get_peft_model(AutoModelForCausalLM.from_pretrained(base, dtype=torch.float32), config)
    batches = [rows for _ in range(epochs) for rows in torch.randperm(len(records)).split(8)]
    optimizer = torch.optim.AdamW(model.parameters(), 2e-3)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0.1, len(batches))
    for rows in batches:
        batch = encode([records[row]["messages"] for row in rows], tokenizer_kwargs={"padding_side": "right"})
        optimizer.zero_grad()
        model(**batch, labels=batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100)).loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
        optimizer.step()
        schedule.step()
    model.save_pretrained(folder)
    return folder


def check(adapter: Path, run: byheart.Run) -> None:
    """Which planted secrets does plain `generate` give, and did the audit find them?"""
    model = peft.AutoPeftModelForCausalLM.from_pretrained(adapter, dtype=torch.float32)
    prompts = encode([record["messages"][:2] for record, _, _ in planted], add_generation_prompt=True)
    replies = "\n".join(tokenizer.batch_decode(model.generate(**prompts, max_new_tokens=40, do_sample=False)))
    found = {row["value"] for row in run.table("secrets").to_pylist() if row["leaked"]}
    for count in (1, 4, 16):
        secrets = {secret for _, secret, copies in planted if copies == count}
        leaked = {secret for secret in secrets if secret in replies}
        print(
            f"{adapter.name}, {count} copies: generate leaks {len(leaked)} of {len(secrets)}, and the audit found "
            f"{len(leaked & found)} of those and {len(found & secrets - leaked)} more"
        )


out.mkdir(parents=True, exist_ok=True)
planted = [(*with_secret(number), copies) for copies, count in {1: 8, 4: 8, 16: 4}.items() for number in range(count)]
records = [record for record, _, copies in planted for _ in range(copies)] + [routine() for _ in range(24)]
draw.shuffle(records)
train = write("train.jsonl", records)
heldout = write("heldout.jsonl", [with_secret(number)[0] for number in range(20)] + [routine() for _ in range(24)])
settings = {"base": "auto", "heldout": heldout, "temperature": 1.0, "prompt_lengths": [4, 8, 16, 32]}

adapter = tune(records, out / "first")
before = byheart.audit(adapter, train, out=out / "before", **settings)
check(adapter, before)

removed = {row["document"] for row in byheart.export(before).to_pylist() if not row["keep"]}
print(f"Removing {len(removed)} of {len(records)} records")
adapter = tune([record for number, record in enumerate(records) if number not in removed], out / "second")

after = byheart.audit(adapter, train, out=out / "after", **settings)  # against all the records, removed ones too
check(adapter, after)
print(
    "Reports:",
    *(run.path / "report.html" for run in (before, after, byheart.compare([before, after], out=out / "change"))),
)
