"""From the examinations of a corpus and its held-out control to an audit's tables and summary."""

import shutil
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from byheart import progress
from byheart.files import publish_json
from byheart.lm.audit.doubts import doubts_of
from byheart.lm.audit.examination import Examination
from byheart.lm.audit.summary import describe_corpus, summarize
from byheart.lm.audit_tests import rates
from byheart.lm.audit_tests.passages import DOCUMENTS, PASSAGES, document_pieces, passage_pieces
from byheart.lm.audit_tests.targets import ANSWER
from byheart.models.logits import near_tie
from byheart.runs.findings import outcome_of
from byheart.runs.parts import stale_jobs
from byheart.runs.run import SUMMARY
from byheart.runs.tables import column_names, publish_table, read_pieces

TESTS = ("windows", "answers", "secrets")


def write_results(own: Examination, heldout: Examination | None, about: dict[str, Any]) -> None:
    out, settings, spans = own.folder, own.settings, own.publish_spans()
    tests, tables = _rates(own, spans, heldout)
    names = ["spans", "passages", "documents", *tables]
    for test, lengths in _by_prompt_length(own).items():
        tests[test]["by_prompt"] = lengths
    if heldout:
        theirs, their_tables = _rates(heldout, heldout.publish_spans(), own)
        for test in TESTS:
            tests[test]["heldout"] = rates.against_heldout(tests[test], theirs[test])
        names += [heldout.prefix + name for name in ("spans", *their_tables)]
        about["heldout"] |= {"corpus": describe_corpus(heldout.corpus), "documents": len(heldout.corpus.ends)}
    with progress.step("Writing the tables"):
        publish_table(
            out / "passages.parquet", PASSAGES, passage_pieces(read_pieces(spans), own.windows, own.tokenizer)
        )
        documents = (
            piece.append_column("first_copy", pa.array(own.copies.first(piece["document"].to_numpy())))
            for piece in document_pieces(own.corpus)
        )
        publish_table(out / "documents.parquet", DOCUMENTS.append(pa.field("first_copy", pa.int64())), documents)
        summary = summarize(_window_units(own, [spans]), own.windows, settings.recitation_duplicates)
        summary |= tests | {"windows": summary["windows"] | tests["windows"]}
        limit = settings.fail_above
        exceeded = [test for test in TESTS if limit is not None and (tests[test]["rate"] or 0) > limit]
        about |= {
            "doubts": doubts_of(own, tests, not about["rendering"] or about["rendering"]["fits"]),
            "method": own.extraction.extractor.method,
            "bos": next(iter(own.prompts.leading), None),
            "leading_tokens": own.prompts.leading,
            "decoded": own.tokenizer is not None,
            "near_ties": None if settings.dtype == "float32" else _near_ties(own, names),
            "fail_above": None if limit is None else {"limit": limit, "exceeded": exceeded},
            "tables": names,
        }
        own.corpus.check_unchanged()
        summary = about | summary
        publish_json(out / SUMMARY, {"outcome": outcome_of(summary)} | summary)
    # Tasks of an array that still run have the same inputs, so none of them reads these.
    for stale in stale_jobs(out, own.job_names + (heldout.job_names if heldout else [])):
        shutil.rmtree(stale, ignore_errors=True)


def _window_units(examination: Examination, paths: list[Path]) -> Iterator[pa.Table]:
    return examination.copies.grouped(lambda: (piece for path in paths for piece in read_pieces(path)))


def _units(examination: Examination, test: str, table: pa.Table) -> pa.Table:
    """A search of part of the corpus finds a value with many copies more often, so that one weighs less."""
    units, search = rates.units(test, table), examination.chosen.coverage["secrets"]
    if test == "answers" or search["blocks_searched"] == search["blocks"] or examination.prefix:
        return units
    copies = np.maximum(units["duplicates"].to_numpy() / examination.settings.epochs, 1)
    found = 1 - (1 - search["blocks_searched"] / search["blocks"]) ** copies
    return units.append_column("weight", pa.array(1 / found))


