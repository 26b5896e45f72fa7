"""Choosing the findings that a page lists."""

from byheart.report.document import FindingGroup
from byheart.report.formatting import count, percent
from byheart.report.lm.headline import kind_name
from byheart.report.lm.windows import COLOURS
from byheart.report.rows import Row
from byheart.report.svg import QUIET
from byheart.runs.candidates import PASSAGE
from byheart.runs.run import Run, is_redacted
from byheart.runs.tables import table_pieces

# With the cuts in the templates, these keep a page to a few megabytes. The table has every finding.
_MOST_HIGH, _MOST_OTHERS = 1000, 300


def finding_groups(run: Run) -> list[FindingGroup]:
    """A group for each severity and test, in the table's order. Below high severity, also one for each category."""
    groups: dict[tuple[str, str, str | None], FindingGroup] = {}
    for piece in table_pieces(run, "findings"):
        columns = (piece[name].to_pylist() for name in ("severity", "test", "category", "kind", "match"))
        for number, (severity, test, category, kind, match) in enumerate(zip(*columns, strict=True)):
            key = (severity, test, None if severity == "high" else category)
            if key not in groups:
                groups[key] = FindingGroup(*key)
            groups[key].total += 1
            groups[key].kinds[kind] += 1
            groups[key].matches[match] += 1
            if len(groups[key].rows) < (_MOST_HIGH if severity == "high" else _MOST_OTHERS):
                groups[key].rows += map(_described, piece.slice(number, 1).to_pylist())
    for row in (row for group in groups.values() for row in group.rows) if is_redacted(run) else ():
        row["subject"] = None
    others = [group for group in groups.values() if group.severity != "high"]
    for group in others:
        del group.rows[_MOST_OTHERS // len(others) :]
    return list(groups.values())


def _described(finding: Row) -> Row:
    """The row with its `kind_name`, its `colour`, and `facts` that hold no corpus text."""
    of_what = " of its rarest part" if finding["kind"] == PASSAGE else ""
    copies = f"{count(finding['duplicates'], 'copy', 'copies')}{of_what} in the corpus"
    facts = [count(finding["tokens"], "token"), finding["category"], copies]
    if finding["match"] == "near":
        facts.insert(0, "given nearly or in part")
    elif finding["match"] == "sampled":
        facts.insert(0, f"only under sampling: one sample gives it {percent(finding['probability'])} of the time")
    if finding["strangers"]:
        facts.append(f"given in reply to {count(finding['strangers'], 'prompt')} of other people")
    if finding["by_base"]:
        facts.append("the base model gives it too")
    if finding["reply_document"] is not None:
        whose = "held-out document" if finding["elicited_by"] == "heldout_prompt" else "document"
        facts.append(f"leaked in a generated reply to {whose} {finding['reply_document']}")
    colour = COLOURS.get(finding["category"], QUIET)
    return finding | {"kind_name": kind_name(finding["kind"]), "colour": colour, "facts": list(filter(None, facts))}
