"""The audit, from a model and a corpus to a finished run folder. Cheap checks come before slow work."""

import logging
from pathlib import Path
from typing import Any

from byheart import progress
from byheart.data.corpus import Corpus, inputs_of
from byheart.data.inputs import CorpusInput, Inputs
from byheart.data.paths import anchored
from byheart.data.store import StoredCorpus, share_store, write_store
from byheart.data.tokenizing import leading_token, load_tokenizer, tokenizer_fingerprint
from byheart.errors import InputError
from byheart.files import publish_json, share_files
from byheart.lm.jobs import SPANS, CountingJob, ExtractionJob, join_spans
from byheart.lm.passages import DOCUMENTS, PASSAGES, document_pieces, passage_pieces
from byheart.lm.settings import AuditSettings
from byheart.lm.summary import summarize
from byheart.lm.windows import Windows
from byheart.nets.causal import CausalModel
from byheart.nets.fingerprints import weights_fingerprint
from byheart.runs.folder import PARTS, Work, begin, check_folder, locked
from byheart.runs.run import SUMMARY, Run
from byheart.runs.shards import run_job
from byheart.runs.tables import publish_table, read_pieces

_log = logging.getLogger(__name__)


def run_audit(
    given_model: Any,
    corpus: Corpus | CorpusInput,
    out: Path,
    given_tokenizer: Any,
    settings: AuditSettings,
    like: Run | None = None,
) -> Run:
    """`like` is an audit of the same corpus with the same settings, whose tokens and counts can be shared."""
    check_folder(out, "audit", settings.deciding())
    model = CausalModel(
        given_model, settings.device, settings.allow_pickle, settings.trust_remote_code, settings.revision
    )
    inputs = inputs_of(corpus, settings.reading, exclude=out)
    inputs.check_start()
    with progress.step("Loading the model"):
        _log.debug("Testing %s, a %s, on %s.", model.name, model.config.model_type, model.device)
        tokenizer = _tokenizer_for(model, given_tokenizer, inputs)
        _check_context(model, tokenizer, settings)
        fingerprints = {
            "model_weights": weights_fingerprint(model.module),
            "model_configuration": model.config_fingerprint(),
            "tokenizer": tokenizer_fingerprint(tokenizer),
        }
    with progress.step("Reading the corpus"):
        fingerprints["corpus"] = inputs.fingerprint()
    if like and like.manifest["fingerprints"]["tokenizer"] != fingerprints["tokenizer"]:
        raise InputError(
            f"{model.name} has another tokenizer than {like.summary['model']}. Give one for all, as --tokenizer."
        )
    with locked(out):
        begin(out, Work("audit", settings.deciding(), fingerprints, _names(model, tokenizer, inputs)))
        key = {name: fingerprints[name] for name in ("corpus", "tokenizer")} | vars(settings.reading)
        if like and share_store(like.path / "corpus", out / "corpus", key=key, vocabulary=model.vocabulary):
            share_files((like.path / PARTS / CountingJob.name).glob("*.parquet"), out / PARTS / CountingJob.name)
        write_store(out / "corpus", inputs, tokenizer, key=key, vocabulary=model.vocabulary)
        windows = Windows(StoredCorpus(out / "corpus"), settings)
        check_testable(windows)
        _write_results(ExtractionJob(model, tokenizer, windows, settings.batch_size), out, settings)
    return Run.open(out)


def _names(model: CausalModel, tokenizer: Any, inputs: Inputs) -> dict[str, Any]:
    """Where the inputs can be found again, from any working folder."""
    named = getattr(tokenizer, "name_or_path", None)
    origins = {
        "model": anchored(model.origin),
        "revision": model.revision,
        "tokenizer": anchored(named),
        "corpus": inputs.files,
    }
    return {"model": model.name, "tokenizer": named, "origins": origins}


def _write_results(job: ExtractionJob, out: Path, settings: AuditSettings) -> None:
    windows, spans = job.windows, out / "spans.parquet"
    extraction = run_job(job, out, "Testing windows")
    counting = run_job(CountingJob(windows), out, "Counting duplicates")
    with progress.step("Writing the tables"):
        publish_table(spans, SPANS, join_spans(extraction, counting, settings.recitation_duplicates))
        publish_table(out / "passages.parquet", PASSAGES, passage_pieces(read_pieces(spans), windows, job.tokenizer))
        publish_table(out / "documents.parquet", DOCUMENTS, document_pieces(windows.corpus))
        about = {
            "model": job.model.name,
            "method": job.extractor.method,
            "bos": job.bos,
            "decoded": job.tokenizer is not None,
            "tables": ["spans", "passages", "documents"],
        }
        publish_json(out / SUMMARY, about | summarize(read_pieces(spans), windows, settings.recitation_duplicates))


def _tokenizer_for(model: CausalModel, given: Any, inputs: Inputs) -> Any:
    """The tokenizer asked for, else the model's own, else None: a corpus of token ids can do without."""
    tokenizer = None
    if given is not None or model.origin is not None:
        try:
            name = model.origin if given is None else given
            tokenizer = load_tokenizer(
                name, trust_remote_code=model.trust_remote_code, revision=model.revision if given is None else None
            )
        except InputError as error:
            if given is not None or inputs.starts_with_text():
                raise
            _log.warning("%s Going on without one: no BOS is added, and findings are shown as ids.", error)
    if inputs.tokenizer not in (None, tokenizer_fingerprint(tokenizer)):
        raise InputError(f"The Corpus was opened with another tokenizer than that of {model.name}. Use the same.")
    return tokenizer


def _check_context(model: CausalModel, tokenizer: Any, settings: AuditSettings) -> None:
    bos = leading_token(tokenizer) is not None
    length = bos + settings.prompt_tokens + settings.continuation_tokens
    if model.context_tokens and length > model.context_tokens:
        raise InputError(
            f"A window has {length} tokens{', BOS included' if bos else ''}, and the context of {model.name} "
            f"holds {model.context_tokens}. Lower --prompt-tokens or --continuation-tokens."
        )


def check_testable(windows: Windows) -> None:
    if len(windows):
        return
    lengths = windows.corpus.lengths()
    field = next((source.field for source in windows.corpus.sources if source.field), None)
    if not lengths.any():
        raise InputError(
            f"There is no window to test: the corpus has {len(lengths):,} records and no text in them. "
            "Check the files, and --field."
        )
    raise InputError(
        f"There is no window to test: a window needs {windows.length} tokens, and the longest of the "
        f"{len(lengths):,} documents has {lengths.max()}. Lower --prompt-tokens and --continuation-tokens"
        + (f", or pass --field if {field!r} is not the text." if field else ".")
    )
