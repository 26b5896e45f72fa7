"""A corpus on disk: flat files of tokens and document boundaries, written in steps that survive a crash.

docs/run-folder.md describes the files.
"""

import dataclasses
import json
import os
from bisect import bisect_left, bisect_right
from collections.abc import Iterator
from contextlib import ExitStack
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from byheart import progress
from byheart.data.inputs import Document, Inputs
from byheart.data.joined import join, map_bytes
from byheart.data.marks import Marked
from byheart.data.records import Source
from byheart.data.rendering import Renderer
from byheart.data.token_inputs import stamp
from byheart.data.training import Training
from byheart.errors import InputError
from byheart.files import allow_open_files, check_version, publish_json, share_files

FORMAT_VERSION = 1
INDEX = "corpus.json"
TOKENS = "tokens.bin"
DOCUMENT_COLUMNS = {"ends.bin": "<i8", "sources.bin": "<i4", "lines.bin": "<i8"}
# Rows of three int64: the document, and a pair from the list of that name in `Marked`.
MARKS = {kind: f"{kind}.bin" for kind in ("untrained", "answers", "assumed", "branches")}

_BATCH_SIZE = 500_000  # characters or ids tokenized at once
_BATCH_DOCUMENTS = 4096
_CHECKPOINT_TOKENS = 2_000_000


class StoredCorpus:
    """The arrays in a folder that `write_store` has finished."""

    def __init__(self, folder: Path) -> None:
        index = read_index(folder)
        if index is None or "sources" not in index:
            raise InputError(f"{folder} is not a finished corpus. Repeat the command that made it.")
        for name, size in _file_sizes(index).items():
            if _size(folder / name) != size:
                raise InputError(f"{folder / name} is missing or cut. Repeat the command that made it.")
        self.folder, self.key = folder, index["key"]
        self._stamps: dict[str, list[int]] = index.get("stamps", {})
        self.check_unchanged()
        allow_open_files(len(self._stamps))
        pieces = [piece for each in index.get("token_files", []) for piece in map_bytes(each["ranges"], each["dtype"])]
        self.tokens = join(pieces) if "token_files" in index else _map(folder / TOKENS, index["dtype"])
        self.ends, self.source_numbers, self.lines = (
            _map(folder / name, dtype) for name, dtype in DOCUMENT_COLUMNS.items()
        )
        self.sources = [Source(**each) for each in index["sources"]]
        self.skipped: dict[str, str] = index["skipped"]
        self.cut: dict[str, int] = index.get("cut", {})  # what a length limit took away
        self.marks = {kind: _map(folder / name, "<i8").reshape(-1, 3) for kind, name in MARKS.items()}
        self.untrained = self.marks["untrained"]

    def __reduce__(self) -> tuple[Any, ...]:
        return StoredCorpus, (self.folder,)

    def check_unchanged(self) -> None:
        """Token files are read where they lie, so work on them ends by making sure that they stood still."""
        for path, before in self._stamps.items():
            if not os.path.isfile(path) or stamp(path) != before:
                raise InputError(
                    f"{path} has changed or gone since it was checked. Repeat the audit's command to check it again."
                )

    def starts(self, documents: NDArray[np.int64]) -> NDArray[np.int64]:
        return np.where(documents > 0, self.ends[documents - 1], 0)

    def answers(self) -> NDArray[np.int64]:
        """Three rows: each answer's document, and its start and end in that document."""
        return self.marks["answers"].T

    def marked(self, document: int) -> Marked:
        ranges = {kind: [(a, b) for _, a, b in _rows_of(marks, document)] for kind, marks in self.marks.items()}
        return Marked(self.document(document).astype(np.int64), **ranges)

    def is_trained(self, document: int, start: int, end: int) -> bool:
        return not any(low < end and start < high for _, low, high in _rows_of(self.untrained, document))

    def place(self, document: int) -> str:
        return self.sources[self.source_numbers[document]].at(int(self.lines[document]))

    def lengths(self) -> NDArray[np.int64]:
        return np.diff(self.ends, prepend=0)

    def document(self, number: int) -> NDArray[Any]:
        return self.tokens[self.ends[number - 1] if number else 0 : self.ends[number]]


def _rows_of(marks: NDArray[np.int64], document: int) -> list[list[int]]:
    return marks[bisect_left(marks[:, 0], document) : bisect_right(marks[:, 0], document)].tolist()


def _size(path: Path) -> int:
    return path.stat().st_size if path.exists() else 0


def _map(path: Path, dtype: str) -> NDArray[Any]:
    return np.asarray(np.memmap(path, dtype, "r")) if _size(path) else np.empty(0, dtype)


def read_index(folder: Path) -> dict[str, Any] | None:
    try:
        index = json.loads((folder / INDEX).read_bytes())
    except (FileNotFoundError, ValueError):
        return None
    check_version(index, FORMAT_VERSION, folder)
    return index


def _file_sizes(index: dict[str, Any]) -> dict[str, int]:
    sizes = {name: index["documents"] * np.dtype(dtype).itemsize for name, dtype in DOCUMENT_COLUMNS.items()}
    sizes |= {name: 24 * index.get(kind, 0) for kind, name in MARKS.items()}
    return sizes | ({} if "token_files" in index else {TOKENS: index["tokens"] * np.dtype(index["dtype"]).itemsize})


