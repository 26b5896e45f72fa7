"""Long work as numbered shards. A shard's part file, published by rename, is the only sign that it is done."""

import logging
import os
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

import filelock
import pyarrow as pa

from byheart import progress
from byheart.errors import WorkerLostError
from byheart.files import UNFINISHED, private_folder
from byheart.runs import engines
from byheart.runs.folder import PARTS
from byheart.runs.parts import compute_part, is_sound, work_of

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Shards:
    """The numbers 0 to `items` - 1, cut into ranges of `size`."""

    items: int
    size: int

    def __len__(self) -> int:
        return -(-self.items // self.size)

    def __getitem__(self, shard: int) -> range:
        start = range(0, self.items, self.size)[shard]
        return range(start, min(start + self.size, self.items))


class Job(Protocol):
    """A picklable description of work that turns a shard into a table with one row an item.

    Its shards depend on the input and the settings, never on the device or the number of workers.
    """

    @property
    def name(self) -> str: ...

    @property
    def shards(self) -> Shards: ...

    def __call__(self, shard: int, advance: progress.Advance) -> pa.Table: ...


@dataclass
class Described:
    """A job that pickles as its fields, without what it has loaded since."""

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), tuple(getattr(self, name) for name in self.__dataclass_fields__)


def run_job(job: Job, folder: Path, title: str) -> list[Path]:
    """Compute the shards that have no sound part yet, and return all the parts in order.

    A task of an array does its own shards first, and then whichever the others have not.
    """
    parts, missing = _parts(job, folder, range(len(job.shards)))
    done = job.shards.items - sum(len(job.shards[shard]) for shard in missing)
    if done and missing:
        _log.info("Resuming: %d of %d shards are done.", len(parts) - len(missing), len(parts))
    engine, work = engines.current(), work_of(folder)
    with progress.step(title, job.shards.items, done) as advance:
        if isinstance(engine, engines.Slice):
            for shard in sorted(missing, key=lambda each: not engine.owns(each)):
                with filelock.FileLock(parts[shard].with_suffix(".lock" + UNFINISHED)):
                    if not is_sound(parts[shard], len(job.shards[shard])):
                        compute_part(job, shard, parts[shard], folder, work, advance)
            return list(parts.values())
        if engine is None:
            for shard in missing:
                compute_part(job, shard, parts[shard], folder, work, advance)
        elif missing:
            engine.compute(job, {shard: parts[shard] for shard in missing}, folder, work, advance)
            os.listdir(folder / PARTS / job.name)  # makes a network disk look again
            if lost := _parts(job, folder, missing)[1]:
                raise WorkerLostError(
                    f"A worker wrote {parts[lost[0]]}, and it is not whole here. Check that the disk is shared."
                )
    for draft in (folder / PARTS / job.name).glob(f"*{UNFINISHED}"):  # of writers that were killed
        draft.unlink(missing_ok=True)
    return list(parts.values())


def run_share(job: Job, folder: Path, title: str) -> None:
    """Compute only the shards that belong to this task of an array."""
    parts, missing = _parts(job, folder, filter(engines.current().owns, range(len(job.shards))))
    work = work_of(folder)
    with progress.step(title, sum(len(job.shards[shard]) for shard in missing)) as advance:
        for shard in missing:
            compute_part(job, shard, parts[shard], folder, work, advance)


def _parts(job: Job, folder: Path, shards: Iterable[int]) -> tuple[dict[int, Path], list[int]]:
    """The parts of some shards, and the shards whose part is missing or damaged."""
    private_folder(private_folder(folder / PARTS) / job.name)
    parts = {shard: folder / PARTS / job.name / f"{shard:06d}.parquet" for shard in shards}
    return parts, [shard for shard, part in parts.items() if not is_sound(part, len(job.shards[shard]))]
