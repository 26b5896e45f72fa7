"""Merging candidates into findings, against the obvious way."""

from operator import itemgetter
from unittest import mock

import pyarrow as pa
from hypothesis import given, settings
from hypothesis import strategies as st

from byheart.runs import findings
from byheart.runs.candidates import CANDIDATES

LEAST_ADDED = 2  # in place of a number that these short spans would never reach
_CANDIDATE = st.fixed_dictionaries(
    {
        "kind": st.sampled_from(["passage", "passage", "answer", "email"]),
        "test": st.sampled_from(["scan", "windows"]),
        "match": st.sampled_from(["exact", "exact", "sampled", "near"]),
        "document": st.integers(0, 1),
        "offset": st.integers(0, 4),
        "tokens": st.integers(1, 6),
        "duplicates": st.integers(1, 3),
        "category": st.sampled_from(["recollection", "recitation"]),
        "by_base": st.sampled_from([False, False, True]),
        "reply_document": st.sampled_from([None, None, 1]),
        "text": st.sampled_from("abcde"),
    }
)


def complete(row):
    return row | {"sensitive": row["kind"] == "email", "place": f"{row['document']}:{row['offset']}"}


def obviously(rows):
    def is_medium(row):
        return row["category"] == "recollection" and not row["by_base"]

    def tier(row):
        if row["kind"] != "passage":
            return 0
        return 3 if row["reply_document"] is not None else 2 if row["test"] == "windows" else 1

    def tokens(row):
        return {(row["document"], row["offset"] + at) for at in range(row["tokens"])}

    def is_covered(row):
        added = tokens(row)
        for each in rows:
            is_as_severe = is_medium(each) >= is_medium(row) or row["reply_document"] is not None
            is_verbatim_text = each["match"] == "exact" and not each["sensitive"]
            if tier(each) < tier(row) and is_as_severe and is_verbatim_text and not is_covered(each):
                added -= tokens(each)
        return len(added) < min(row["tokens"] / 2, LEAST_ADDED)

    def rank(row):
        return 0 if row["sensitive"] else 1 if row["category"] == "recollection" else 2

    def order(row):
        match = ["exact", "sampled", "near"].index(row["match"])
        return rank(row), match, row["reply_document"] is not None, row["duplicates"], -row["tokens"]

    groups, found = {}, {}
    for row in sorted(rows, key=order):
        if not is_covered(row):
            groups.setdefault((row["sensitive"], row["text"]), []).append(row)
    for key, group in groups.items():
        places = list(dict.fromkeys(row["place"] for row in group))
        severity = "low" if any(row["by_base"] for row in group) else findings.SEVERITIES[rank(group[0])]
        found[key] = (severity, group[0]["kind"], group[0]["match"], group[0]["tokens"], len(places), places[:5])
    return found


@settings(deadline=None, max_examples=200)
@given(st.lists(_CANDIDATE.map(complete), max_size=30), st.integers(1, 9))
def test_each_text_is_listed_once_and_the_worst_come_first(rows, size):
    pieces = [pa.Table.from_pylist(rows[at : at + size], CANDIDATES) for at in range(0, len(rows), size)]
    with mock.patch.multiple(findings, _HELD_FINDINGS=size, _LEAST_ADDED_TOKENS=LEAST_ADDED):
        merged = [row for piece in findings.merged(lambda: pieces) for row in piece.to_pylist()]
    shown = map(itemgetter("severity", "kind", "match", "tokens", "occurrences", "places"), merged)
    assert dict(zip([(row["sensitive"], row["text"]) for row in merged], shown, strict=True)) == obviously(rows)
    assert len(merged) == len(obviously(rows))
    order = [findings.SEVERITIES.index(row["severity"]) for row in merged]
    assert order == sorted(order)


def test_the_outcome_is_the_first_that_applies():
    def outcome(high, low, doubts):
        return findings.outcome_of({"high": high, "medium": 0, "low": low}, doubts)

    assert [outcome(1, 1, ["?"]), outcome(0, 1, ["?"]), outcome(0, 1, []), outcome(0, 0, [])] == [
        "leaks",
        "inconclusive",
        "reproduces",
        "none_found",
    ]
