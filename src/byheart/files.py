"""Atomic writes of files that only their owner can read. A crash leaves the old file or the new one."""

import json
import os
import secrets
import shutil
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO

from byheart.errors import InputError

UNFINISHED = ".unfinished"
PRIVATE_FOLDER = 0o700

_MAX_OPENS, _SPARE_FILES = 8, 64  # times that one corpus is open in a process; files for everything else


def private_folder(path: Path) -> Path:
    """Create `path` with mode 0700 if it is not there. Missing parents follow the umask."""
    path.mkdir(PRIVATE_FOLDER, parents=True, exist_ok=True)
    return path


def private_opener(path: str, flags: int) -> int:
    """The `opener` with which `open` creates a file with mode 0600."""
    return os.open(path, flags, 0o600)


@contextmanager
def publishing(path: Path, *, locked: bool = True, private: bool = True) -> Iterator[BinaryIO]:
    """A temporary file that is synced and renamed to `path` when the block ends. Its mode is 0600 if `private`.

    Where the caller has `locked` the folder, the temporary name is fixed, so a later attempt replaces the file
    that a killed one left. Otherwise each writer gets a unique name.
    """
    temporary = path.with_name(path.name + ("" if locked else f".{secrets.token_hex(4)}") + UNFINISHED)
    temporary.unlink(missing_ok=True)  # it would keep its mode
    try:
        with open(temporary, "wb", opener=private_opener if private else None) as file:
            if not private and path.exists():  # keep the permissions that its owner set
                shutil.copymode(path, temporary)
            yield file
            file.flush()
            os.fsync(file.fileno())
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)


def publish_json(path: Path, value: Any) -> None:
    with publishing(path) as file:
        file.write(json.dumps(value, indent=2, allow_nan=False).encode() + b"\n")


def share_files(paths: Iterable[Path], folder: Path) -> None:
    """Put files that will not change into `folder` too: as hard links where possible, else as copies."""
    private_folder(folder)
    for path in paths:
        (folder / path.name).unlink(missing_ok=True)
        try:
            (folder / path.name).hardlink_to(path)
        except OSError:
            with path.open("rb") as source, publishing(folder / path.name) as file:
                shutil.copyfileobj(source, file)


def check_version(stored: dict[str, Any], newest: int, folder: Path) -> None:
    """Refuse an index or manifest of a format that this release does not know yet."""
    if stored["format_version"] > newest:
        raise InputError(f"{folder} was written by a newer byheart. Upgrade byheart to open it.")


def allow_open_files(count: int) -> None:
    """Raise the soft limit on open files, often 1,024 or 256, so that `count` files can stay memory-mapped."""
    if sys.platform == "win32":
        return
    import resource

    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if soft == resource.RLIM_INFINITY or count * _MAX_OPENS <= soft:
        return
    for wanted in (hard, count * _MAX_OPENS, count + _SPARE_FILES):  # macOS grants less than its hard limit
        with suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (max(wanted, soft), hard))
            if resource.getrlimit(resource.RLIMIT_NOFILE)[0] >= count + _SPARE_FILES:
                return
    raise InputError(
        f"The corpus has {count:,} token files, and this process may open only {soft:,}. Raise `ulimit -n`, or join "
        "the files into fewer."
    )
