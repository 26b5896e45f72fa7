"""`byheart explain`: features, analyses and predictors, added to a finished audit. Its own files are never touched."""

import hashlib
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from byheart import progress
from byheart.data.tokenizer import tokenizer_fingerprint
from byheart.data.tokens.counts import count_sequences
from byheart.errors import InputError
from byheart.files import publish_json
from byheart.lm.audit.saved_corpus import audited_corpus
from byheart.lm.audit.saved_run import audited_model
from byheart.lm.copies import Copies
from byheart.lm.explain import analyses, features, predictors
from byheart.lm.explain.code.classifier import CodeClassifier
from byheart.lm.explain.feature_table import Columns
from byheart.lm.explain.forecast import PREDICTOR, describe_predictor
from byheart.lm.explain.jobs import GenerationJob, PerplexityJob, TextJob
from byheart.lm.explain.matches import MATCHES, Embedder, EmbeddingJob, MatchJob
from byheart.lm.explain.selection import Selection, select
from byheart.lm.settings import ExplainSettings
from byheart.models.language_model import ScoringModel
from byheart.runs.executors import Executor
from byheart.runs.run import EXPLANATION, Run
from byheart.runs.shards import Job
from byheart.runs.tables import publish_table, read_whole
from byheart.stats import weighted_rate

NEAR_VERBATIM = 0.75  # similarity, after Ippolito et al. (arXiv 2210.17546), who put it on BLEU


def run_explain(
    run: Run, given_model: Any, given_tokenizer: Any, settings: ExplainSettings, executor: Executor
) -> Run | None:
    if not run.summary["windows"]["tested"]:
        raise InputError(
            f"{run.path} has no windows to explain. Audit with fewer --prompt-tokens and --continuation-tokens."
        )
    corpus, audit = audited_corpus(run), run.manifest["settings"]
    given_counts = None if settings.token_counts is None else features.read_token_counts(settings.token_counts)
    counts = features.count_tokens(corpus.tokens) if given_counts is None else given_counts
    features.check_covers(counts, corpus.tokens)
    loading = settings.loading | {"device_name": executor.device(settings.device)}
    model, tokenizer = audited_model(run, given_model, given_tokenizer, settings.batch_size, **loading)
    if tokenizer is None:
        raise InputError("The audit had no tokenizer, and most features need text. Name one with --tokenizer.")
    table = select(run, settings.sample, settings.seed)
    positions = corpus.starts(table["document"].to_numpy()) + table["offset"].to_numpy()
    leading = run.summary["leading_tokens"]
    selection = Selection(corpus, positions, audit["prompt_tokens"], audit["continuation_tokens"], tokenizer, leading)
    with executor.working(run.path):
        jobs = _jobs(selection, table, model, counts, run.path, settings, executor)
        if executor.stops_at_share(jobs.items(), run.path):
            return None
        for name, column in _features(jobs, selection, run.path, executor).items():
            table = table.append_column(name, column)
        columns, copies = Columns.of(table), audit["recitation_duplicates"]
        groups = Copies(corpus, np.unique(columns.documents)).first(columns.documents)
        with progress.step("Analysing"):
            tables = {
                "features": table,
                "correlations": analyses.correlations(columns, settings.seed),
                "divergence": analyses.divergences(columns, copies, settings.seed),
            }
        studied = predictors.study(columns, float(counts.sum()), copies, settings.seed)
        summary = {
            "settings": settings.described(),
            "windows": {"rows": len(table), "sampled": int(table["sampled"].to_numpy().sum())},
            "kinds": _kinds(columns._replace(documents=groups)),
            "free_running": _free_running(table.append_column("group", pa.array(groups)))
            if settings.free_running
            else None,
            "least_rows": analyses.LEAST_ROWS,
            **studied.summary,
        }
        saved = None
        if studied.predictors:
            tested = studied.tables["predictors"].to_pylist()
            saved = describe_predictor(studied.predictors["data_only"], tested, run, tokenizer, counts)
        _publish(run.path, summary, tables | studied.tables, saved)
    return Run.open(run.path)


