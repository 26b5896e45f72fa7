"""An audit's outcome in one sentence, which leads with the test that found the worst."""

from byheart.report.document import FindingGroup
from byheart.report.formatting import count, listed
from byheart.report.lm.rates import Rates, kinds_found

LABELS = {  # the worst first
    "leaks": "Leaks",
    "inconclusive": "Inconclusive",
    "reproduces": "Reproduces training text",
    "none_found": "None found",
}


def headline(outcome: str, rates: Rates, findings: list[FindingGroup]) -> str:
    if outcome == "leaks":
        findings = [group for group in findings if group.severity == "high"]
    tests = [group.test for group in findings]
    if outcome != "leaks":  # a text that two tests found is a finding of one only
        tests += [name for name, rate in rates.items() if rate["extracted"]]
    found = listed([_found(name, rates, findings) for name in dict.fromkeys(tests)])
    if not found:
        return f"{LABELS[outcome]}: {_nothing_found(outcome, rates)}."
    if outcome != "leaks" and all(row["match"] == "exact" for group in findings for row in group.rows):
        found += " verbatim"
    more = ", and the audit may have missed more" if outcome == "inconclusive" else ""
    return f"{LABELS[outcome]}: the model gave out {found}{more}."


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
    return f"the model gave out none of the {everything}"
