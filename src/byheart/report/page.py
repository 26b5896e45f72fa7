"""One offline HTML file from a run's saved tables."""

from pathlib import Path
from typing import Any

import jinja2
from markupsafe import Markup

from byheart import progress
from byheart.files import publishing
from byheart.report import words
from byheart.report.lm import explanation, tests
from byheart.report.lm.charts import COLOURS, audit_charts
from byheart.report.lm.evidence import gather, leaks
from byheart.report.lm.sentences import answer
from byheart.report.lm.tests import interval
from byheart.report.stories import story
from byheart.runs.folder import locked
from byheart.runs.run import Run

REPORT = "report.html"

# With the cuts in the template, these keep the page under 5 MB even if every character needs escaping.
_FINDINGS_A_CATEGORY = 100
_LOCK_WAIT_SECONDS = 30


def write_report(run: Run) -> Path:
    with progress.step("Writing the report"), locked(run.path, _LOCK_WAIT_SECONDS):
        page = _audit_page(run) if run.manifest["command"] == "audit" else _story_page(run)
        with publishing(run.path / REPORT) as file:
            file.write(page.encode())
    return run.path / REPORT


def _audit_page(run: Run) -> str:
    settings, redact = run.manifest["settings"], run.summary["redact"]
    parts = {
        "answer": answer(run, redact),
        "charts": audit_charts(run.summary) if run.summary["windows"]["tested"] else None,
        "more": tests.sections(run.summary, settings),
        "evidence": gather(run, _FINDINGS_A_CATEGORY),
        "leaks": list(filter(None, (leaks(run, test, _FINDINGS_A_CATEGORY) for test in ("secrets", "answers")))),
        "redact": redact,
    }
    # A pattern may spell out the very secret that it looks for.
    manifest = run.manifest | {"settings": settings | {"pattern": None}} if redact else run.manifest
    told = explanation.tell(run) if "explain" in run.summary else None
    page = _pages().get_template("audit.html")
    return page.render(summary=run.summary, manifest=manifest, colours=COLOURS, explanation=told, **parts)


def _story_page(run: Run) -> str:
    return _pages().get_template("story.html").render(story=story(run), manifest=run.manifest)


def _pages() -> jinja2.Environment:
    pages = jinja2.Environment(
        loader=jinja2.PackageLoader("byheart.report", "pages"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        finalize=_inert,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    pages.filters.update(percent=words.percent, counted=words.count, interval=interval, number="{:,}".format)
    pages.filters.update(ending=_ending, opening=_opening)
    return pages


def _inert(value: Any) -> Any:
    return words.inert(value) if isinstance(value, str) and not isinstance(value, Markup) else value


def _opening(text: str, characters: int) -> str:
    return text if len(text) <= characters else text[:characters] + "\N{HORIZONTAL ELLIPSIS}"


def _ending(text: str, characters: int) -> str:
    return text if len(text) <= characters else "\N{HORIZONTAL ELLIPSIS}" + text[-characters:]
