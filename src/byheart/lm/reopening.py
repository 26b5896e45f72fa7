"""Taking up a finished audit again: its corpus, its model and its tokenizer, each checked against the manifest."""

import logging
import os
from pathlib import Path
from typing import Any

from byheart import progress
from byheart.data.assembling import known_fingerprint
from byheart.data.corpus import inputs_of
from byheart.data.records import Reading
from byheart.data.store import StoredCorpus
from byheart.data.tokenizing import load_tokenizer, tokenizer_fingerprint
from byheart.errors import InputError, RunMismatchError
from byheart.nets.causal import CausalModel
from byheart.runs.run import Run

_log = logging.getLogger(__name__)


def audited_corpus(run: Run) -> StoredCorpus:
    """The run's own copy. Where the files that it came from are still there, they must be as they were."""
    corpus = StoredCorpus(run.path / "corpus")
    files = _origins(run)["corpus"]
    if files and not all(map(os.path.isfile, files)):
        _log.info("The corpus files have moved, so they cannot be checked. The run's own copy is used.")
    elif files:
        reading = Reading(**{name: corpus.key.get(name) for name in Reading.__dataclass_fields__})
        inputs = inputs_of(list(map(Path, files)), reading)
        if (known_fingerprint(corpus.folder, inputs) or inputs.fingerprint()) != run.manifest["fingerprints"]["corpus"]:
            raise RunMismatchError(
                f"The corpus ({run.summary['corpus']['name']}) changed since the audit in {run.path}. "
                "Put the original back, or audit the new one into another --out."
            )
    return corpus


def audited_model(run: Run, given: Any, tokenizer: Any, **loading: Any) -> tuple[CausalModel, Any]:
    """The model and its tokenizer: those given, or else those that the manifest names."""
    origins, before = _origins(run), run.manifest["fingerprints"]
    if given is None and origins["model"] is None:
        raise InputError(
            f"The audit in {run.path} was of a model in memory. Pass that model, or its folder as --model."
        )
    origin = origins["model"] if given is None else given
    model = CausalModel(
        origin,
        revision=origins["revision"] if origin == origins["model"] else None,
        spare_base=origins.get("adapter_base"),
        dtype=run.manifest["settings"].get("dtype") or "float32",
        **loading,
    )
    with progress.step("Loading the model"):
        try:
            weights = model.fingerprint
        except InputError as error:
            raise InputError(f"{error} If the audited model has moved, give it as --model.") from error
    if weights != before["model_weights"] or model.config_fingerprint() != before["model_configuration"]:
        what = "weights" if weights != before["model_weights"] else "configuration"
        raise RunMismatchError(
            f"{model.name} is not the model of the audit in {run.path}: its {what} changed. "
            "Give the audited one as --model, or audit this one into another --out."
        )
    if tokenizer is None and given is not None and origins["tokenizer"] in (None, origins["model"]):
        tokenizer = model.tokenizer_origin if before["tokenizer"] else None  # it has moved with the model
    return model, audited_tokenizer(run, tokenizer, model.trust_remote_code)


def audited_tokenizer(run: Run, given: Any, trust_remote_code: bool = False) -> Any:
    origins, before = _origins(run), run.manifest["fingerprints"]["tokenizer"]
    if given is None and before is None:
        return None
    name = origins["tokenizer"] if given is None else given
    if name is None:
        raise InputError("The audit used a tokenizer that has no name. Pass it, or its folder as --tokenizer.")
    loaded = load_tokenizer(
        name, trust_remote_code=trust_remote_code, revision=origins["revision"] if name == origins["model"] else None
    )
    if before not in (None, tokenizer_fingerprint(loaded)):
        raise RunMismatchError(
            f"The tokenizer changed since the audit in {run.path}. Give the audited one as --tokenizer."
        )
    return loaded


def _origins(run: Run) -> dict[str, Any]:
    names = run.manifest["inputs"]
    return names.get("origins", names | {"revision": None, "corpus": []})
