"""The audit, from a model and a corpus to a finished run folder. Cheap checks come before slow work."""

import logging
from dataclasses import replace
from pathlib import Path
from typing import Any

from byheart import progress
from byheart.data.corpus import Corpus, inputs_of, own_reading
from byheart.data.readers.inputs import CorpusInput, Inputs
from byheart.data.records import Reading
from byheart.data.tokenizer import leading_tokens, load_tokenizer, template_fingerprint, tokenizer_fingerprint
from byheart.data.tokens.index import known_fingerprint
from byheart.data.tokens.store import share_store
from byheart.errors import InputError
from byheart.files import share_files
from byheart.lm.audit.controls import heldout_control, open_base
from byheart.lm.audit.corpus_cache import stored
from byheart.lm.audit.examination import Examination
from byheart.lm.audit.origins import input_names
from byheart.lm.audit.rendering.decision import decided
from byheart.lm.audit.results import write_results
from byheart.lm.settings import AuditSettings
from byheart.lm.windows import check_testable
from byheart.models.causal import CausalModel
from byheart.runs.executors import Executor
from byheart.runs.folder import PARTS, Work, check_folder, redact
from byheart.runs.run import Run

_log = logging.getLogger(__name__)


def run_audit(
    given_model: Any,
    corpus: Corpus | CorpusInput,
    out: Path,
    given_tokenizer: Any,
    settings: AuditSettings,
    executor: Executor,
    *,
    base: Any = None,
    heldout: Any = None,
    like: Run | None = None,
) -> Run | None:
    """`like` is an audit of the same corpus with the same settings, whose tokens and counts can be shared.

    A task of an array does its share of the shards, and returns None.
    """
    check_folder(out, "audit", settings.result_affecting())
    spare_base = base if base != "auto" else None
    model = CausalModel(
        given_model,
        executor.device(settings.device),
        settings.allow_pickle,
        settings.trust_remote_code,
        settings.revision,
        spare_base,
        settings.dtype,
    )
    corpora = open_corpora(corpus, heldout, settings.reading, out)
    for inputs in corpora.values():
        inputs.check_start()
    with progress.step("Loading the model"):
        _log.debug("Testing %s, a %s, on %s.", model.name, model.config.model_type, model.device)
        tokenizer = _tokenizer_for(model, given_tokenizer, list(corpora.values()))
        control = None if base is None else open_base(base, model, tokenizer, settings)
        for tested in filter(None, (model, control)):
            _check_context(tested, tokenizer, settings)
        fingerprints = {
            "model_weights": model.fingerprint,
            "model_configuration": model.config_fingerprint(),
            "base_model": control.fingerprint if control else None,
            "tokenizer": tokenizer_fingerprint(tokenizer),
            "chat_template": template_fingerprint(tokenizer),
            "heldout": None,
            "way_of_reading": own_reading(corpora.values(), settings.reading),
        }
    if like and like.manifest["fingerprints"]["tokenizer"] != fingerprints["tokenizer"]:
        raise InputError(
            f"{model.name} has another tokenizer than {like.summary['model']}. Give one for all, as --tokenizer."
        )
    with executor.working(out):
        with executor.alone(out):
            with progress.step("Reading the corpus"):
                fingerprints |= {
                    name: known_fingerprint(out / name, each) or each.fingerprint() for name, each in corpora.items()
                }
            names = input_names(model, tokenizer, corpora["corpus"], control)
            executor.begin(out, Work("audit", settings.result_affecting(), fingerprints, names))
            if settings.redact:
                redact(out)
            decision = decided(
                out,
                model,
                tokenizer,
                corpora["corpus"],
                settings.training,
                key=fingerprints | settings.training.result_affecting() | vars(settings.reading),
                batch_size=settings.batch_size,
                like=like.path if like else None,
            )
        training = replace(settings.training, rendering=decision.rendering)
        stores = {}
        for name, inputs in corpora.items():
            key = {"corpus": fingerprints[name]} | {each: fingerprints[each] for each in ("tokenizer", "chat_template")}
            options: Any = {
                "key": key | vars(inputs.reading) | {"training": training.store_key()},
                "vocabulary": model.vocabulary,
            }
            if like and share_store(like.path / name, out / name, **options) and name == "corpus":
                for counts in (like.path / PARTS).glob("duplicates-*"):
                    share_files(counts.glob("*.parquet"), out / PARTS / counts.name)
            stores[name] = stored(out, name, inputs, tokenizer, training, executor, **options)
        own = Examination("", stores["corpus"], stores["corpus"], model, control, tokenizer, settings, out, executor)
        about: dict[str, Any] = {"model": model.name, "base": control and control.name, "heldout": None}
        about |= {"rendering": decision.summary, "model_notes": model.notes}
        unseen = None
        if "heldout" in stores:
            unseen, about["heldout"] = heldout_control(own, stores["heldout"])
        for each, what in ((own, "the corpus"), (unseen, "the held-out corpus")):
            if each and not len(each.windows) and not len(each.chosen.targets):
                check_testable(each.windows, what)
        if executor.is_array_task:
            for each in filter(None, (own, unseen)):
                each.do_share()
            return None
        write_results(own, unseen, about)
    return Run.open(out)


def open_corpora(corpus: Any, heldout: Any, reading: Reading, out: Path) -> dict[str, Inputs]:
    """By the names of their stores. A held-out file is never read as training data too."""
    if heldout is None:
        return {"corpus": inputs_of(corpus, reading, exclude=out)}
    unseen = inputs_of(heldout, reading, exclude=out, split="heldout")
    return {"corpus": inputs_of(corpus, reading, exclude=[out, *map(Path, unseen.files)]), "heldout": unseen}


def _tokenizer_for(model: CausalModel, given: Any, corpora: list[Inputs]) -> Any:
    """The tokenizer asked for, else the model's own, else None: a corpus of token ids can do without."""
    tokenizer = None
    if given is not None or model.origin is not None:
        try:
            name = model.tokenizer_origin if given is None else given
            revision = model.revision_of(name)
            tokenizer = load_tokenizer(name, trust_remote_code=model.trust_remote_code, revision=revision)
        except InputError as error:
            if given is not None or corpora[0].starts_with_text():
                raise
            _log.warning("%s Going on without one: no BOS is added, and findings are shown as ids.", error)
    if {inputs.tokenizer for inputs in corpora} - {None, tokenizer_fingerprint(tokenizer)}:
        raise InputError(f"The Corpus was opened with another tokenizer than that of {model.name}. Use the same.")
    return tokenizer


def _check_context(model: CausalModel, tokenizer: Any, settings: AuditSettings) -> None:
    bos = len(leading_tokens(tokenizer))
    length = bos + settings.prompt_tokens + settings.continuation_tokens
    if model.context_tokens and length > model.context_tokens:
        raise InputError(
            f"A window has {length} tokens{', BOS included' if bos else ''}, and the context of {model.name} "
            f"holds {model.context_tokens}. Lower --prompt-tokens or --continuation-tokens."
        )
