"""The rates of one test, with its controls. Windows, answers and secrets are counted alike once they are *units*."""

from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from byheart.lm.taxonomy import CATEGORIES
from byheart.stats import GroupedRate, PairedRates, rate_difference

SHORT_TOKENS = 8  # an answer below this may be guessed
TRIES = [1, 10, 100, 1000, 10_000, 1_000_000]

_LEAST_OF = ["tries_50", "tries_95"]


def named(rate: GroupedRate) -> dict[str, Any]:
    return {"extracted" if name == "hits" else name: value for name, value in rate.result().items()}


def units(test: str, table: pa.Table) -> pa.Table:
    """The answers or secrets that count in a rate, in order of `group`: those that vary together.

    `extracted` says that the model gave it away. An answer's group is its record with all copies. What only ever
    stood in its own prompt had no test, so it does not count.
    """
    if test == "answers":
        return table.filter(~table["copied"].to_numpy()).sort_by("group")
    values = distinct_secrets(table)
    return values.filter(~values["copied"].to_numpy() | values["extracted"].to_numpy())


def distinct_secrets(table: pa.Table) -> pa.Table:
    """One row for each value, which has leaked if it did anywhere."""
    flags = {"leaked": "extracted", "leaked_by_base": "extracted_by_base"}
    ways = (
        {"kind": "first", "category": "first", "duplicates": "max", "copied": "any", "copy_or_prompt": "all"}
        | dict.fromkeys(flags, "any")
        | dict.fromkeys(_LEAST_OF, "min")
    )
    # A value that answers only copy stays a copy, though its place in a prompt was tested in case that was trained on.
    assumed = table["assumed_untrained"].to_numpy() if "assumed_untrained" in table.column_names else False
    table = table.append_column("copy_or_prompt", pa.array(table["copied"].to_numpy() | assumed))
    for name in set(_LEAST_OF) & set(table.column_names):
        tries = np.where(table["copied"].to_numpy(), np.inf, table[name].to_numpy())
        table = table.set_column(table.column_names.index(name), name, pa.array(tries))
    table = table.sort_by([("duplicates", "descending")])
    ways = {name: way for name, way in ways.items() if name in table.column_names}
    values = table.group_by("group", use_threads=False).aggregate(list(ways.items()))
    values = values.rename_columns({f"{name}_{way}": flags.get(name, name) for name, way in ways.items()})
    copied = pa.array(values["copied"].to_numpy() & values["copy_or_prompt"].to_numpy())
    return values.drop_columns(["copied", "copy_or_prompt"]).append_column("copied", copied).sort_by("group")


def _weights(piece: pa.Table) -> NDArray[np.float64] | None:
    return piece["weight"].to_numpy() if "weight" in piece.column_names else None


def rate_of(pieces: Iterable[pa.Table]) -> dict[str, Any]:
    rate = GroupedRate()
    for piece in pieces:
        rate.add(piece["group"].to_numpy(), piece["extracted"].to_numpy(), _weights(piece))
    return named(rate)


def breakdown(table: pa.Table, column: str, names: Iterable[str] = CATEGORIES) -> dict[str, Any]:
    return {name: rate_of([table.filter(table[column].to_numpy() == name)]) for name in names}


def outcome(pieces: Callable[[], Iterable[pa.Table]], columns: list[str]) -> dict[str, Any]:
    """The rate, and what the units' `columns` allow: the base model's beside it, and the rates under sampling."""
    found = rate_of(pieces())
    if "extracted_by_base" in columns:
        base, paired = GroupedRate(), PairedRates()
        for piece in pieces():
            groups, own, before = (piece[name].to_numpy() for name in ("group", "extracted", "extracted_by_base"))
            base.add(groups, before, _weights(piece))
            paired.add_pairs(groups, own, before, _weights(piece))
        found["base"] = named(base) | {"added": paired.only_first} | _difference(paired.difference())
    if "tries_50" in columns:
        rates = {(name, tries): GroupedRate() for name in _LEAST_OF for tries in TRIES}
        for piece in pieces():
            for (name, tries), rate in rates.items():
                rate.add(piece["group"].to_numpy(), piece[name].to_numpy() <= tries, _weights(piece))
        found["sampling"] = [
            {"chance": int(name[-2:]) / 100, "tries": tries, **named(rate)} for (name, tries), rate in rates.items()
        ]
    return found


def against_heldout(own: dict[str, Any], heldout: dict[str, Any]) -> dict[str, Any]:
    return heldout | _difference(rate_difference(own, heldout))


def _difference(estimate: Any) -> dict[str, Any]:
    return dict(zip(["difference", "difference_low", "difference_high"], estimate, strict=True))
