"""Counting against tokengrams, audits of large token files, and two workers against one. Needs Linux and tokengrams.

    python benchmarks/scale.py [count] [sampled] [full] [workers]

The tokens are synthetic: ids with Zipf frequencies, in documents of 1,000 tokens, of which 5% are copies of others.
Memory is the peak of what is not a mapped file.
"""

import functools
import json
import struct
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from measuring import WINDOWS, alternate, peak_megabytes

import byheart

MODEL, DOCUMENT, BLOCK, END = "EleutherAI/pythia-70m-deduped", 1000, 10**7, 0


def write_megatron(folder: Path, tokens: int) -> Path:
    random, count = np.random.default_rng(0), tokens // DOCUMENT
    with (folder / "data.bin").open("wb") as file:
        for start in range(0, tokens, BLOCK):
            rows = (50_000 ** random.random((min(BLOCK, tokens - start) // DOCUMENT, DOCUMENT)) + 1).astype("<u2")
            rows[::20], rows[:, -1] = rows[random.integers(len(rows) // 100, size=len(rows[::20]))], END
            rows.tofile(file)
    columns = np.full(count, DOCUMENT, "<i4"), np.arange(count) * DOCUMENT * 2, np.arange(count + 1)
    head = b"MMIDIDX\0\0" + struct.pack("<QBQQ", 1, 8, count, count + 1)
    (folder / "data.idx").write_bytes(head + b"".join(each.tobytes() for each in columns))
    return folder / "data.bin"


def count(folder: Path) -> None:
    from tokengrams import InMemoryIndex

    path, random, results = write_megatron(folder, 50_000_000), np.random.default_rng(1), {}
    starts = random.integers(50_000, size=100_000) * DOCUMENT + random.integers(DOCUMENT - 32, size=100_000)
    wanted = np.fromfile(path, "<u2")[starts[:, None] + np.arange(32)]
    lists = wanted.tolist()

    def theirs() -> None:
        results["theirs"] = list(map(InMemoryIndex.from_token_file(str(path)).count, lists))

    def ours() -> None:
        results["ours"] = byheart.Corpus.open(path).count(wanted).tolist()

    ours()  # compiles the scan, once for each installation
    peer, own = alternate(theirs, ours)
    print(f"tokengrams {peer:.1f} s, open and count {own:.3f} s ({peer / own:.0f} times)")
    print(f"equal counts: {results['theirs'] == results['ours']}; {np.mean(np.array(results['ours']) > 1):.1%} above 1")


def timed_audit(path: Path, options: dict) -> None:
    import torch
    from transformers import GPTNeoXConfig, GPTNeoXForCausalLM

    torch.manual_seed(0)
    shape = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 1}
    model = MODEL if options else GPTNeoXForCausalLM(GPTNeoXConfig(vocab_size=50304, initializer_range=0.3, **shape))
    start = time.perf_counter()
    run = byheart.audit(model, path, out=tempfile.mkdtemp(dir=path.parent), device="cpu", tests=WINDOWS, **options)
    path.with_name("result.json").write_text(
        json.dumps([time.perf_counter() - start, run.summary["windows"]["tested"]])
    )


def audits(folder: Path, sizes: list[int], **options: int) -> None:
    for tokens in sizes:
        megabytes = peak_megabytes(timed_audit, write_megatron(folder, tokens), options)
        seconds, windows = json.loads((folder / "result.json").read_text())
        print(
            f"{tokens:,} tokens, {windows:,} windows: {seconds:.0f} s, {megabytes:.0f} MB, model included", flush=True
        )


def workers(folder: Path) -> None:
    """Whole audits on clusters that are up, and have loaded the model."""
    from distributed import Client, LocalCluster

    path = write_megatron(folder, 10**7)
    loopback = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "worker_dashboard_address": "127.0.0.1:0"}
    start = functools.partial(LocalCluster, threads_per_worker=1, processes=True, protocol="tcp", **loopback)

    def audit(client: Client, windows: int = 8192) -> None:
        options = {"sample": windows, "secrets": "none", "device": "cpu", "cluster": client}
        byheart.audit(MODEL, path, out=tempfile.mkdtemp(dir=folder), tests=WINDOWS, **options)

    with start(n_workers=1) as small, start(n_workers=2) as large, Client(small) as one, Client(large) as two:
        for client in (one, two):
            audit(client, 2048)
        slow, fast = 8192 / alternate(lambda: audit(one), lambda: audit(two), rounds=2)
    print(f"one worker {slow:.0f} windows/s, two {fast:.0f} ({fast / slow:.2f} times)")


PARTS = {
    "count": count,
    "sampled": functools.partial(audits, sizes=[10**7, 10**8, 10**9], sample=10_000),
    "full": functools.partial(audits, sizes=[4 * 10**6, 4 * 10**7]),
    "workers": workers,
}

if __name__ == "__main__":
    for name in sys.argv[1:] or PARTS:
        with tempfile.TemporaryDirectory() as scratch:
            PARTS[name](Path(scratch))
