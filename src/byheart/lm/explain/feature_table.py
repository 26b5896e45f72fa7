"""The features table as plain arrays, and what else the analyses and the predictors share."""

from typing import NamedTuple, Self

import numpy as np
import pyarrow as pa

from byheart.lm.explain.features import FREQUENCIES, Array
from byheart.lm.taxonomy import CATEGORIES

DATA_FEATURES = ["duplicates", "templated", "huffman_bits", *FREQUENCIES]
FEATURES = [
    *("continuation_perplexity", "prompt_perplexity", "sequence_perplexity"),
    *("semantic_matches", "textual_matches"),
    *DATA_FEATURES,
]


def schema_of(**names_by_type: list[str]) -> pa.Schema:
    return pa.schema([(name, kind) for kind, names in names_by_type.items() for name in names])


def feature_values(table: pa.Table) -> dict[str, Array]:
    """Those of the paper's 14 features that every row has."""
    table = table.append_column("templated", table["template"].is_valid())
    names = [name for name in FEATURES if name in table.column_names and not table[name].null_count]
    return {name: table[name].to_numpy().astype(float) for name in names}


class Columns(NamedTuple):
    values: dict[str, Array]
    extracted: Array
    weights: Array
    documents: Array
    categories: Array
    is_code: Array

    @classmethod
    def of(cls, table: pa.Table) -> Self:
        plain = (table[name].to_numpy() for name in ("extracted", "weight", "document", "category"))
        return cls(feature_values(table), *plain, table["code_probability"].to_numpy() >= 0.5)  # type: ignore[call-arg]

    def take(self, rows: Array) -> "Columns":
        return Columns({name: each[rows] for name, each in self.values.items()}, *(each[rows] for each in self[1:]))

    def by_category(self) -> dict[str, Array]:
        return {"all": np.ones(len(self.extracted), bool)} | {name: self.categories == name for name in CATEGORIES}

    def counts(self) -> dict[str, int]:
        return {"windows": len(self.extracted), "extracted": int(self.extracted.sum())}


def resampled_weights(documents: Array, random: np.random.Generator) -> Array:
    """How often each row appears in a bootstrap sample of the documents. `documents` count from 0."""
    total = documents.max() + 1
    return np.bincount(random.integers(total, size=total), minlength=total)[documents]
