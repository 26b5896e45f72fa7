"""Offline HTML from a run's saved tables: a report to forward, and the evidence with its text and images."""

from pathlib import Path
from typing import Any

import jinja2
from markupsafe import Markup

from byheart import progress
from byheart.files import publishing
from byheart.report.document import Document
from byheart.report.formatting import assignments, count
from byheart.report.registry import build
from byheart.runs.escapes import inert
from byheart.runs.folder import delete_page, locked, redact, shown_settings
from byheart.runs.run import EVIDENCE, REPORT, Run, is_redacted

_LOCK_WAIT_SECONDS = 30


def write_report(run: Run, *, redacting: bool = False) -> Path:
    """Write report.html, and evidence.html if the command lists findings or images and the run is not redacted."""
    with progress.step("Writing the report"), locked(run.path, _LOCK_WAIT_SECONDS):
        if redacting or is_redacted(run):
            redact(run.path)
        document = build(run)
        report = _render(run, "report.html", document)
        galleries = [section for section in document.sections if section.galleries]
        if is_redacted(run) or (document.findings is None and not galleries):
            delete_page(run.path / EVIDENCE)
        else:
            with publishing(run.path / EVIDENCE) as file:
                file.write(_render(run, "evidence.html", document, galleries=galleries))
        with publishing(run.path / REPORT, private=False) as file:
            file.write(report)
    return run.path / REPORT


def _render(run: Run, template: str, document: Document, **parts: Any) -> bytes:
    pages = jinja2.Environment(
        loader=jinja2.PackageLoader("byheart.report", "pages"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        finalize=_inert,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    pages.filters.update(counted=count, assignments=assignments, ending=_ending)
    manifest = run.manifest | {"settings": shown_settings(run.manifest["settings"])}
    page = pages.get_template(template).render(parts, document=document, manifest=manifest, redacted=is_redacted(run))
    return page.encode()


def _inert(value: Any) -> Any:
    return inert(value) if isinstance(value, str) and not isinstance(value, Markup) else value


def _ending(text: str, characters: int) -> str:
    return text if len(text) <= characters else "\N{HORIZONTAL ELLIPSIS}" + text[-characters:]
