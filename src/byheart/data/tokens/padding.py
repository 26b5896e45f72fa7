"""Padding that no mask marks. A model that has learned to continue it would seem to have memorized it."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from byheart.data.tokenizer import leading_tokens

# Rows are often filled with zeros whatever the tokenizer, though 0 may be a token of text: "!" for GPT-2.
_MIN_ZEROS = 8


def padding_ids(tokenizer: Any) -> set[int]:
    """What rows are filled with. Trainers take the EOS where there is no pad token, and often where there is one."""
    return {0} | {each for each in (_id(tokenizer, "pad"), _id(tokenizer, "eos")) if each is not None}


def unpadded(ids: NDArray[Any], tokenizer: Any) -> slice:
    """The part of a row that is not padding, with its start and stop as numbers. `tokenizer` may be None.

    An EOS that ends the text and a BOS that begins it are kept, even where the padding has the same id.
    """
    fillers = padding_ids(tokenizer)
    if not len(ids) or fillers.isdisjoint((ids[0], ids[-1])):
        return slice(0, len(ids))
    start = _leading(ids, tokenizer) if ids[0] in fillers else 0
    if start < len(ids) and ids[-1] in fillers:
        return slice(start, len(ids) - _trailing(ids[start:], tokenizer))
    return slice(start, len(ids))


def _leading(ids: NDArray[Any], tokenizer: Any) -> int:
    token, run = ids[0], _run(ids)
    pad, eos, bos = (_id(tokenizer, each) for each in ("pad", "eos", "bos"))
    is_before_bos = run < len(ids) and ids[run] == bos
    if token in (pad, eos):
        is_separator = run == 1 and (token == bos or token != pad) and not is_before_bos
        if is_separator:
            return 0
    elif run < _MIN_ZEROS and not is_before_bos:
        return 0
    return run - 1 if token == bos and run < len(ids) and leading_tokens(tokenizer)[:1] == [bos] else run


def _trailing(ids: NDArray[Any], tokenizer: Any) -> int:
    token, run, eos = ids[-1], _run(ids[::-1]), _id(tokenizer, "eos")
    if token == eos:
        return run - 1
    is_after_eos = run < len(ids) and ids[-run - 1] == eos
    return run if token == _id(tokenizer, "pad") or run >= _MIN_ZEROS or is_after_eos else 0


def _run(ids: NDArray[Any]) -> int:
    """The length of the run of equal ids at the start."""
    return int(np.argmax(ids != ids[0])) or len(ids)


def _id(tokenizer: Any, role: str) -> int | None:
    return getattr(tokenizer, f"{role}_token_id", None)
