"""What an adapter, sampling probabilities and padding cost.

python benchmarks/fine_tune.py MODEL CORPUS
"""

import sys
import tempfile
from pathlib import Path

import numpy as np
import peft
import torch
from measuring import WINDOWS, alternate
from transformers import AutoModelForCausalLM

import byheart
from byheart.lm.backends.span_scorer import SpanScorer
from byheart.models.batching import by_length
from byheart.models.causal import CausalModel
from byheart.models.language_model import Sampling, Spans


def adapter_against_plain(name: str, corpus: byheart.Corpus, folder: Path) -> None:
    config = peft.LoraConfig(r=16, target_modules="all-linear", task_type="CAUSAL_LM")
    peft.get_peft_model(AutoModelForCausalLM.from_pretrained(name), config).save_pretrained(folder / "adapter")

    def audit(model: str | Path) -> None:
        byheart.audit(model, corpus, out=tempfile.mkdtemp(dir=folder), sample=3000, tests=WINDOWS, base="none")

    plain, adapted = alternate(lambda: audit(name), lambda: audit(folder / "adapter"), rounds=2)
    print(f"a whole audit of 3,000 windows: plain {plain:.1f} s, adapter {adapted:.1f} s ({adapted / plain:.2f})")


def probabilities_against_one_pass(name: str, corpus: byheart.Corpus, count: int = 64) -> None:
    model, windows = CausalModel(name), [corpus[number][:64] for number in range(count)]
    scorer, spans = SpanScorer(model, None), Spans.at_ends(windows, 32)

    @torch.no_grad()
    def one_pass() -> None:
        """With the output layer on the continuation only, which is the cheapest that it can be."""
        for batch in torch.tensor(np.array(windows)).split(8):
            logits = model.module(batch[:, :-1], logits_to_keep=32, use_cache=False).logits
            logits.log_softmax(2).gather(2, batch[:, 32:, None])

    for way in (Sampling(0.7), Sampling(1.0, 40), Sampling(1.0, None, 0.9)):
        scorer.score(Spans.at_ends(windows[:1], 32), way)
        peer, own = alternate(one_pass, lambda way=way: scorer.score(spans, way))
        print(f"{way}: one pass {peer:.2f} s, probabilities {own:.2f} s ({own / peer:.2f})")


def padding() -> None:
    lengths = np.random.default_rng(0).lognormal(5, 1, 512).clip(8, 4096).astype(int)
    work = sum(len(batch) * lengths[batch].max() for batch in by_length(lengths, 2048))
    print(f"a shard of records from {lengths.min()} to {lengths.max()} tokens: {1 - lengths.sum() / work:.1%} padding")


if __name__ == "__main__":
    opened = byheart.Corpus.open(sys.argv[2], sys.argv[1])
    padding()
    probabilities_against_one_pass(sys.argv[1], opened)
    with tempfile.TemporaryDirectory() as scratch:
        adapter_against_plain(sys.argv[1], opened, Path(scratch))
