"""Why text is reproduced, after Prashanth et al., "Recite, Reconstruct, Recollect" (arXiv 2406.17746)."""

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

CATEGORIES = ("recitation", "reconstruction", "recollection")


def categorize(
    duplicates: NDArray[np.int64], templated: NDArray[np.bool_], recitation_duplicates: int
) -> NDArray[np.int64]:
    """Each window's place in `CATEGORIES`. The first rule that applies wins: duplicated, templated, neither."""
    return np.select([duplicates >= recitation_duplicates, templated], [0, 1], 2)


def category_names(table: pa.Table, recitation_duplicates: int) -> pa.Array:
    """The category of each row of a table with `duplicates` and `template`."""
    templated = table["template"].is_valid().to_numpy()
    return pa.array(CATEGORIES).take(categorize(table["duplicates"].to_numpy(), templated, recitation_duplicates))


def exposures(copies: NDArray[np.int64], epochs: float) -> NDArray[np.int64]:
    """How often training met text with this many copies, to the nearest whole number and at least once."""
    return np.maximum(np.floor(copies * epochs + 0.5).astype(np.int64), copies > 0)
