"""Folders written by released formats. Never write a sample again: add one for each new version."""

import json
import shutil
from pathlib import Path

import pytest

from byheart import Corpus, InputError, Run
from byheart.data.store import StoredCorpus

SAMPLES = Path(__file__).parents[1] / "samples"


def test_an_audit_of_version_1_opens_whole(cli, tmp_path):
    run = Run.open(shutil.copytree(SAMPLES / "audit-v1", tmp_path / "run"))
    assert {name: len(run.table(name)) for name in run.summary["tables"]} == {
        "spans": 12,
        "passages": 9,
        "documents": 14,
    }
    assert sum(run.table("spans")["extracted"].to_pylist()) == run.summary["windows"]["extracted"] == 10
    corpus = Corpus(StoredCorpus(run.path / "corpus"))
    assert corpus.count([corpus[0]]).tolist() == [6]
    assert "10 of 12 tested windows" in cli("report", run.path).out
    assert "Fen Road" in (run.path / "report.html").read_text(encoding="utf-8")


def test_a_later_version_is_refused(tmp_path):
    manifest = shutil.copytree(SAMPLES / "audit-v1", tmp_path / "run") / "manifest.json"
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"format_version": 99}))
    with pytest.raises(InputError, match="Upgrade byheart"):
        Run.open(manifest.parent)
