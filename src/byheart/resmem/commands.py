"""What `byheart resmem fit` and `predict` do, from files to a file."""

import logging
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from byheart import progress
from byheart.data.corpus import as_records
from byheart.data.row_files import check_output, read_rows, write_rows
from byheart.data.tokenizing import decode
from byheart.errors import InputError
from byheart.resmem.base import Memory
from byheart.resmem.memory import ResMem
from byheart.resmem.rows import as_ids, hash_rows
from byheart.resmem.settings import TUNING_TOKENS, FitSettings, ModelSettings
from byheart.resmem.store import CLASSIFIER, is_store, read_facts

Paths = Sequence[str | os.PathLike[str]]

_log = logging.getLogger(__name__)

_SEEN = "If the model trained on them, that understates the correction: held-out data as --validation tunes better."


def open_memory(store: str | os.PathLike[str], model: Any, tokenizer: Any, settings: ModelSettings) -> Any:
    if read_facts(store)["kind"] == CLASSIFIER:
        if model is not None:
            raise InputError(f"{store} is the store of a classifier, and takes keys and logits. Leave out --model.")
        return ResMem.load(store, device=settings.device)
    from byheart.resmem.language import ResMemLM  # arrays need not wait for transformers

    with progress.step("Loading the model"):
        return ResMemLM.load(store, model, tokenizer, **settings.loading)


def fit(data: Paths, out: Path, validation: Paths, model: Any, tokenizer: Any, settings: FitSettings) -> Memory:
    if out.exists() and not is_store(out):
        raise InputError(f"{out} exists and is not a store, so it is left alone. Choose another --out.")
    try:
        out.parent.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"Cannot write in {out.parent}: {error.strerror}. Choose another --out.") from error
    share = 0 if validation or len(settings.given) == 3 else settings.validation_fraction
    memory: Any
    if model is None:
        memory = _fit_rows(data, validation, share, settings)
    else:
        from byheart.resmem.language import ResMemLM

        memory = ResMemLM(
            model, tokenizer, **settings.given, context_tokens=settings.context_tokens, **settings.loading
        )
        _fit_tokens(memory, data, validation, share, settings, out.parent)
    memory.save(out)
    return memory


def _fit_rows(data: Paths, validation: Paths, share: float, settings: FitSettings) -> ResMem:
    rows, held = read_rows(data), read_rows(validation) if validation else None
    memory = tuned = ResMem(**settings.given, device=settings.device).fit(**rows)
    if held is not None and len(held["keys"]) and np.isin(hash_rows(held["keys"]), hash_rows(rows["keys"])).all():
        raise InputError("Every row of --validation is in the data too, and would find itself. Give held-out rows.")
    if held is None and (count := int(share * len(memory))):
        _log.info("Tuning on %s rows held back from the data. %s", f"{count:,}", _SEEN)
        order = np.random.default_rng(settings.seed).permutation(len(memory))
        held, rest = ({name: each[part] for name, each in rows.items()} for part in np.split(order, [count]))
        tuned = ResMem(**settings.given, device=settings.device).fit(**rest)
    if held is not None:
        with progress.step("Tuning"):
            memory._adopt_tuning(tuned.tune(held["keys"], held["logits"], held["labels"], keep=list(settings.given)))
    return memory


def _fit_tokens(
    memory: Any, data: Paths, validation: Paths, share: float, settings: FitSettings, scratch: Path
) -> None:
    documents = memory._documents(data, settings.reading)
    held = memory._documents(validation, settings.reading) if validation else []
    if share:
        if len(documents) < 2:
            raise InputError("One document cannot be split for tuning. Pass --validation, or --validation-fraction 0.")
        order = np.random.default_rng(settings.seed).permutation(len(documents))[: max(1, int(share * len(documents)))]
        enough = np.searchsorted(
            np.cumsum([min(len(documents[each]), TUNING_TOKENS // 20) for each in order]), TUNING_TOKENS
        )
        chosen = set(order[: enough + 1].tolist())
        held = [documents[each] for each in sorted(chosen)]
        documents = [each for number, each in enumerate(documents) if number not in chosen]
        _log.info("Tuning on %s documents, which stay out of the store. %s", f"{len(held):,}", _SEEN)
    memory.fit(as_records(documents), scratch=scratch)
    if held:
        memory.tune(as_records(held), keep=list(settings.given))


def predict_rows(memory: ResMem, data: Paths, out: Path) -> int:
    check_output(out, data)
    rows = read_rows(data, labelled=False)
    ids = as_ids(rows.get("ids", np.arange(len(rows["keys"]))))
    with progress.step("Predicting"):
        found = memory._explain(rows["keys"], rows["logits"])
    write_rows(out, {"id": ids, "base_prediction": rows["logits"].argmax(1), **found})
    return len(ids)


def predict_texts(memory: Any, data: Paths, out: Path, max_new_tokens: int, settings: ModelSettings) -> int:
    """Continue each record of a corpus, with the memory and without."""
    check_output(out, data)
    prompts, strength = memory._documents(data, settings.reading), memory.strength
    for number, prompt in enumerate(prompts):
        try:
            memory._prompt(prompt, max_new_tokens)
        except InputError as error:
            raise InputError(f"Record {number} (from 0): {error}") from error
    columns = {"prompt": [decode(memory._tokenizer, each) for each in prompts], "prediction": [], "base_prediction": []}
    with progress.step("Generating", len(prompts)) as advance:
        for prompt in prompts:
            for name, memory.strength in (("base_prediction", 0.0), ("prediction", strength)):
                columns[name].append(memory._text_after(prompt, memory.generate(prompt, max_new_tokens=max_new_tokens)))
            advance(1)
    write_rows(out, {"id": np.arange(len(prompts))} | {name: np.array(each, str) for name, each in columns.items()})
    return len(prompts)
