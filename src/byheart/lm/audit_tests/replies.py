"""What does the model reply to the records' prompts, and which training secrets do the replies hold?"""

import pyarrow as pa
import pyarrow.compute as pc

from byheart.lm.audit_tests.common.controls import with_heldout
from byheart.lm.audit_tests.common.generation import ReplyJob, replies_of, values_given
from byheart.lm.audit_tests.common.spans import group_of
from byheart.lm.audit_tests.common.targets import choose_targets
from byheart.lm.audit_tests.protocol import Audit, Split, TestResult
from byheart.lm.audit_tests.secrets import SecretsTest, secrets_table
from byheart.runs.candidates import of_secrets


class RepliesTest(SecretsTest):
    """It has the jobs of secrets, since a finding says where its value stands and how many copies it has."""

    name, version, unit = "replies", 2, "reply"
    definition = "A generated reply counts if it holds a secret of the training data that its prompt does not."

    def results(self, audit: Audit) -> TestResult:
        return with_heldout(audit, _measure)


def _measure(audit: Audit, split: Split) -> TestResult:
    replies = replies_of(audit, ReplyJob(split, choose_targets(audit, split).prompts, audit.model))
    given = values_given(split, replies, choose_targets(audit, audit.train).values)
    groups = [[group_of(value.encode()) for value in values] for values in given]
    tables, findings = {}, []
    if len(replies):
        tables["replies"] = replies.append_column("leaked_groups", pa.array(groups, pa.list_(pa.int64())))
    if split is audit.train and len(secrets := secrets_table(audit, split)):
        findings.append(of_secrets(secrets, in_replies=True).filter(pc.field("reply_document").is_valid()))
    return TestResult({"prompts": len(replies), "leaking": sum(map(bool, groups))}, tables, findings)
