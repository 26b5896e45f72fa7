"""Getting a corpus into a run folder: indexed where it lies, tokenized here, or tokenized file by file by workers."""

import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pyarrow as pa

from byheart import progress
from byheart.data.assembling import index_in_place, join_stores
from byheart.data.inputs import Inputs
from byheart.data.store import StoredCorpus, is_finished, write_store
from byheart.data.token_inputs import TokenInputs
from byheart.data.training import Training
from byheart.runs import engines
from byheart.runs.folder import PARTS, locked, preparing
from byheart.runs.shards import Shards, run_job


@dataclass
class TokenizingJob:
    """A shard is one file. Its part only marks that file's store as made."""

    name: str
    inputs: Inputs
    tokenizer: Any
    folder: Path
    options: dict[str, Any]

    @property
    def shards(self) -> Shards:
        return Shards(len(self.inputs.sources), 1)

    def store(self, shard: int) -> Path:
        return self.folder / PARTS / self.name / f"file-{shard:06d}"

    def __call__(self, shard: int, advance: progress.Advance) -> pa.Table:
        with locked(self.store(shard), engines.FOREVER), progress.shown_by(progress.silence):
            write_store(self.store(shard), self.inputs.only(shard), self.tokenizer, **self.options)
        advance(1)
        return pa.table({"file": [shard]})


def stored(folder: Path, name: str, inputs: Inputs, tokenizer: Any, training: Training, **options: Any) -> StoredCorpus:
    """The store `name` in the run `folder`. The `options` are its key and the vocabulary."""
    target = folder / name
    job = TokenizingJob(preparing("tokens", options), inputs, tokenizer, folder, options | {"training": training})
    is_spread = engines.is_shared() and len(inputs.files) > 1 and not isinstance(inputs, TokenInputs)
    if is_spread and not is_finished(target, **options):
        run_job(job, folder, "Tokenizing files")
        for shard in range(len(job.shards)):
            if not is_finished(job.store(shard), **options):  # it was damaged since
                job(shard, progress.ignore)
    with engines.alone(folder):
        if isinstance(inputs, TokenInputs) and training.max_length is None:
            index_in_place(target, inputs, **options)
        elif is_spread and not is_finished(target, **options):
            join_stores(target, [job.store(shard) for shard in range(len(job.shards))], inputs, **options)
        else:
            write_store(target, inputs, tokenizer, training=training, **options)
        if not engines.is_slice():  # another task may still be reading them
            shutil.rmtree(folder / PARTS / job.name, ignore_errors=True)
        return StoredCorpus(target)
