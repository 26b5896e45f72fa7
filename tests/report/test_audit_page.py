"""An audit's pages in the browser."""

import planted
import tiny

import byheart


def test_the_page_opens_with_the_outcome_then_findings_then_coverage_then_charts(planted_run, open_report):
    page = open_report(planted_run)
    assert page.inner_text("h1") == (
        "Reproduces training text: the model gave out 4 passages verbatim. "
        "It reproduces 76.6% of the 384 scanned tokens."
    )
    text = page.inner_text("main")
    for words in ["11 of 14 documents", "2 null or empty", "1 shorter than", "only the corpus given"]:
        assert text.index("95% CI") < text.index("train.jsonl, line 8") < text.index(words) < text.index("by category")
    assert [chart.bounding_box()["height"] > 100 for chart in page.locator("figure svg").all()] == [True] * 3


def test_evidence_is_merged_grouped_and_rare_first(planted_run, open_report):
    page = open_report(planted_run, "evidence.html")
    assert page.locator(".finding mark").all_text_contents() == [
        planted.RARE[1:-1], "arkup follows: <img src=x>\\x1b[31m", planted.TEMPLATED[1:], planted.DUPLICATED[1:],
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
