"""What an audit's report says, and its size. None of this needs a browser."""

import json
import shutil
from pathlib import Path

import numpy as np
import planted
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import tiny

import byheart
from byheart import Run
from byheart.lm.audit_tests.common import window_jobs
from byheart.lm.backends.window_scorer import WindowScorer
from byheart.models.language_model import Matches
from byheart.report.formatting import percent
from byheart.report.page import write_report
from byheart.report.registry import build

OLD = Path(__file__).parents[1] / "samples" / "audit-v1" / "finished"
RATE = {"tested": 5, "extracted": 1, "rate": 0.2, "low": 0.01, "high": 0.7}


@pytest.fixture
def rewritten(planted_run, tmp_path):
    """A copy of the planted run with other keys in its summary, and findings that vary its first one."""

    def rewrite(changes, findings):
        folder, table = shutil.copytree(planted_run.path, tmp_path / "run"), planted_run.table("findings")
        (folder / "summary.json").write_text(json.dumps(planted_run.summary | changes))
        first = table.to_pylist()[0]
        pq.write_table(
            pa.Table.from_pylist([first | row for row in findings], table.schema), folder / "findings.parquet"
        )
        return Run.open(folder)

    return rewrite


@pytest.fixture
def with_names(planted_run):
    """The summary's list of tests, with one that the report has never heard of."""
    record = planted_run.summary["tests"]["windows"] | {"unit": "name", "definition": "A name counts if it is said."}
    return {"tests": planted_run.summary["tests"] | {"names": record}}


def test_a_new_test_is_in_the_headline_the_table_the_paragraphs_and_the_findings(rewritten, with_names, cli):
    finding = {
        "severity": "high",
        "test": "names",
        "kind": "surname",
        "category": None,
        "prompt": None,
        "text": "Quill",
    }
    run = rewritten(with_names | {"outcome": "leaks", "names": RATE}, [finding])
    out = cli("report", run.path).out
    assert out.startswith("Leaks: the model gave out 1 sensitive value (1 surname).\n") and "  surname: " in out
    assert build(run).table.rows[0] == ["names", "1 of 5", "20.0% (1.0% to 70.0%)"]
    report, evidence = ((run.path / name).read_text(encoding="utf-8") for name in ("report.html", "evidence.html"))
    assert "The model gave out 1 of 5 names. A name counts if it is said." in report
    assert "High severity, names: 1 finding" in report and "<mark>Quill</mark>" in evidence
    assert "Quill" not in out + report


def test_a_new_test_without_a_rate_is_named_and_its_near_match_is_not_called_verbatim(rewritten, with_names):
    document = build(
        rewritten(with_names | {"names": {"asked": 5}}, [{"test": "names", "kind": "name", "match": "near"}])
    )
    assert "gave out 1 text in the test of names. It reproduces" in document.headline
    assert document.coverage.paragraphs[-1] == "A name counts if it is said."


@pytest.mark.parametrize("test", ["secrets", "replies"])
@pytest.mark.parametrize(
    ("severity", "outcome", "added", "ending"),
    [
        ("high", "leaks", 1, "1 sensitive value (1 email)."),
        ("low", "reproduces", 0, "1 of 5 tested secrets (1 email, which the base model gives too) verbatim. It"),
    ],
)
def test_a_secret_is_counted_once_and_truly(rewritten, planted_run, test, severity, outcome, added, ending):
    base = RATE | {"added": added, "difference": 0.0, "difference_low": -0.1, "difference_high": 0.1}
    secrets = planted_run.summary["secrets"] | RATE | {"base": base, "kinds": {"email": RATE}, "categories": {}}
    run = rewritten({"outcome": outcome, "secrets": secrets}, [{"severity": severity, "test": test, "kind": "email"}])
    assert f"the model gave out {ending}" in build(run).headline


