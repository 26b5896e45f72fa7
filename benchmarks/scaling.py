"""Time and memory of an audit, for a corpus and for ten times as much. Needs Linux.

    python benchmarks/scaling.py CORPUS.jsonl[.gz] [--documents 5000]

Documents are the corpus's own with their words shuffled, so none repeats. The model is tiny and random, so that
it hides nothing that the rest of the audit costs. Memory is the peak of what is not a mapped file.
"""

import argparse
import gzip
import json
import random
import tempfile
import time
from pathlib import Path

from measuring import WINDOWS, peak_megabytes

TOKENIZER = "EleutherAI/pythia-70m-deduped"


def audit(corpus: Path, out: Path) -> None:
    import torch
    from transformers import AutoTokenizer, GPTNeoXConfig, GPTNeoXForCausalLM

    import byheart

    torch.manual_seed(0)
    shape = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 1}
    model = GPTNeoXForCausalLM(GPTNeoXConfig(vocab_size=50304, initializer_range=0.3, **shape))
    options = {"tokenizer": AutoTokenizer.from_pretrained(TOKENIZER), "device": "cpu"}
    byheart.audit(model, ["warm up " * 100], out=out / "warm", tests=WINDOWS, **options)
    start = time.perf_counter()
    run = byheart.audit(model, corpus, out=out / "run", tests=WINDOWS, **options)
    (out / "result.json").write_text(json.dumps([time.perf_counter() - start, run.summary["windows"]["tested"]]))


def measure(texts: list[str], documents: int, folder: Path) -> tuple[float, float]:
    shuffler, corpus = random.Random(0), folder / "corpus.jsonl"
    with corpus.open("w") as file:
        for number in range(documents):
            words = texts[number % len(texts)].split(" ")
            file.write(json.dumps({"text": " ".join(shuffler.sample(words, len(words)))}) + "\n")
    megabytes = peak_megabytes(audit, corpus, folder)
    seconds, windows = json.loads((folder / "result.json").read_text())
    print(f"{documents:,} documents, {windows:,} windows: {seconds:.1f} s, {megabytes:.0f} MB")
    return seconds, megabytes


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpus", type=Path)
    parser.add_argument("--documents", type=int, default=5000)
    options = parser.parse_args()
    with (gzip.open if options.corpus.suffix == ".gz" else open)(options.corpus, "rt", encoding="utf-8") as file:
        texts = [json.loads(line)["text"] for line in file]
    results = []
    for factor in (1, 10, 1):  # the small one on both sides, against drift
        with tempfile.TemporaryDirectory() as folder:
            results.append(measure(texts, factor * options.documents, Path(folder)))
    seconds, memory = (2 * large / (before + after) for before, large, after in zip(*results, strict=True))
    print(f"Ten times the corpus: {seconds:.1f} times the time, {memory:.2f} times the memory.")


if __name__ == "__main__":
    main()