def _jobs(
    selection: Selection,
    table: pa.Table,
    model: ScoringModel,
    counts: features.Array,
    folder: Path,
    settings: ExplainSettings,
    executor: Executor,
) -> dict[str, Job]:
    """By title. Matching needs every embedding, so those are computed here."""
    device = executor.device(settings.device)
    classifier = CodeClassifier(settings.classifier, settings.code_label, device)
    embedder = None if settings.embedder is None else Embedder(str(settings.embedder), device)
    with progress.step("Loading the other models"):
        text = tokenizer_fingerprint(selection.tokenizer)
        reading, embedding = (text, classifier.fingerprint()), (text, embedder and embedder.fingerprint())
    named, table_digest = selection.job_name, hashlib.sha256(counts.data).hexdigest()
    jobs: dict[str, Job] = {
        "Reading windows": TextJob(named("text", reading, table_digest), selection, counts, classifier)
    }
    if embedder:
        vectors = executor.run(
            EmbeddingJob(named("embeddings", embedding), selection, embedder), folder, "Embedding windows"
        )
        sampled = table["sampled"].to_numpy()
        name = named("matches", embedding, settings.cosine, sampled.tobytes())
        jobs["Matching windows"] = MatchJob(name, selection, vectors, sampled, settings.cosine, device)
    jobs["Measuring perplexity"] = PerplexityJob(named("perplexity"), selection, model)
    if settings.free_running:
        extracted = table["extracted"].to_numpy()
        jobs["Generating"] = GenerationJob(named("free-running", text), selection, model, extracted)
    return jobs


def _features(jobs: dict[str, Job], selection: Selection, folder: Path, executor: Executor) -> dict[str, Any]:
    rows = len(selection.positions)
    columns = dict.fromkeys(MATCHES, pa.nulls(rows, pa.int64()))
    for title, job in jobs.items():
        parts = read_whole(executor.run(job, folder, title))
        columns.update(zip(parts.column_names, parts.columns, strict=True))
    if "output_ids" in columns:
        outputs = columns.pop("output_ids").combine_chunks().flatten().to_numpy()
        length, corpus = selection.continuation_tokens, selection.corpus
        pool = outputs.astype(corpus.tokens.dtype)
        found = count_sequences(corpus.tokens, corpus.ends, pool, np.arange(rows) * length, length)
        columns["output_duplicates"] = pa.array(found * (pool == outputs).reshape(-1, length).all(1))
    return columns


def _share(hits: features.Array, weights: features.Array, documents: features.Array) -> dict[str, Any]:
    """Of all the tested windows that these rows stand for."""
    rate, low, high = weighted_rate(hits, documents, weights)
    return {"windows": len(hits), "hits": int(hits.sum()), "rate": rate, "low": low, "high": high}


def _kinds(columns: Columns) -> dict[str, Any]:
    kinds = {"code": columns.take(columns.is_code), "prose": columns.take(~columns.is_code)}
    return {name: _share(some.extracted, some.weights, some.documents) for name, some in kinds.items()}


def _free_running(table: pa.Table) -> dict[str, Any]:
    """What became of the windows that were not extracted."""
    missed = table.filter(~table["extracted"].to_numpy())
    score, similarity, copies, *rest = (
        missed[name].to_numpy() for name in ("memorization_score", "similarity", "output_duplicates", "weight", "group")
    )
    outcomes = {"near_verbatim": similarity >= NEAR_VERBATIM, "other_training_text": (copies > 0) & (score < 1)}
    return {name: _share(hits, *rest) for name, hits in outcomes.items()} | {"similarity": NEAR_VERBATIM}


def _publish(folder: Path, summary: dict[str, Any], tables: dict[str, pa.Table], predictor: Any) -> None:
    """Without its summary, an explanation does not exist. So old and new tables are never read as one."""
    for name in (EXPLANATION, PREDICTOR):
        (folder / name).unlink(missing_ok=True)
    for name, table in tables.items():
        publish_table(folder / f"{name}.parquet", table.schema, [table])
    if predictor:
        publish_json(folder / PREDICTOR, predictor)
    publish_json(folder / EXPLANATION, summary | {"tables": list(tables)})
