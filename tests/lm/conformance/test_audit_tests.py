"""What every audit test must do. A new one joins by being in the registry."""

import json
import pickle
import shutil

import chats
import planted
import pytest
from sharded import alike

import byheart
from byheart.lm.audit_tests.registry import TESTS
from byheart.runs import executors

pytestmark = pytest.mark.parametrize("name", TESTS)


@pytest.fixture(scope="module")
def audit(fine_tune):
    def run(out, **settings):
        controls = {"base": "auto", "heldout": fine_tune / "heldout.jsonl", "temperature": 1.0, "prompt_lengths": [4]}
        return byheart.audit(
            fine_tune / "adapter", fine_tune / "train.jsonl", out=out, **planted.WINDOW | controls | settings
        )

    return run


@pytest.fixture(scope="module")
def whole(audit, tmp_path_factory):
    return audit(tmp_path_factory.mktemp("whole"))


@pytest.fixture
def computed(monkeypatch):
    """The jobs of which a shard gets computed, the search for secrets aside."""
    jobs, compute = [], executors.compute_part

    def noting(job, *rest):
        if not job.name.startswith("preparing-"):
            jobs.append(job)
        compute(job, *rest)

    monkeypatch.setattr(executors, "compute_part", noting)
    return jobs


def assert_same_result(run, whole, name):
    assert alike(run.summary[name], whole.summary[name]) and run.summary["tests"][name] == whole.summary["tests"][name]
    for table in whole.summary["tests"][name]["tables"]:
        assert alike(run.table(table).to_pydict(), whole.table(table).to_pydict()), table


def test_it_runs_on_a_fine_tune_and_keeps_its_tables_to_itself(name, whole):
    record = whole.summary["tests"][name]
    assert record["skip_reason"] is None and record["version"] >= 1 and record["definition"].endswith(".")
    assert record["tables"] and all(whole.summary["tables"].count(table) == 1 for table in record["tables"])
    assert all(len(whole.table(table)) for table in record["tables"] if not table.startswith("heldout_"))


def test_its_summary_holds_no_corpus_text_and_a_rate_adds_up(name, whole):
    result, stored = whole.summary[name], json.dumps([whole.summary[name], whole.summary["tests"][name]])
    assert not any(message["content"] in stored for record in chats.RECORDS[:7] for message in record["messages"])
    if result.get("tested"):
        assert result["rate"] == pytest.approx(result["extracted"] / result["tested"])
        assert result["low"] <= result["rate"] <= result["high"]
        assert f"{result['extracted']} of {result['tested']}" in (whole.path / "report.html").read_text()


def test_array_tasks_leave_it_nothing_to_compute_and_alone_it_gives_the_same(name, audit, whole, computed, tmp_path):
    for task in ("0/2", "1/2"):
        audit(tmp_path, tests=[name], shard=task)
    assert computed and all(pickle.loads(pickle.dumps(job)).name == job.name for job in computed)
    computed.clear()
    alone = audit(tmp_path, tests=[name])
    assert computed == [] and [each for each, test in alone.summary["tests"].items() if not test["skip_reason"]] == [
        name
    ]
    assert_same_result(alone, whole, name)

    findings = alone.table("findings").to_pylist()
    assert {row["test"] for row in findings} <= {name} and sum(alone.summary["findings"].values()) == len(findings)
    listed = byheart.export(alone)["document"].to_pylist()
    assert all(row["document"] in listed for row in findings if row["severity"] != "low")
    for row in findings[:3]:
        (again,) = byheart.replay(alone, finding=row["finding"])
        assert again["extracted"] and again["expected"].strip()[:8] in row["prompt"][-8:] + row["text"]


def test_a_repeat_keeps_it_until_its_version_rises(name, audit, whole, monkeypatch, caplog, tmp_path):
    shutil.copytree(whole.path, tmp_path / "run", ignore=shutil.ignore_patterns("parts"))
    with monkeypatch.context() as patch:
        patch.setattr(TESTS[name], "results", lambda _: pytest.fail("done again"))
        assert_same_result(audit(tmp_path / "run"), whole, name)
    monkeypatch.setattr(TESTS[name], "version", TESTS[name].version + 1)
    with caplog.at_level("INFO", "byheart"):
        again = audit(tmp_path / "run")
    assert caplog.text.count("is done again") == 1 and f"test of {name} is done again: its version rose" in caplog.text
    assert again.summary["tests"][name]["version"] == TESTS[name].version and alike(
        again.summary[name], whole.summary[name]
    )
    assert alike(again.table("findings").to_pydict(), whole.table("findings").to_pydict())
