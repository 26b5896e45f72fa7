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


def gate_failures(summary: dict[str, Any]) -> list[str]:
    """Why an audit fails its --fail-above, in sentences. Under a doubt, a rate below the limit may be too low."""
    if (gate := summary["fail_above"]) is None:
        return []
    failures = [f"The rate of {test} is above the limit of {gate['limit']:g}." for test in gate["exceeded"]]
    if summary["doubts"]:
        is_inconclusive = summary["outcome"] == "inconclusive"
        failures.append("The audit is inconclusive." if is_inconclusive else "The audit may have missed more.")
        failures += summary["doubts"]
    return failures
