"""From the tests' candidates to an audit's findings, their severity and its outcome.

A finished audit's are read with `tables.table_pieces(run, "findings")`.
"""

import hashlib
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from byheart.runs.candidates import CANDIDATES, MATCHES, PASSAGE
from byheart.runs.summaries.audit import Outcome
from byheart.stats import tokens_within

Array = NDArray[Any]
Pieces = Callable[[], Iterable[pa.Table]]

SEVERITIES = ["high", "medium", "low"]
FINDINGS = pa.schema(
    [
        *((name, pa.string()) for name in ("finding", "severity")),
        *(each for each in CANDIDATES if each.name != "place"),
        ("occurrences", pa.int64()),
        ("places", pa.list_(pa.string())),
    ]
)

_HIGH, _MEDIUM, _LOW = range(3)
_LEAST_ADDED_TOKENS = 32  # or half of its own, for a passage that overlaps another finding
_PLACES = 5  # that a finding names
_HELD_FINDINGS = 32_768  # whose text is in memory at once


def merged(candidates: Pieces) -> Iterator[pa.Table]:
    """The findings table: each distinct text once, the worst and rarest first. Of equal candidates, the first leads."""
    pieces = [_without_text(piece) for piece in candidates() if len(piece)]
    if not pieces:
        return
    column = {name: np.concatenate([piece[name] for piece in pieces]) for name in pieces[0]}
    rank = np.select([column["sensitive"], column["is_recollection"]], [_HIGH, _MEDIUM], _LOW)
    starts = column["document"] * int((column["offset"] + column["tokens"]).max()) + column["offset"]
    rows = np.lexsort(
        (-column["tokens"], column["duplicates"], column["is_reply"], column["match"], rank, column["text"])
    )
    rows = rows[~_is_covered(column, starts)[rows]]
    _, firsts, texts = np.unique(column["text"][rows], return_index=True, return_inverse=True)
    leaders, by_base = rows[firsts], np.logical_or.reduceat(column["by_base"][rows], firsts)
    severity = np.where(by_base, _LOW, rank[leaders])
    distinct = np.sort(np.unique(np.stack([texts, starts[rows]], 1), axis=0, return_index=True)[1])
    occurrences = np.bincount(texts[distinct])
    named = distinct[np.arange(len(distinct)) - (occurrences.cumsum() - occurrences)[texts[distinct]] < _PLACES]
    rarest_first = -column["tokens"][leaders], column["duplicates"][leaders]
    order = np.lexsort((*rarest_first, column["match"][leaders], rank[leaders], by_base, severity))
    for some in np.split(order, range(_HELD_FINDINGS, len(order), _HELD_FINDINGS)):
        members, places = named[np.isin(texts[named], some)], defaultdict[int, list[str]](list)
        for text, place in zip(texts[members], _take(candidates, rows[members], ["place"])["place"], strict=True):
            places[text].append(place.as_py())
        table = _take(candidates, leaders[some], CANDIDATES.names)
        columns = dict(zip(table.column_names, table.columns, strict=True)) | {
            "finding": list(map(_id, table.select(["kind", "document", "offset", "tokens"]).to_pylist())),
            "severity": np.array(SEVERITIES)[severity[some]],
            "by_base": by_base[some],
            "occurrences": occurrences[some],
            "places": [places[text] for text in some],
        }
        yield pa.table([columns[name] for name in FINDINGS.names], FINDINGS)


def _without_text(piece: pa.Table) -> dict[str, Array]:
    columns = {name: piece[name].to_numpy() for name in ("document", "offset", "tokens", "duplicates")}
    columns |= {name: piece[name].to_numpy() for name in ("sensitive", "by_base")}
    texts = zip(piece["sensitive"].to_pylist(), piece["text"].to_pylist(), strict=True)
    digests = b"".join(hashlib.blake2b(repr(text).encode(), digest_size=8).digest() for text in texts)
    return columns | {
        "text": np.frombuffer(digests, "<i8"),
        "is_passage": piece["kind"].to_numpy() == PASSAGE,
        "is_recollection": piece["category"].to_numpy() == "recollection",
        "match": pc.index_in(piece["match"], pa.array(MATCHES)).to_numpy(),
        "is_window": piece["test"].to_numpy() == "windows",
        "is_reply": piece["reply_document"].is_valid().to_numpy(),
    }


def _is_covered(column: dict[str, Array], starts: Array) -> Array:
    """Which candidates are passages that add little to a finding that is at least as severe.

    Answers come first, then runs in their own place, then windows. A passage in a reply yields to any of them.
    """
    ends, covered = starts + column["tokens"], np.zeros(len(starts), bool)
    is_medium = column["is_recollection"] & ~column["by_base"]
    tier = np.select([~column["is_passage"], column["is_reply"], column["is_window"]], [0, 3, 2], 1)
    for own in (1, 2, 3):
        earlier = (tier < own) & ~covered & ~column["sensitive"] & (column["match"] == 0)
        needs_medium = is_medium & ~column["is_reply"]
        for passages, covers in ((needs_medium, earlier & is_medium), (~needs_medium, earlier)):
            rows = np.flatnonzero(passages & (tier == own))
            added = column["tokens"][rows] - tokens_within(starts[rows], ends[rows], starts[covers], ends[covers])
            covered[rows] = added < np.minimum(column["tokens"][rows] / 2, _LEAST_ADDED_TOKENS)
    return covered


def _take(candidates: Pieces, rows: Array, columns: list[str]) -> pa.Table:
    """These `rows` of all the pieces together, in this order."""
    wanted, taken, start = np.sort(rows), [], 0
    for piece in candidates():
        taken.append(piece.select(columns).take(wanted[(start <= wanted) & (wanted < start + len(piece))] - start))
        start += len(piece)
    return pa.concat_tables(taken).take(wanted.searchsorted(rows))


def _id(place: dict[str, Any]) -> str:
    """Of its place. The report shows it, and a hash of its text could be searched for a short value."""
    return hashlib.sha256(repr(place).encode()).hexdigest()[:12]


def count_severities(findings: Iterable[pa.Table]) -> dict[str, int]:
    counts = Counter(severity for piece in findings for severity in piece["severity"].to_pylist())
    return {severity: counts[severity] for severity in SEVERITIES}


def outcome_of(severities: dict[str, int], doubts: list[str]) -> Outcome:
    """A clean one must be earned: any doubt makes it inconclusive."""
    if severities["high"]:
        return "leaks"
    if doubts:
        return "inconclusive"
    return "reproduces" if any(severities.values()) else "none_found"
