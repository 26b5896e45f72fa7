"""Can the text alone tell training from held-out records? If so, a model that can proves nothing about training."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from byheart import roc
from byheart.data.tokens.store import StoredCorpus
from byheart.models.language_model import Ids
from byheart.stats import draw

_MOST_RECORDS = 1000  # of each set
_EDGE_TOKENS = 256  # of a longer record, this many are read at each end
_FOLDS = 5
_LONGEST_NGRAM = 3
_HASH_BITS = 18
_HASH_FACTOR = np.uint64(0x9E3779B97F4A7C15)
_LENGTH_WEIGHT = 0.1  # of a standardized length, beside n-grams of unit norm


class Records(NamedTuple):
    corpus: StoredCorpus
    documents: Ids
    tokens: Ids  # how many of each were scored


def text_baseline(train: Records, heldout: Records, seed: int) -> dict[str, Any] | None:
    """A cross-validated classifier on lengths and token n-grams. None if a set has too few records for one."""
    if min(len(train.documents), len(heldout.documents)) < _FOLDS:
        return None
    train, heldout = _sample(train, seed), _sample(heldout, seed)
    members, others = len(train.documents), len(heldout.documents)
    scores = _cross_validated([train, heldout], np.repeat([1, 0], [members, others]))
    auc, *ends = roc.auc(scores[:members], scores[members:])
    # Each record also trains the other folds, which doubles the variance of an AUC near 0.5.
    spread = 1.96 * (auc * (1 - auc) * (1 / members + 1 / others) / 3) ** 0.5
    _, low, high = roc.combined(auc, ends, [auc - spread, auc + spread])
    counts = {"train_records": members, "heldout_records": others}
    return {"auc": auc, "auc_low": low, "auc_high": high, "sets_differ": low > 0.5} | counts


def _sample(records: Records, seed: int) -> Records:
    drawn = draw(len(records.documents), _MOST_RECORDS, seed)
    return Records(records.corpus, records.documents[drawn], records.tokens[drawn])


def _cross_validated(sets: list[Records], labels: NDArray[Any]) -> roc.Scores:
    from scipy import sparse  # these take a second to import, which an audit without --heldout need not pay
    from sklearn.feature_extraction.text import TfidfTransformer
    from sklearn.linear_model import RidgeClassifier
    from sklearn.model_selection import StratifiedKFold, cross_val_predict
    from sklearn.preprocessing import StandardScaler

    rows = [_hashed_ngrams(each.corpus.document(number)) for each in sets for number in each.documents.tolist()]
    _, columns = np.unique(np.concatenate(rows), return_inverse=True)
    present = sparse.csr_matrix((np.ones(len(columns)), columns, np.cumsum([0, *map(len, rows)])))
    lengths = np.vstack([np.stack([each.corpus.lengths()[each.documents], each.tokens], 1) for each in sets])
    lengths = StandardScaler().fit_transform(np.log(lengths))
    features = [TfidfTransformer().fit_transform(present), _LENGTH_WEIGHT * lengths]
    folds, classifier = StratifiedKFold(_FOLDS, shuffle=True, random_state=0), RidgeClassifier(class_weight="balanced")
    scores = cross_val_predict(classifier, sparse.hstack(features, "csr"), labels, cv=folds, method="decision_function")
    return scores.round(9)  # so that rounding errors break no tie


def _hashed_ngrams(tokens: NDArray[Any]) -> NDArray[np.uint64]:
    if len(tokens) > 2 * _EDGE_TOKENS:
        tokens = np.concatenate([tokens[:_EDGE_TOKENS], tokens[-_EDGE_TOKENS:]])
    ids = tokens.astype(np.uint64) + np.uint64(1)
    hashes = [ids * _HASH_FACTOR]
    for earlier in range(1, _LONGEST_NGRAM):
        hashes.append((hashes[-1][:-1] + ids[earlier:]) * _HASH_FACTOR)
    return np.unique(np.concatenate(hashes) >> np.uint64(64 - _HASH_BITS))
