"""An audit's outcome in one sentence, which leads with the worst that was found."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import replace

from byheart.report.document import FindingGroup
from byheart.report.formatting import count, listed, percent
from byheart.report.lm.rates import Rates, kinds_found, scan_last
from byheart.runs.candidates import PASSAGE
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
    found = listed(_everything_found(rates, findings))
    if all(set(group.matches) == {"exact"} for group in findings):
        found += " verbatim"
    more = ", and the audit may have missed more" if outcome == "inconclusive" else ""
    said = f"{LABELS[outcome]}: the model gave out {found}{more}."
    if (scan := rates.get("scan")) and scan["extracted"]:
        said += f" It reproduces {percent(scan['rate'])} of the {count(scan['tested'], 'scanned token')}."
    return said


def _everything_found(rates: Rates, findings: list[FindingGroup]) -> list[str]:
    """The scan, the windows and the replies see the same text, so their passages are counted together."""
    passages, in_passages = 0, set[str]()
    if "scan" in rates or any(group.test == "scan" for group in findings):
        passages, in_passages = sum(group.kinds[PASSAGE] for group in findings), {"scan", "windows"}
        findings = [replace(group, total=group.total - group.kinds[PASSAGE]) for group in findings]
    # A text that two tests found is a finding of one only.
    tests = [group.test for group in findings if group.total]
    tests += [name for name, rate in rates.items() if rate["extracted"] and name not in in_passages]
    found = [_found(name, rates, findings) for name in dict.fromkeys(tests)]
    return [*found, count(passages, "passage")] if passages else found


def _leaks(findings: list[FindingGroup], summary: AuditSummary) -> str:
    kinds = sum((group.kinds for group in findings), Counter[str]())
    details = [f"{number:,} {kind_name(kind)}" for kind, number in sorted(kinds.items(), key=lambda k: (-k[1], k[0]))]
    people = subjects["worst"]["high"] if (subjects := summary.get("subjects")) else 0
    values = f"{count(kinds.total(), 'sensitive value')} ({listed(details)})"
    whose = f" of {count(people, 'subject')}" if people else ""
    return f"{LABELS['leaks']}: the model gave out {values}{whose}."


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
    first, *others = scan_last(rates).values()
    counts = [count(first["tested"], f"tested {first['unit']}"), *(count(r["tested"], r["unit"]) for r in others)]
    everything = listed(counts)
    if outcome == "inconclusive":
        return f"this audit cannot clear the model, though it found nothing in {everything}"
    if any(rate["extracted"] for rate in rates.values()):
        return f"of the {everything}, the model gave only what stood in its prompt"
    if "scan" not in rates:
        return f"the model gave out none of the {everything}"
    units = f"none of the {listed(counts[:-1])}, and " if others else ""
    return f"the model gave out {units}no passage in {count(rates['scan']['tested'], 'scanned token')}"
