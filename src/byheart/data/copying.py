"""Which token files are copied document by document, because they cannot be tested as they lie."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from byheart.data.joined import Array, Tokens
from byheart.data.padding import padding_ids, unpadded
from byheart.data.token_formats import TokenFile
from byheart.data.token_inputs import TokenInputs

_FINE_TUNE_TOKENS = 1 << 28
# A larger corpus is judged by the starts of some files, and is not copied for a stray run of separators.
_PROBED_FILES, _PROBED_TOKENS, _PADDED_SHARE = 16, 1 << 22, 0.01


def needs_copy(inputs: TokenInputs, tokenizer: Any) -> bool:
    files = inputs.token_files
    if sum(len(file.tokens()) for file in files) <= _FINE_TUNE_TOKENS:
        return any(any(_paddings(file, file.tokens(), tokenizer)) for file in files)
    starts = [(file, file.tokens()[:_PROBED_TOKENS]) for file in files[:: -(-len(files) // _PROBED_FILES)]]
    padding = sum(sum(_paddings(file, start, tokenizer)) for file, start in starts)
    return padding > _PADDED_SHARE * sum(len(start) for _, start in starts)


def _paddings(file: TokenFile, tokens: Tokens, tokenizer: Any) -> Iterator[int]:
    """How much padding each padded document among a file's first `tokens` has. One token may be a separator."""
    ends = file.find_ends(tokens)
    ends = ends[ends <= len(tokens)]
    spans = np.column_stack([ends - np.diff(ends, prepend=0), ends])
    spans = spans[spans[:, 1] - spans[:, 0] > 1]

    def is_run(places: Array) -> Array:
        return np.isin(tokens[places], list(padding_ids(tokenizer))) & (tokens[places] == tokens[places + 1])

    for start, end in spans[is_run(spans[:, 0]) | is_run(spans[:, 1] - 2)]:
        kept = unpadded(tokens[start:end], tokenizer)
        if (padding := int(end - start) - (kept.stop - kept.start)) > 1:
            yield padding
