"""The paper's way to train a code classifier: fine-tune DistilBERT on a corpus of prose against one of code."""

from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import torch
from sklearn.metrics import f1_score, roc_auc_score

from byheart import progress
from byheart.data.readers.inputs import Inputs
from byheart.data.records import Reading
from byheart.data.tokenizer import load_tokenizer
from byheart.errors import InputError
from byheart.lm.explain.code.classifier import SAVED, CodeClassifier
from byheart.lm.settings import ClassifierSettings
from byheart.models.devices import choose_device
from byheart.models.loading.fingerprints import weights_fingerprint
from byheart.models.loading.hub import load_classifier
from byheart.runs.folder import Work, begin, check_folder, locked
from byheart.runs.run import SUMMARY, Run
from byheart.runs.tables import finish
from byheart.stats import weighted_rate

COMMAND = "train-classifier"

Piece = tuple[int, str]  # a document's number, and some of its text

_LABELS = {0: "prose", 1: "code"}
_PIECE_CHARACTERS = 256  # about one window
_MOST_TOKENS = 128
_PASS_TEXTS = 32  # a larger batch is made up by gradient accumulation
_HELD_PIECES = 250  # of each kind


def run_training(prose: Any, code: Any, out: Path, settings: ClassifierSettings) -> Run:
    result_affecting = settings.result_affecting()
    check_folder(out, COMMAND, result_affecting)
    corpora = {name: Inputs(each, Reading(settings.field), out) for name, each in (("prose", prose), ("code", code))}
    random, device = np.random.default_rng(settings.seed), choose_device(settings.device)
    with progress.step("Reading the corpora"):
        wanted = settings.steps * settings.batch_size
        train, held = zip(*(_split(name, each, wanted, random) for name, each in corpora.items()), strict=True)
    with torch.random.fork_rng([device] if device.type == "cuda" else []), torch.enable_grad():
        torch.manual_seed(settings.seed)
        model, _ = load_classifier(settings.base, id2label=_LABELS, label2id={name: at for at, name in _LABELS.items()})
        tokenizer = load_tokenizer(settings.base)
        if tokenizer.pad_token is None:
            raise InputError(
                f"The tokenizer of {settings.base} cannot pad. Give an encoder such as DistilBERT as --base."
            )
        fingerprints: dict[str, str | None] = {name: each.fingerprint() for name, each in corpora.items()}
        with locked(out):
            begin(out, Work(COMMAND, result_affecting, fingerprints | {"base_weights": weights_fingerprint(model)}, {}))
            if (out / SUMMARY).exists():
                return Run.open(out)
            losses = _train(model.to(device), tokenizer, train, settings, random)
            for part in (model, tokenizer):
                part.save_pretrained(out / SAVED)
            summary = _evaluate(CodeClassifier(out / SAVED, None, settings.device), train, held)
            finish(out, summary, {"losses": pa.table({"step": range(1, len(losses) + 1), "loss": losses})})
    return Run.open(out)


def _evaluate(classifier: CodeClassifier, train: Any, held: Any) -> dict[str, Any]:
    pieces = [(label, 2 * document + label, text) for label in _LABELS for document, text in held[label]]
    labels, documents, texts = zip(*pieces, strict=True)
    probabilities = classifier(list(texts))
    rate, low, high = weighted_rate((probabilities >= 0.5) == labels, np.array(documents), np.ones(len(labels)))
    return {
        "pieces": {name: {"trained": len(train[at]), "held_out": len(held[at])} for at, name in _LABELS.items()},
        "accuracy": {"rate": rate, "low": low, "high": high},
        "f1": float(f1_score(labels, probabilities >= 0.5)),
        "roc_auc": float(roc_auc_score(labels, probabilities)),
    }


def _split(name: str, corpus: Inputs, wanted: int, random: np.random.Generator) -> tuple[list[Piece], list[Piece]]:
    """Reservoir samples of the corpus: pieces to train on, and pieces of every tenth document to test on."""
    pools: tuple[list[Piece], list[Piece]] = [], []
    seen, documents = [0, 0], 0
    for source, line, text in corpus:
        if not isinstance(text, str):
            raise InputError(f"{corpus.sources[source].at(line)} holds token ids or messages. Give plain text.")
        if not text.strip():
            continue
        side = int(documents % 10 == 1)
        pool, room, documents = pools[side], _HELD_PIECES if side else wanted, documents + 1
        for start in range(0, len(text), _PIECE_CHARACTERS):
            if (piece := text[start : start + _PIECE_CHARACTERS]).strip():
                seen[side] += 1
                if len(pool) < room:
                    pool.append((documents, piece))
                elif (place := random.integers(seen[side])) < room:
                    pool[place] = documents, piece
    if documents < 2:
        raise InputError(f"The {name} corpus needs at least two documents with text, so that one can be held out.")
    return pools


def _train(
    model: Any, tokenizer: Any, pools: Any, settings: ClassifierSettings, random: np.random.Generator
) -> list[float]:
    optimizer = torch.optim.Adam(model.train().parameters(), settings.learning_rate)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, settings.steps)
    labels, losses = torch.arange(settings.batch_size) % 2, []
    with progress.step("Training", settings.steps) as advance:
        for _ in range(settings.steps):
            optimizer.zero_grad()
            losses.append(0.0)
            for some in labels.split(_PASS_TEXTS):
                texts = [pools[label][random.integers(len(pools[label]))][1] for label in some.tolist()]
                batch = tokenizer(texts, truncation=True, max_length=_MOST_TOKENS, padding=True, return_tensors="pt")
                loss = model(**batch.to(model.device), labels=some.to(model.device)).loss * len(some) / len(labels)
                loss.backward()
                losses[-1] += loss.item()
            if not np.isfinite(losses[-1]):
                raise InputError("Training diverged. Lower --learning-rate.")
            optimizer.step()
            schedule.step()
            advance(1)
    return losses
