"""`explain` against its bare model passes; the memory of matching; and the time of the partition search.

python benchmarks/explain.py MODEL CORPUS [WINDOWS]
"""

import shutil
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pyarrow as pa
import torch
from measuring import WINDOWS, alternate, peak_megabytes
from scipy.special import expit

import byheart
from byheart.data.tokens.store import StoredCorpus
from byheart.lm.explain import predictors
from byheart.lm.explain.feature_table import FEATURES, Columns
from byheart.lm.explain.matches import MatchJob
from byheart.lm.explain.regression import Cut
from byheart.lm.explain.selection import Selection, WindowJob
from byheart.lm.settings import ExplainSettings
from byheart.progress import ignore
from byheart.runs.tables import publish_table

ROWS = 100_000


def against_bare_passes(name: str, corpus: str, windows: int, folder: Path) -> None:
    from sentence_transformers import SentenceTransformer
    from transformers import AutoModelForCausalLM, AutoTokenizer

    run = byheart.audit(name, corpus, out=folder / "run", sample=windows, tests=WINDOWS)
    stored, spans = byheart.Corpus(StoredCorpus(run.path / "corpus")), run.table("spans").to_pylist()
    tokens = torch.tensor(np.stack([stored[row["document"]][row["offset"] :][:64] for row in spans]))
    texts = AutoTokenizer.from_pretrained(name).batch_decode(tokens)
    model, embedder = (
        AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32),
        SentenceTransformer(ExplainSettings.embedder),
    )

    @torch.no_grad()
    def bare() -> None:
        for batch in tokens.split(16):
            model(batch, use_cache=False)
        embedder.encode(texts)

    peer, own = alternate(
        bare,
        lambda: byheart.explain(shutil.copytree(run.path, tempfile.mkdtemp(dir=folder), dirs_exist_ok=True)),
        rounds=2,
    )
    print(f"{windows:,} windows: bare passes {peer:.1f} s, explain {own:.1f} s ({own / peer:.2f})")


def match(folder: Path) -> None:
    """Random vectors in clusters of about 50, with random prompts."""
    random = np.random.default_rng(0)
    corpus = byheart.Corpus.open([{"input_ids": random.integers(50_000, size=ROWS + 64)}])
    everything, centres = np.ones(ROWS, bool), random.normal(size=(ROWS // 50, 384))
    selection = Selection(corpus._stored, np.arange(ROWS), everything, everything, 32, 32, None, [])
    shards = WindowJob("embeddings", selection).shards
    parts = [folder / f"{shard}.parquet" for shard in range(len(shards))]
    for shard, part in enumerate(parts):
        vectors = random.normal(centres[random.integers(len(centres), size=len(shards[shard]))], 0.3)
        vectors = (vectors / np.linalg.norm(vectors, axis=1, keepdims=True)).astype(np.float32)
        table = pa.table({"vector": pa.FixedSizeListArray.from_arrays(vectors.ravel(), 384)})
        publish_table(part, table.schema, [table])
    job, start = MatchJob("matches", selection, parts, 0.8, "cpu"), time.perf_counter()
    found = sum(job(shard, ignore)["semantic_matches"].to_numpy().sum() for shard in range(len(parts)))
    print(
        f"matching {ROWS:,} windows: {time.perf_counter() - start:.0f} s, {found / ROWS:.0f} matches each",
        end=", ",
        flush=True,
    )


def search() -> None:
    random = np.random.default_rng(0)
    values = {name: 1 + np.exp(random.normal(1, 1, ROWS)) for name in FEATURES} | {
        "templated": 1.0 * (random.random(ROWS) < 0.1)
    }
    odds = np.log(values["duplicates"]) - 4 * np.log(values["continuation_perplexity"]) - 1
    extracted = random.random(ROWS) < expit(odds)
    columns = Columns(values, extracted, np.ones(ROWS), np.arange(ROWS) // 4, extracted, extracted)
    parts, start = predictors.split_documents(columns.documents, extracted, 0), time.perf_counter()
    fitter = predictors.Fitter(columns.take(parts == 0), columns.take(parts == 1), FEATURES, 1e6)
    predictors.search_partition(fitter, [Cut("duplicates", 6), Cut("templated", 1)])
    print(f"partition search on {ROWS:,} rows, {extracted.mean():.0%} extracted: {time.perf_counter() - start:.0f} s")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        search()
        print(f"{peak_megabytes(match, Path(scratch)):.0f} MB")
        against_bare_passes(*sys.argv[1:3], int(sys.argv[3]) if len(sys.argv) > 3 else 1000, Path(scratch))
