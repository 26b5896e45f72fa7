"""The people of an audit: those that --subject chooses, and what the model gave out of each."""

import hashlib
import logging
from collections.abc import Iterable
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from byheart import progress
from byheart.data.readers.inputs import Inputs
from byheart.data.readers.subjects import subject_name
from byheart.data.subjects import Subjects, read_subjects
from byheart.errors import InputError
from byheart.lm.audit_tests.common.blocks import blocks_of
from byheart.lm.audit_tests.common.targets import choose_targets
from byheart.lm.audit_tests.protocol import Audit, Split
from byheart.lm.audit_tests.registry import TESTS
from byheart.lm.settings import AuditSettings
from byheart.runs.findings import SEVERITIES, Pieces, merged
from byheart.runs.summaries.audit import SubjectsSummary
from byheart.runs.tables import with_columns

_log = logging.getLogger(__name__)

SUBJECTS = pa.schema(
    [("subject", pa.string()), ("records", pa.int64()), ("findings", pa.int64()), ("severity", pa.string())]
)

_NAMED = 5  # unknown subjects in a message


@dataclass(frozen=True)
class People:
    subjects: Subjects
    chosen: NDArray[np.int64] | None  # the numbers of those that --subject names; None for everybody
    similar: int = 0  # others, whose names differ from a chosen one only in case or spaces

    def applied_to(self, train: Split) -> Split:
        """With each document's subject, and without the documents of those who were not chosen."""
        numbers = self.subjects.of_documents
        if len(numbers) != len(train.corpus.ends):
            raise InputError("The corpus gave other records when it was read again. Pass it as a list or a file.")
        others = [] if self.chosen is None else np.flatnonzero(~np.isin(numbers, self.chosen)).tolist()
        return replace(train, left_out=frozenset(others), subjects=numbers.astype(np.int64))

    def with_subject(self, piece: pa.Table) -> pa.Table:
        return with_columns(piece, {"subject": self.subjects.named(piece["document"].to_numpy())})

    def table(self, candidates: Pieces, findings: Iterable[pa.Table]) -> pa.Table:
        """A row for each person, the worst first. A finding counts for everybody in whose records it was found."""
        total, severities = len(self.subjects.names), dict[bytes, str]()
        for piece in findings:
            keys = map(_key, piece["sensitive"].to_pylist(), piece["text"].to_pylist())
            severities.update(zip(keys, piece["severity"].to_pylist(), strict=True))
        counts, worst = np.zeros(total, np.int64), np.full(total, len(SEVERITIES))
        for piece in merged(lambda: map(self._owned, candidates())):
            for row in piece.select(["sensitive", "text", "severity"]).to_pylist():
                text, _, owner = row["text"].rpartition("\0")
                number, severity = int(owner), severities.get(_key(row["sensitive"], text), row["severity"])
                counts[number] += 1
                worst[number] = min(worst[number], SEVERITIES.index(severity))
        shown = np.arange(total) if self.chosen is None else self.chosen
        shown = shown[np.lexsort((shown, -counts[shown], worst[shown]))]
        severity = pa.array([*SEVERITIES, None]).take(worst[shown])
        return pa.table(
            [self.subjects.names.take(shown), self.subjects.records[shown], counts[shown], severity], SUBJECTS
        )

    def _owned(self, piece: pa.Table) -> pa.Table:
        """The candidates that are somebody's. Each text ends in its subject's number, to merge person by person."""
        numbers = self.subjects.of_documents[piece["document"].to_numpy()]
        texts = [f"{text}\0{number}" for text, number in zip(piece["text"].to_pylist(), numbers.tolist(), strict=True)]
        return with_columns(piece, {"text": pa.array(texts, pa.large_string())}).filter(numbers >= 0)

    def summary(self, table: pa.Table) -> SubjectsSummary:
        worst = table["severity"].drop_null().to_pylist()
        return {
            "field": self.subjects.field,
            "total": len(self.subjects.names),
            "selected": None if self.chosen is None else len(self.chosen),
            "similar": self.similar,
            "without": self.subjects.without,
            "worst": {severity: worst.count(severity) for severity in SEVERITIES},
        }

    def doubts(self, audit: Audit) -> list[str]:
        """Whoever was asked about, and has no record that could be tested, is not known to be safe."""
        if self.chosen is None:
            return []
        reached = np.union1d(audit.train.windows.tested_documents(), choose_targets(audit, audit.train).documents)
        if "scan" in audit.tests and not TESTS["scan"].skip_reason(audit):
            blocks = blocks_of(audit, audit.train).table
            reached = np.union1d(reached, blocks.filter(pc.field("tokens") >= pc.field("run"))["document"].to_numpy())
        if not len(missed := np.setdiff1d(self.chosen, self.subjects.of_documents[reached])):
            return []
        return [
            f"For {len(missed):,} of the {len(self.chosen):,} chosen subjects, no record could be tested. "
            "Leave out any --sample, or lower --prompt-tokens and --continuation-tokens."
        ]


def _key(sensitive: bool, text: str) -> bytes:
    return hashlib.blake2b(repr((sensitive, text)).encode(), digest_size=8).digest()


def find_people(inputs: Inputs, settings: AuditSettings) -> People | None:
    """None without --subject-field."""
    if not settings.subject_field:
        return None
    with progress.step("Reading the subjects") as advance:
        subjects = read_subjects(inputs, advance)
    if not settings.subject:
        return People(subjects, None)
    wanted = {subject_name(each, "--subject") or "" for each in settings.subject}
    alike: dict[str, dict[str, int]] = {_folded(name): {} for name in wanted}
    for number, name in enumerate(subjects.names.to_pylist()):
        if _folded(name) in alike:
            alike[_folded(name)][name] = number
    if unknown := sorted(name for name in wanted if name not in alike[_folded(name)]):
        raise _unknown(unknown, any(alike[_folded(name)] for name in unknown), subjects, settings.redact)
    if similar := sum(map(len, alike.values())) - len(wanted):
        _log.warning(
            "Other subjects (%d) differ from a chosen one only in case or spaces, and are not tested. "
            "If they are the same person, add them to --subject.",
            similar,
        )
    return People(subjects, np.array(sorted(alike[_folded(name)][name] for name in wanted)), similar)


def _folded(name: str) -> str:
    return "".join(name.split()).casefold()


def _unknown(names: list[str], has_similar: bool, subjects: Subjects, redact: bool) -> InputError:
    which = (
        f"{len(names):,} of the given subjects" if redact else "the subject " + " or ".join(map(repr, names[:_NAMED]))
    )
    hint = "One differs only in case or spaces" if has_similar else "None differs only in case or spaces"
    total = len(subjects.names)
    return InputError(
        f"No record has {which}. The field {subjects.field!r} names {total:,} subject{'s' * (total != 1)}. {hint}. "
        "Give --subject exactly as the records spell it."
    )
