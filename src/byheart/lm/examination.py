"""All the tests of one corpus, from shards to its tables: windows, answers and secrets."""

import hashlib
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from byheart.data.store import StoredCorpus
from byheart.data.tokenizing import decode
from byheart.lm.jobs import SPANS, CountingJob, ExtractionJob, join_spans
from byheart.lm.passages import split_text
from byheart.lm.patterns import Values, holds
from byheart.lm.sampling import Sampling, tries_needed
from byheart.lm.scoring import Array
from byheart.lm.settings import AuditSettings
from byheart.lm.target_jobs import ChanceJob, CopiesJob, ReplyJob, TargetJob
from byheart.lm.targets import ANSWER, Chosen, SecretsJob, choose_targets
from byheart.lm.taxonomy import CATEGORIES, categorize, exposures
from byheart.lm.templates import detect_template
from byheart.lm.windows import Windows
from byheart.nets.causal import CausalModel
from byheart.runs.shards import Job, run_job, run_share
from byheart.runs.tables import Feed, publish_table, read_whole

CHANCES = {"tries_50": 0.5, "tries_95": 0.95}

_PROMPT_TOKENS = 96  # kept as text beside a finding


@dataclass
class Examination:
    """`prefix` goes before the names of jobs and tables. Duplicates are counted in the `training` corpus."""

    prefix: str
    corpus: StoredCorpus
    training: StoredCorpus
    model: CausalModel
    base: CausalModel | None
    tokenizer: Any
    settings: AuditSettings
    folder: Path
    has_stake: bool = False  # another corpus has secrets that replies to these prompts could give away

    @cached_property
    def windows(self) -> Windows:
        return Windows(self.corpus, self.settings)

    @cached_property
    def extraction(self) -> ExtractionJob:
        return ExtractionJob(
            f"{self.prefix}extraction", self.model, self.tokenizer, self.windows, self.settings.batch_size
        )

    @cached_property
    def chosen(self) -> Chosen:
        settings, limits = self.settings, [each.context_tokens for each in (self.model, self.base) if each]
        job = SecretsJob(self.corpus, self.tokenizer, settings.rules, settings.sample, settings.seed)
        return choose_targets(
            job, self.folder, min(filter(None, limits), default=None), settings.replies, self.has_stake
        )

    @property
    def values(self) -> list[str]:
        """Of the tested secrets."""
        return self.chosen.targets["value"].drop_null().unique().to_pylist()

    @property
    def _sampling(self) -> Sampling | None:
        settings = self.settings
        return Sampling(settings.temperature or 1.0, settings.top_k, settings.top_p) if settings.samples else None

    @cached_property
    def _copies(self) -> CopiesJob:
        return CopiesJob(f"{self.prefix}copies", self.corpus, self.chosen.targets, self.training)

    @cached_property
    def _jobs(self) -> dict[str, tuple[Job, str]]:
        """Every job, with its title, by its name without the prefix."""
        jobs: dict[str, tuple[Job, str]] = {}
        windows, batch_size, targets = self.windows, self.settings.batch_size, (self.corpus, self.chosen.targets)

        def add(name: str, title: str, kind: Any, model: CausalModel, *rest: Any, **named: Any) -> None:
            jobs[name] = kind(self.prefix + name, model, self.tokenizer, *rest, **named), title

        jobs["extraction"] = self.extraction, "Testing windows"
        jobs["duplicates"] = CountingJob(f"{self.prefix}duplicates", windows, self.training), "Counting duplicates"
        jobs["copies"] = self._copies, "Counting copies by length"
        add("targets", "Testing records", TargetJob, self.model, batch_size, *targets, self._sampling)
        add("replies", "Letting it reply", ReplyJob, self.model, batch_size, self.corpus, self.chosen.prompts)
        if self._sampling:
            add("chances", "Sampling chances", ChanceJob, self.model, batch_size, windows, self._sampling)
        if self.base:
            add("base", "Testing the base", ExtractionJob, self.base, windows, batch_size, templates=False)
            add("base-targets", "Testing the base", TargetJob, self.base, batch_size, *targets)
            add(
                "base-replies",
                "Letting the base reply",
                ReplyJob,
                self.base,
                batch_size,
                self.corpus,
                self.chosen.prompts,
            )
        for length in () if self.prefix else self.settings.prompt_lengths:
            name, title = f"prompt-{length}", f"Prompts of {length}"
            if length <= windows.prompt_tokens:
                add(name, title, ExtractionJob, self.model, windows, batch_size, length, templates=False)
            add(f"{name}-targets", title, TargetJob, self.model, batch_size, *targets, prompt_tokens=length)
        return jobs

    def _title(self, title: str) -> str:
        return f"Held-out: {title.lower()}" if self.prefix else title

    def parts(self, name: str) -> list[Path]:
        job, title = self._jobs[name]
        return run_job(job, self.folder, self._title(title)) if job.shards.items else []

    def do_share(self) -> None:
        """This task's shards of them."""
        for job, title in self._jobs.values():
            if job.shards.items:
                run_share(job, self.folder, self._title(title))

    def publish_spans(self) -> Path:
        extraction, counting, schema, feeds = self.parts("extraction"), self.parts("duplicates"), SPANS, {}
        if self.base:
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

    def target_tables(self, heldout: "Examination | None" = None) -> dict[str, pa.Table]:
        """Those of "answers" and "secrets" that have rows. Replies to `heldout` prompts can give secrets away too."""
        targets = self.chosen.targets
        if not len(targets):
            return {}
        columns, copied = _with_tries(self.target_verdicts("targets")), targets["copied"].to_numpy()
        drawn = {"volunteered_in": self._volunteered(self, "replies")}
        drawn |= {"volunteered_in_heldout": self._volunteered(heldout, "replies")} if heldout else {}
        columns |= drawn | {"leaked": _leaked(columns["extracted"] & ~copied, *drawn.values())}
        if self.base:
            columns["extracted_by_base"] = own = self.target_verdicts("base-targets")["extracted"]
            columns["leaked_by_base"] = _leaked(own & ~copied, self._volunteered(self, "base-replies"))
        table = _with(targets, columns | self._described(targets.to_pylist()))
        is_answer = pc.equal(table["kind"], ANSWER)
        of_secrets = ["kind", "value", "copied", *drawn, "leaked", *["leaked_by_base"] * bool(self.base)]
        tables = {
            "answers": table.filter(is_answer).drop_columns(of_secrets),
            "secrets": table.filter(pc.invert(is_answer)),
        }
        return {name: each for name, each in tables.items() if len(each)}

    def replies(self, name: str = "replies") -> pa.Table:
        parts = self.parts(name)
        return self.chosen.prompts.append_column(
            "reply", read_whole(parts)["reply"] if parts else pa.array([], pa.string())
        )

    def _volunteered(self, asked: "Examination", name: str) -> pa.Array:
        """For each target, the first document of `asked` whose prompt drew its value out without holding it."""
        values, drawn = Values(self.values), dict[str, int]()
        for row in asked.replies(name).to_pylist():
            for value in values.within(row["reply"]):
                prompt = asked.corpus.document(row["document"])[row["offset"] - row["prompt_tokens"] : row["offset"]]
                if value not in drawn and not holds(decode(self.tokenizer, prompt), value):
                    drawn[value] = row["document"]
        return pa.array(map(drawn.get, self.chosen.targets["value"].to_pylist()), pa.int64())

    def _described(self, rows: list[dict[str, Any]]) -> dict[str, Any]:
        """What the corpus alone says of each target."""
        corpus, training, described = self.corpus, self.training, []
        for row in rows:
            tokens, start = corpus.document(row["document"]), row["offset"]
            shown = tokens[start - min(row["prompt_tokens"], _PROMPT_TOKENS) : start]
            prompt, text = split_text(self.tokenizer, shown, tokens[start : start + row["tokens"]])
            is_answer = row["kind"] == ANSWER
            group = hashlib.blake2b(tokens.tobytes() if is_answer else row["value"].encode(), digest_size=8).digest()
            template = detect_template(text) if self.tokenizer else None
            described.append(
                (template, int.from_bytes(group, "little", signed=True), corpus.place(row["document"]), prompt, text)
            )
        templates, groups, places, prompts, texts = zip(*described, strict=True)
        duplicates = self._copies.joined(self.parts("copies"))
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
