"""Stored corpora that need no tokenizing here: an index over token files, or the join of parts made elsewhere."""

import dataclasses
import os
from collections import Counter
from pathlib import Path
from typing import Any

import numpy as np

from byheart import progress
from byheart.data.readers.inputs import Inputs
from byheart.data.tokens import store
from byheart.data.tokens.inputs import TokenInputs
from byheart.data.tokens.mapped_array import Array, chunks_of
from byheart.data.tokens.masks import mark_rows
from byheart.errors import InputError
from byheart.files import publish_json


def known_fingerprint(folder: Path, inputs: Inputs) -> str | None:
    """Hashing terabytes takes long, so token files with unchanged stamps keep their hash."""
    index = store.read_index(folder)
    is_unchanged = isinstance(inputs, TokenInputs) and index.get("stamps") == inputs.stamps
    return index["key"].get("corpus") if is_unchanged else None


def index_in_place(folder: Path, inputs: TokenInputs, key: store.Key, train_on_all: bool = False) -> None:
    total = sum(len(file.tokens()) for file in inputs.token_files)
    index = store.start_store(folder, key) | _file_entries(inputs)
    with store.StoreWriter(folder, index) as writer, progress.step("Checking tokens", total) as advance:
        for number, file in enumerate(inputs.token_files):
            for first, chunk in chunks_of(file.tokens()):
                _check_ids(chunk, first, key["vocabulary"] or 1 << 32, file.path)
                advance(len(chunk))
            ends = file.ends()
            for marks in mark_rows(file, ends) if file.masks else ():
                writer.add_marks("answers", marks["answers"])
                if not train_on_all:
                    writer.add_marks("untrained", marks["untrained"])
            writer.add_documents(ends, number, np.arange(1, len(ends) + 1))
        sources = list(map(dataclasses.asdict, inputs.sources))
        writer.commit(origins=store.origins_of(inputs, key), sources=sources, skipped=inputs.skipped)


def _file_entries(inputs: TokenInputs) -> dict[str, Any]:
    files = [
        {"dtype": file.dtype, "ranges": [[os.path.abspath(path), *rest] for path, *rest in file.ranges]}
        for file in inputs.token_files
    ]
    return {"token_files": files, "stamps": inputs.stamps}


def follow_files(folder: Path, inputs: Inputs) -> None:
    """Bring a finished store's index up to date with files that have the same content, but were moved or touched."""
    index = store.read_index(folder)
    paths = list(inputs.stamps if isinstance(inputs, TokenInputs) else dict.fromkeys(inputs.files))
    now = index | {
        "sources": [old | {"name": new.name} for old, new in zip(index["sources"], inputs.sources, strict=False)],
        "skipped": inputs.skipped,
        "origins": dict(zip(paths, index["origins"].values(), strict=False)),
    }
    if isinstance(inputs, TokenInputs) and "token_files" in index:
        now |= _file_entries(inputs)
    if now != index:
        publish_json(folder / store.INDEX, now)


def _check_ids(chunk: Array, first: int, limit: int, path: Path) -> None:
    if int(chunk.max()) >= limit or (chunk.dtype.kind == "i" and chunk.min() < 0):
        at = int(np.flatnonzero((chunk >= limit) | (chunk < 0))[0])
        raise InputError(
            f"{path}: token {first + at:,} has the id {chunk[at]}, outside the vocabulary (0 to {limit - 1}). "
            "Check --token-bytes, and that the file was made with this model's tokenizer."
        )


def join_stores(folder: Path, parts: list[Path], inputs: Inputs, key: store.Key) -> None:
    """One store from those of the corpus's files, streamed. It equals what `write_store` makes of them all."""
    sources, origins, cut = [], dict[str, int](), Counter[str]()
    with store.StoreWriter(folder, store.start_store(folder, key)) as writer:
        for number, part in enumerate(store.StoredCorpus(each, verify=False) for each in parts):
            for kind, rows in part.marks.items():
                writer.add_marks(kind, rows)
            for _, chunk in chunks_of(part.tokens):
                writer.append(store.TOKENS, chunk)
            writer.add_documents(part.ends, number, part.lines)
            sources.append(dataclasses.asdict(part.sources[0]) | {"name": inputs.sources[number].name})
            origins.update(zip(inputs.only(number).files, (part.origins or {}).values(), strict=False))
            cut.update(part.cut)
        writer.commit(sources=sources, skipped=inputs.skipped, cut=dict(cut), origins=origins)
