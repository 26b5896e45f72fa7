"""`byheart forecast`: a saved data-only predictor, applied to a corpus that no model has trained on yet."""

import dataclasses
import hashlib
import json
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from byheart import progress
from byheart.data.corpus import inputs_of, own_reading
from byheart.data.paths import anchored
from byheart.data.tokenizer import decode, load_tokenizer, tokenizer_fingerprint
from byheart.errors import InputError, first_line
from byheart.files import check_version, publish_json
from byheart.lm.audit.corpus_cache import stored
from byheart.lm.audit.summary import describe_corpus
from byheart.lm.audit_tests.common.window_jobs import CountingJob, join_spans, window_shards, window_templates
from byheart.lm.audit_tests.protocol import AuditJob, Split
from byheart.lm.explain import features
from byheart.lm.explain.feature_table import DATA_FEATURES, feature_values, schema_of
from byheart.lm.explain.regression import Cut, Predictor
from byheart.lm.places import DOCUMENTS, document_pieces
from byheart.lm.settings import AuditSettings, ForecastSettings
from byheart.lm.taxonomy import CATEGORIES
from byheart.lm.windows import Windows, check_testable
from byheart.runs.executors import Executor
from byheart.runs.folder import Work, begin, check_folder, locked
from byheart.runs.run import SUMMARY, Run
from byheart.runs.shards import Shards
from byheart.runs.tables import publish_table, with_columns

PREDICTOR = "predictor.json"
FORMAT, FORMAT_VERSION = "byheart-predictor", 1

RISKS = schema_of(
    int64=["document", "offset", "duplicates"], string=["template", "category"], float64=["risk"], bool=["flagged"]
)

_WINDOW = ["prompt_tokens", "continuation_tokens", "stride", "recitation_duplicates"]
_ENTRIES = {
    **dict.fromkeys(["model", "corpus_tokens", "predictor", "token_counts"], ()),
    "tokenizer": ("name", "fingerprint"),
    "windows": tuple(_WINDOW),
    "test": ("base_rate", "f1", "precision", "recall"),
}
_DOCUMENTS_NAMED = 20


def describe_predictor(
    predictor: Predictor, tested: list[dict[str, Any]], run: Run, tokenizer: Any, counts: features.Array
) -> dict[str, Any]:
    """All that a forecast needs, and no text."""
    name = anchored(getattr(tokenizer, "name_or_path", ""))
    return {
        "format": FORMAT,
        "format_version": FORMAT_VERSION,
        "model": run.summary["model"],
        "corpus_tokens": run.summary["tokens"]["total"],
        "tokenizer": {"name": name, "fingerprint": tokenizer_fingerprint(tokenizer)},
        "windows": {name: run.manifest["settings"][name] for name in _WINDOW},
        "test": next(row for row in tested if (row["predictor"], row["category"]) == ("data_only", "all")),
        "predictor": dataclasses.asdict(predictor),
        "token_counts": counts.tolist(),
    }


def _read_predictor(given: Path) -> tuple[dict[str, Any], Predictor]:
    path = given / PREDICTOR if given.is_dir() else given
    if not path.is_file():
        raise InputError(f"There is no {path}. byheart explain writes one for an audit with enough extracted windows.")
    try:
        saved = json.loads(path.read_bytes())
        if saved["format"] != FORMAT:
            raise ValueError("it is of another format")
        check_version(saved, FORMAT_VERSION, path)
        missing = [name for name in _ENTRIES if name not in saved]
        missing += [name for part, names in _ENTRIES.items() for name in names if name not in saved.get(part, names)]
        if missing:
            raise ValueError(f"it lacks {missing[0]}")
        predictor = Predictor(**saved["predictor"] | {"cuts": [Cut(*each) for each in saved["predictor"]["cuts"]]})
        total_tokens = features.read_token_counts(saved["token_counts"]).sum()
        predictor.risks(dict.fromkeys(DATA_FEATURES, np.ones(1)), total_tokens)  # fails if the parts do not fit
        return saved, predictor
    except InputError:
        raise
    except (ValueError, LookupError, TypeError) as error:
        raise InputError(
            f"{path} is no predictor ({first_line(error)}). Give the {PREDICTOR} of an explained audit."
        ) from error


@dataclasses.dataclass
class MeasuringJob(AuditJob):
    kind, title = "measures", "Measuring windows"

    token_counts: pa.Table  # one column, with a row for each id

    @property
    def shards(self) -> Shards:
        return window_shards(len(self.split.windows))

    def __call__(self, shard: int, advance: progress.Advance) -> pa.Table:
        windows, tokenizer = self.split.windows, self.split.tokenizer
        places = windows.places(self.shards[shard])
        tokens = windows.tokens(places)
        columns = {
            "document": places.documents,
            "offset": places.offsets,
            "template": pa.array(window_templates(tokens, windows.prompt_tokens, tokenizer), pa.string()),
            "huffman_bits": [features.huffman_bits(decode(tokenizer, window)) for window in tokens],
        }
        advance(len(tokens))
        return pa.table(columns | features.frequency_columns(tokens, self.token_counts["count"].to_numpy()))


