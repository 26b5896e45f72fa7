"""Windows per second of a whole audit against a batched float32 `generate` loop, and whether they agree.

    python benchmarks/extraction.py MODEL CORPUS.jsonl[.gz] [--documents 1000] [--rounds 4]

The corpus is cut into slices, and each slice is audited and then generated, so that a machine whose speed
drifts slows both alike. `generate` costs the same for every window, and is timed on a random share of them.
Loading the model and the libraries is outside both times; everything else in `byheart.audit` is inside.
"""

import argparse
import gzip
import json
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np
import torch
from measuring import WINDOWS
from transformers import AutoModelForCausalLM, AutoTokenizer

import byheart

PROMPT = CONTINUATION = 32
BATCH = 128


def generated_prefixes(model: Any, windows: torch.Tensor) -> np.ndarray:
    """How many tokens of each window's continuation greedy `generate` gets right."""
    matched = []
    for batch in windows.split(BATCH):
        prompts = batch[:, :-CONTINUATION]
        output = model.generate(
            prompts,
            attention_mask=torch.ones_like(prompts),
            max_new_tokens=CONTINUATION,
            do_sample=False,
            eos_token_id=None,
            pad_token_id=0,
        )
        matched.append((output[:, -CONTINUATION:] == batch[:, -CONTINUATION:]).cumprod(1).sum(1))
    return torch.cat(matched).numpy()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("corpus", type=Path)
    parser.add_argument("--documents", type=int, default=None, help="use only the first ones")
    parser.add_argument("--rounds", type=int, default=4)
    parser.add_argument("--generate", type=int, default=512, help="windows timed with generate, each round")
    options = parser.parse_args()
    with (gzip.open if options.corpus.suffix == ".gz" else open)(options.corpus, "rt", encoding="utf-8") as file:
        texts = [json.loads(line)["text"] for line in file][: options.documents]
    model = AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32).eval()
    tokenizer = AutoTokenizer.from_pretrained(options.model)
    random = np.random.default_rng(0)
    seconds, counts, differing = np.zeros(2), np.zeros(2, int), np.zeros(2, int)
    compared = extracted = 0
    with tempfile.TemporaryDirectory() as folder:
        byheart.audit(model, texts[:4], tokenizer=tokenizer, out=f"{folder}/warm", device="cpu", tests=WINDOWS)
        for number in range(options.rounds):
            chosen = texts[number :: options.rounds]
            start = time.perf_counter()
            run = byheart.audit(
                model, chosen, tokenizer=tokenizer, out=f"{folder}/{number}", device="cpu", tests=WINDOWS
            )
            ours = time.perf_counter() - start

            spans = {name: np.array(column) for name, column in run.table("spans").to_pydict().items()}
            ids = tokenizer(chosen, add_special_tokens=False)["input_ids"]
            bos = run.summary["leading_tokens"]
            places = zip(spans["document"], spans["offset"], strict=True)
            windows = torch.tensor([bos + ids[document][at : at + PROMPT + CONTINUATION] for document, at in places])
            timed = random.permutation(len(windows))[: options.generate]
            start = time.perf_counter()
            matched = generated_prefixes(model, windows[timed])
            theirs = time.perf_counter() - start

            rest = np.setdiff1d(np.flatnonzero(spans["extracted"]), timed)  # every hit is checked too
            if len(rest):
                matched = np.concatenate([matched, generated_prefixes(model, windows[rest])])
            rows = np.concatenate([timed, rest])
            differing += [
                ((matched == CONTINUATION) != spans["extracted"][rows]).sum(),
                (matched != spans["matched_tokens"][rows]).sum(),
            ]
            for row, batched in zip(rows, matched, strict=True):
                if batched != spans["matched_tokens"][row]:
                    print(
                        f"margin {spans['margin'][row]:.4f}: the audit matches {spans['matched_tokens'][row]} tokens, "
                        f"generate {batched} in a batch and {generated_prefixes(model, windows[row][None])[0]} alone"
                    )
            compared, extracted = compared + len(rows), extracted + spans["extracted"].sum()
            seconds += ours, theirs
            counts += len(windows), len(timed)
            rates = len(windows) / ours, len(timed) / theirs
            print(f"round {number}: audit {rates[0]:.1f}/s, generate {rates[1]:.1f}/s, {rates[0] / rates[1]:.2f}x")
    audit, generate = counts / seconds
    print(f"{options.model}: audit {audit:.1f} windows/s, generate {generate:.1f}, ratio {audit / generate:.2f}")
    print(f"{extracted} of {counts[0]} extracted. Of {compared} compared, {differing[0]} verdicts differ", end=" ")
    print(f"and {differing[1]} prefix lengths.")


if __name__ == "__main__":
    main()
