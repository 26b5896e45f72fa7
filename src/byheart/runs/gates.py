"""Whether an audit passes its --fail-above."""

from typing import Any

from byheart.runs.summaries.audit import Gate, rates_of


def gate_of(summary: dict[str, Any], limit: float | None) -> Gate | None:
    if limit is None:
        return None
    return {
        "limit": limit,
        "exceeded": [name for name, each in rates_of(summary).items() if (each["rate"] or 0) > limit],
    }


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
