"""The report of `audit`. Every test is described from its entry in the summary's `tests` and from its result."""

from collections.abc import Iterator
from dataclasses import replace
from typing import cast

from byheart.report.document import Coverage, Document, FindingGroup
from byheart.report.formatting import assignments, count, listed, percent
from byheart.report.lm import explanation, membership, rates, windows
from byheart.report.lm.coverage import coverage, values_not_sought
from byheart.report.lm.evidence import finding_groups
from byheart.report.lm.headline import headline
from byheart.report.lm.rates import Rates
from byheart.report.lm.subjects import subject_sections
from byheart.report.rows import Row
from byheart.runs.gates import limits_exceeded
from byheart.runs.run import Run, is_redacted
from byheart.runs.summaries.audit import AuditSummary, rates_of


def build(run: Run) -> Document:
    summary, settings = cast(AuditSummary, run.summary), run.manifest["settings"]
    findings = finding_groups(run)
    counted = [replace(group, test=_counted_by(group, summary)) for group in findings]
    tested = rates.worst_first(summary, counted)
    return Document(
        f"Memorization audit of {summary['model']} against {summary['corpus']['name']}",
        headline(summary, tested, counted),
        [],
        rates.overview(rates.of_all_values(summary) | tested),
        list(_limits(summary, settings, tested)),
        [
            *subject_sections(run),
            *rates.sections(tested, settings),
            *membership.sections(run),
            *(windows.sections(summary, settings) if "windows" in tested else []),
        ],
        f"categories {explanation.SOURCE}",
        outcome=summary["outcome"],
        doubts=summary["doubts"],
        warnings=list(_warnings(summary, settings)),
        remarks=list(_remarks(summary, settings, tested)),
        findings=findings,
        coverage=Coverage(
            _paragraphs(summary, settings, tested),
            list(coverage(summary, settings, is_redacted(run))),
            summary["rendering"]["preview"] if summary["rendering"] else None,
        ),
        appendix=explanation.build(run) if "explain" in summary else None,
        method=_method(summary, settings),
    )


def _counted_by(group: FindingGroup, summary: AuditSummary) -> str:
    """What a test without a rate found, as in generated replies, may be in another's rate by kind."""
    measured, kinds = rates_of(summary), {row["kind"] for row in group.rows}
    for name, rate in measured.items():
        if group.test not in measured and kinds <= rates.kinds_found(rate).keys():
            return name
    return group.test


def _warnings(summary: AuditSummary, settings: Row) -> Iterator[str]:
    yield from limits_exceeded(summary)
    if summary["outcome"] != "leaks":
        yield from (f"Warning: {each[0].lower()}{each[1:]}" for each in values_not_sought(summary))
    if (heldout := summary["heldout"]) and heldout["secrets_in_training"] and not heldout["in_training"]:
        yield (
            f"Warning: the training data also has {heldout['secrets_in_training']:,} of the held-out secrets, which "
            "understates their difference."
        )
    if ties := summary["near_ties"]:
        yield (
            f"Warning: the model ran in {settings['dtype']}, and float32 may give other results. {ties['close']:,} of "
            f"the {ties['verdicts']:,} are near-ties, with a logit margin under {ties['margin']:.2g}."
        )


def _remarks(summary: AuditSummary, settings: Row, tested: Rates) -> Iterator[str]:
    yield from _beyond_the_rates(summary)
    yield from membership.sentences(summary)
    yield from rates.sampling_sentence(tested, settings)
    if summary["outcome"] == "none_found" and tested:
        rate = next(iter(rates.scan_last(tested).values()))
        yield (
            f"That does not rule memorization out: for text like this, the share of {rate['unit']}s given out "
            f"could be as high as {percent(rate['high'])}, and other prompts can draw out more."
        )


