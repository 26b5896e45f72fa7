"""Whether an audit passes its --fail-above and its --fail-on."""

from collections.abc import Mapping
from typing import Any

from byheart.runs.findings import SEVERITIES
from byheart.runs.summaries.audit import Gate, SeverityGate, rates_of

_UNITS = {"scan": "reproduced tokens", "values": "leaked values"}


def gate_of(summary: dict[str, Any], limit: float | None) -> Gate | None:
    """A rate without any finding is of text that was only copied. A limit of 0 allows no finding at all."""
    if limit is None:
        return None
    shares = {name: each["rate"] or 0 for name, each in rates_of(summary).items()}
    if (values := summary["secrets"].get("values")) and values["found"] and shares["secrets"] <= limit:
        shares["values"] = values["given_out"] / values["found"]
    elif not values and summary["findings"]["high"]:  # another test found them, so their share is unknown
        shares["values"] = float("inf")
    exceeded = [name for name, share in shares.items() if share > limit] or ([] if limit else ["findings"])
    return {"limit": limit, "exceeded": exceeded if any(summary["findings"].values()) else []}


def severity_gate_of(summary: dict[str, Any], severity: str | None) -> SeverityGate | None:
    if severity is None:
        return None
    worse = SEVERITIES[: SEVERITIES.index(severity) + 1]
    return {"severity": severity, "findings": sum(summary["findings"][each] for each in worse)}


def gate_flags(summary: dict[str, Any]) -> list[str]:
    return [flag for flag in ("--fail-above", "--fail-on") if summary[flag[2:].replace("-", "_")]]


def limits_exceeded(summary: Mapping[str, Any]) -> list[str]:
    """A sentence for each gate that fails on what the audit found."""
    said = []
    if (gate := summary["fail_above"]) and gate["exceeded"] == ["findings"]:
        said.append("There are findings, and --fail-above 0 allows none.")
    elif gate and gate["exceeded"]:
        rates = " and of ".join(_UNITS.get(name, name) for name in gate["exceeded"])
        said.append(f"The rate of {rates} is above the limit of {gate['limit']:g}.")
    if (gate := summary["fail_on"]) and (number := gate["findings"]):
        findings = "1 finding is" if number == 1 else f"{number:,} findings are"
        worse = "" if gate["severity"] == SEVERITIES[0] else " or worse"
        said.append(f"{findings} of {gate['severity']} severity{worse}, and --fail-on allows none.")
    return said


def gate_failures(summary: dict[str, Any]) -> list[str]:
    """Why an audit fails its gates, in sentences. Under a doubt, there may be more than it found."""
    failures = limits_exceeded(summary)
    if gate_flags(summary) and summary["doubts"]:
        is_inconclusive = summary["outcome"] == "inconclusive"
        failures.append("The audit is inconclusive." if is_inconclusive else "The audit may have missed more.")
        failures += summary["doubts"]
    return failures
