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
from byheart.lm.audit_tests.protocol import Split
from byheart.lm.audit_tests.window_jobs import CountingJob, join_spans, window_shards, window_templates
from byheart.lm.explain import features
from byheart.lm.explain.feature_table import DATA_FEATURES, feature_values
from byheart.lm.explain.regression import Cut, Predictor
from byheart.lm.places import DOCUMENTS, document_pieces
from byheart.lm.settings import AuditSettings, ForecastSettings
from byheart.lm.taxonomy import CATEGORIES
from byheart.lm.windows import Windows, check_testable
from byheart.runs.executors import Executor
from byheart.runs.folder import Work, begin, check_folder, locked
from byheart.runs.parts import job_name
from byheart.runs.run import SUMMARY, Run
from byheart.runs.shards import Shards
from byheart.runs.tables import publish_table

PREDICTOR = "predictor.json"
FORMAT, FORMAT_VERSION = "byheart-predictor", 1

_FEATURES_VERSION = 2  # raised whenever the same windows would get other features

RISKS = pa.schema(
    [
        *((name, pa.int64()) for name in ("document", "offset", "duplicates")),
        *((name, pa.string()) for name in ("template", "category")),
        ("risk", pa.float64()),
        ("flagged", pa.bool_()),
    ]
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
class MeasuringJob:
    windows: Windows
    tokenizer: Any
    token_counts: features.Array

    @property
    def name(self) -> str:
        return job_name("measures", _FEATURES_VERSION, self.windows.key)

    @property
    def shards(self) -> Shards:
        return window_shards(len(self.windows))

    def __call__(self, shard: int, advance: progress.Advance) -> pa.Table:
        places = self.windows.places(self.shards[shard])
        tokens = self.windows.tokens(places)
        texts = [decode(self.tokenizer, window) for window in tokens]
        columns = {
            "document": places.documents,
            "offset": places.offsets,
            "template": pa.array(window_templates(tokens, self.windows.prompt_tokens, self.tokenizer), pa.string()),
            "huffman_bits": [features.huffman_bits(text) for text in texts],
        }
        advance(len(texts))
        return pa.table(columns | features.frequency_columns(tokens, self.token_counts))


def run_forecast(given: Path, corpus: Any, out: Path, given_tokenizer: Any, chosen: ForecastSettings) -> Run:
    saved, predictor = _read_predictor(given)
    settings = AuditSettings(**saved["windows"], **vars(chosen))
    result_affecting = {
        name: value for name, value in settings.result_affecting().items() if name in (*_WINDOW, *vars(chosen))
    }
    check_folder(out, "forecast", result_affecting)
    inputs = inputs_of(corpus, settings.reading, exclude=out)
    inputs.check_start()
    if given_tokenizer is None and not saved["tokenizer"]["name"]:
        raise InputError("The predictor's tokenizer has no name. Give it as --tokenizer.")
    tokenizer = load_tokenizer(saved["tokenizer"]["name"] if given_tokenizer is None else given_tokenizer)
    if {inputs.tokenizer, tokenizer_fingerprint(tokenizer)} - {None, saved["tokenizer"]["fingerprint"]}:
        raise InputError("The predictor was fitted with another tokenizer. Give that one as --tokenizer.")
    key = {"corpus": inputs.fingerprint(), "tokenizer": tokenizer_fingerprint(tokenizer)}
    with locked(out):
        digest = hashlib.sha256(json.dumps(saved).encode()).hexdigest()
        fingerprints = key | {"predictor": digest, "way_of_reading": own_reading([inputs], settings.reading)}
        begin(out, Work("forecast", result_affecting, fingerprints, {"predictor": str(given)}))
        vocabulary = max(tokenizer.get_vocab().values()) + 1
        options: Any = {"key": key | vars(inputs.reading) | settings.training.store_key(), "vocabulary": vocabulary}
        split = Split(
            "train",
            stored(out, "corpus", inputs, tokenizer, settings.training, Executor(), **options),
            tokenizer,
            settings,
        )
        windows = split.windows
        check_testable(windows, "the corpus")
        # Counted in a smaller corpus, every token would seem common. One that the audit never met counts once.
        known = np.array(saved["token_counts"], float)
        counts = np.pad(known, (0, max(0, vocabulary - len(known)))).clip(min=1)
        parts = Executor().run(MeasuringJob(windows, tokenizer, counts), out, "Measuring windows")
        spans = join_spans(parts, Executor().run(CountingJob(split, split), out, CountingJob.title), settings)
        totals = _Totals(len(windows.corpus.ends))
        publish_table(out / "risks.parquet", RISKS, totals.add(spans, predictor, float(known.sum())))
        publish_table(out / "documents.parquet", DOCUMENTS, document_pieces(windows.corpus))
        about = {name: saved[name] for name in ("model", "corpus_tokens", "test")} | {"threshold": predictor.threshold}
        publish_json(out / SUMMARY, totals.summary(windows) | {"predictor": about, "tables": ["risks", "documents"]})
    return Run.open(out)


class _Totals:
    def __init__(self, documents: int) -> None:
        self._by_document = np.zeros(documents)
        self._by_category: dict[str, Any] = {name: Counter() for name in CATEGORIES}

    def add(self, pieces: Iterator[pa.Table], predictor: Predictor, total_tokens: float) -> Iterator[pa.Table]:
        """The pieces with their risks, which are added up on the way."""
        for piece in pieces:
            risks, categories = predictor.risks(feature_values(piece), total_tokens), piece["category"].to_numpy()
            np.add.at(self._by_document, piece["document"].to_numpy(), risks)
            flagged = risks >= predictor.threshold
            for name, totals in self._by_category.items():
                rows = np.flatnonzero(categories == name)
                totals.update(windows=len(rows), expected=float(risks[rows].sum()), flagged=int(flagged[rows].sum()))
            yield piece.append_column("risk", pa.array(risks)).append_column("flagged", pa.array(flagged))

    def summary(self, windows: Windows) -> dict[str, Any]:
        corpus, lengths = windows.corpus, windows.corpus.lengths()
        top = np.argsort(-self._by_document, kind="stable")[:_DOCUMENTS_NAMED].tolist()
        totals = self._by_category.values()
        overall = {name: sum(each[name] for each in totals) for name in ("windows", "expected", "flagged")}
        return {
            "windows": overall | {"possible": windows.possible},
            "categories": self._by_category,
            "documents": {"total": len(lengths), "too_short": int((lengths < windows.length).sum())},
            "tokens": len(corpus.tokens),
            "corpus": describe_corpus(corpus),
            "riskiest": [
                {"document": each, "place": corpus.place(each), "expected": float(self._by_document[each])}
                for each in top
                if self._by_document[each]
            ],
        }
