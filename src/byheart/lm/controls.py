"""Checks that a control is one: a base model that reads the same tokens, and records that were never trained on."""

import logging
from collections import Counter
from typing import Any

import numpy as np

from byheart.data.scan import count_sequences
from byheart.data.store import StoredCorpus
from byheart.data.tokenizing import cuts_alike, load_tokenizer
from byheart.errors import InputError
from byheart.lm.settings import AuditSettings
from byheart.nets.causal import CausalModel

_log = logging.getLogger(__name__)

_ADDED_TOKENS = 1024  # the most that fine-tuning is taken to add to a vocabulary
_WHOLE_TOKENS = 64  # a record this long is looked for inside training records too, by its two ends


def open_base(given: Any, model: CausalModel, tokenizer: Any, settings: AuditSettings) -> CausalModel:
    if isinstance(given, str) and given == "auto":
        if not model.adapter_base:
            raise InputError(f"{model.name} is no adapter folder, so its base is unknown. Name it with --base.")
        given = model.adapter_base
    base = CausalModel(given, settings.device, settings.allow_pickle, settings.trust_remote_code, dtype=settings.dtype)
    try:
        theirs = (
            load_tokenizer(base.tokenizer_origin, trust_remote_code=base.trust_remote_code) if base.origin else None
        )
    except InputError:
        theirs = None
    alike = (
        cuts_alike(tokenizer, theirs)
        if tokenizer and theirs
        else abs(model.vocabulary - base.vocabulary) <= min(_ADDED_TOKENS, model.vocabulary // 20)
    )
    if not alike:
        raise InputError(
            f"The base model {base.name} has another tokenizer than {model.name}, so it would read other text. "
            "Give the model that training started from as --base."
        )
    return base


def copies_in_training(heldout: StoredCorpus, training: StoredCorpus) -> int:
    """How many held-out records are training records too: equal to one, or with both ends inside one."""
    lengths, own = heldout.lengths(), training.lengths()
    short = np.flatnonzero((lengths > 0) & (lengths < _WHOLE_TOKENS))
    unmet = Counter(heldout.document(number).astype(np.int64).tobytes() for number in short.tolist())
    copies = sum(
        unmet.pop(training.document(number).astype(np.int64).tobytes(), 0)
        for number in np.flatnonzero(np.isin(own, lengths[short])).tolist()
    )
    long = np.flatnonzero(lengths >= _WHOLE_TOKENS)
    places = np.linspace(heldout.starts(long), heldout.ends[long] - _WHOLE_TOKENS, 5).astype(np.int64)
    found = count_sequences(training.tokens, training.ends, heldout.tokens, places.ravel(), _WHOLE_TOKENS)
    copies += int(found.reshape(places.shape).all(0).sum())
    if copies:
        _log.warning(
            "Warning: %d of the %d held-out records occur in the training data too, which understates the difference.",
            copies,
            len(lengths),
        )
    return copies
