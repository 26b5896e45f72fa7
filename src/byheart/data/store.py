"""A corpus on disk: flat files of tokens and document boundaries, written in steps that survive a crash.

docs/run-folder.md describes the files.
"""

import dataclasses
import json
import os
from collections.abc import Iterator
from contextlib import ExitStack
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from byheart import progress
from byheart.data.inputs import Document, Inputs
from byheart.data.records import Source
from byheart.data.tokenizing import encode
from byheart.errors import InputError
from byheart.files import check_version, publish_json, share_files

FORMAT_VERSION = 1
INDEX = "corpus.json"
TOKENS = "tokens.bin"
DOCUMENT_COLUMNS = {"ends.bin": "<i8", "sources.bin": "<i4", "lines.bin": "<i8"}

_BATCH_SIZE = 500_000  # characters or ids tokenized at once
_BATCH_DOCUMENTS = 4096
_CHECKPOINT_TOKENS = 2_000_000


class StoredCorpus:
    """The arrays in a folder that `write_store` has finished."""

    def __init__(self, folder: Path) -> None:
        index = _read_index(folder)
        if index is None or "sources" not in index:
            raise InputError(f"{folder} is not a finished corpus. Repeat the command that made it.")
        for name, size in _file_sizes(index).items():
            if not (folder / name).exists() or (folder / name).stat().st_size != size:
                raise InputError(f"{folder / name} is missing or cut. Repeat the command that made it.")
        self.folder, self.key = folder, index["key"]
        self.tokens = _map(folder / TOKENS, index["dtype"])
        self.ends, self.source_numbers, self.lines = (
            _map(folder / name, dtype) for name, dtype in DOCUMENT_COLUMNS.items()
        )
        self.sources = [Source(**each) for each in index["sources"]]
        self.skipped: dict[str, str] = index["skipped"]

    def __reduce__(self) -> tuple[Any, ...]:
        return StoredCorpus, (self.folder,)

    def starts(self, documents: NDArray[np.int64]) -> NDArray[np.int64]:
        return np.where(documents > 0, self.ends[documents - 1], 0)

    def place(self, document: int) -> str:
        return self.sources[self.source_numbers[document]].at(int(self.lines[document]))

    def lengths(self) -> NDArray[np.int64]:
        return np.diff(self.ends, prepend=0)

    def document(self, number: int) -> NDArray[Any]:
        return self.tokens[self.ends[number - 1] if number else 0 : self.ends[number]]


def _map(path: Path, dtype: str) -> NDArray[Any]:
    return np.asarray(np.memmap(path, dtype, "r")) if path.stat().st_size else np.empty(0, dtype)


def _read_index(folder: Path) -> dict[str, Any] | None:
    try:
        index = json.loads((folder / INDEX).read_bytes())
    except (FileNotFoundError, ValueError):
        return None
    check_version(index, FORMAT_VERSION, folder)
    return index


def _file_sizes(index: dict[str, Any]) -> dict[str, int]:
    sizes = {name: index["documents"] * np.dtype(dtype).itemsize for name, dtype in DOCUMENT_COLUMNS.items()}
    return sizes | {TOKENS: index["tokens"] * np.dtype(index["dtype"]).itemsize}


def write_store(folder: Path, inputs: Inputs, tokenizer: Any, *, key: dict[str, Any], vocabulary: int | None) -> None:
    """Tokenize `inputs` into `folder`, going on from an earlier attempt that had the same `key`."""
    folder.mkdir(exist_ok=True)
    key = key | {"vocabulary": vocabulary}
    index = _read_index(folder)
    if index is None or index["key"] != key or not _holds_its_checkpoint(folder, index):
        dtype = "<u2" if vocabulary and vocabulary <= 1 << 16 else "<u4"
        index = {"format_version": FORMAT_VERSION, "key": key, "dtype": dtype, "documents": 0, "tokens": 0}
        publish_json(folder / INDEX, index)
        for name in _file_sizes(index):  # another run may share them
            (folder / name).unlink(missing_ok=True)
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
        saved = index["tokens"]
        for batch in _batches(islice(inputs, index["documents"], None)):
            ids = _token_ids(batch, inputs, tokenizer, vocabulary)
            ends = index["tokens"] + np.cumsum([len(each) for each in ids])
            files[TOKENS].write(np.concatenate(ids).astype(index["dtype"]).tobytes())
            columns = ends, [each.source for each in batch], [each.line for each in batch]
            for (name, dtype), column in zip(DOCUMENT_COLUMNS.items(), columns, strict=True):
                files[name].write(np.asarray(column, dtype).tobytes())
            index.update(documents=index["documents"] + len(batch), tokens=int(ends[-1]))
            advance(len(batch))
            if index["tokens"] - saved >= _CHECKPOINT_TOKENS:
                checkpoint()
                saved = index["tokens"]
        checkpoint(sources=[dataclasses.asdict(each) for each in inputs.sources], skipped=inputs.skipped)


def share_store(source: Path, folder: Path, *, key: dict[str, Any], vocabulary: int | None) -> bool:
    """Give `folder` the finished corpus in `source`, if that is what `write_store` would make there."""
    index = _read_index(source)
    if index is None or index["key"] != key | {"vocabulary": vocabulary}:
        return False
    if not (folder / INDEX).exists():
        share_files([source / name for name in _file_sizes(index)], folder)
        publish_json(folder / INDEX, index)
    return True


def _holds_its_checkpoint(folder: Path, index: dict[str, Any]) -> bool:
    sizes = _file_sizes(index).items()
    return all((folder / name).exists() and (folder / name).stat().st_size >= size for name, size in sizes)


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


def _token_ids(
    batch: list[Document], inputs: Inputs, tokenizer: Any, vocabulary: int | None
) -> list[NDArray[np.int64]]:
    texts = [each.content for each in batch if isinstance(each.content, str) and each.content]
    encoded = iter(encode(tokenizer, texts) if tokenizer is not None else [])
    result = []
    for source, line, content in batch:
        where = inputs.sources[source].at(line)
        if isinstance(content, str) and content and tokenizer is None:
            raise InputError(
                f"{where} is text, and no tokenizer could be loaded. Name the one used in training "
                "with --tokenizer (tokenizer= in Python), or give records with input_ids."
            )
        ids = np.array(next(encoded) if content else [], np.int64) if isinstance(content, str) else content
        limit = vocabulary or 1 << 32
        if len(ids) and (ids.min() < 0 or ids.max() >= limit):
            raise InputError(
                f"{where}: token id {ids[(ids < 0) | (ids >= limit)][0]} is outside the vocabulary "
                f"(0 to {limit - 1}). Use the tokenizer that belongs to the model."
            )
        result.append(ids)
    return result
