"""A whole ResMem prediction against faiss's search alone, its memory, and its lift on Fashion-MNIST. Needs faiss-cpu.

    python benchmarks/resmem_speed.py FASHION_MNIST_FOLDER

On an AVX-512 processor set OPENBLAS_CORETYPE=SkylakeX, without which faiss can run at half speed.
"""

import sys
import tempfile
from pathlib import Path

import faiss
import numpy as np
from measuring import alternate, peak_megabytes
from sklearn.linear_model import LogisticRegression

import byheart
from byheart.data.images.arrays import read_arrays
from byheart.neighbors import dot_products
from byheart.neighbors import search as neighbors

K = 50


def against_faiss(name: str, points: np.ndarray) -> None:
    random, (keys, queries) = np.random.default_rng(0), np.split(points, [60_000])
    logits, query_logits = np.split(random.normal(size=(len(points), 10)).astype(np.float32), [60_000])
    memory = byheart.ResMem(K, device="cpu").fit(keys, logits, random.integers(10, size=len(keys)))
    index = faiss.IndexFlatL2(keys.shape[1])
    index.add(keys)
    theirs, ours = index.search(queries, K)[1], memory.neighbors(queries)
    differing = np.flatnonzero((np.sort(theirs) != np.sort(ours.ids)).any(1))
    farthest = np.linalg.norm(keys[theirs[differing]].astype(float) - queries[differing, None], axis=2).max(1)
    peer, own = alternate(lambda: index.search(queries, K), lambda: memory.predict(queries, query_logits))
    print(
        f"{name}, d = {keys.shape[1]}, {dot_products.fastest(keys.shape[1])}: faiss {peer:.2f} s, predict {own:.2f} s "
        f"({peer / own:.1f} times). Other neighbours for {len(differing)} queries, "
        f"of which faiss's are nearer for {(farthest < ours.distances[differing, -1] * (1 - 1e-12)).sum()}"
    )


def search(path: Path, count: int) -> None:
    keys = np.load(path, mmap_mode="r")
    neighbors.nearest(keys[:count], keys[:10_000], K)


def working_memory() -> None:
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "keys.npy"
        np.save(path, np.random.default_rng(0).standard_normal((600_000, 64), np.float32))
        for count in (60_000, 600_000):
            print(f"10,000 queries over {count:,} mapped keys: {peak_megabytes(search, path, count):.0f} MB")


def lift(pixels: np.ndarray, labels: np.ndarray) -> None:
    parts = np.split(np.arange(len(labels)), [50_000, 60_000])
    base = LogisticRegression(max_iter=200).fit(pixels[parts[0]], labels[parts[0]])
    train, held, test = ((pixels[rows], base.decision_function(pixels[rows]), labels[rows]) for rows in parts)
    memory = byheart.ResMem().fit(*train).tune(*held)
    before, after = ((each == test[2]).mean() for each in (test[1].argmax(1), memory.predict(*test[:2])))
    print(f"logistic regression {before:.2%}, with {memory} {after:.2%}: {100 * (after - before):+.2f} points")


if __name__ == "__main__":
    files = [read_arrays(Path(sys.argv[1]) / f"{name}-images-idx3-ubyte.gz") for name in ("train", "t10k")]
    images, classes = map(np.concatenate, zip(*files, strict=True))
    flat, draws = images.reshape(len(images), -1) / np.float32(255), np.random.default_rng(0)
    for width in (64, 512):
        against_faiss("Gaussian", draws.standard_normal((len(flat), width), np.float32))
        against_faiss("images", np.maximum(flat @ draws.standard_normal((784, width), np.float32), 0))
    working_memory()
    lift(flat, classes)
