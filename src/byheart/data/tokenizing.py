"""The few things that byheart asks of a Hugging Face tokenizer."""

import hashlib
import json
import os
from typing import Any

from byheart.errors import InputError, first_line

_PROBE = "A Probe:\tnaïve  café, 1234.5\r\n    return x  # 日本語"


def load_tokenizer(tokenizer: Any, *, trust_remote_code: bool = False) -> Any:
    """The tokenizer with this hub name or in this folder. A live one is returned as it is."""
    if not isinstance(tokenizer, str | os.PathLike):
        if not (callable(tokenizer) and hasattr(tokenizer, "get_vocab")):
            raise InputError(
                f"The tokenizer is a {type(tokenizer).__name__}. Pass a transformers tokenizer, a hub name "
                "or a folder; wrap a bare one in transformers.PreTrainedTokenizerFast."
            )
        return tokenizer
    from transformers import AutoTokenizer

    try:
        loaded = AutoTokenizer.from_pretrained(tokenizer, trust_remote_code=trust_remote_code)
    except Exception as error:  # the tokenizers library raises plain Exception
        cause = first_line(error)
    else:
        # Where the files are missing, transformers builds a tokenizer that knows only special tokens.
        if set(loaded.get_vocab().values()) - set(loaded.all_special_ids) and encode(loaded, [_PROBE])[0]:
            return loaded
        cause = "its files are missing"
    raise InputError(
        f"Cannot load a tokenizer from {tokenizer} ({cause}). Name the one used in training with --tokenizer."
    )


def encode(tokenizer: Any, texts: list[str]) -> list[list[int]]:
    """Each text whole, without special tokens, whatever truncation or padding was saved with the tokenizer."""
    if not texts:
        return []
    return tokenizer(
        texts,
        add_special_tokens=False,
        truncation=False,
        padding=False,
        return_attention_mask=False,
        verbose=False,
    )["input_ids"]


def decode(tokenizer: Any, ids: Any) -> str:
    """The text of an array of ids. Without a tokenizer, the ids themselves."""
    if tokenizer is None:
        return "".join(f" {token}" for token in ids.tolist())
    return tokenizer.decode(ids.tolist(), skip_special_tokens=False, clean_up_tokenization_spaces=False)


def leading_token(tokenizer: Any) -> int | None:
    """The BOS that the tokenizer normally puts before a text, if it does."""
    if tokenizer is None:
        return None
    bare, full = encode(tokenizer, [_PROBE])[0], tokenizer(_PROBE, verbose=False)["input_ids"]
    return full[0] if bare and full[0] != bare[0] and full[0] in tokenizer.all_special_ids else None


def tokenizer_fingerprint(tokenizer: Any) -> str | None:
    """A hash of the vocabulary and of how a probe is cut, which holds across releases of the library."""
    if tokenizer is None:
        return None
    facts = [sorted(tokenizer.get_vocab().items()), encode(tokenizer, [_PROBE]), leading_token(tokenizer)]
    return hashlib.sha256(json.dumps(facts).encode()).hexdigest()