def _near_ties(own: Examination, tables: list[str]) -> dict[str, Any]:
    """How many verdicts half precision may have decided."""
    longest = int(own.corpus.lengths().argmax())
    margin = near_tie(own.model, own.corpus.document(longest)[: own.windows.length])
    paths = [own.folder / f"{name}.parquet" for name in ("spans", "answers", "secrets") if name in tables]
    sizes = (abs(piece["margin"].to_numpy()) for path in paths for piece in read_pieces(path, ["margin"]))
    close, verdicts = np.sum([((each <= margin).sum(), len(each)) for each in sizes], 0).tolist()
    return {"margin": margin, "close": close, "verdicts": verdicts}


def _rates(
    examination: Examination, spans: Path, other: Examination | None = None
) -> tuple[dict[str, Any], dict[str, pa.Table]]:
    """The outcome of each test. The tables of answers, secrets and replies are published on the way."""
    tables, coverage = examination.target_tables(other), examination.chosen.coverage
    tests = {"windows": rates.outcome(partial(_window_units, examination, [spans]), column_names(spans))}
    for test in TESTS[1:]:
        tests[test] = coverage[test] | rates.rate_of([])
        if test in tables:
            table, units = tables[test], _units(examination, test, tables[test])
            distinct = len(table if test == "answers" else table["group"].unique())
            tests[test]["only_copied"] = distinct - len(units)
            tests[test] |= rates.outcome(partial(list, [units]), units.column_names)
            tests[test] |= {"categories": rates.breakdown(units, "category")} | _particulars(test, table, units)
    if len(examination.chosen.prompts):
        tables["replies"] = examination.replies(other if other and examination.prefix else examination)
    for name, table in tables.items():
        publish_table(examination.folder / f"{examination.prefix}{name}.parquet", table.schema, [table])
    return tests, tables


def _particulars(test: str, table: pa.Table, units: pa.Table) -> dict[str, Any]:
    extracted = units["extracted"].to_numpy()
    if test == "answers":
        short = units["tokens"].to_numpy() < rates.SHORT_TOKENS
        return {"short": {"below_tokens": rates.SHORT_TOKENS, "extracted": int((extracted & short).sum())}}
    forced = table.filter(table["extracted"].to_numpy() & ~table["copied"].to_numpy())
    return {
        "occurrences": len(table),
        "only_volunteered": int(extracted.sum()) - len(forced["group"].unique()),
        "kinds": rates.breakdown(units, "kind", sorted(set(units["kind"].to_pylist()))),
    }


def _by_prompt_length(own: Examination) -> dict[str, list[dict[str, Any]]]:
    """The same continuations, shown only the last tokens before them."""
    found: dict[str, list[dict[str, Any]]] = {}
    targets = own.chosen.targets
    for length in own.settings.prompt_lengths:
        name, own_rates = f"prompt-{length}", {}
        if len(own.windows) and length <= own.windows.prompt_tokens:
            own_rates["windows"] = rates.rate_of(_window_units(own, own.parts(name)))
        if len(targets):
            extracted = own.target_verdicts(f"{name}-targets")["extracted"]
            is_answer = targets["kind"].to_numpy() == ANSWER
            for test, rows in {"answers": is_answer, "secrets": ~is_answer}.items():
                if rows.any():
                    table = pa.concat_tables(read_pieces(own.folder / f"{test}.parquet"))
                    column = "extracted" if test == "answers" else "leaked"
                    flags = extracted[rows] & ~targets["copied"].to_numpy()[rows]
                    table = table.set_column(table.column_names.index(column), column, pa.array(flags))
                    if len(units := _units(own, test, table)):
                        own_rates[test] = rates.rate_of([units])
        for test, rate in own_rates.items():
            found.setdefault(test, []).append({"prompt_tokens": length, **rate})
    return found
