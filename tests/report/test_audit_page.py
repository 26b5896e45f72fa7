import shutil

import numpy as np
import planted
import pyarrow as pa
import pytest
import tiny

import byheart
from byheart.lm.audit_tests import window_jobs
from byheart.lm.audit_tests.passages import PASSAGES
from byheart.lm.backends.window_scorer import WindowScorer
from byheart.models.language_model import Matches
from byheart.report.formatting import percent
from byheart.report.page import write_report
from byheart.runs.tables import publish_table


def test_the_page_opens_with_the_outcome_then_findings_then_coverage_then_charts(planted_run, open_report):
    page = open_report(planted_run)
    assert (
        page.inner_text("h1") == "Reproduces training text: the model gave out 10 of 12 tested windows word for word."
    )
    text = page.inner_text("main")
    for words in ["11 of 14 documents", "2 null or empty", "1 shorter than", "only the corpus given"]:
        assert (
            text.index("95% interval") < text.index("train.jsonl, line 8") < text.index(words) < text.index("Patterns")
        )
    assert [chart.bounding_box()["height"] > 100 for chart in page.locator("figure svg").all()] == [True] * 3


def test_evidence_is_merged_grouped_and_rare_first(planted_run, open_report):
    page = open_report(planted_run, "evidence.html")
    assert page.locator(".finding mark").all_text_contents() == [
        planted.RARE[16:], "<img src=x>\\x1b[31m", planted.TEMPLATED[16:], planted.DUPLICATED[16:],
    ]  # fmt: skip
    assert "train.jsonl, line 8" in page.locator(".finding").first.inner_text()
    assert "Reproduced in 6 places" in page.locator(".finding").last.inner_text()


def test_markup_in_texts_and_file_names_stays_text(trained, open_report, tmp_path):
    source = tiny.write_lines(tmp_path / "<img src=y onerror=alert(1)>.jsonl", [{"<b>": planted.HOSTILE}])
    run = byheart.audit(trained, source, out=tmp_path / "run", **planted.WINDOW)
    for name in ("report.html", "evidence.html"):
        page = open_report(run, name)
        assert page.locator("img, script").count() == 0 and source.name in page.inner_text(".finding")


def test_the_page_fits_a_phone(planted_run, open_report):
    page = open_report(planted_run)
    page.set_viewport_size({"width": 375, "height": 700})
    assert page.evaluate("document.documentElement.scrollWidth") <= 375


def test_zero_hits_come_with_their_upper_bound(trained, open_report, tmp_path):
    run = byheart.audit(trained, planted.UNSEEN, out=tmp_path, **planted.WINDOW)
    text = open_report(run).inner_text("main")
    assert "none of the 2 tested windows" in text and "as high as 84.2%" in text and "safe" not in text.lower()


def test_a_million_windows_give_a_small_page(monkeypatch, tmp_path):
    def one_in_twenty(self, windows, advance):
        hits = windows[:, 0] % 20 == 0
        return Matches(np.where(hits, 2, 0).astype(np.int32), np.where(hits, 1, -1).astype(np.float32))

    monkeypatch.setattr(WindowScorer, "__call__", one_in_twenty)
    monkeypatch.setattr(window_jobs, "window_templates", lambda *_: None)
    documents = [{"input_ids": row} for row in np.random.default_rng(0).integers(258, size=(1100, 2002))]
    run = byheart.audit(tiny.model(), documents, out=tmp_path, prompt_tokens=2, continuation_tokens=2)
    assert run.summary["windows"]["tested"] == len(run.table("spans")) == 1_100_000
    assert run.summary["windows"]["extracted"] > 50_000
    assert (tmp_path / "report.html").stat().st_size < 5_000_000


def test_the_worst_passages_cannot_make_the_page_large(planted_run, tmp_path):
    run = byheart.Run.open(shutil.copytree(planted_run.path, tmp_path / "run"))
    worst = run.table("passages").to_pylist()[0] | dict.fromkeys(["source", "prompt", "text"], "\u202e" * 3000)
    rows = [worst | {"group": n // 6, "category": list(run.summary["categories"])[n // 6 % 3]} for n in range(2400)]
    publish_table(run.path / "passages.parquet", PASSAGES, [pa.Table.from_pylist(rows, PASSAGES)])
    assert write_report(run).stat().st_size < 5_000_000
    assert 1_000_000 < (run.path / "evidence.html").stat().st_size < 5_000_000


@pytest.mark.parametrize(
    ("share", "shown"),
    [(0, "0%"), (1, "100%"), (0.5, "50.0%"), (0.0057, "0.57%"), (1e-7, "0.000010%"), (0.99999, "99.9990%")],
)
def test_a_share_is_never_rounded_to_nothing_or_everything(share, shown):
    assert percent(share) == shown
