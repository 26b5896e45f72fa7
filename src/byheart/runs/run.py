"""Reading a finished run."""

import json
import os
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import pyarrow as pa
import pyarrow.parquet as pq

from byheart.errors import InputError, first_line
from byheart.files import check_version
from byheart.runs import migrations

FORMAT = "byheart-run"
FORMAT_VERSION = 1
MANIFEST = "manifest.json"
SUMMARY = "summary.json"  # written last: a run that has one is finished
EXPLANATION = "explain.json"  # the same for the tables that explain adds to an audit
REDACTED = "redacted"  # while a run has this file, nothing that is made of it shows corpus text or images
REPORT = "report.html"  # for forwarding: it holds no corpus text and no image
EVIDENCE = "evidence.html"  # the page that does


class Run:
    """The results in an output folder, whose `path` also holds report.html and evidence.html."""

    def __init__(self, path: Path, manifest: dict[str, Any]) -> None:
        self.path = path
        self.manifest = manifest

    @classmethod
    def open(cls, path: str | os.PathLike[str]) -> Self:
        folder = Path(path).expanduser()
        manifest = read_manifest(folder)
        if manifest is None:
            raise InputError(f"{folder} is not a byheart run. Give the folder that was passed as --out.")
        if not (folder / SUMMARY).exists():
            raise InputError(f"The run in {folder} is not finished. Repeat its command to finish it.")
        return cls(folder, manifest)

    @cached_property
    def summary(self) -> dict[str, Any]:
        """The headline numbers, as in summary.json. Those of `explain` are under that name."""
        summary = _read_json(self.path / SUMMARY)
        if self.manifest["command"] == "audit":
            try:
                summary = migrations.audit_summary(summary) | {"redact": is_redacted(self)}
            except (KeyError, TypeError) as error:
                raise damaged(self.path / SUMMARY, error) from error
        if (self.path / EXPLANATION).exists():
            summary["explain"] = _read_json(self.path / EXPLANATION)
            summary["tables"] += summary["explain"].pop("tables")
        return summary

    def table(self, name: str) -> pa.Table:
        """One of the run's tables, such as "spans"."""
        path = table_path(self, name)
        try:
            return pq.read_table(path, page_checksum_verification=True)
        except (OSError, pa.ArrowException) as error:
            raise damaged(path, error) from error

    def __repr__(self) -> str:
        return f"Run.open({str(self.path)!r})"


def is_redacted(run: Run) -> bool:
    return (run.path / REDACTED).exists()


def open_audit(run: Run | str | os.PathLike[str]) -> Run:
    opened = Run.open(run.path if isinstance(run, Run) else run)
    if opened.manifest["command"] != "audit":
        raise InputError(f"{opened.path} is a run of byheart {opened.manifest['command']}. Give an audit's folder.")
    return opened


def _read_json(path: Path) -> dict[str, Any]:
    try:
        return json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise damaged(path, error) from error


def table_path(run: Run, name: str) -> Path:
    if name not in run.summary["tables"]:
        raise InputError(f"{run.path} has no table {name!r}. It has {', '.join(run.summary['tables'])}.")
    return run.path / f"{name}.parquet"


def read_manifest(folder: Path) -> dict[str, Any] | None:
    """The folder's manifest, or None if it has none that byheart wrote."""
    try:
        manifest = json.loads((folder / MANIFEST).read_bytes())
    except (OSError, ValueError):
        return None
    if not isinstance(manifest, dict) or manifest.get("format") != FORMAT:
        return None
    check_version(manifest, FORMAT_VERSION, folder)
    return manifest


def damaged(path: Path, error: Exception) -> InputError:
    return InputError(f"Cannot read {path} ({first_line(error)}). Repeat the run's command to write it again.")
