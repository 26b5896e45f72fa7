"""All the tests of one corpus, from shards to its tables: windows, answers and secrets."""

import hashlib
import logging
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache, cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from byheart.data.tokenizer import decode, leading_tokens
from byheart.data.tokens.store import StoredCorpus
from byheart.lm.audit_tests.jobs import ChanceJob, CopiesJob, ReplyJob, TargetJob
from byheart.lm.audit_tests.passages import split_text
from byheart.lm.audit_tests.secret_search import SecretsJob
from byheart.lm.audit_tests.targets import ANSWER, PLACES, Chosen, choose_targets
from byheart.lm.audit_tests.windows import SPANS, VERSION, CountingJob, ExtractionJob, join_spans
from byheart.lm.backends.sampling import Sampling, tries_needed
from byheart.lm.backends.span_scorer import Array
from byheart.lm.copies import Copies
from byheart.lm.pii import Values, holds
from byheart.lm.places import Lines
from byheart.lm.prompts import Prompts
from byheart.lm.repetition import detect_template
from byheart.lm.settings import AuditSettings
from byheart.lm.taxonomy import CATEGORIES, categorize, exposures
from byheart.lm.windows import Windows
from byheart.models.causal import CausalModel
from byheart.runs.executors import Executor
from byheart.runs.parts import job_name, stale_jobs
from byheart.runs.shards import Job
from byheart.runs.tables import Feed, publish_table, read_whole

_log = logging.getLogger(__name__)

CHANCES = {"tries_50": 0.5, "tries_95": 0.95}

_PROMPT_TOKENS = 96  # kept as text beside a finding


