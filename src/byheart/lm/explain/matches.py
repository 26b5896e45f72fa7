"""Semantic and textual matches: how many windows of the representative sample are like each window."""

import os
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import torch
from rapidfuzz.distance import Levenshtein
from rapidfuzz.process import cdist

from byheart.errors import InputError
from byheart.lm.explain.features import Array
from byheart.lm.explain.selection import WindowJob
from byheart.models.devices import choose_device, evaluating
from byheart.models.loading.fingerprints import weights_fingerprint
from byheart.models.loading.hub import check_exists, loading
from byheart.neighbors.search import similar
from byheart.progress import Advance
from byheart.runs.executors import DeviceName
from byheart.runs.shards import Described
from byheart.runs.tables import read_whole

MATCHES = ["semantic_matches", "textual_matches"]

_TEXTUAL_EDITS = 19  # the most between two prompts that match; equal prompts do not count


@dataclass
class Embedder(Described):
    """A sentence-transformers model, by hub name or folder."""

    name: str
    device: DeviceName

    @cached_property
    def _model(self) -> Any:
        from sentence_transformers import SentenceTransformer

        name, device = os.path.expanduser(self.name), str(choose_device(self.device))
        options = {"dtype": torch.float32, "use_safetensors": True}
        try:
            check_exists(name)
            with loading(name):
                return SentenceTransformer(name, device=device, model_kwargs=options)
        except InputError as error:
            raise InputError(f"{error} To do without semantic matches, pass --embedder none.") from error

    def fingerprint(self) -> str:
        return weights_fingerprint(self._model)

    def __call__(self, texts: list[str]) -> Array:
        """An embedding of unit length for each text."""
        with evaluating(self._model, self._model.device):
            vectors = self._model.encode(texts, normalize_embeddings=True, show_progress_bar=False)
        if not np.isfinite(vectors).all():
            raise InputError(f"The embedder {self.name} gave NaN. Choose another --embedder.")
        return vectors


@dataclass
class EmbeddingJob(WindowJob):
    embedder: Embedder

    def __call__(self, shard: int, advance: Advance) -> pa.Table:
        unique, copy_of = np.unique(self.selection.tokens(self.shards[shard]), axis=0, return_inverse=True)
        vectors = self.embedder(self.selection.texts(unique))[copy_of.ravel()]
        advance(len(vectors))
        return pa.table({"vector": pa.FixedSizeListArray.from_arrays(vectors.ravel(), vectors.shape[1])})


@dataclass
class MatchJob(WindowJob):
    """Extracted windows outside the sample are not in the pool, or the counts would leak the label."""

    embeddings: list[Path]
    cosine: float
    device: DeviceName

    @cached_property
    def _pool(self) -> tuple[Array, Array, Array, Array]:
        """Each distinct sampled window's vector, prompt and number of copies; and each window's place among them."""
        rows, place = np.flatnonzero(self.selection.sampled), np.full(self.shards.items, -1)
        unique, first, copy_of, copies = np.unique(
            self.selection.tokens(rows), axis=0, return_index=True, return_inverse=True, return_counts=True
        )
        order = np.argsort(first)
        place[rows], kept = np.argsort(order)[copy_of.ravel()], np.zeros(len(place), bool)
        kept[rows[first]] = True
        vectors = np.concatenate([self._vectors(shard)[kept[self.shards[shard]]] for shard in range(len(self.shards))])
        return vectors, np.array(self._prompts(unique[order]), object), copies[order], place

    def __call__(self, shard: int, advance: Advance) -> pa.Table:
        vectors, prompts, copies, place = self._pool
        rows, counts = self.shards[shard], []
        own_prompts = self._prompts(self.selection.tokens(rows))
        found = similar(vectors, self._vectors(shard), self.cosine, device=self.device)
        for own, prompt, alike in zip(place[rows], own_prompts, found, strict=True):
            edits = cdist([prompt], prompts[alike].tolist(), scorer=Levenshtein.distance, score_cutoff=_TEXTUAL_EDITS)
            textual = alike[(edits[0] > 0) & (edits[0] <= _TEXTUAL_EDITS)]
            counts.append((copies[alike].sum() - (own in alike), copies[textual].sum()))
        advance(len(rows))
        return pa.table(list(np.array(counts, np.int64).T), MATCHES)

    def _prompts(self, windows: Array) -> list[str]:
        return self.selection.texts(windows[:, : self.selection.prompt_tokens])

    def _vectors(self, shard: int) -> Array:
        column = read_whole([self.embeddings[shard]])["vector"].combine_chunks()
        return column.flatten().to_numpy().reshape(len(column), -1)
