"""Stored corpora that need no tokenizing here: an index over token files, or the join of parts made elsewhere."""

import dataclasses
import os
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from byheart import progress
from byheart.data import store
from byheart.data.inputs import Inputs
from byheart.data.joined import Array, chunks_of
from byheart.data.token_inputs import TokenInputs
from byheart.errors import InputError
from byheart.files import publish_json, publishing


def known_fingerprint(folder: Path, inputs: Inputs) -> str | None:
    """Hashing terabytes takes long, so token files whose sizes and times are as they were keep their hash."""
    index = store.read_index(folder) or {}
    return (
        index["key"].get("corpus") if isinstance(inputs, TokenInputs) and index.get("stamps") == inputs.stamps else None
    )


def index_in_place(folder: Path, inputs: TokenInputs, *, key: dict[str, Any], vocabulary: int | None) -> None:
    if store.is_finished(folder, key, vocabulary) and known_fingerprint(folder, inputs) == key.get("corpus"):
        return
    total = sum(len(file.tokens()) for file in inputs.token_files)
    with _assembling(folder, key, vocabulary) as (index, write), progress.step("Checking tokens", total) as advance:
        for number, file in enumerate(inputs.token_files):
            for first, chunk in chunks_of(file.tokens()):
                _check_ids(chunk, first, vocabulary or 1 << 32, file.path)
                advance(len(chunk))
            ends = file.ends()
            write(ends, np.full(len(ends), number), np.arange(1, len(ends) + 1), len(file.tokens()))
        index["token_files"] = [
            {"dtype": file.dtype, "ranges": [(os.path.abspath(path), *rest) for path, *rest in file.ranges]}
            for file in inputs.token_files
        ]
        index |= {
            "stamps": inputs.stamps,
            "sources": list(map(dataclasses.asdict, inputs.sources)),
            "skipped": inputs.skipped,
        }


def _check_ids(chunk: Array, first: int, limit: int, path: Path) -> None:
    if int(chunk.max()) >= limit or (chunk.dtype.kind == "i" and chunk.min() < 0):
        at = int(np.flatnonzero((chunk >= limit) | (chunk < 0))[0])
        raise InputError(
            f"{path}: token {first + at:,} has the id {chunk[at]}, outside the vocabulary (0 to {limit - 1}). "
            "Check --token-bytes, and that the file was made with this model's tokenizer."
        )


def join_stores(
    folder: Path, parts: list[Path], inputs: Inputs, *, key: dict[str, Any], vocabulary: int | None
) -> None:
    """One store from those of the corpus's files, streamed. It equals what `write_store` makes of them all."""
    sources, cut = [], Counter[str]()
    with _assembling(folder, key, vocabulary) as (index, write), ExitStack() as stack:
        files = {name: stack.enter_context(publishing(folder / name)) for name in (store.TOKENS, *store.MARKS.values())}
        for number, part in enumerate(map(store.StoredCorpus, parts)):
            for kind, name in store.MARKS.items():
                marks = part.marks[kind]
                files[name].write((marks + np.array([index["documents"], 0, 0])).astype("<i8").tobytes())
                index[kind] = index.get(kind, 0) + len(marks)
            files[store.TOKENS].writelines(chunk.tobytes() for _, chunk in chunks_of(part.tokens))
            write(part.ends, np.full(len(part.ends), number), part.lines, len(part.tokens))
            sources.append(dataclasses.asdict(part.sources[0]) | {"name": inputs.sources[number].name})
            cut.update(part.cut)
        index |= {"sources": sources, "skipped": inputs.skipped, "cut": dict(cut)}


@contextmanager
def _assembling(folder: Path, key: dict[str, Any], vocabulary: int | None) -> Iterator[tuple[dict[str, Any], Any]]:
    """The index to fill in, and a function that adds one source's documents. The index is published last."""
    index = store.start_store(folder, key, vocabulary)
    with ExitStack() as stack:
        files = [stack.enter_context(publishing(folder / name)) for name in store.DOCUMENT_COLUMNS]

        def write(ends: Array, sources: Array, lines: Array, tokens: int) -> None:
            for file, dtype, column in zip(
                files, store.DOCUMENT_COLUMNS.values(), (ends + index["tokens"], sources, lines), strict=True
            ):
                file.write(column.astype(dtype).tobytes())
            index.update(documents=index["documents"] + len(ends), tokens=index["tokens"] + tokens)

        yield index, write
    publish_json(folder / store.INDEX, index)
