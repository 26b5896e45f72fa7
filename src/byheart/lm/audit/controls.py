"""Checks that a control is one: a base model that reads the same tokens, and records that were never trained on."""

import dataclasses
import logging
from collections import defaultdict
from typing import Any

import numpy as np

from byheart.data.tokenizer import cuts_alike, load_tokenizer
from byheart.data.tokens.counts import count_sequences
from byheart.data.tokens.store import StoredCorpus
from byheart.errors import InputError
from byheart.lm.audit.examination import Examination
from byheart.lm.settings import AuditSettings
from byheart.models.causal import CausalModel

_log = logging.getLogger(__name__)

_ADDED_TOKENS = 1024  # the most that fine-tuning is taken to add to a vocabulary
_WHOLE_TOKENS = 64  # a record this long is looked for inside training records too, in pieces of this length


def open_base(given: Any, model: CausalModel, tokenizer: Any, settings: AuditSettings) -> CausalModel:
    if isinstance(given, str) and given == "auto":
        base = model.base_model()
        if base is None:
            raise InputError(f"{model.name} is no adapter folder, so its base is unknown. Name it with --base.")
    else:
        base = CausalModel(
            given, model.device_name, settings.allow_pickle, settings.trust_remote_code, dtype=settings.dtype
        )
    try:
        theirs = (
            load_tokenizer(base.tokenizer_origin, trust_remote_code=base.trust_remote_code, revision=base.commit)
            if base.origin
            else None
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


def heldout_control(own: Examination, heldout: StoredCorpus) -> tuple[Examination, dict[str, Any]]:
    """The examination of the held-out records that training did not have, and what the summary says of them."""
    copies, records = copies_in_training(heldout, own.corpus), int(np.count_nonzero(heldout.lengths()))
    if copies and len(copies) == records:
        raise InputError(
            f"All {records:,} held-out records occur in the training data too, so they are no control. "
            "Give records that were not trained on as --heldout."
        )
    if copies:
        _log.info("%d of the %d held-out records are copies of training data, and are left out.", len(copies), records)
    unseen = dataclasses.replace(own, prefix="heldout_", corpus=heldout, has_stake=bool(own.values), left_out=copies)
    return unseen, {"in_training": len(copies), "secrets_in_training": len(set(unseen.values) & set(own.values))}


def copies_in_training(heldout: StoredCorpus, training: StoredCorpus) -> frozenset[int]:
    """The held-out records that equal a training record, or whose every piece stands inside one."""
    lengths, unmet, copies = heldout.lengths(), defaultdict[bytes, list[int]](list), []
    short = np.flatnonzero((lengths > 0) & (lengths < _WHOLE_TOKENS))
    for number in short.tolist():
        unmet[heldout.document(number).astype(np.int64).tobytes()].append(number)
    for number in np.flatnonzero(np.isin(training.lengths(), lengths[short])).tolist():
        copies += unmet.pop(training.document(number).astype(np.int64).tobytes(), [])
    long = np.flatnonzero(lengths >= _WHOLE_TOKENS)
    pieces = -(-lengths[long] // _WHOLE_TOKENS)
    owners = np.repeat(long, pieces)
    offsets = (np.arange(len(owners)) - np.repeat(pieces.cumsum() - pieces, pieces)) * _WHOLE_TOKENS
    places = np.minimum(heldout.starts(owners) + offsets, heldout.ends[owners] - _WHOLE_TOKENS)
    found = count_sequences(training.tokens, training.ends, heldout.tokens, places, _WHOLE_TOKENS)
    return frozenset(copies + np.setdiff1d(long, owners[found == 0]).tolist())
