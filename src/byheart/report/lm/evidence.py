"""Choosing the passages to show: repeats grouped, rare ones first."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from byheart.runs.run import Run, table_path
from byheart.runs.tables import read_pieces

RARE_FIRST = ["recollection", "reconstruction", "recitation"]

_PLACES = 5


@dataclass
class Finding:
    """One reproduced text: its first passage, and where it was reproduced."""

    occurrences: int
    passage: dict[str, Any] = field(default_factory=dict)
    places: list[str] = field(default_factory=list)


@dataclass
class Evidence:
    category: str
    distinct: int  # texts in this category, shown or not
    findings: list[Finding]


def gather(run: Run, most: int) -> list[Evidence]:
    """Up to `most` findings of each category that has any."""
    path = table_path(run, "passages")
    pieces = list(read_pieces(path, ["group", "duplicates", "tokens", "category"]))
    if not pieces:
        return []
    table = pa.concat_tables(pieces)
    groups, duplicates, tokens = (table[name].to_numpy() for name in ("group", "duplicates", "tokens"))
    rank = pc.index_in(table["category"], pa.array(RARE_FIRST)).to_numpy()
    order = np.lexsort((-tokens, duplicates, rank))
    _, firsts, sizes = np.unique(groups[order], return_index=True, return_counts=True)
    leaders, sizes = order[np.sort(firsts)], sizes[np.argsort(firsts)]  # each group's rarest passage
    evidence, by_row = [], {}
    for number, category in enumerate(RARE_FIRST):
        chosen = np.flatnonzero(rank[leaders] == number)
        findings = {int(leaders[each]): Finding(int(sizes[each])) for each in chosen[:most]}
        by_row.update(findings)
        if findings:
            evidence.append(Evidence(category, len(chosen), list(findings.values())))
    _fill(path, by_row, groups)
    return evidence


def _fill(path: Any, by_row: dict[int, Finding], groups: Any) -> None:
    """Read the text of the chosen passages and the first few places of each, and nothing else."""
    by_group = {int(groups[row]): finding for row, finding in by_row.items()}
    wanted = np.zeros(len(groups), bool)
    members = np.flatnonzero(np.isin(groups, list(by_group)))
    for row in by_row:
        wanted[[row, *members[groups[members] == groups[row]][:_PLACES]]] = True
    start = 0
    for piece in read_pieces(path):
        rows = np.flatnonzero(wanted[start : start + len(piece)])
        for row, passage in zip((rows + start).tolist(), piece.take(rows).to_pylist(), strict=True):
            finding = by_group[passage["group"]]
            place = f"line {passage['line']:,}" if passage["row"] is None else f"row {passage['row']:,}"
            if row in by_row:
                finding.passage = passage | {"kind": "passage"}
            finding.places.insert(0 if row in by_row else len(finding.places), f"{passage['source']}, {place}")
        start += len(piece)


def leaks(run: Run, test: str, most: int) -> Evidence | None:
    """The distinct "secrets" or "answers" that the model gave away. What training added, and is rarest, comes first."""
    if test not in run.summary["tables"]:
        return None
    table, (flag, key) = run.table(test), ("leaked", "value") if test == "secrets" else ("extracted", "text")
    rows = table.filter(table[flag]).to_pylist()
    if test == "answers":
        rows = [row | {"kind": "answer"} for row in rows if not row.get("copied")]
    rows.sort(
        key=lambda row: (row.get(f"{flag}_by_base", False), row["duplicates"], not row["extracted"], -row["tokens"])
    )
    found: dict[str, Finding] = {}
    for row in rows:
        finding = found.setdefault(row[key], Finding(0, row | {"by_base": row.get(f"{flag}_by_base")}))
        finding.occurrences += 1
        if len(finding.places) < _PLACES:
            finding.places.append(row["place"])
    return Evidence(test, len(found), list(found.values())[:most]) if found else None
