"""A finished and an unfinished audit that the first release wrote, beside the models and records that they are of."""

import shutil
from pathlib import Path

import chats
import pytest
from sharded import alike

import byheart
from byheart import Run

SAMPLE = Path(__file__).parents[1] / "samples" / "audit-v1"
SETTINGS = {"base": "auto", "heldout": "heldout.jsonl", "prompt_tokens": 8, "continuation_tokens": 8}


@pytest.fixture(autouse=True)
def sample(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(SAMPLE, tmp_path / "sample"))
    for manifest in Path().glob("*/manifest.json"):
        manifest.write_text(manifest.read_text().replace("/srv/sample", Path.cwd().as_posix()))


def audit(out):
    return byheart.audit("adapter", ["train.jsonl", "notes.csv"], out=out, **SETTINGS)


@pytest.mark.parametrize("name", ["finished", "unfinished"])
def test_repeating_the_command_gives_the_tables_of_a_fresh_run(name):
    repeated, fresh = audit(name), audit("fresh")
    assert repeated.summary["tables"] == fresh.summary["tables"] and repeated.summary["secrets"]["extracted"] == 3
    for table in fresh.summary["tables"]:
        assert alike(repeated.table(table).to_pydict(), fresh.table(table).to_pydict()), table


def test_the_finished_one_opens_whole_and_unchanged():
    before = {path: path.read_bytes() for path in Path("finished").rglob("*") if path.is_file()}
    run = Run.open("finished")
    sizes = {name: len(run.table(name)) for name in run.summary["tables"]}
    assert (len(sizes), sizes["spans"], sizes["answers"], sizes["secrets"]) == (10, 37, 10, 9)
    assert before == {path: path.read_bytes() for path in Path("finished").rglob("*") if path.is_file()}


def test_the_finished_one_works_with_every_command(cli):
    assert "3 of 4" in cli("report", "finished").out
    assert [row["line"] for row in byheart.export("finished").to_pylist()] == [1, 2, 3, 4, 5, 6, 7, 9, 10]
    assert any(each["extracted"] and chats.EMAIL in each["output"] for each in byheart.replay("finished", document=6))
    assert len(byheart.explain("finished", embedder=None).table("features")) == 37
    changes = byheart.compare(["finished", audit("fresh")], out="change").summary["changes"]
    kept = {row["test"]: (row["gained"], row["kept"], row["forgotten"]) for row in changes if row["category"] == "all"}
    assert kept == {"answers": (0, 8, 0), "windows": (0, 8, 0), "secrets": (0, 3, 0)}