def is_finished(folder: Path, key: dict[str, Any], vocabulary: int | None) -> bool:
    index = read_index(folder)
    if index is None or "sources" not in index or index["key"] != key | {"vocabulary": vocabulary}:
        return False
    return all(_size(folder / name) == size for name, size in _file_sizes(index).items())


def start_store(folder: Path, key: dict[str, Any], vocabulary: int | None) -> dict[str, Any]:
    """Empty the store, and return its index."""
    folder.mkdir(exist_ok=True)
    dtype, key = "<u2" if vocabulary and vocabulary <= 1 << 16 else "<u4", key | {"vocabulary": vocabulary}
    index = {"format_version": FORMAT_VERSION, "key": key, "dtype": dtype, "documents": 0, "tokens": 0}
    publish_json(folder / INDEX, index)
    for name in _file_sizes(index):  # another run may share them
        (folder / name).unlink(missing_ok=True)
    return index


def write_store(
    folder: Path,
    inputs: Inputs,
    tokenizer: Any,
    *,
    key: dict[str, Any],
    vocabulary: int | None,
    training: Training | None = None,
) -> None:
    """Tokenize `inputs` into `folder`, going on from an earlier attempt that had the same `key`."""
    index = read_index(folder)
    if index is None or index["key"] != key | {"vocabulary": vocabulary} or not _holds_its_checkpoint(folder, index):
        index = start_store(folder, key, vocabulary)
    with ExitStack() as stack:
        files = {name: stack.enter_context((folder / name).open("ab")) for name in _file_sizes(index)}
        for name, size in _file_sizes(index).items():
            if files[name].tell() != size:
                files[name].truncate(size)
        if "sources" in index:  # the same content may have moved
            named = [old | {"name": new.name} for old, new in zip(index["sources"], inputs.sources, strict=False)]
            if (named, inputs.skipped) != (index["sources"], index["skipped"]):
                publish_json(folder / INDEX, index | {"sources": named, "skipped": inputs.skipped})
            return

        def checkpoint(**finished: Any) -> None:
            for file in files.values():
                file.flush()
                os.fsync(file.fileno())
            publish_json(folder / INDEX, index | finished)

        advance = stack.enter_context(progress.step("Tokenizing documents", done=index["documents"]))
        saved, renderer = index["tokens"], Renderer(tokenizer, training or Training())
        renderer.counts.update(index.get("cut", {}))
        for batch in _batches(islice(inputs, index["documents"], None)):
            records = _checked(batch, inputs, renderer, vocabulary)
            ids = [each.ids for each in records]
            for kind, name in MARKS.items():
                rows = [
                    (number, *span)
                    for number, each in enumerate(records, index["documents"])
                    for span in getattr(each, kind)
                ]
                files[name].write(np.array(rows, "<i8").tobytes())
                index[kind] = index.get(kind, 0) + len(rows)
            ends = index["tokens"] + np.cumsum([len(each) for each in ids])
            files[TOKENS].write(np.concatenate(ids).astype(index["dtype"]).tobytes())
            columns = ends, [each.source for each in batch], [each.line for each in batch]
            for (name, dtype), column in zip(DOCUMENT_COLUMNS.items(), columns, strict=True):
                files[name].write(np.asarray(column, dtype).tobytes())
            index.update(documents=index["documents"] + len(batch), tokens=int(ends[-1]), cut=dict(renderer.counts))
            advance(len(batch))
            if index["tokens"] - saved >= _CHECKPOINT_TOKENS:
                checkpoint()
                saved = index["tokens"]
        checkpoint(sources=[dataclasses.asdict(each) for each in inputs.sources], skipped=inputs.skipped)


def share_store(source: Path, folder: Path, *, key: dict[str, Any], vocabulary: int | None) -> bool:
    """Give `folder` the finished corpus in `source`, if that is what `write_store` would make there."""
    index = read_index(source)
    if index is None or index["key"] != key | {"vocabulary": vocabulary}:
        return False
    if not (folder / INDEX).exists():
        share_files([source / name for name in _file_sizes(index)], folder)
        publish_json(folder / INDEX, index)
    return True


def _holds_its_checkpoint(folder: Path, index: dict[str, Any]) -> bool:
    return all(_size(folder / name) >= size for name, size in _file_sizes(index).items())


def _batches(documents: Iterator[Document]) -> Iterator[list[Document]]:
    batch, size = [], 0
    for document in documents:
        batch.append(document)
        size += len(document.content)
        if size >= _BATCH_SIZE or len(batch) == _BATCH_DOCUMENTS:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch


def _checked(batch: list[Document], inputs: Inputs, renderer: Renderer, vocabulary: int | None) -> list[Marked]:
    places, limit = [inputs.sources[source].at(line) for source, line, _ in batch], vocabulary or 1 << 32
    records = renderer([each.content for each in batch], places)
    for where, ids in zip(places, (each.ids for each in records), strict=True):
        if len(ids) and (ids.min() < 0 or ids.max() >= limit):
            raise InputError(
                f"{where}: token id {ids[(ids < 0) | (ids >= limit)][0]} is outside the vocabulary "
                f"(0 to {limit - 1}). Use the tokenizer that belongs to the model."
            )
    return records
