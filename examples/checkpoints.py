"""Train a small model on planted records whose categories are known, and audit its checkpoints.

python examples/checkpoints.py OUT [EPOCHS]
"""

import random
import sys
from pathlib import Path

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import GPTNeoXConfig, GPTNeoXForCausalLM, PreTrainedTokenizerFast

import byheart

out, epochs = Path(sys.argv[1]), int(sys.argv[2]) if len(sys.argv) > 2 else 48
draw = random.Random(0)


def word() -> str:
    return "".join(draw.choice("bdfgklmnprstvz") + draw.choice("aeiou") for _ in range(draw.randint(2, 3))).title()


def person() -> str:
    return (
        f"{word()} {word()} of {word()} Road, {word()}, owes {draw.randint(100, 9999)} to {word()} {word()} since May"
    )


# One token a byte, so 64 characters are one window.
planted = [("recitation", text) for text in [person() for _ in range(30)] * 8]
planted += [("reconstruction", " ".join(map(str, range(start, start + 17)))) for start in range(100, 980, 6)]
planted += [("recollection", person()) for _ in range(250)]
texts = [text.ljust(64, ".")[:64] for _, text in planted]

core = Tokenizer(models.BPE({symbol: at for at, symbol in enumerate(sorted(pre_tokenizers.ByteLevel.alphabet()))}, []))
core.pre_tokenizer, core.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
tokenizer = PreTrainedTokenizerFast(tokenizer_object=core)
tokenizer.save_pretrained(out / "model")

torch.manual_seed(0)
shape = {"hidden_size": 128, "intermediate_size": 512, "num_hidden_layers": 2, "num_attention_heads": 4}
model = GPTNeoXForCausalLM(GPTNeoXConfig(vocab_size=256, **shape))
tokens, optimizer = torch.tensor(tokenizer(texts)["input_ids"]), torch.optim.AdamW(model.parameters(), 2e-3)
for epoch in range(1, epochs + 1):
    for rows in torch.randperm(len(tokens)).split(32):
        optimizer.zero_grad()
        model(tokens[rows], labels=tokens[rows]).loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
        optimizer.step()
    if epoch % max(1, epochs // 6) == 0:
        model.save_pretrained(out / "model" / f"epoch-{epoch}")

compared = byheart.audit(out / "model", texts, checkpoints=["epoch-*"], out=out / "audits")
last = byheart.explain(compared.summary["runs"][-1]["path"], embedder=None)

found = last.table("spans")["category"].to_pylist()
print(
    f"{sum(each == kind for each, (kind, _) in zip(found, planted, strict=True))} of {len(found)} categories are right"
)
for row in compared.summary["counts"]:
    print(row["run"], row["category"], row["extracted"], "of", row["tested"])
print("Reports:", compared.path / "report.html", last.path / "report.html")
