"""Stored corpora that need no tokenizing here: an index over token files, or the join of parts made elsewhere."""

import dataclasses
import os
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from byheart import progress
from byheart.data.readers.inputs import Inputs
from byheart.data.tokens import store
from byheart.data.tokens.inputs import TokenInputs
from byheart.data.tokens.mapped_array import Array, chunks_of
from byheart.data.tokens.masks import mark_rows
from byheart.errors import InputError
from byheart.files import publish_json, publishing


def known_fingerprint(folder: Path, inputs: Inputs) -> str | None:
    """Hashing terabytes takes long, so token files whose stamps are as they were keep their hash."""
    index = store.read_index(folder) or {}
    return (
        index["key"].get("corpus") if isinstance(inputs, TokenInputs) and index.get("stamps") == inputs.stamps else None
    )


def index_in_place(
    folder: Path, inputs: TokenInputs, *, key: dict[str, Any], vocabulary: int | None, train_on_all: bool = False
) -> None:
    total = sum(len(file.tokens()) for file in inputs.token_files)
    with _assembling(folder, key, vocabulary) as made, progress.step("Checking tokens", total) as advance:
        for number, file in enumerate(inputs.token_files):
            for first, chunk in chunks_of(file.tokens()):
                _check_ids(chunk, first, vocabulary or 1 << 32, file.path)
                advance(len(chunk))
            ends = file.ends()
            for marks in mark_rows(file, ends) if file.masks else ():
                made.add_marks({"answers": marks["answers"]} if train_on_all else marks)
            made.add_documents(ends, number, np.arange(1, len(ends) + 1), len(file.tokens()))
        made.index |= _places(inputs) | {"origins": store.origins_of(inputs, key)}
        made.index |= {"sources": list(map(dataclasses.asdict, inputs.sources)), "skipped": inputs.skipped}


def _places(inputs: TokenInputs) -> dict[str, Any]:
    files = [
        {"dtype": file.dtype, "ranges": [[os.path.abspath(path), *rest] for path, *rest in file.ranges]}
        for file in inputs.token_files
    ]
    return {"token_files": files, "stamps": inputs.stamps}


def follow_files(folder: Path, inputs: Inputs) -> None:
    """Bring a finished store's index up to date with files that hold the same, but were moved or touched."""
    index = store.read_index(folder)
    assert index is not None
    paths = list(inputs.stamps if isinstance(inputs, TokenInputs) else dict.fromkeys(inputs.files))
    now = index | {
        "sources": [old | {"name": new.name} for old, new in zip(index["sources"], inputs.sources, strict=False)],
        "skipped": inputs.skipped,
        "origins": dict(zip(paths, index["origins"].values(), strict=False)),
    }
    if isinstance(inputs, TokenInputs) and "token_files" in index:
        now |= _places(inputs)
    if now != index:
        publish_json(folder / store.INDEX, now)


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
    sources, origins, cut = [], dict[str, int](), Counter[str]()
    with _assembling(folder, key, vocabulary) as made:
        for number, part in enumerate(store.StoredCorpus(each, verify=False) for each in parts):
            made.add_marks(part.marks)
            for _, chunk in chunks_of(part.tokens):
                made.append(store.TOKENS, chunk)
            made.add_documents(part.ends, number, part.lines, len(part.tokens))
            sources.append(dataclasses.asdict(part.sources[0]) | {"name": inputs.sources[number].name})
            origins.update(zip(inputs.only(number).files, (part.origins or {}).values(), strict=False))
            cut.update(part.cut)
        made.index |= {"sources": sources, "skipped": inputs.skipped, "cut": dict(cut), "origins": origins}


class _Assembly:
    """A store that is written source by source. A file exists only if something goes into it."""

    def __init__(self, folder: Path, index: dict[str, Any], stack: ExitStack) -> None:
        self.index, self._folder, self._stack = index, folder, stack
        self._files: dict[str, BinaryIO] = {}

    def append(self, name: str, values: Array) -> None:
        if len(values) and name not in self._files:
            self._files[name] = self._stack.enter_context(publishing(self._folder / name))
        store.append(self._files, self.index, name, values)

    def add_marks(self, marks: dict[str, Array]) -> None:
        """Of the source whose documents come next, numbered as in it."""
        for kind, rows in marks.items():
            self.append(store.MARKS[kind], (rows + np.array([self.index["documents"], 0, 0])).astype("<i8"))
            self.index[kind] = self.index.get(kind, 0) + len(rows)

    def add_documents(self, ends: Array, source: int, lines: Array, tokens: int) -> None:
        columns = ends + self.index["tokens"], np.full(len(ends), source), lines
        for (name, dtype), column in zip(store.DOCUMENT_COLUMNS.items(), columns, strict=True):
            self.append(name, column.astype(dtype))
        self.index.update(documents=self.index["documents"] + len(ends), tokens=self.index["tokens"] + tokens)


@contextmanager
def _assembling(folder: Path, key: dict[str, Any], vocabulary: int | None) -> Iterator[_Assembly]:
    """The index is published last."""
    with ExitStack() as stack:
        made = _Assembly(folder, store.start_store(folder, key, vocabulary), stack)
        yield made
    publish_json(folder / store.INDEX, made.index)
