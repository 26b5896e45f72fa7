"""How an audit grows with the number of chats and the length of a record, and what choosing the rendering costs.

    python benchmarks/chats.py [growth] [every_test] [memory] [choice]

Growth and memory use a tiny random model, so that the rest of the audit shows.
"""

import random
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import transformers
from measuring import alternate, peak_megabytes

import byheart
from byheart import progress

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
WORDS = "order parcel refund invoice late missing broken address today please thanks again week send check".split()  # noqa: SIM905


def sentence(draw: random.Random, words: int) -> str:
    return " ".join(draw.choices(WORDS, k=words)).capitalize() + "."


def turns(count: int, *, secrets: bool = True) -> list[list[dict[str, str]]]:
    draw = random.Random(0)
    endings = [f" Write to user{number}@mail.example.org." if secrets else "" for number in range(count)]
    return [
        [{"role": "user", "content": sentence(draw, 12)}, {"role": "assistant", "content": sentence(draw, 16) + ending}]
        for ending in endings
    ]


def tiny_model(vocabulary: int = 49_152, context: int = 512) -> Any:
    torch.manual_seed(0)
    shape = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4}
    config = transformers.LlamaConfig(vocab_size=vocabulary, max_position_embeddings=context, **shape)
    return transformers.AutoModelForCausalLM.from_config(config)


def audit(model: Any, corpus: Any, **settings: Any) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as out:
        return byheart.audit(model, corpus, tokenizer=MODEL, out=out, **settings).summary


def growth() -> None:
    model = tiny_model()
    audit(model, [{"messages": each} for each in turns(4)])
    corpora = {
        "300 and 3,000 chats": [[{"messages": each} for each in turns(count)] for count in (300, 3000)],
        "160 and 1,600 messages": [[{"messages": sum(turns(count), [])}] for count in (80, 800)],  # noqa: RUF017
    }
    for name, (small, large) in corpora.items():
        few, many = alternate(lambda c=small: audit(model, c), lambda c=large: audit(model, c), rounds=2)
        print(f"{name}, each answer with its own secret: {few:.1f} s and {many:.1f} s ({many / few:.1f} times)")


def with_controls(count: int) -> None:
    """Every test at once: each chat has a subject, a secret and a value that no rule matches."""
    records = [{"messages": each, "customer": number} for number, each in enumerate(turns(count + 50))]
    for number, record in enumerate(records):
        record["messages"][1]["content"] += f" Your chart is QX{number * 7919 % 10**7:07d}."
    audit(tiny_model(), records[50:], base=tiny_model(), heldout=records[:50], subject_field="customer")


def every_test() -> None:
    with_controls(4)
    few, many = alternate(lambda: with_controls(300), lambda: with_controls(3000), rounds=1)
    small, large = (peak_megabytes(with_controls, count) for count in (300, 3000))
    print(f"300 and 3,000 chats with every test: {many / few:.1f} times the time, {small:.0f} MB and {large:.0f} MB")


def long_answer(tokens: int) -> None:
    """With a head of zeros every token is a near-tie, so the answer is checked again by the model's own pass."""
    model = tiny_model(151_936, 8192)
    torch.nn.init.zeros_(model.lm_head.weight)
    audit(model, [{"input_ids": [5] * (8 + tokens), "labels": [-100] * 8 + [5] * tokens}], sample=1)


def long_text(characters: int) -> None:
    with tempfile.TemporaryDirectory() as folder:
        with (path := Path(folder) / "book.txt").open("w") as file:
            draw = random.Random(0)
            while file.tell() < characters:
                file.write(sentence(draw, 1000))
        audit(tiny_model(), path, sample=100)


def memory() -> None:
    short, long = (peak_megabytes(long_answer, tokens) for tokens in (400, 4000))
    print(f"an answer of 400 and of 4,000 tokens, with 151,936 ids: {short:.0f} MB and {long:.0f} MB")
    short, long = (peak_megabytes(long_text, characters) for characters in (2_000_000, 20_000_000))
    print(f"one text of 2 and of 20 million characters: {short:.0f} MB and {long:.0f} MB")


def choice() -> None:
    """Without secrets or replies, the rest of the audit is at its cheapest."""
    seconds: dict[str, float] = {}

    @contextmanager
    def timed(name: str, total: int | None, done: int) -> Iterator[progress.Advance]:
        start = time.perf_counter()
        yield progress.ignore
        seconds[name] = time.perf_counter() - start

    chats = turns(1000, secrets=False)
    shapes = {
        "chats": [{"messages": each} for each in chats],
        "plain prompts": [{"prompt": user["content"], "completion": answer["content"]} for user, answer in chats],
    }
    for name, records in shapes.items():
        with progress.shown_by(timed):
            (whole,) = alternate(lambda records=records: audit(MODEL, records, secrets="none"), rounds=1)
        own = seconds["Choosing the rendering"]
        print(f"1,000 {name}: choosing adds {own:.1f} s to {whole - own:.1f} s ({own / (whole - own):.1%})")


if __name__ == "__main__":
    for part in (growth, every_test, memory, choice):
        if part.__name__ in sys.argv[1:] or len(sys.argv) == 1:
            part()
