import numpy as np
import pytest
import tiny
import token_files as writers

import byheart
from byheart import Corpus
from byheart.data.tokens import copying
from byheart.data.tokens.store import StoredCorpus

SMALL = {"prompt_tokens": 4, "continuation_tokens": 4, "replies": 0}


def is_copied(stored):
    return (stored.folder / "tokens.bin").exists()


@pytest.mark.parametrize("write", ["table", "saved_dataset", "records"])
def test_padded_rows_score_as_the_rows_alone(write, tmp_path):
    net, tokenizer = tiny.model(), tiny.tokenizer()
    tokenizer.pad_token = tokenizer.convert_ids_to_tokens(pad := 257)
    rows = [each for each in tiny.windows(net, 12, 4, 4).tolist() if min(each) > 1 and pad not in each]
    padded = [[pad] * number + each + [pad] * (20 - number) for number, each in enumerate(rows)]
    np.save(tmp_path / "rows.npy", padded)
    corpus = {"table": tmp_path / "rows.npy", "records": tiny.records(padded)}.get(write)
    corpus = corpus or writers.saved_dataset(tmp_path, padded)[0]
    run = byheart.audit(net, corpus, tokenizer=tokenizer, out=tmp_path / "padded", **SMALL)
    expected = byheart.audit(net, tiny.records(rows), tokenizer=tokenizer, out=tmp_path / "alone", **SMALL)
    assert run.table("spans") == expected.table("spans") and 0 < run.summary["windows"]["rate"] < 1
    assert list(run.summary["corpus"]["notes"]) == ["padding at the ends of rows was left out"]


@pytest.mark.parametrize(("padded_rows", "copied"), [(1, False), (50, True)])
def test_a_large_corpus_is_not_copied_for_stray_separators(padded_rows, copied, monkeypatch, tmp_path):
    monkeypatch.setattr(copying, "_FINE_TUNE_TOKENS", 100)
    rows = np.full((100, 20), 7)
    rows[:padded_rows, -5:] = tiny.EOS
    np.save(tmp_path / "rows.npy", rows)
    assert is_copied(Corpus.open(tmp_path, tiny.tokenizer())._stored) == copied


@pytest.mark.parametrize("is_chat", [True, False])
def test_answers_are_found_in_token_files_of_chats(is_chat, tmp_path):
    tokenizer = tiny.tokenizer()
    chat = "<|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\nHello<|im_end|>\n"
    path, _ = writers.megatron(tmp_path, [tokenizer.encode(chat if is_chat else "A line of plain prose.")])
    run = byheart.audit(tiny.model(), path, tokenizer=tokenizer, out=tmp_path / "run", **SMALL)
    stored = StoredCorpus(run.path / "corpus")
    answers = [tokenizer.decode(stored.document(at)[start:end]) for at, start, end in stored.answers().T]
    assert (answers, is_copied(stored)) == ((["Hello"], True) if is_chat else ([], False))
