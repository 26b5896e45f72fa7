"""Long work as numbered shards. A shard's part file, published by rename, is the only sign that it is done."""

import logging
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

import pyarrow as pa

from byheart import progress
from byheart.errors import InputError
from byheart.runs.folder import PARTS
from byheart.runs.tables import publish_table, read_pieces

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
    """Compute the shards that have no sound part yet, and return all the parts in order."""
    parts = [folder / PARTS / job.name / f"{shard:06d}.parquet" for shard in range(len(job.shards))]
    (folder / PARTS / job.name).mkdir(parents=True, exist_ok=True)
    missing = [shard for shard, part in enumerate(parts) if not _is_sound(part, len(job.shards[shard]))]
    done = job.shards.items - sum(len(job.shards[shard]) for shard in missing)
    if done and missing:
        _log.info("Resuming: %d of %d shards are done.", len(parts) - len(missing), len(parts))
    with progress.step(title, job.shards.items, done) as advance:
        for shard in missing:
            table = job(shard, advance)
            publish_table(parts[shard], table.schema, [table])
    return parts


def _is_sound(part: Path, rows: int) -> bool:
    if not part.exists():
        return False
    try:
        if sum(len(piece) for piece in read_pieces(part)) == rows:
            return True
    except InputError:
        pass
    _log.warning("%s is damaged and will be computed again.", part)
    return False
