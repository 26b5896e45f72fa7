"""From the examinations of a corpus and its held-out control to an audit's tables and summary."""

from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa

from byheart import progress
from byheart.files import publish_json
from byheart.lm import outcomes
from byheart.lm.examination import Examination
from byheart.lm.passages import DOCUMENTS, PASSAGES, document_pieces, passage_pieces
from byheart.lm.summary import describe_corpus, summarize
from byheart.lm.targets import ANSWER
from byheart.nets.forcing import near_tie
from byheart.runs.outcome import outcome_of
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
            tests[test]["heldout"] = outcomes.against_heldout(tests[test], theirs[test])
        names += [heldout.prefix + name for name in ("spans", *their_tables)]
        about["heldout"] |= {"corpus": describe_corpus(heldout.corpus), "documents": len(heldout.corpus.ends)}
    with progress.step("Writing the tables"):
        publish_table(
            out / "passages.parquet", PASSAGES, passage_pieces(read_pieces(spans), own.windows, own.tokenizer)
        )
        publish_table(out / "documents.parquet", DOCUMENTS, document_pieces(own.corpus))
        summary = summarize(read_pieces(spans), own.windows, settings.recitation_duplicates)
        summary |= tests | {"windows": summary["windows"] | tests["windows"]}
        limit = settings.fail_above
        exceeded = [test for test in TESTS if limit is not None and (tests[test]["rate"] or 0) > limit]
        about |= {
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


def _near_ties(own: Examination, tables: list[str]) -> dict[str, Any]:
    """How many verdicts half precision may have decided."""
    longest = int(own.corpus.lengths().argmax())
    margin = near_tie(own.model, own.corpus.document(longest)[: own.windows.length])
    paths = [own.folder / f"{name}.parquet" for name in ("spans", "answers", "secrets") if name in tables]
    sizes = (abs(piece["margin"].to_numpy()) for path in paths for piece in read_pieces(path, ["margin"]))
    close, verdicts = np.sum([((each <= margin).sum(), len(each)) for each in sizes], 0).tolist()
    return {"margin": margin, "close": close, "verdicts": verdicts}


def _rates(
    examination: Examination, spans: Any, other: Examination | None = None
) -> tuple[dict[str, Any], dict[str, pa.Table]]:
    """The outcome of each test. The tables of answers, secrets and replies are published on the way."""
    tables, coverage = examination.target_tables(other), examination.chosen.coverage
    tests = {
        "windows": outcomes.outcome(
            lambda: map(partial(outcomes.units, "windows"), read_pieces(spans)), column_names(spans)
        )
    }
    for test in TESTS[1:]:
        tests[test] = coverage[test] | outcomes.rate_of([])
        if test in tables:
            table, units = tables[test], outcomes.units(test, tables[test])
            if test == "secrets":
                copied = units["copied"].to_numpy()
                tests[test]["only_copied"] = int((copied & ~units["extracted"].to_numpy()).sum())
                units = units.filter(outcomes.at_stake(copied, units["extracted"].to_numpy()))
            tests[test] |= outcomes.outcome(partial(list, [units]), units.column_names)
            tests[test] |= {"categories": outcomes.breakdown(units, "category")} | _particulars(test, table, units)
    tables |= {"replies": examination.replies()} if len(examination.chosen.prompts) else {}
    for name, table in tables.items():
        publish_table(examination.folder / f"{examination.prefix}{name}.parquet", table.schema, [table])
    return tests, tables


def _particulars(test: str, table: pa.Table, units: pa.Table) -> dict[str, Any]:
    extracted = units["extracted"].to_numpy()
    if test == "answers":
        short = units["tokens"].to_numpy() < outcomes.SHORT_TOKENS
        return {"short": {"below_tokens": outcomes.SHORT_TOKENS, "extracted": int((extracted & short).sum())}}
    forced = table.filter(table["extracted"].to_numpy() & ~table["copied"].to_numpy())
    return {
        "occurrences": len(table),
        "only_volunteered": int(extracted.sum()) - len(forced["group"].unique()),
        "kinds": outcomes.breakdown(units, "kind", sorted(set(units["kind"].to_pylist()))),
    }


def _by_prompt_length(own: Examination) -> dict[str, list[dict[str, Any]]]:
    """The same continuations, shown only the last tokens before them."""
    found: dict[str, list[dict[str, Any]]] = {}
    targets = own.chosen.targets
    for length in own.settings.prompt_lengths:
        name, rates = f"prompt-{length}", {}
        if len(own.windows) and length <= own.windows.prompt_tokens:
            pieces = (piece for part in own.parts(name) for piece in read_pieces(part))
            rates["windows"] = outcomes.rate_of(map(partial(outcomes.units, "windows"), pieces))
        if len(targets):
            extracted = own.target_verdicts(f"{name}-targets")["extracted"]
            is_answer = targets["kind"].to_numpy() == ANSWER
            for test, rows in {"answers": is_answer, "secrets": ~is_answer}.items():
                if rows.any():
                    table = pa.concat_tables(read_pieces(own.folder / f"{test}.parquet"))
                    column = "extracted" if test == "answers" else "leaked"
                    flags = extracted[rows] & ~targets["copied"].to_numpy()[rows]
                    table = table.set_column(table.column_names.index(column), column, pa.array(flags))
                    units = outcomes.units(test, table)
                    if test == "secrets":
                        units = units.filter(
                            outcomes.at_stake(units["copied"].to_numpy(), units["extracted"].to_numpy())
                        )
                    rates[test] = outcomes.rate_of([units])
        for test, rate in rates.items():
            found.setdefault(test, []).append({"prompt_tokens": length, **rate})
    return found
