"""The probability that a text is code, from the built-in model or from any Hugging Face text classifier."""

import hashlib
import os
import re
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from byheart.data.tokenizer import load_tokenizer
from byheart.errors import InputError
from byheart.lm.explain.code import ngrams
from byheart.runs.executors import DeviceName
from byheart.runs.shards import Described

SAVED = "classifier"  # in a run of train-classifier

_BATCH_TEXTS = 32
_MOST_TOKENS = 512


def code_probability(
    texts: Iterable[str],
    *,
    classifier: str | os.PathLike[str] | None = None,
    code_label: str | None = None,
    device: str = "auto",
) -> NDArray[np.float64]:
    """For each text, the probability that it is code and not natural language.

    `classifier` is a Hugging Face text classifier, by hub name or folder, to use in place of the built-in model.
    `code_label` is its label for code, if that is not called "code".
    """
    given = [texts] if isinstance(texts, str) else list(texts)
    for number, text in enumerate(given):
        if not isinstance(text, str):
            raise InputError(f"Text {number} is a {type(text).__name__}. Give a list of strings.")
    return CodeClassifier(classifier, code_label, device)(given)


@dataclass
class CodeClassifier(Described):
    name: str | os.PathLike[str] | None
    label: str | None
    device: DeviceName

    def __post_init__(self) -> None:
        if self.label is not None and self.name is None:
            raise InputError("--code-label names a label of --classifier. Give that too, or leave it out.")

    def fingerprint(self) -> str:
        if self.name is None:
            return hashlib.sha256(ngrams.weights().tobytes()).hexdigest()
        from byheart.models.loading.fingerprints import weights_fingerprint

        return f"{weights_fingerprint(self._parts[0])}:{self._parts[2]}"

    def __call__(self, texts: list[str]) -> NDArray[np.float64]:
        if self.name is None:
            return ngrams.probabilities(texts)
        from byheart.models.devices import evaluating

        (model, tokenizer, column), result = self._parts, np.empty(len(texts))
        positions = getattr(model.config, "max_position_embeddings", _MOST_TOKENS)
        longest = min(_MOST_TOKENS, tokenizer.model_max_length, positions)
        step = _BATCH_TEXTS if tokenizer.pad_token is not None and model.config.pad_token_id is not None else 1
        order = np.argsort([len(text) for text in texts])
        with evaluating(model, model.device):
            for rows in (order[start : start + step] for start in range(0, len(order), step)):
                some = [texts[row] or " " for row in rows]
                batch = tokenizer(some, truncation=True, max_length=longest, padding=step > 1, return_tensors="pt")
                logits = model(**batch.to(model.device)).logits
                result[rows] = (logits.softmax(1) if logits.shape[1] > 1 else logits.sigmoid())[:, column].cpu().numpy()
        return result

    @cached_property
    def _parts(self) -> tuple[Any, Any, int]:
        """The model, its tokenizer, and the column for code."""
        from byheart.models.devices import choose_device
        from byheart.models.loading.hub import load_classifier

        name = os.path.expanduser(self.name or "")
        name = os.path.join(name, SAVED) if (Path(name) / SAVED / "config.json").exists() else name
        model, missing = load_classifier(name)
        if missing:
            raise InputError(
                f"{name} is no trained classifier: it lacks {missing[0]}. Train it with byheart train-classifier."
            )
        labels = {int(number): label for number, label in model.config.id2label.items()}
        pattern = re.escape(self.label) if self.label else r"(?i)(is[ _]|source[ _])?code"
        columns = [number for number, label in labels.items() if re.fullmatch(pattern, label)]
        if len(columns) != 1:
            known = ", ".join(labels.values())
            raise InputError(f"{name} has the labels {known}. Name the one for code with --code-label.")
        return model.to(choose_device(self.device)), load_tokenizer(name), columns[0]
