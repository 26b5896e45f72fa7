"""One shard's part file: computed, published by rename, and trusted only if it reads back whole."""

import hashlib
import json
import logging
import re
from collections.abc import Collection, Iterable
from pathlib import Path
from typing import Any

from byheart.errors import InputError, RunMismatchError
from byheart.files import private_folder
from byheart.progress import Advance
from byheart.runs.run import PARTS, read_manifest
from byheart.runs.shards import Job
from byheart.runs.tables import publish_table, read_pieces

_log = logging.getLogger(__name__)

_DIGEST = re.compile(r"-[0-9a-f]{12}$")


def job_name(kind: str, *inputs: Any) -> str:
    """The folder of a job's parts. It says what they depend on, so parts that tested other items are never found."""
    return f"{kind}-{hashlib.sha256(json.dumps(inputs, sort_keys=True).encode()).hexdigest()[:12]}"


def stale_jobs(folder: Path, names: Collection[str]) -> list[Path]:
    """The folders that jobs like these left for other inputs, and those that no digest vouches for."""
    kinds, stale = {_DIGEST.sub("", name) for name in names}, []
    for each in (folder / PARTS).glob("*"):
        if each.name not in (*names, "array", "drafts") and (_DIGEST.sub("", each.name) in (*kinds, each.name)):
            stale.append(each)
    return stale


def work_of(folder: Path) -> str:
    manifest = read_manifest(folder) or {}
    return json.dumps([manifest.get(name) for name in ("command", "settings", "fingerprints")], sort_keys=True)


def part_path(job: Job, folder: Path, shard: int) -> Path:
    return folder / PARTS / job.name / f"{shard:06d}.parquet"


def missing_parts(job: Job, folder: Path, shards: Iterable[int]) -> list[int]:
    """Those of the `shards` whose part is missing or damaged."""
    private_folder(private_folder(folder / PARTS) / job.name)
    return [shard for shard in shards if not is_valid(part_path(job, folder, shard), len(job.shards[shard]))]


def compute_part(job: Job, shard: int, folder: Path, work: str, advance: Advance) -> None:
    """A worker can outlive its driver, so it makes sure that the folder still holds the `work` that it was given."""
    table = job(shard, advance)
    if work_of(folder) != work:
        raise RunMismatchError(
            f"{folder} was taken for other settings or inputs meanwhile. Give every task the same command."
        )
    publish_table(part_path(job, folder, shard), table.schema, [table], locked=False)


def is_valid(part: Path, rows: int) -> bool:
    if not part.exists():
        return False
    try:
        if sum(len(piece) for piece in read_pieces(part)) == rows:
            return True
    except InputError:
        pass
    _log.warning("%s is damaged and will be computed again.", part)
    return False
