"""The rates of a test, from a table of its *units*: rows that say whether each was `extracted`, in order of `group`.

A group's units vary together, as the answers of one record and its copies do. The confidence interval allows for it.
"""

from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from byheart.lm.taxonomy import CATEGORIES
from byheart.stats import GroupedRate, PairedRates, rate_difference

Array = NDArray[Any]

SHORT_TOKENS = 8  # an answer below this may be guessed
SAMPLES_FOR = {"tries_50": 0.5, "tries_95": 0.95}  # columns: how many samples give it with this probability

_SAMPLE_COUNTS = [1, 10, 100, 1000, 10_000, 1_000_000]
_AFTER = "extracted_after_"


def uncopied(spans: pa.Table) -> pa.Table:
    """The units of a table of spans. One that stood in its own prompt had no test, so it does not count."""
    return spans.filter(~spans["copied"].to_numpy()).sort_by("group")


def summarize(units: pa.Table) -> dict[str, Any]:
    """The rate, with all that the columns allow, and by category."""
    return summarize_pieces(lambda: [units], units.column_names) | {"categories": breakdown(units, "category")}


def summarize_pieces(pieces: Callable[[], Iterable[pa.Table]], columns: list[str]) -> dict[str, Any]:
    """The rate; and if the `columns` allow, the base model's, those under sampling and those by prompt length."""
    found = rate_of(pieces())
    if "extracted_by_base" in columns:
        paired = PairedRates()
        for piece in pieces():
            groups, own, before = (piece[name].to_numpy() for name in ("group", "extracted", "extracted_by_base"))
            paired.add_pairs(groups, own, before, _weights(piece))
        base = rate_of(pieces(), "extracted_by_base")
        found["base"] = base | {"added": paired.only_first} | _difference(paired.difference())
    if "tries_50" in columns:
        rates = {(name, count): GroupedRate() for name in SAMPLES_FOR for count in _SAMPLE_COUNTS}
        for piece in pieces():
            for (name, count), rate in rates.items():
                rate.add(piece["group"].to_numpy(), piece[name].to_numpy() <= count, _weights(piece))
        found["sampling"] = [
            {"chance": SAMPLES_FOR[name], "tries": count, **named(rate)} for (name, count), rate in rates.items()
        ]
    if found["tested"] and (names := prompt_length_columns(columns)):
        found["by_prompt"] = [
            {"prompt_tokens": int(each.removeprefix(_AFTER)), **rate_of(pieces(), each)} for each in names
        ]
    return found


def prompt_length_columns(columns: list[str]) -> list[str]:
    return [name for name in columns if name.startswith(_AFTER)]


def rate_of(pieces: Iterable[pa.Table], column: str = "extracted") -> dict[str, Any]:
    rate = GroupedRate()
    for piece in pieces:
        rate.add(piece["group"].to_numpy(), piece[column].to_numpy(), _weights(piece))
    return named(rate)


def named(rate: GroupedRate) -> dict[str, Any]:
    return {"extracted" if name == "hits" else name: value for name, value in rate.result().items()}


def breakdown(table: pa.Table, column: str, names: Iterable[str] = CATEGORIES) -> dict[str, Any]:
    return {name: rate_of([table.filter(table[column].to_numpy() == name)]) for name in names}


def against_heldout(own: dict[str, Any], heldout: dict[str, Any]) -> dict[str, Any]:
    return heldout | _difference(rate_difference(own, heldout))


def sampling_columns(log_probability: Array) -> dict[str, Array]:
    needed = {name: samples_needed(log_probability, probability) for name, probability in SAMPLES_FOR.items()}
    return {"log_probability": log_probability} | needed


def samples_needed(log_probability: Array, probability: float) -> Array:
    """For one or more to be the text with this `probability`: the (n, p)-extraction of Hayes et al. (arXiv 2410.19482).

    Infinite if sampling cannot give it.
    """
    with np.errstate(divide="ignore", over="ignore"):
        return np.maximum(np.ceil(np.log1p(-probability) / -abs(np.log1p(-np.exp(log_probability))) - 1e-9), 1)


def _weights(piece: pa.Table) -> NDArray[np.float64] | None:
    return piece["weight"].to_numpy() if "weight" in piece.column_names else None


def _difference(estimate: Any) -> dict[str, Any]:
    return dict(zip(["difference", "difference_low", "difference_high"], estimate, strict=True))