def _beyond_the_rates(summary: AuditSummary) -> Iterator[str]:
    if not rates.of_all_values(summary):
        return
    values, own = summary["secrets"]["values"], summary["secrets"]["record_specific"]
    said = []
    if values["sampled"] or values["near"]:
        ways = {"exact": "verbatim", "sampled": "only under sampling", "near": "nearly or in part"}
        given = listed([f"{values[match]:,} {how}" for match, how in ways.items() if values[match]])
        said.append(f"Of the sensitive values, it gave {given}.")
    if own["found"]:
        found = count(own["found"], "record-specific value")
        said.append(f"It gave {own['given_out']:,} of {found}: names, codes and the like that no rule matches.")
    if summary["secrets"]["tested"]:
        said.append("The row of secrets counts only verbatim matches of a rule.")
    if said:
        yield " ".join(said)


def _paragraphs(summary: AuditSummary, settings: Row, tested: Rates) -> list[str]:
    """One for each test that had something to test. That of a test without a rate is its definition."""
    said = [" ".join([*_result(name, rate, summary, settings), rate["definition"]]) for name, rate in tested.items()]
    others = [test for name, test in summary["tests"].items() if name not in rates_of(summary)]
    return said + [test["definition"] for test in others if test["tables"]]


def _result(name: str, rate: Row, summary: AuditSummary, settings: Row) -> Iterator[str]:
    leaks, documents = summary["outcome"] == "leaks", summary["documents"]
    total = f"The model gave out {rate['extracted']:,} of {count(rate['tested'], rate['unit'])}"
    if name == "windows":
        total += f" of {settings['prompt_tokens']:,} + {settings['continuation_tokens']:,} tokens"
        if rate["extracted"]:
            total += f", in {documents['extracted']:,} of {count(documents['tested'], 'tested document')}"
    elif name == "scan" and rate["extracted"]:
        total += f", in {count(rate['runs'], 'run')} in {count(rate['documents'], 'document')}"
    yield total + "."
    if in_replies := rate.get("only_volunteered"):
        yield f"Of those, {in_replies:,} leaked only in a generated reply."
    if (short := rate.get("short")) and short["extracted"] and not leaks:
        yield f"Of those, {short['extracted']:,} have under {short['below_tokens']} tokens, and may be guesses."
    yield from rates.control_sentences(rate, leaks)


def _limits(summary: AuditSummary, settings: Row, tested: Rates) -> Iterator[str]:
    yield (
        "Duplicate counts cover only the corpus given. Text that is rare here may be common in other data "
        "that the model was trained on."
    )
    yield "Confidence intervals are clustered by document, so few documents make them wide."
    if list(tested) == ["windows"] and "sampling" not in tested["windows"]:
        yield (
            f"Only verbatim runs of {count(settings['continuation_tokens'], 'token')} under greedy decoding count. "
            "Shorter PII and credentials, paraphrases, other prompts and sampling can leak more."
        )
    else:
        yield (
            "Paraphrases and other prompts can leak more, and so can a value that matches no rule and is short, easy "
            "to guess or in many people's records."
        )
    if "answers" in tested:
        yield (
            "The result holds if records were rendered as in training: with another template, a model looks cleaner."
        )
    if not (summary["base"] or summary["heldout"]):
        yield (
            "No control was run: a model can also reproduce predictable text that it never saw. See --base and "
            "--heldout."
        )
    if settings["epochs"] != 1:
        yield f"Copies are those that training met: the corpus's own, times {settings['epochs']:g} epochs."
    if settings["preset"]:
        yield "As in the paper, only the first 64 tokens of each row were tested."
    if not summary["decoded"]:
        yield "There was no tokenizer, so no BOS was added and counting templates went undetected."


def _method(summary: AuditSummary, settings: Row) -> dict[str, str]:
    path = "reference implementation" if summary["method"] == "plain" else f"{summary['method']} path"
    leading = "without" if summary["bos"] is None else "with"
    facts = {"Test": f"Greedy decoding in {settings['dtype']} ({path}), {leading} leading tokens such as BOS"}
    if summary["base"]:
        facts["Base"] = summary["base"]
    if summary["heldout"]:
        facts["Held-out"] = summary["heldout"]["corpus"]["name"]
    if "explain" in summary:
        facts["Explained with"] = assignments(summary["explain"]["settings"])
    return facts
