"""Does the model give each answer verbatim after its own prompt?"""

import pyarrow as pa
import pyarrow.compute as pc

from byheart.lm.audit_tests.common import rates
from byheart.lm.audit_tests.common.controls import jobs_with_heldout, with_heldout
from byheart.lm.audit_tests.common.passes import PassJob, pass_jobs, target_matches
from byheart.lm.audit_tests.common.spans import span_jobs, span_table
from byheart.lm.audit_tests.common.targets import ANSWER, choose_targets
from byheart.lm.audit_tests.protocol import Audit, AuditJob, AuditTest, Split, TestResult, shared
from byheart.runs.candidates import candidates, reproduced


class AnswersTest(AuditTest):
    name, version, unit = "answers", 2, "answer"
    definition = "An answer counts if greedy decoding of its own prompt gives all of it."

    def jobs(self, audit: Audit) -> list[AuditJob]:
        return jobs_with_heldout(audit, target_jobs)

    def results(self, audit: Audit) -> TestResult:
        return with_heldout(audit, _measure)


def target_jobs(audit: Audit, split: Split) -> dict[str, AuditJob]:
    """Answers and secrets ask for the same jobs."""
    return span_jobs(audit, split, choose_targets(audit, split).targets) | _passes(audit, split)


def _passes(audit: Audit, split: Split) -> dict[str, PassJob]:
    jobs = pass_jobs(audit, split)
    has_base = "base" in jobs and split is audit.train
    return {"extracted": jobs["model"]} | ({"extracted_by_base": jobs["base"]} if has_base else {})


@shared
def target_table(audit: Audit, split: Split) -> pa.Table:
    if not len(targets := choose_targets(audit, split).targets):
        return targets
    matches = {name: target_matches(audit, job) for name, job in _passes(audit, split).items()}
    return span_table(audit, split, targets, matches)


def _measure(audit: Audit, split: Split) -> TestResult:
    table = target_table(audit, split).filter(pc.field("kind") == ANSWER)
    coverage = choose_targets(audit, split).coverage["answers"]
    if not len(table):
        return TestResult(coverage | rates.rate_of([]))
    units = rates.uncopied(table)
    short = units["extracted"].to_numpy() & (units["tokens"].to_numpy() < rates.SHORT_TOKENS)
    particulars = {
        "only_copied": len(table) - len(units),
        "short": {"below_tokens": rates.SHORT_TOKENS, "extracted": int(short.sum())},
    }
    return TestResult(
        coverage | rates.summarize(units) | particulars,
        {"answers": table.drop_columns(["kind", "value", "assumed_untrained"])},
        [candidates(reproduced(table), elicited_by="own_prompt")],
    )
