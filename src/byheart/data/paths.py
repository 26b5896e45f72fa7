"""From the files, folders and globs that a user names to a list of files in reading order."""

import glob
import json
import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from byheart.errors import InputError


class Found(NamedTuple):
    path: Path
    named: bool  # asked for by its own name, so it must be read or refused, never passed over


def find_files(
    patterns: Iterable[str | os.PathLike[str]], exclude: Path | None = None
) -> tuple[list[Found], dict[str, str]]:
    """The files to read, and the reason for each one left out. Nothing under `exclude` is either."""
    files: dict[Path, Found] = {}
    skipped: dict[str, str] = {}
    excluded = exclude.resolve() if exclude else None
    for pattern in patterns:
        found = list(_expand(os.path.expanduser(pattern), excluded, skipped))
        if not found:
            raise InputError(f"There are no files to read in {pattern}. Check the path or the pattern.")
        for each in found:
            # Reading a file twice would double its duplicate counts.
            first = files.setdefault(each.path.resolve(), each).path
            if first.name != each.path.name:
                skipped[str(each.path)] = "the same file under another name"
    for each in files.values():
        skipped.pop(str(each.path), None)
    return list(files.values()), skipped


def _expand(pattern: str, excluded: Path | None, skipped: dict[str, str]) -> Iterator[Found]:
    if os.path.isfile(pattern):
        yield Found(Path(pattern), named=True)
    elif os.path.isfile(pattern + ".idx"):  # Megatron names its files by their prefix
        yield Found(Path(pattern + ".idx"), named=True)
    elif os.path.isdir(pattern):
        yield from _walk(Path(pattern), excluded, skipped, frozenset())
    elif os.path.exists(pattern):
        raise InputError(f"{pattern} is a pipe or a device, which cannot be read twice. Save it to a file.")
    elif any(character in pattern for character in "*?["):
        for match in sorted(map(Path, glob.glob(pattern, recursive=True))):
            yield from _walk(match, excluded, skipped, frozenset())
    else:
        raise InputError(f"{pattern} does not exist. Give the path of a file or folder, or a glob in quotes.")


def _walk(path: Path, excluded: Path | None, skipped: dict[str, str], above: frozenset[Path]) -> Iterator[Found]:
    real = Path(os.path.realpath(path))
    if real in above or (excluded and real.is_relative_to(excluded)):
        return
    if os.path.isfile(path):
        yield Found(path, named=False)
    elif not os.path.isdir(path):
        skipped[str(path)] = "a broken link or not a regular file"
    elif _is_run(path):
        skipped[str(path)] = "a byheart run"
    elif (path / "state.json").exists() and (path / "dataset_info.json").exists():
        yield from (Found(path / name, named=True) for name in _dataset_files(path))
    elif (path / "dataset_dict.json").exists() and len(
        splits := sorted(each.parent.name for each in path.glob("*/state.json"))
    ) > 1:
        raise InputError(f"{path} has the splits {', '.join(splits)}. Give the folder of the one that was trained on.")
    else:
        try:
            children = sorted(path.iterdir())
        except OSError as error:
            raise InputError(f"Cannot list {path}: {error.strerror}. Check its permissions.") from error
        for child in children:
            if child.name == "dataset_dict.json":
                continue
            if child.name.startswith("."):
                skipped[str(child)] = "hidden"
            else:
                yield from _walk(child, excluded, skipped, above | {real})


def _dataset_files(folder: Path) -> list[str]:
    """The shards of a dataset that save_to_disk wrote, in order."""
    try:
        names = [each["filename"] for each in json.loads((folder / "state.json").read_bytes())["_data_files"]]
        missing = [name for name in names if not (folder / name).is_file()]
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise InputError(
            f"{folder / 'state.json'} does not list the dataset's files. Save the dataset again."
        ) from error
    if missing:
        raise InputError(f"{folder / missing[0]} is missing from its dataset. Copy the folder again.")
    return names


def _is_run(folder: Path) -> bool:
    try:
        with (folder / "manifest.json").open("rb") as file:
            return b'"byheart-run"' in file.read(64)
    except OSError:
        return False


def printable(path: str | os.PathLike[str]) -> str:
    """A file name as valid text, whatever its bytes."""
    return os.fsencode(path).decode("utf-8", "backslashreplace")


def anchored(name: str | None) -> str | None:
    """A model's folder as it is found from anywhere. A hub name stays as it is."""
    return os.path.abspath(name) if name and os.path.isdir(name) else name or None