@dataclass
class Examination:
    """`prefix` goes before the names of jobs and tables. Duplicates are counted in the `training` corpus.

    On a held-out corpus, the `base` only replies to the prompts, since those can draw out training secrets too.
    """

    prefix: str
    corpus: StoredCorpus
    training: StoredCorpus
    model: CausalModel
    base: CausalModel | None
    tokenizer: Any
    settings: AuditSettings
    folder: Path
    executor: Executor
    has_stake: bool = False  # another corpus has secrets that replies to these prompts could give away
    left_out: frozenset[int] = frozenset()  # documents that no test takes

    @cached_property
    def windows(self) -> Windows:
        return Windows(self.corpus, self.settings, self.left_out)

    @cached_property
    def copies(self) -> Copies:
        """Among the documents whose windows are tested."""
        return Copies(self.corpus, self.windows.tested_documents())

    @cached_property
    def prompts(self) -> Prompts:
        return Prompts(self.corpus, leading_tokens(self.tokenizer))

    @cached_property
    def extraction(self) -> ExtractionJob:
        name = self._name("extraction", self._model_key(self.model), self.windows.key)
        return ExtractionJob(name, self.model, self.tokenizer, self.windows, self.settings.batch_size)

    @cached_property
    def _search(self) -> SecretsJob:
        return SecretsJob(self.corpus, self.tokenizer, self.settings.rules, self.settings.sample, self.settings.seed)

    @cached_property
    def chosen(self) -> Chosen:
        limits = [each.context_tokens for each in (self.model, self.base) if each]
        return choose_targets(
            self._search,
            self.prompts,
            self.folder,
            self.executor,
            context=min(filter(None, limits), default=None),
            replies=self.settings.replies,
            has_stake=self.has_stake,
            left_out=self.left_out,
        )

    @cached_property
    def values(self) -> list[str]:
        """Of the tested secrets."""
        return self.chosen.targets["value"].drop_null().unique().to_pylist()

    @property
    def _tests_base(self) -> bool:
        return self.base is not None and not self.prefix

    @property
    def _sampling(self) -> Sampling | None:
        settings = self.settings
        return Sampling(settings.temperature or 1.0, settings.top_k, settings.top_p) if settings.samples else None

    def _name(self, kind: str, *inputs: Any) -> str:
        return job_name(self.prefix + kind, VERSION, *inputs)

    def _model_key(self, model: CausalModel) -> list[Any]:
        return [model.fingerprint, model.config_fingerprint(), model.dtype, self.prompts.leading]

    def _places_key(self, table: pa.Table) -> list[Any]:
        places = np.stack([table[name].to_numpy() for name in PLACES.names])
        return [self.corpus.key, hashlib.sha256(places.tobytes()).hexdigest()]

    @cached_property
    def _counting(self) -> CopiesJob:
        name = self._name("copies", self._places_key(self.chosen.targets), self.training.key)
        return CopiesJob(name, self.corpus, self.chosen.targets, self.training)

    @cached_property
    def _jobs(self) -> dict[str, tuple[Job, str]]:
        """Every job, with its title, by its kind. Its name tells all that its parts depend on."""
        jobs: dict[str, tuple[Job, str]] = {}
        windows, size, sampling = self.windows, self.settings.batch_size, self._sampling
        targets, prompts = self.chosen.targets, self.chosen.prompts
        of_targets, of_prompts = self._places_key(targets), self._places_key(prompts)

        def add(kind: str, title: str, job: Any, model: CausalModel, key: Any, *rest: Any, **named: Any) -> None:
            name = self._name(kind, self._model_key(model), key)
            jobs[kind] = job(name, model, self.tokenizer, *rest, **named), title

        counting = CountingJob(self._name("duplicates", windows.key, self.training.key), windows, self.training)
        jobs["extraction"] = self.extraction, "Testing windows"
        jobs["duplicates"] = counting, "Counting duplicates"
        jobs["copies"] = self._counting, "Counting copies by length"
        key = [of_targets, sampling]
        add("targets", "Testing records", TargetJob, self.model, key, size, self.corpus, targets, sampling)
        add("replies", "Letting it reply", ReplyJob, self.model, of_prompts, size, self.corpus, prompts)
        if sampling:
            add("chances", "Sampling chances", ChanceJob, self.model, [windows.key, sampling], size, windows, sampling)
        if self.base and self._tests_base:
            add("base", "Testing the base", ExtractionJob, self.base, windows.key, windows, size, templates=False)
            add("base-targets", "Testing the base", TargetJob, self.base, of_targets, size, self.corpus, targets)
        if self.base and (self._tests_base or self.has_stake):
            add("base-replies", "Letting the base reply", ReplyJob, self.base, of_prompts, size, self.corpus, prompts)
        for length in () if self.prefix else self.settings.prompt_lengths:
            kind, title = f"prompt-{length}", f"Prompts of {length}"
            if length <= windows.prompt_tokens:
                add(kind, title, ExtractionJob, self.model, windows.key, windows, size, length, templates=False)
            add(f"{kind}-targets", title, TargetJob, self.model, of_targets, size, self.corpus, targets, None, length)
        if stale_jobs(self.folder, [job.name for job, _ in jobs.values()]):
            _log.info("Some earlier parts are of another release or of other items, so their work is done again.")
        return jobs

    @property
    def job_names(self) -> list[str]:
        return [self._search.name, *(job.name for job, _ in self._jobs.values())]

    def _title(self, title: str) -> str:
        return f"Held-out: {title.lower()}" if self.prefix else title

    def parts(self, name: str) -> list[Path]:
        job, title = self._jobs[name]
        return self.executor.run(job, self.folder, self._title(title)) if job.shards.items else []

    def do_share(self) -> None:
        """This task's shards of them."""
        for job, title in self._jobs.values():
            if job.shards.items:
                self.executor.stops_at_share([(self._title(title), job)], self.folder)

    def publish_spans(self) -> Path:
        extraction, counting, schema, feeds = self.parts("extraction"), self.parts("duplicates"), SPANS, {}
        if self._tests_base:
            feeds["extracted_by_base"] = Feed(self.parts("base"), "extracted")
            schema = schema.append(pa.field("extracted_by_base", pa.bool_()))
        if self._sampling:
            feeds["log_probability"] = Feed(self.parts("chances"), "log_probability")
            schema = pa.schema([*schema, *((name, pa.float64()) for name in ("log_probability", *CHANCES))])

        def pieces() -> Iterator[pa.Table]:
            for piece in join_spans(extraction, counting, self.settings):
                yield _with(piece, _with_tries({name: feed.take(len(piece)) for name, feed in feeds.items()}))

        publish_table(path := self.folder / f"{self.prefix}spans.parquet", schema, pieces())
        return path

    def target_verdicts(self, name: str) -> dict[str, Array]:
        table = read_whole(self.parts(name))
        return {name: table[name].to_numpy() for name in table.column_names}

    def target_tables(self, other: "Examination | None" = None) -> dict[str, pa.Table]:
        """Those of "answers" and "secrets" that have rows.

        Secrets are sought in the replies to the `other` corpus's prompts too, so every control meets the same prompts.
        """
        targets = self.chosen.targets
        if not len(targets):
            return {}
        columns, copied = _with_tries(self.target_verdicts("targets")), targets["copied"].to_numpy()
        asked = {"volunteered_in": self}
        if other:
            asked["volunteered_in_heldout" if other.prefix else "volunteered_in_training"] = other
        of_secrets = {name: self._volunteered(each, "replies") for name, each in asked.items()}
        of_secrets["leaked"] = _leaked(columns["extracted"] & ~copied, *of_secrets.values())
        if self._tests_base:
            columns["extracted_by_base"] = own = self.target_verdicts("base-targets")["extracted"]
            by_base = [self._volunteered(each, "base-replies") for each in asked.values()]
            of_secrets["leaked_by_base"] = _leaked(own & ~copied, *by_base)
        table = _with(targets, columns | of_secrets | self._described(targets.to_pylist()))
        is_answer = pc.equal(table["kind"], ANSWER)
        tables = {
            "answers": table.filter(is_answer).drop_columns(["kind", "value", "assumed_untrained", *of_secrets]),
            "secrets": table.filter(pc.invert(is_answer)),
        }
        return {name: each for name, each in tables.items() if len(each)}

    def replies(self, audited: "Examination") -> pa.Table:
        """The replies table, which names the secrets of the `audited` corpus that each reply gave away."""
        replies = self._replies("replies")
        groups = [[_group(value.encode()) for value in each] for each in self._given_away(replies, audited.values)]
        return replies.append_column("leaked_groups", pa.array(groups, pa.list_(pa.int64())))

    def _replies(self, name: str) -> pa.Table:
        parts = self.parts(name)
        return self.chosen.prompts.append_column(
            "reply", read_whole(parts)["reply"] if parts else pa.array([], pa.string())
        )

    def _given_away(self, replies: pa.Table, values: list[str]) -> Iterator[list[str]]:
        """For each of its replies, the values that the reply holds and its prompt does not."""
        sought = Values(values)
        for row in replies.to_pylist():
            if found := sought.held_by(row["reply"]):
                ids = self.prompts.tokens(row["document"], row["offset"], row["prompt_tokens"])
                prompt = decode(self.tokenizer, ids)
                found = [value for value in found if not holds(prompt, value)]
            yield found

    def _volunteered(self, asked: "Examination", name: str) -> pa.Array:
        """For each target, the first document of `asked` whose prompt drew its value out."""
        replies, drawn = asked._replies(name), dict[str, int]()
        for document, values in zip(
            replies["document"].to_pylist(), asked._given_away(replies, self.values), strict=True
        ):
            for value in values:
                drawn.setdefault(value, document)
        return pa.array(map(drawn.get, self.chosen.targets["value"].to_pylist()), pa.int64())

    def _described(self, rows: list[dict[str, Any]]) -> dict[str, Any]:
        """What the corpus alone says of each target."""
        corpus, training, described = self.corpus, self.training, []
        lines = Lines(corpus, self.tokenizer)
        record_group = cache(lambda document: _group(np.ascontiguousarray(corpus.document(document)).data))
        for row in rows:
            shown = min(row["prompt_tokens"], _PROMPT_TOKENS)
            ids = self.prompts.tokens(row["document"], row["offset"], shown, row["tokens"])
            prompt, text = split_text(self.tokenizer, ids[:shown], ids[shown:])
            group = record_group(row["document"]) if row["kind"] == ANSWER else _group(row["value"].encode())
            template = detect_template(text) if self.tokenizer else None
            described.append((template, group, lines.place(row["document"], row["offset"]), prompt, text))
        templates, groups, places, prompts, texts = zip(*described, strict=True)
        duplicates = self._counting.joined(self.parts("copies"))
        if corpus is training:  # a secret may be tokenized in several ways
            copies = Counter(row["value"] for row in rows if row["value"])
            duplicates = np.maximum(duplicates, [copies[row["value"]] for row in rows])
        duplicates = exposures(duplicates, self.settings.epochs)
        category = categorize(
            duplicates, np.array([each is not None for each in templates]), self.settings.recitation_duplicates
        )
        return {
            "duplicates": duplicates,
            "template": pa.array(templates, pa.string()),
            "category": pa.array(CATEGORIES).take(category),
            "group": pa.array(groups, pa.int64()),
            "place": pa.array(places),
            "prompt": pa.array(prompts, pa.large_string()),
            "text": pa.array(texts, pa.large_string()),
        }


def _group(content: Any) -> int:
    return int.from_bytes(hashlib.blake2b(content, digest_size=8).digest(), "little", signed=True)


def _leaked(forced: Array, *volunteered: pa.Array) -> Array:
    return np.any([forced, *(each.is_valid().to_numpy(zero_copy_only=False) for each in volunteered)], 0)


def _with_tries(columns: dict[str, Any]) -> dict[str, Any]:
    if "log_probability" not in columns:
        return columns
    return columns | {name: tries_needed(columns["log_probability"], chance) for name, chance in CHANCES.items()}


def _with(table: pa.Table, columns: dict[str, Any]) -> pa.Table:
    for name, column in columns.items():
        table = table.append_column(name, column if isinstance(column, pa.Array) else pa.array(column))
    return table
