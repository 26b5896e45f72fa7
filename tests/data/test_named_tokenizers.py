import huggingface_hub
import pytest
import tiny
import token_files as writers
import transformers as hf
from tokenizers import Tokenizer, models

import byheart
from byheart import InputError

DOCUMENTS = [list(range(5, 20))]


@pytest.fixture(autouse=True)
def offline(monkeypatch):
    def unreachable(*_):
        raise OSError("no hub")

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", unreachable)


def notes(folder):
    options = {"tokenizer": tiny.tokenizer(), "prompt_tokens": 4, "continuation_tokens": 4}
    return list(byheart.audit(tiny.model(), folder, out=folder / "run", **options).summary["corpus"]["notes"])


def other():
    vocabulary = {token: 257 - number for token, number in tiny.tokenizer().get_vocab().items()}
    return hf.PreTrainedTokenizerFast(tokenizer_object=Tokenizer(models.BPE(vocabulary, [])))


@pytest.mark.parametrize("name", ["gpt2", "other", "other/tokenizer.json"])
def test_files_of_another_tokenizer_are_refused(name, tmp_path):
    other().save_pretrained(tmp_path / "other")
    writers.datatrove(tmp_path, DOCUMENTS, tokenizer=name)
    with pytest.raises(InputError, match=f"made with the tokenizer {name}, and the model's has another"):
        notes(tmp_path)


def test_the_tokenizer_saved_beside_open_instructs_files_is_compared(tmp_path):
    other().save_pretrained(tmp_path / "tokenizer")
    writers.open_instruct(tmp_path, DOCUMENTS, [[True] * 15])
    with pytest.raises(InputError, match="another vocabulary"):
        notes(tmp_path)


def test_added_tokens_are_not_a_mismatch(tmp_path):
    (named := tiny.tokenizer()).add_tokens(["<tool>"])
    named.save_pretrained(tmp_path / "named")
    writers.datatrove(tmp_path, DOCUMENTS, tokenizer=tmp_path / "named")
    assert notes(tmp_path) == []


@pytest.mark.parametrize("name", ["/cluster/gone/tokenizer.json", "someone/private"])
def test_a_tokenizer_that_cannot_be_loaded_gets_a_note(name, tmp_path):
    writers.datatrove(tmp_path, DOCUMENTS, tokenizer=name)
    assert notes(tmp_path) == [f"the token files were made with the tokenizer {name}, which could not be compared"]