def run_forecast(given: Path, corpus: Any, out: Path, given_tokenizer: Any, chosen: ForecastSettings) -> Run:
    saved, predictor = _read_predictor(given)
    settings = AuditSettings(**saved["windows"], **vars(chosen))
    relevant = {*_WINDOW, *vars(chosen)}
    result_affecting = {name: value for name, value in settings.result_affecting().items() if name in relevant}
    check_folder(out, "forecast", result_affecting)
    inputs = inputs_of(corpus, settings.reading, exclude=out)
    inputs.check_start()
    if given_tokenizer is None and not saved["tokenizer"]["name"]:
        raise InputError("The predictor's tokenizer has no name. Give it as --tokenizer.")
    tokenizer = load_tokenizer(saved["tokenizer"]["name"] if given_tokenizer is None else given_tokenizer)
    key = {"corpus": inputs.fingerprint(), "tokenizer": tokenizer_fingerprint(tokenizer)}
    if {inputs.tokenizer, key["tokenizer"]} - {None, saved["tokenizer"]["fingerprint"]}:
        raise InputError("The predictor was fitted with another tokenizer. Give that one as --tokenizer.")
    with locked(out):
        digest = hashlib.sha256(json.dumps(saved).encode()).hexdigest()
        fingerprints = key | {"predictor": digest, "way_of_reading": own_reading([inputs], settings.reading)}
        begin(out, Work("forecast", result_affecting, fingerprints, {"predictor": str(given)}))
        vocabulary, executor = max(tokenizer.get_vocab().values()) + 1, Executor()
        key |= vars(inputs.reading) | settings.training.store_key()
        store = stored(out, "corpus", inputs, tokenizer, settings.training, executor, key=key, vocabulary=vocabulary)
        split = Split("train", store, tokenizer, settings)
        check_testable(split.windows, "the corpus")
        # Counted in a smaller corpus, every token would seem common. One that the audit never met counts once.
        known = np.array(saved["token_counts"], float)
        counts = np.pad(known, (0, max(0, vocabulary - len(known)))).clip(min=1)
        jobs = MeasuringJob(split, pa.table({"count": counts})), CountingJob(split, split)
        measured, counted = (executor.run(job, out, job.title) for job in jobs)
        summary = _write_risks(out, split.windows, join_spans(measured, counted, settings), predictor, known.sum())
        publish_table(out / "documents.parquet", DOCUMENTS, document_pieces(store))
        about = {name: saved[name] for name in ("model", "corpus_tokens", "test")} | {"threshold": predictor.threshold}
        publish_json(out / SUMMARY, summary | {"predictor": about, "tables": ["risks", "documents"]})
    return Run.open(out)


def _write_risks(
    out: Path, windows: Windows, spans: Iterator[pa.Table], predictor: Predictor, total_tokens: float
) -> dict[str, Any]:
    """Write the table a piece at a time, and return its totals."""
    corpus, lengths = windows.corpus, windows.corpus.lengths()
    by_document = np.zeros(len(lengths))
    by_category: dict[str, Any] = {name: Counter() for name in CATEGORIES}

    def scored(piece: pa.Table) -> pa.Table:
        risks, categories = predictor.risks(feature_values(piece), total_tokens), piece["category"].to_numpy()
        np.add.at(by_document, piece["document"].to_numpy(), risks)
        flagged = risks >= predictor.threshold
        for name, totals in by_category.items():
            rows = np.flatnonzero(categories == name)
            totals.update(windows=len(rows), expected=float(risks[rows].sum()), flagged=int(flagged[rows].sum()))
        return with_columns(piece, {"risk": risks, "flagged": flagged})

    publish_table(out / "risks.parquet", RISKS, map(scored, spans))
    top = [each for each in np.argsort(-by_document, kind="stable")[:_DOCUMENTS_NAMED].tolist() if by_document[each]]
    overall = {name: sum(each[name] for each in by_category.values()) for name in ("windows", "expected", "flagged")}
    return {
        "windows": overall | {"possible": windows.possible},
        "categories": by_category,
        "documents": {"total": len(lengths), "too_short": int((lengths < windows.length).sum())},
        "tokens": len(corpus.tokens),
        "corpus": describe_corpus(corpus),
        "riskiest": [{"document": at, "place": corpus.place(at), "expected": float(by_document[at])} for at in top],
    }
