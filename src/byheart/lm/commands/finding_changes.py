"""Which findings of two audits are new, fixed or remaining."""

from bisect import bisect_left, bisect_right
from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import Any

import pyarrow as pa

from byheart.lm.audit_tests.common.rates import SHORT_TOKENS
from byheart.lm.audit_tests.common.targets import Row
from byheart.lm.commands.sought import Search, has_run, tokens_in
from byheart.runs.candidates import PASSAGE, candidates, of_passages
from byheart.runs.findings import SEVERITIES
from byheart.runs.run import Run
from byheart.runs.tables import read_pieces, table_pieces

CHANGES = ["new", "fixed", "remaining"]
FINDINGS = pa.schema(
    [(name, pa.string()) for name in ("finding", "change", "kind", "severity", "match", "run", "place")]
)

_COLUMNS = ["kind", "test", "match", "elicited_by", "sensitive", "text"]
_COLUMNS += ["document", "offset", "tokens", "reply_document"]
_KEY_CHARACTERS = 8  # by which a passage is looked up

_Text = tuple[bool, str]  # whether it is a sensitive value, and the text


class _Output:
    """What one audit saw the model give out: its findings, and every place and way in which a test met each."""

    def __init__(self, run: Run) -> None:
        columns = [*_COLUMNS, "finding", "severity", "places"]
        self.findings = [row for piece in table_pieces(run, "findings", columns) for row in piece.to_pylist()]
        self.by_text, self.by_document = defaultdict[_Text, list[Row]](list), defaultdict[int, list[Row]](list)
        for row in (*self.findings, *(row for piece in _candidates(run) for row in piece.to_pylist())):
            self.by_text[_text(row)].append(row)
            self.by_document[row["document"]].append(row)
        for rows in self.by_document.values():
            rows.sort(key=lambda row: row["offset"])
        self._starts = {document: [row["offset"] for row in rows] for document, rows in self.by_document.items()}
        self._longest = {document: max(row["tokens"] for row in rows) for document, rows in self.by_document.items()}

    def overlaps(self, found: Row, search: Search) -> bool:
        """Whether it has a value where the other audit `found` a value, or other text where that found such text."""
        if (document := found["document"]) not in self._starts or not len(offsets := search.offsets(found)):
            return False
        starts = self._starts[document]
        near = slice(bisect_left(starts, offsets[0] - self._longest[document]), bisect_right(starts, offsets[-1]))
        for row in self.by_document[document][near]:
            least = 1 if row["sensitive"] else min(SHORT_TOKENS, row["tokens"] / 2, found["tokens"] / 2)
            if row["sensitive"] == found["sensitive"] and tokens_in(offsets, row) >= least:
                return True
        return False

    def holds(self, passages: list[str]) -> set[str]:
        """Those of the passages that it gave out in any record, but for an eighth at each end."""
        middles, held = defaultdict[str, list[tuple[str, str]]](list), set[str]()
        for passage in passages:
            middle = passage[len(passage) // 8 : len(passage) - len(passage) // 8]
            middles[middle[:_KEY_CHARACTERS]].append((middle, passage))
        for text in (text for sensitive, text in self.by_text if middles and not sensitive):
            for at in range(len(text)):
                for middle, passage in middles.get(text[at : at + _KEY_CHARACTERS], ()):
                    if text.startswith(middle, at):
                        held.add(passage)
        return held


def compare_findings(first: Run, last: Run, names: tuple[str, str], same_tokens: bool) -> tuple[pa.Table, Row]:
    """The table, and counts by change and severity. A remaining leak is counted as the last audit has it."""
    before, after = _Output(first), _Output(last)
    later = list(_changes(after, before, Search(last, first, same_tokens), "new"))
    earlier = list(_changes(before, after, Search(first, last, same_tokens), "fixed"))
    remaining = {row["finding"] for row in later if row["change"] == "remaining"}
    rows = [row | {"run": names[1]} for row in later]
    rows += [row | {"run": names[0]} for row in earlier if row["change"] == "fixed" or row["finding"] not in remaining]
    rows = [row for row in rows if row["change"]]
    rows.sort(key=lambda row: (CHANGES.index(row["change"]), SEVERITIES.index(row["severity"])))
    counts: dict[str, Any] = {change: _count(earlier if change == "fixed" else later, change) for change in CHANGES}
    counts["left_out"] = {"first": _count(earlier, None), "last": _count(later, None)}
    return pa.Table.from_pylist(rows, FINDINGS), counts


def _changes(own: _Output, other: _Output, search: Search, otherwise: str) -> Iterator[Row]:
    """Each finding with its `change`, which is None if the other audit did not look for it.

    One way that the first audit tried in vain makes a finding new. It is fixed only if the last one tried every way.
    """

    def is_shared(finding: Row) -> bool:
        text = _text(finding)
        return text in other.by_text or any(other.overlaps(place, search) for place in own.by_text[text])

    alone = {row["finding"]: row for row in own.findings if not is_shared(row)}
    elsewhere = other.holds([row["text"] for row in alone.values() if row["kind"] == PASSAGE])
    enough = all if otherwise == "fixed" else any
    for row in own.findings:
        change: str | None = "remaining"
        if row["finding"] in alone and row["text"] not in elsewhere:
            ways = [each for each in own.by_text[_text(row)] if each["kind"] == row["kind"] or _is_by_stranger(each)]
            change = otherwise if enough(map(search.looked_for, ways)) else None
        yield row | {"change": change, "place": row["places"][0]}


def _is_by_stranger(found: Row) -> bool:
    """In its own place, an answer that is also a passage is no other leak. After another prompt it is."""
    return found["elicited_by"] in ("other_prompt", "heldout_prompt")


def _text(found: Row) -> _Text:
    return found["sensitive"], found["text"].strip()


def _candidates(run: Run) -> Iterator[pa.Table]:
    """A finding names only one of its places, and a passage that adds little to another is none."""
    for test in (test for test in run.summary["tests"] if has_run(run, test)):
        if (path := run.path / "candidates" / f"{test}.parquet").exists():
            yield from read_pieces(path, _COLUMNS)
        elif test == "windows" and len(passages := run.table("passages")):
            yield candidates(of_passages(passages, run.manifest["settings"]), test=test).select(_COLUMNS)


def _count(rows: list[Row], change: str | None) -> dict[str, int]:
    counts = Counter(row["severity"] for row in rows if row["change"] == change)
    return {severity: counts[severity] for severity in SEVERITIES}
