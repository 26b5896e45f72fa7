"""The built-in code detector: logistic regression on hashed n-grams of a text and of its shape.

scripts/train_code_model.py makes its weights, and names the text that they come from.
"""

import functools
import re
from collections.abc import Sequence
from importlib.resources import files
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.special import expit
from sklearn.feature_extraction.text import HashingVectorizer

BUCKETS = 1 << 16
WEIGHTS = "weights.npy"  # one for each bucket, then the intercept
PIECE_CHARACTERS = 400  # a longer text gets the mean log-odds of its pieces

_TOKEN = re.compile(r"[^\W\d]+|\d+|\S")


def _shape(token: str) -> str:
    if token.isdigit():
        return "0"
    if not token.replace("_", "a").isalpha():
        return token
    if "_" in token:
        return "a_a"
    if token.islower():
        return "a"
    if token.isupper():
        return "A"
    if token.istitle():
        return "Aa"
    return "aA" if token.isascii() else "u"


def _terms(text: str) -> list[str]:
    """Line breaks and indents are left out: corpora lose them, and prose has them too."""
    words = [_TOKEN.findall(word) for word in text.split()]
    tokens = [token for word in words for token in word]
    shapes = [shape for word in words for shape in (*map(_shape, word), " ")]
    terms = [f"w {token.lower()}" for token in tokens if not token.isdigit()]
    for size in (1, 2, 3, 5):
        terms += ["|".join(shapes[at : at + size]) for at in range(len(shapes) - size + 1)]
    return terms


def features(texts: Sequence[str]) -> Any:
    """The square root of each term's frequency, so that no single term dominates."""
    hasher = HashingVectorizer(analyzer=_terms, n_features=BUCKETS, alternate_sign=False, norm="l1")
    return hasher.transform([text.encode(errors="replace").decode() for text in texts]).sqrt()


@functools.cache
def weights() -> NDArray[np.float64]:
    with (files(__package__) / WEIGHTS).open("rb") as file:
        return np.load(file).astype(float)


def probabilities(texts: Sequence[str]) -> NDArray[np.float64]:
    pieces, owners = [], []
    for number, text in enumerate(" ".join(each.split()) for each in texts):
        size = max(1, -(-len(text) // max(1, round(len(text) / PIECE_CHARACTERS))))
        own = [text[at : at + size] for at in range(0, len(text) or 1, size)]
        pieces += own
        owners += [number] * len(own)
    if not pieces:
        return np.empty(0)
    odds = features(pieces) @ weights()[:-1] + weights()[-1]
    odds[[not each for each in pieces]] = 0  # a blank text gets the probability 0.5
    return expit(np.bincount(owners, odds) / np.bincount(owners))