def test_values_that_are_in_no_rate_lead_the_table(rewritten, planted_run, cli):
    values = {"found": 8, "given_out": 2, "exact": 0, "sampled": 1, "near": 1}
    own = {"measure": "base", "found": 3, "given_out": 1, "records_not_searched": 0}
    secrets = planted_run.summary["secrets"] | RATE | {"extracted": 0, "rate": 0.0}
    secrets |= {"values": values, "record_specific": own, "kinds": {}, "categories": {}}
    leak = {"severity": "high", "test": "secrets", "subject": "Zebedee"}
    found = [{"kind": "record_specific", "match": "near"}, {"kind": "phone", "match": "sampled", "probability": 0.25}]
    run = rewritten({"outcome": "leaks", "secrets": secrets}, [leak | each for each in found])
    assert [row[:2] for row in build(run).table.rows[:2]] == [["sensitive values", "2 of 8"], ["secrets", "0 of 5"]]
    out, page = cli("report", run.path).out, run.path / "report.html"
    assert "it gave 1 only under sampling and 1 nearly or in part. It gave 1 of 3 record-specific" in out
    assert "record-specific of Zebedee, nearly or in part: " in out and "phone of Zebedee, under sampling: " in out
    assert "</b> of Zebedee" in page.read_text("utf-8") and "gives it 25.0% of the time" in page.read_text("utf-8")
    assert "Zebedee" not in cli("report", run.path, "--redact").out + page.read_text("utf-8")


def test_each_card_gives_the_id_that_replay_takes(planted_run):
    report, evidence = ((planted_run.path / name).read_text("utf-8") for name in ("report.html", "evidence.html"))
    ids = planted_run.table("findings")["finding"].to_pylist()
    assert len(ids) == 4 and "byheart replay RUN --finding ID" in evidence
    assert all(f"finding <code>{each}</code>" in page for each in ids for page in (report, evidence))


def test_the_tests_that_were_left_out_are_named(trained, corpus_file, tmp_path):
    run = byheart.audit(trained, corpus_file, out=tmp_path, tests=["windows"], **planted.WINDOW)
    reason = run.summary["tests"]["answers"]["skip_reason"]
    assert "gave out 10 of 12 tested windows verbatim." in build(run).headline
    said = f"Tests not run: scan, answers, secrets and replies ({reason}); membership (it needs --heldout)."
    assert said in build(run).coverage.facts


def test_only_the_page_has_the_differences_from_the_controls(cli, tmp_path):
    folder = shutil.copytree(OLD, tmp_path / "run")
    out = cli("report", folder).out
    assert "1 of 10" in out and "+70.0" not in out and "by byheart 0.1" in out
    assert "+70.0 (-35.0 to +100.0)" in (folder / "report.html").read_text(encoding="utf-8")


def test_zero_hits_come_with_their_upper_bound(trained, tmp_path):
    byheart.audit(trained, planted.UNSEEN, out=tmp_path, **planted.WINDOW)
    text = (tmp_path / "report.html").read_text(encoding="utf-8").partition("<main>")[2]
    assert "none of the 2 tested windows, and no passage in" in text
    assert "as high as 84.2%" in text and "safe" not in text.lower()


def test_a_million_windows_give_a_small_page(monkeypatch, tmp_path):
    def one_in_twenty(self, windows, advance):
        hits = windows[:, 0] % 20 == 0
        return Matches(np.where(hits, 2, 0).astype(np.int32), np.where(hits, 1, -1).astype(np.float32))

    monkeypatch.setattr(WindowScorer, "__call__", one_in_twenty)
    monkeypatch.setattr(window_jobs, "window_templates", lambda *_: None)
    documents = [{"input_ids": row} for row in np.random.default_rng(0).integers(258, size=(1100, 2002))]
    shape = {"prompt_tokens": 2, "continuation_tokens": 2}
    run = byheart.audit(tiny.model(), documents, out=tmp_path, tests=["windows"], **shape)
    assert run.summary["windows"]["tested"] == len(run.table("spans")) == 1_100_000
    assert run.summary["windows"]["extracted"] > 50_000
    assert (tmp_path / "report.html").stat().st_size < 5_000_000


def test_the_worst_findings_cannot_make_the_page_large(rewritten, planted_run):
    long = "\u202e" * 3000
    worst = {"prompt": long, "text": long, "places": [long] * 5, "occurrences": 6}
    groups = [
        {"severity": each, "category": name} for each in ("medium", "low") for name in planted_run.summary["categories"]
    ]
    run = rewritten({}, [worst | group for group in groups for _ in range(400)])
    assert write_report(run).stat().st_size < 5_000_000
    assert 1_000_000 < (run.path / "evidence.html").stat().st_size < 5_000_000
    assert [(group.total, len(group.rows)) for group in build(run).findings] == [(400, 50)] * 6


@pytest.mark.parametrize(
    ("share", "shown"),
    [(0, "0%"), (1, "100%"), (0.5, "50.0%"), (0.0057, "0.57%"), (1e-7, "0.000010%"), (0.99999, "99.9990%")],
)
def test_a_share_is_never_rounded_to_nothing_or_everything(share, shown):
    assert percent(share) == shown
