"""Offline HTML from a run's saved tables: a report to forward, and the evidence with its text and images."""

from pathlib import Path
from typing import Any

import jinja2
from markupsafe import Markup

from byheart import progress
from byheart.files import publishing
from byheart.report import formatting
from byheart.report.lm import explanation, rates
from byheart.report.lm.charts import COLOURS, audit_charts
from byheart.report.lm.evidence import gather, leaks
from byheart.report.lm.rates import interval
from byheart.report.lm.sentences import answer
from byheart.report.registry import story
from byheart.runs.escapes import inert
from byheart.runs.folder import delete_page, locked, redact, shown_settings
from byheart.runs.run import EVIDENCE, REPORT, Run, is_redacted

# With the cuts in the templates, these keep a page to a few megabytes. The tables have every finding.
_FINDINGS_A_CATEGORY, _SECRETS = 100, 1000
_LOCK_WAIT_SECONDS = 30


def write_report(run: Run, *, redacting: bool = False) -> Path:
    """Write report.html, and evidence.html if there is text or an image to show and the run is not redacted."""
    with progress.step("Writing the report"), locked(run.path, _LOCK_WAIT_SECONDS):
        if redacting or is_redacted(run):
            redact(run.path)
        report, evidence = _audit_pages(run) if run.manifest["command"] == "audit" else _story_pages(run)
        if evidence is None:
            delete_page(run.path / EVIDENCE)
        else:
            with publishing(run.path / EVIDENCE) as file:
                file.write(evidence.encode())
        with publishing(run.path / REPORT, private=False) as file:
            file.write(report.encode())
    return run.path / REPORT


def _audit_pages(run: Run) -> tuple[str, str | None]:
    settings, redacted = run.manifest["settings"], is_redacted(run)
    parts = {
        "answer": answer(run),
        "charts": audit_charts(run.summary) if run.summary["windows"]["tested"] else None,
        "more": rates.sections(run.summary, settings),
        "evidence": gather(run, _FINDINGS_A_CATEGORY),
        "leaks": list(filter(None, [leaks(run, "secrets", _SECRETS), leaks(run, "answers", _FINDINGS_A_CATEGORY)])),
        "explanation": explanation.tell(run) if "explain" in run.summary else None,
        "summary": run.summary,
        "colours": COLOURS,
    }
    return _render(run, "audit.html", parts), None if redacted else _render(run, "audit_evidence.html", parts)


def _story_pages(run: Run) -> tuple[str, str | None]:
    parts = {"story": story(run)}
    has_images = any(section.galleries for section in parts["story"].sections) and not is_redacted(run)
    return _render(run, "story.html", parts), _render(run, "story_evidence.html", parts) if has_images else None


def _render(run: Run, template: str, parts: dict[str, Any]) -> str:
    manifest = run.manifest | {"settings": shown_settings(run.manifest["settings"])}
    return _pages().get_template(template).render(parts, manifest=manifest, redacted=is_redacted(run))


def _pages() -> jinja2.Environment:
    pages = jinja2.Environment(
        loader=jinja2.PackageLoader("byheart.report", "pages"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        finalize=_inert,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    pages.filters.update(percent=formatting.percent, counted=formatting.count, interval=interval, number="{:,}".format)
    pages.filters.update(ending=_ending, opening=_opening)
    return pages


def _inert(value: Any) -> Any:
    return inert(value) if isinstance(value, str) and not isinstance(value, Markup) else value


def _opening(text: str, characters: int) -> str:
    return text if len(text) <= characters else text[:characters] + "\N{HORIZONTAL ELLIPSIS}"


def _ending(text: str, characters: int) -> str:
    return text if len(text) <= characters else "\N{HORIZONTAL ELLIPSIS}" + text[-characters:]
