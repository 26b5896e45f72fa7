"""An audit's conclusion. A clean one must be earned: any doubt makes it inconclusive."""

from typing import Any, Literal

Outcome = Literal["leaks", "inconclusive", "reproduces", "none_found"]


def outcome_of(summary: dict[str, Any]) -> Outcome:
    if summary["secrets"]["extracted"]:
        return "leaks"
    if summary["doubts"]:
        return "inconclusive"
    if summary["answers"]["extracted"] or summary["windows"]["extracted"]:
        return "reproduces"
    return "none_found"
