import numpy as np
import pytest
import tiny
from hypothesis import given, settings
from hypothesis import strategies as st

from byheart import Corpus, InputError
from byheart.data.readers.inputs import Inputs
from byheart.data.records import Reading
from byheart.data.tokens.counts import count_sequences
from byheart.data.tokens.store import StoredCorpus, write_store


def corpus_of(*documents):
    return Corpus.open(tiny.records(documents))


@settings(derandomize=True, deadline=None, max_examples=400, database=None)
@given(
    documents=st.lists(st.lists(st.sampled_from([0, 0, 1, 70000]), max_size=30), min_size=1, max_size=6),
    length=st.integers(1, 5),
    threads=st.integers(1, 8),
)
def test_counts_equal_a_slow_search(documents, length, threads):
    tokens = np.array([token for each in documents for token in each], np.uint32)
    starts = np.arange(max(0, len(tokens) - length + 1))  # some of these straddle two documents
    counts = count_sequences(tokens, np.cumsum([len(each) for each in documents]), tokens, starts, length, threads)
    assert counts.tolist() == [tiny.occurrences(documents, tokens[at : at + length]) for at in starts]


def test_ids_above_65535_do_not_wrap():
    sequences = [[70000, 5], [4464, 5], [65535, 5]]
    assert corpus_of(*sequences).count(sequences).tolist() == [1, 1, 1]


def test_a_wide_id_never_matches_in_a_16_bit_file(tmp_path):
    write_store(tmp_path, Inputs(tiny.records([[4464, 5]]), Reading()), None, {"vocabulary": 50_000})
    stored = StoredCorpus(tmp_path)
    assert stored.tokens.itemsize == 2
    assert Corpus(stored).count([[70000, 5], [4464, 5], [-61072, 5]]).tolist() == [0, 1, 0]


def test_matches_never_cross_documents():
    corpus = corpus_of([1, 2, 3], [4, 5, 6], [], [7, 7, 7, 7])
    assert corpus.count([[3, 4], [7, 7], [7], [1, 2, 3], [7] * 5, [7, 7]]).tolist() == [0, 3, 4, 1, 0, 3]


def test_a_long_run_of_one_token():
    # Confirming each of these matches token by token would take 2.5e11 steps.
    corpus = Corpus.open([{"input_ids": np.full(1_000_000, 7)}])
    assert corpus.count(np.full((1, 500_000), 7)).tolist() == [500_001]


def test_sequences_with_equal_hashes_are_told_apart():
    # A Thue-Morse word and its complement collide under any polynomial hash modulo 2^64.
    word = np.array([number.bit_count() % 2 for number in range(2048)])
    assert corpus_of(word).count([word, 1 - word]).tolist() == [1, 0]


def test_no_sequences_and_no_tokens():
    assert corpus_of([1]).count([]).tolist() == [] and corpus_of([]).count([[1]]).tolist() == [0]


@pytest.mark.parametrize("sequences", [[[]], ["text"], [1, 2], [[1.5]]])
def test_what_is_not_a_sequence_is_refused(sequences):
    with pytest.raises(InputError, match="token id"):
        corpus_of([1, 2]).count(sequences)


def test_a_token_file_one_byte_short_is_refused(tmp_path):
    write_store(tmp_path, Inputs(tiny.records([[1, 2, 3]]), Reading()), None, {"vocabulary": None})
    (tmp_path / "tokens.bin").write_bytes((tmp_path / "tokens.bin").read_bytes()[:-1])
    with pytest.raises(InputError, match=r"tokens\.bin is missing or truncated"):
        StoredCorpus(tmp_path)
