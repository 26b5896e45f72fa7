import numpy as np
import pytest

from byheart.data.tokens.padding import unpadded


class Tokenizer:
    def __init__(self, pad=None, eos=None, bos=None, adds_bos=False):
        self.pad_token_id, self.eos_token_id, self.bos_token_id = pad, eos, bos
        self.lead = [bos] if adds_bos else []

    def __call__(self, text, **_):
        return {"input_ids": [*self.lead, 50] if isinstance(text, str) else [[50]]}


@pytest.mark.parametrize(
    ("tokenizer", "before", "text", "after"),
    [
        (Tokenizer(pad=3, eos=2), [3], [7, 3, 3, 8, 2], [3]),
        (Tokenizer(pad=3, eos=2), [], [2, 7, 2], [2, 2]),
        (Tokenizer(pad=3, eos=2), [3, 3, 3], [], []),
        (Tokenizer(pad=2, eos=2), [2], [7, 2], [2, 2]),
        (Tokenizer(pad=2, eos=2), [2, 2, 2], [], []),
        (Tokenizer(eos=2, bos=1, adds_bos=True), [2], [1, 1, 7, 2], [2]),
        (Tokenizer(eos=2, bos=1, adds_bos=True), [0], [1, 7, 2], [0]),
        (Tokenizer(eos=2, bos=2), [2, 2], [7, 2], []),
        (Tokenizer(pad=2, eos=2, bos=2), [], [2, 7, 2], []),
        (Tokenizer(pad=2, eos=2, bos=2, adds_bos=True), [2, 2], [2, 7], []),
        (Tokenizer(eos=1, bos=0, adds_bos=True), [], [0, 0, 7, 0, 0], []),
        (Tokenizer(eos=2), [0] * 8, [7, 9, 9], [0] * 8),
        (None, [], [0, 7], [0] * 8),
        (None, [], [9] * 20, []),
        (None, [], [], []),
    ],
)
def test_only_padding_is_taken_from_a_rows_ends(tokenizer, before, text, after):
    row = np.array(before + text + after, np.int64)
    assert unpadded(row, tokenizer) == slice(len(before), len(before) + len(text))
