"""What ResMem's scikit-learn classifier and regressor share: fitting, keys, and the rows held back for tuning."""

import copy
import warnings
from collections.abc import Callable
from functools import cache, partial
from typing import Any, Self

import numpy as np
from scipy import sparse
from sklearn.base import BaseEstimator, MetaEstimatorMixin, clone, is_classifier
from sklearn.utils import _safe_indexing, check_random_state, get_tags, indexable
from sklearn.utils.validation import validate_data

from byheart.errors import InputError, first_line
from byheart.resmem.copies import holdout_mask
from byheart.resmem.formulas import Array
from byheart.resmem.memory import ResMem
from byheart.resmem.rows import as_matrix
from byheart.resmem.scikit.nesting import is_fitted, last_input, refit, was_trained
from byheart.validation import between

_TUNABLE = ("k", "sigma", "temperature")
_SEED_SHARE = 0.1  # of the gap between training and held-out loss: two seeds of one estimator differ by less
_MOST_DENSE_NUMBERS = 1 << 29


class MetaEstimator(MetaEstimatorMixin, BaseEstimator):  # type: ignore[misc]
    estimator: Any
    embedding: Any
    validation_fraction: float
    random_state: Any

    def fit(self, X: Any, y: Any, *, X_val: Any = None, y_val: Any = None) -> Self:
        """Store the estimator's residuals on all of X, with settings tuned on a part that was held back.

        `X_val` and `y_val` take the place of that part. A fitted estimator is kept as it is for predicting.
        """
        if y is None:
            raise InputError(f"{type(self).__name__} requires y to be passed, but the target y is None.")
        if (X_val is None) != (y_val is None):
            raise InputError("X_val and y_val go together. Pass both or neither.")
        between("validation_fraction", self.validation_fraction, 0, 1, from_low=True)
        ResMem(**self._kept())  # checks the settings before anything is trained
        X, y = indexable(_indexable(X), self._targets(y))
        validate_data(self, X, skip_check_array=True)
        self.estimator_ = _fitted(self.estimator, X, y)
        refitted = cache(partial(refit, self.estimator, X, y))
        self._inspect(X, y, refitted)
        keys = self._fit_memory(X, y)
        needs_tuning = any(getattr(self, name, 0) is None for name in _TUNABLE)
        if needs_tuning and X_val is not None:
            self._tune_on(*indexable(_indexable(X_val), self._targets(y_val)))
        elif needs_tuning:
            self._tune_on_a_part(X, y, keys, refitted)
        return self

    def _tune_on_a_part(self, X: Any, y: Array, keys: Array, refitted: Callable[[], Any]) -> None:
        strata = np.unique(y, return_inverse=True)[1] if is_classifier(self) else np.zeros(len(y))
        held = holdout_mask(keys, strata, self.validation_fraction, check_random_state(self.random_state))
        if not held.any():
            return
        rest, tested = ((_safe_indexing(X, np.flatnonzero(rows)), y[rows]) for rows in (~held, held))
        surrogate = refit(self.estimator, *rest) if was_trained(self.estimator) and refitted() is not None else None
        if surrogate is not None and not self._resembles(refitted(), X, y, self._losses(surrogate, *tested).mean()):
            surrogate = None
        part = copy.copy(self)
        part.estimator_ = _fitted(self.estimator, *rest) if surrogate is None else surrogate
        part._fit_memory(*rest)
        strength = part._tune_on(*tested)
        self._adopt(part)
        if was_trained(self.estimator) and surrogate is None and not strength:
            warnings.warn(
                "No correction was chosen, but the estimator was fitted already and may have seen the rows that "
                "were held back. Pass rows that it never saw as X_val and y_val, or pass it unfitted.",
                stacklevel=3,
            )

    def _resembles(self, refitted: Any, X: Any, y: Array, held_out_loss: float) -> bool:
        """Whether the estimator does as well on X as its clone that was `refitted` on X, so that a clone can stand in.

        One that was trained on other rows has errors of its own, which only tuning on itself can correct.
        """
        theirs = self._losses(refitted, X, y)
        differences = self._losses(self.estimator_, X, y) - theirs
        standard_error = np.linalg.norm(differences) / len(y)
        return bool(abs(differences.mean()) <= max(2 * standard_error, _SEED_SHARE * (held_out_loss - theirs.mean())))

    def _targets(self, y: Any) -> Array:
        raise NotImplementedError

    def _inspect(self, X: Any, y: Array, refitted: Callable[[], Any]) -> None:
        """Learn what the estimator aims at. `refitted` gives its clone fitted on X, or None."""

    def _store(self, X: Any, y: Array) -> Array:
        """Store the residuals with untuned settings, and return their keys."""
        raise NotImplementedError

    def _losses(self, estimator: Any, X: Any, y: Array) -> Array:
        raise NotImplementedError

    def _tune_on(self, X: Any, y: Array) -> float:
        """Tune on these rows, and return the strength."""
        raise NotImplementedError

    def _adopt(self, tuned: Self) -> None:
        raise NotImplementedError

    def _kept(self) -> dict[str, Any]:
        """The settings that the user fixed."""
        return {name: value for name in _TUNABLE if (value := getattr(self, name, None)) is not None}

    def _fit_memory(self, X: Any, y: Array) -> Array:
        self.embedding_ = _fitted(self.embedding, X, y) if hasattr(self.embedding, "fit") else self.embedding
        return self._store(X, y)

    def _keys(self, X: Any) -> Array:
        validate_data(self, X, reset=False, skip_check_array=True)  # keys go by position, whatever the estimator does
        if self.embedding_ is not None:
            X = getattr(self.embedding_, "transform", self.embedding_)(X)
        else:
            X = last_input(self.estimator_, X)
        way = "Pass embedding=, a transformer that gives a few hundred finite numbers for each row"
        if sparse.issparse(X):
            if X.shape[0] * X.shape[-1] > _MOST_DENSE_NUMBERS:
                raise InputError(f"The keys are a sparse matrix of {X.shape}, too large to make dense. {way}.")
            X = X.toarray()
        try:
            return as_matrix("keys", X)
        except InputError as error:
            raise InputError(f"{first_line(error)}. {way}.") from error

    def __sklearn_tags__(self) -> Any:
        tags, inner = super().__sklearn_tags__(), get_tags(self.estimator)
        tags.input_tags.sparse, tags.input_tags.positive_only = inner.input_tags.sparse, inner.input_tags.positive_only
        tags.non_deterministic = inner.non_deterministic
        return tags


def _indexable(X: Any) -> Any:
    return X if hasattr(X, "shape") or isinstance(X, list | tuple) else np.asarray(X)


def _fitted(estimator: Any, X: Any, y: Array) -> Any:
    return copy.deepcopy(estimator) if is_fitted(estimator) else clone(estimator).fit(X, y)
