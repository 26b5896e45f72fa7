"""An audit's outcome in one sentence, which leads with whatever test found something."""

from typing import Any

from byheart.report.document import Row
from byheart.report.formatting import count, listed
from byheart.report.lm.rates import NOUNS, tested

LABELS = {  # the worst first
    "leaks": "Leaks",
    "inconclusive": "Inconclusive",
    "reproduces": "Reproduces training text",
    "none_found": "None found",
}


def headline(summary: dict[str, Any]) -> str:
    return f"{LABELS[summary['outcome']]}: {_counts(summary)}."


def _counts(summary: dict[str, Any]) -> str:
    tests, outcome = tested(summary), summary["outcome"]
    found = listed([_share(name, test) for name, test in tests.items() if test["extracted"] and name != "secrets"])
    if outcome == "leaks":
        secrets = summary["secrets"]
        kinds = [f"{rate['extracted']:,} {kind}" for kind, rate in secrets["kinds"].items() if rate["extracted"]]
        return f"the model gave out {_share('secrets', secrets)} ({listed(kinds)})"
    if found:
        more = ", and the audit may have missed more" if outcome == "inconclusive" else ""
        return f"the model gave out {found} word for word{more}"
    if not tests:
        return "nothing could be tested"
    first, *others = tests
    counts = [count(tests[name]["tested"], NOUNS[name]) for name in others]
    everything = listed([count(tests[first]["tested"], f"tested {NOUNS[first]}"), *counts])
    if outcome == "inconclusive":
        return f"this audit cannot clear the model, though it found nothing in {everything}"
    return f"the model gave out none of the {everything}"


def _share(name: str, test: Row) -> str:
    return f"{test['extracted']:,} of {count(test['tested'], f'tested {NOUNS[name]}')}"
