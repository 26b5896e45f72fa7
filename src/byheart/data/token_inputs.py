"""A corpus of token files, read where they lie."""

import hashlib
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from byheart import progress
from byheart.data import token_formats
from byheart.data.arrow_tokens import arrow_tokens
from byheart.data.inputs import Document, Inputs
from byheart.data.joined import chunks_of
from byheart.data.paths import Found, find_files, printable
from byheart.data.records import Reading, Source
from byheart.data.streams import head
from byheart.data.token_formats import TokenFile
from byheart.errors import InputError

_SUFFIXES = (".bin", ".idx", ".npy", ".ds")
_COMPANIONS = (".ds.index", ".ds.metadata", ".ds.loss")
_HASHED_BYTES = 1 << 22


class TokenInputs(Inputs):
    def __init__(self, files: list[TokenFile], skipped: dict[str, str], reading: Reading) -> None:
        super().__init__([], reading)
        self.token_files, self.skipped = files, {printable(name): reason for name, reason in skipped.items()}
        self.sources = [
            Source(printable(each.path), each.format, None, [each.note] if each.note else []) for each in files
        ]
        self._paths = [each.path for each in files]
        read = [name for each in files for name, _, _ in each.ranges]
        read += [str(path) for each in files for path in each.companions]
        self.stamps = {os.path.abspath(path): stamp(path) for path in dict.fromkeys(read)}

    def check_start(self) -> None:
        """Opening the files has checked the rest."""
        separator = self.reading.separator
        chunks = (chunk for file in self.token_files for _, chunk in chunks_of(file.tokens()))
        if isinstance(separator, int) and not any((chunk == separator).any() for chunk in chunks):
            raise InputError(
                f"The id {separator} is in none of the token files. Pass the --separator that their tokenizer puts "
                "between documents, or none if each file is one."
            )

    def starts_with_text(self) -> bool:
        return False

    def fingerprint(self) -> str:
        digest = hashlib.sha256(repr([(each.format, each.dtype) for each in self.token_files]).encode())
        with progress.step("Hashing megabytes", sum(size for size, _ in self.stamps.values()) >> 20) as advance:
            for path in self.stamps:
                with open(path, "rb") as file:
                    while block := file.read(_HASHED_BYTES):
                        digest.update(block)
                        advance(len(block) >> 20)
                    digest.update(b"%d" % file.tell())
        return digest.hexdigest()

    def __iter__(self) -> Iterator[Document]:
        for number, file in enumerate(self.token_files):
            tokens, start = file.tokens(), 0
            for row, end in enumerate(file.ends(), 1):
                yield Document(number, row, tokens[start:end].astype(np.int64))
                start = end


def stamp(path: str | Path) -> list[int]:
    status = os.stat(path)
    return [status.st_size, status.st_mtime_ns]


def token_inputs(paths: Sequence[Any], reading: Reading, exclude: Path | None) -> TokenInputs | None:
    """None if the files are a corpus of records."""
    found, skipped = find_files(paths, exclude)
    if reading.format:
        return None
    if all(each.path.suffix == ".arrow" for each in found):
        files = [arrow_tokens(each.path, reading) for each in found] if reading.field in (None, "input_ids") else [None]
        return TokenInputs(list(filter(None, files)), skipped, reading) if all(files) else None
    for path in (each.path for each in found if each.path.name.endswith(_COMPANIONS)):
        if not path.with_suffix("").is_file():
            raise InputError(f"{path} has no {path.stem} beside it. Copy that shard too, or remove what is left of it.")
    candidates = [each for each in found if _may_hold_tokens(each, reading)]
    others = [each for each in found if each not in candidates and not _is_companion(each.path)]
    is_sure = reading.token_bytes or any(each.named or token_formats.describes_itself(each.path) for each in candidates)
    if not candidates or not (
        is_sure or all(b"\0" in head(each.path) or each.path.suffix == ".pkl" for each in others)
    ):
        return None
    if named := [each.path for each in others if each.named]:
        raise InputError(f"{candidates[0].path} holds token ids, and {named[0]} does not. Audit the two kinds apart.")
    paths = list(dict.fromkeys(token_formats.index_of(each.path) or each.path for each in candidates))
    skipped |= {str(each.path): "not token files" for each in others}
    return TokenInputs([token_formats.open_token_file(path, reading) for path in paths], skipped, reading)


def _may_hold_tokens(found: Found, reading: Reading) -> bool:
    if _is_companion(found.path):
        return False
    return found.path.suffix in _SUFFIXES or bool(found.named and reading.token_bytes)


def _is_companion(path: Path) -> bool:
    is_dolmas = path.name.endswith(".csv.gz") and path.with_name(path.name.removesuffix(".csv.gz") + ".npy").exists()
    return is_dolmas or path.name.endswith(_COMPANIONS)
