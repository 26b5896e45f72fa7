import pytest
import tiny
import transformers as hf
from tokenizers import Tokenizer, models, pre_tokenizers, trainers

from byheart.data.tokenizer import encode, leading_tokens, load_tokenizer


@pytest.mark.parametrize("family", ["qwen2", "neox", "gpt2"])
def test_the_saved_rules_override_those_of_the_model_family(family, tmp_path):
    text, core = "order 2024 of 31 crates, order 2025 of 32 crates", Tokenizer(models.BPE())
    core.pre_tokenizer = pre_tokenizers.Metaspace()
    core.train_from_iterator([text], trainers.BpeTrainer(show_progress=False))
    tiny.model(family).config.save_pretrained(tmp_path)
    core.save(str(tmp_path / "tokenizer.json"))
    assert encode(load_tokenizer(tmp_path), [text]) == [core.encode(text).ids]


def test_a_bos_counts_even_if_the_tokenizer_has_no_name_for_it():
    bare = hf.PreTrainedTokenizerFast(tokenizer_object=tiny.tokenizer(bos=True).backend_tokenizer)
    assert leading_tokens(bare) == [tiny.BOS] and leading_tokens(tiny.tokenizer()) == []
