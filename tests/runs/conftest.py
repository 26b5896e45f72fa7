import pytest
import tiny
from sharded import SMALL

import byheart
from byheart.lm.audit_tests.common.window_jobs import ExtractionJob


@pytest.fixture(scope="session")
def job(tmp_path_factory):
    """A model folder, a corpus of three shards, and the unbroken run."""
    folder, net = tmp_path_factory.mktemp("job"), tiny.model()
    net.save_pretrained(folder / "model")
    corpus = tiny.write_lines(folder / "ids.jsonl", tiny.records(tiny.windows(net, 2500, 4, 4)))
    return folder / "model", corpus, byheart.audit(folder / "model", corpus, out=folder / "run", **SMALL)


@pytest.fixture
def computed(monkeypatch):
    """The numbers of the extraction shards that get computed."""
    shards, call = [], ExtractionJob.__call__
    monkeypatch.setattr(
        ExtractionJob, "__call__", lambda self, shard, advance: (shards.append(shard), call(self, shard, advance))[1]
    )
    return shards
