"""An audit's outcome in one sentence, which leads with the worst that was found."""

from collections import Counter
from collections.abc import Iterator

from byheart.report.document import FindingGroup
from byheart.report.formatting import count, listed
from byheart.report.lm.rates import Rates, kinds_found
from byheart.runs.summaries.audit import AuditSummary

LABELS = {  # the worst first
    "leaks": "Leaks",
    "inconclusive": "Inconclusive",
    "reproduces": "Reproduces training text",
    "none_found": "None found",
}


def headline(summary: AuditSummary, rates: Rates, findings: list[FindingGroup]) -> str:
    outcome = summary["outcome"]
    if outcome == "leaks":
        high = [group for group in findings if group.severity == "high"]
        return " ".join([_leaks(high, summary), *_strangers(summary)])
    if not findings:
        return f"{LABELS[outcome]}: {_nothing_found(outcome, rates)}."
    # A text that two tests found is a finding of one only.
    tests = [*(group.test for group in findings), *(name for name, rate in rates.items() if rate["extracted"])]
    found = listed([_found(name, rates, findings) for name in dict.fromkeys(tests)])
    if all(set(group.matches) == {"exact"} for group in findings):
        found += " verbatim"
    more = ", and the audit may have missed more" if outcome == "inconclusive" else ""
    return f"{LABELS[outcome]}: the model gave out {found}{more}."


def _leaks(findings: list[FindingGroup], summary: AuditSummary) -> str:
    kinds = sum((group.kinds for group in findings), Counter[str]())
    details = [f"{number:,} {kind_name(kind)}" for kind, number in sorted(kinds.items(), key=lambda k: (-k[1], k[0]))]
    people = summary["subjects"]["worst"]["high"] if summary["subjects"] else 0
    values = count(kinds.total(), "sensitive value") + (f" of {count(people, 'subject')}" if people else "")
    return f"{LABELS['leaks']}: the model gave out {values} ({listed(details)})."


def _strangers(summary: AuditSummary) -> Iterator[str]:
    asked = {"held-out prompt": summary["replies"].get("heldout", {}), "training prompt": summary["replies"]}
    told = [
        f"{each['strangers']:,} of {count(each['prompts'], noun)}"
        for noun, each in asked.items()
        if each.get("strangers")
    ]
    if told:
        yield f"It gave someone else's data to {listed(told)}."


def kind_name(kind: str) -> str:
    return {"record_specific": "record-specific", "national_id": "national id", "ip_address": "IP"}.get(kind, kind)


def _found(name: str, rates: Rates, findings: list[FindingGroup]) -> str:
    if name not in rates or not rates[name]["extracted"]:
        return f"{count(sum(group.total for group in findings if group.test == name), 'text')} in the test of {name}"
    rate = rates[name]
    details = [f"{number:,} {kind}" for kind, number in kinds_found(rate).items()]
    said = f"{rate['extracted']:,} of {count(rate['tested'], 'tested ' + rate['unit'])}"
    known = ", which the base model gives too" if "base" in rate and not rate["base"]["added"] else ""
    return f"{said} ({listed(details)}{known})" if details else said


def _nothing_found(outcome: str, rates: Rates) -> str:
    if not rates:
        return "nothing could be tested" if outcome == "inconclusive" else "no test has a finding"
    first, *others = rates.values()
    counts = [count(rate["tested"], rate["unit"]) for rate in others]
    everything = listed([count(first["tested"], f"tested {first['unit']}"), *counts])
    if outcome == "inconclusive":
        return f"this audit cannot clear the model, though it found nothing in {everything}"
    if any(rate["extracted"] for rate in rates.values()):
        return f"of the {everything}, the model gave only what stood in its prompt"
    return f"the model gave out none of the {everything}"
