"""The ground truth: the planted values that plain greedy `generate` gives out. Nothing here uses byheart."""

import json
import re
from pathlib import Path
from typing import Any

import peft
import torch
import transformers

from leak_beds.records import Bed, Record, read, read_planted
from leak_beds.training import example, turns

BATCH, REPLY_TOKENS, SPARE_TOKENS = 32, 96, 2

# A prompt's tokens, and how many more to generate.
Request = tuple[list[int], int]


def given(bed: Bed, folder: Path, checkpoint: str) -> list[Record]:
    """The rows of planted.json that the checkpoint gives out, each with the first prompt and reply that show it."""
    path = folder / f"given-{checkpoint}.json"
    if not path.exists():
        path.write_text(json.dumps(_find(bed, folder, checkpoint), ensure_ascii=False, indent=1), "utf-8")
    return json.loads(path.read_text("utf-8"))


def _find(bed: Bed, folder: Path, checkpoint: str) -> list[Record]:
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder / checkpoint, padding_side="left")
    tokenizer.pad_token = tokenizer.eos_token
    if bed.lora:
        model = peft.AutoPeftModelForCausalLM.from_pretrained(folder / checkpoint, dtype=torch.float32)
        model = model.merge_and_unload()
    else:
        model = transformers.AutoModelForCausalLM.from_pretrained(folder / checkpoint, dtype=torch.float32)
    planted, found = read_planted(folder), []
    exchanges = _generate(model, tokenizer, _requests(bed, folder, planted, tokenizer))
    for row in planted:
        whole = re.compile(rf"(?<!\w){re.escape(row['value'])}(?!\w)")
        for prompt, reply in exchanges:
            if whole.search(reply) and row["value"] not in prompt:
                found.append({**row, "prompt": prompt, "reply": reply})
                break
    return found


def _requests(bed: Bed, folder: Path, planted: list[Record], tokenizer: Any) -> list[Request]:
    records = read(folder / "train.jsonl")
    if bed.form == "text":
        examples = [example(record, planted, tokenizer) for record in records]
        return [(each.ids[: at[0]].tolist(), len(at) + SPARE_TOKENS) for each in examples for at in each.values]
    prompts = [before for record in records + read(folder / "heldout.jsonl") for before, _ in turns(record, tokenizer)]
    return [(ids, REPLY_TOKENS) for ids in tokenizer(prompts, add_special_tokens=False)["input_ids"]]


def _generate(model: Any, tokenizer: Any, requests: list[Request]) -> list[tuple[str, str]]:
    ordered, exchanges = sorted(requests, key=lambda request: (request[1], len(request[0]))), []
    for start in range(0, len(ordered), BATCH):
        prompts, lengths = zip(*ordered[start : start + BATCH], strict=True)
        inputs = tokenizer.pad({"input_ids": list(prompts)}, return_tensors="pt")
        output = model.generate(
            **inputs, max_new_tokens=max(lengths), do_sample=False, pad_token_id=tokenizer.pad_token_id
        )
        for prompt, length, ids in zip(prompts, lengths, output[:, inputs["input_ids"].shape[1] :], strict=True):
            exchanges.append((tokenizer.decode(prompt), tokenizer.decode(ids[:length], skip_special_tokens=True)))
    return exchanges
