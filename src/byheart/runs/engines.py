"""Where shards run: in this process, on a Dask cluster, or as one task of a Slurm array. Results never depend on it."""

import re
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar
from pathlib import Path
from typing import Any, NamedTuple

from byheart.errors import InputError, RunMismatchError
from byheart.files import private_folder
from byheart.runs.folder import PARTS, Work, begin, locked, own_version
from byheart.runs.run import SUMMARY, read_manifest

FOREVER = -1


class Slice(NamedTuple):
    """The task that takes every `count`-th shard from `number` on."""

    number: int
    tasks: int

    def owns(self, shard: int) -> bool:
        return shard % self.tasks == self.number


_engine: ContextVar[Any] = ContextVar("engine", default=None)  # a Slice, a dask_cluster.Cluster, or None


def current() -> Any:
    return _engine.get()


def is_slice() -> bool:
    return isinstance(current(), Slice)


def is_shared() -> bool:
    return current() is not None


def parse_slice(shard: Any) -> Slice:
    found = re.fullmatch(r"(\d{1,9})/(\d{1,9})", "/".join(map(str, shard)) if isinstance(shard, tuple) else str(shard))
    if not found or not 0 <= int(found[1]) <= int(found[2]) > 0:
        raise InputError(f"--shard is {shard!r}. Give I/N, with I counting from 0 to N - 1 or from 1 to N.")
    return Slice(int(found[1]) % int(found[2]), int(found[2]))


@contextmanager
def engine(cluster: Any, shard: Any, gpus: int = 0) -> Iterator[None]:
    if cluster is not None and shard is not None:
        raise InputError("--cluster and --shard are two ways to share out the work. Pass one.")
    chosen: Any = nullcontext(None if shard is None else parse_slice(shard))
    if cluster is not None:
        from byheart.runs.dask_cluster import Cluster

        chosen = Cluster(cluster, gpus)
    with chosen as value:
        token = _engine.set(value)
        try:
            yield
        finally:
            _engine.reset(token)


def working(folder: Path) -> AbstractContextManager[None]:
    """A whole command has its folder to itself. The tasks of an array share it, and take turns at what is `alone`."""
    return nullcontext() if is_slice() else locked(folder)


def alone(folder: Path) -> AbstractContextManager[None]:
    return locked(folder, FOREVER) if is_slice() else nullcontext()


def join(folder: Path, work: Work) -> None:
    """`begin`, in a folder that is locked. Tasks let go of it while they work, so theirs takes no other work."""
    begin(folder, work)
    is_unmerged = (folder / PARTS / "array").exists() and not (folder / SUMMARY).exists()
    begun_by = (read_manifest(folder) or {})["versions"].get("byheart")
    if (is_slice() or is_unmerged) and begun_by != own_version():
        raise RunMismatchError(
            f"{folder} was begun by byheart {begun_by}, and this is {own_version()}, which may find other things. "
            "Run every task and the merge with one version, or choose another --out."
        )
    if is_slice():
        array = private_folder(private_folder(folder / PARTS) / "array")
        (array / "begun").touch(0o600)  # counts as a result
