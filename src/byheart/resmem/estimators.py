"""ResMem around a scikit-learn estimator."""

import copy
import warnings
from typing import Any, Self

import numpy as np
from scipy import sparse
from sklearn.base import BaseEstimator, ClassifierMixin, MetaEstimatorMixin, RegressorMixin, clone
from sklearn.exceptions import NotFittedError
from sklearn.pipeline import Pipeline
from sklearn.utils import _safe_indexing, check_array, check_random_state, get_tags, indexable
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_is_fitted, column_or_1d, validate_data

from byheart.checks import between, whole
from byheart.errors import InputError, first_line
from byheart.resmem.base import default_sigma
from byheart.resmem.formulas import Array, Recipe
from byheart.resmem.memory import ResMem
from byheart.resmem.regression import correction, tune_regression
from byheart.resmem.rows import as_matrix

_LEAST_PROBABILITY = 1e-12  # a tree's zeros have no logarithm
_MOST_DENSE_NUMBERS = 1 << 29


class _Wrapper(MetaEstimatorMixin, BaseEstimator):  # type: ignore[misc]
    estimator: Any
    embedding: Any
    validation_fraction: float
    random_state: Any

    def fit(self, X: Any, y: Any, *, X_val: Any = None, y_val: Any = None) -> Self:
        """Store the estimator's residuals on all of X, with settings tuned on a part that was held back.

        `X_val` and `y_val` take the place of that part. Give them with a fitted estimator, which has seen X.
        """
        if y is None:
            raise InputError(f"{type(self).__name__} requires y to be passed, but the target y is None.")
        if (X_val is None) != (y_val is None):
            raise InputError("X_val and y_val go together. Pass both or neither.")
        between("validation_fraction", self.validation_fraction, 0, 1, from_low=True)
        self._start()
        X, y = indexable(_indexable(X), self._targets(y))
        validate_data(self, X, skip_check_array=True)
        held = np.zeros(len(y), bool) if X_val is not None or not self._free() else self._held_back(y)
        if held.any():
            self._learn(_safe_indexing(X, np.flatnonzero(~held)), y[~held])
            self._choose(_safe_indexing(X, np.flatnonzero(held)), y[held], seen=_is_fitted(self.estimator))
        self._learn(X, y)
        if X_val is not None and self._free():
            self._choose(*indexable(_indexable(X_val), self._targets(y_val)), seen=False)
        return self

    def _start(self) -> None:
        """Check the settings, and drop what an earlier fit chose."""
        raise NotImplementedError

    def _targets(self, y: Any) -> Array:
        raise NotImplementedError

    def _strata(self, y: Array) -> Array:
        return np.zeros(len(y))

    def _store(self, X: Any, y: Array) -> None:
        raise NotImplementedError

    def _choose(self, X: Any, y: Array, *, seen: bool) -> None:
        raise NotImplementedError

    def _kept(self) -> dict[str, Any]:
        return {
            name: value for name in ("k", "sigma", "temperature") if (value := getattr(self, name, None)) is not None
        }

    def _free(self) -> bool:
        return any(getattr(self, name, 0) is None for name in ("k", "sigma", "temperature"))

    def _held_back(self, y: Array) -> Array:
        """A share of each class, rounded down, so that the estimator still meets every class."""
        random, held = check_random_state(self.random_state), np.zeros(len(y), bool)
        strata = self._strata(y)
        for stratum in np.unique(strata):
            rows = random.permutation(np.flatnonzero(strata == stratum))
            held[rows[: int(len(rows) * self.validation_fraction)]] = True
        return held

    def _learn(self, X: Any, y: Array) -> None:
        self.estimator_ = _fitted(self.estimator, X, y)
        self.embedding_ = _fitted(self.embedding, X, y) if hasattr(self.embedding, "fit") else self.embedding
        self._store(X, y)

    def _keys(self, X: Any) -> Array:
        validate_data(self, X, reset=False, skip_check_array=True)  # keys go by position, whatever the estimator does
        if self.embedding_ is not None:
            X = getattr(self.embedding_, "transform", self.embedding_)(X)
        else:
            inner = self.estimator_
            while not isinstance(inner, Pipeline) and _unwrapped(inner) is not None:
                inner = _unwrapped(inner)
            if isinstance(inner, Pipeline) and len(inner) > 1:
                X = inner[:-1].transform(X)
        way = "Pass embedding=, a transformer that gives a few hundred finite numbers for each row"
        if sparse.issparse(X):
            if X.shape[0] * X.shape[-1] > _MOST_DENSE_NUMBERS:
                raise InputError(f"The keys are a sparse matrix of {X.shape}, too large to make dense. {way}.")
            X = X.toarray()
        try:
            return as_matrix("keys", X)
        except InputError as error:
            raise InputError(f"{first_line(error)}. {way}.") from error

    def _warn_if_seen(self, seen: bool, strength: float) -> None:
        if seen and not strength:
            warnings.warn(
                "No correction was chosen, but the estimator was fitted already and may have seen the rows that "
                "were held back. Pass rows that it never saw as X_val and y_val, or pass it unfitted.",
                stacklevel=4,
            )

    def __sklearn_tags__(self) -> Any:
        tags, inner = super().__sklearn_tags__(), get_tags(self.estimator)
        tags.input_tags.sparse, tags.input_tags.positive_only = inner.input_tags.sparse, inner.input_tags.positive_only
        tags.non_deterministic = inner.non_deterministic
        return tags


class ResMemClassifier(ClassifierMixin, _Wrapper):  # type: ignore[misc]
    """Any scikit-learn classifier, with a memory of its residuals. One that is fitted already is not fitted again.

    Settings left at None are tuned. Keys are what `embedding`, a transformer or a function, makes of X; by default
    they are the input of a pipeline's last step, or else X itself. `memory_` is the fitted `ResMem`.
    """

    def __init__(
        self,
        estimator: Any,
        *,
        k: int | None = None,
        sigma: float | None = None,
        temperature: float | None = None,
        embedding: Any = None,
        validation_fraction: float = 0.2,
        random_state: Any = 0,
        device: str = "auto",
    ) -> None:
        self.estimator, self.k, self.sigma, self.temperature = estimator, k, sigma, temperature
        self.embedding, self.validation_fraction = embedding, validation_fraction
        self.random_state, self.device = random_state, device

    def predict(self, X: Any) -> Array:
        inputs = self._inputs(X)
        return self.classes_[self.memory_.predict(*inputs)]

    def predict_proba(self, X: Any) -> Array:
        inputs = self._inputs(X)
        return self.memory_.predict_proba(*inputs)

    def _start(self) -> None:
        self.memory_ = ResMem(**self._kept(), device=self.device)

    def _targets(self, y: Any) -> Array:
        y = column_or_1d(y, warn=True)
        if y.dtype.kind == "f":
            check_array(y, ensure_2d=False, input_name="y")
        check_classification_targets(y)
        return y

    def _strata(self, y: Array) -> Array:
        return np.unique(y, return_inverse=True)[1]

    def _store(self, X: Any, y: Array) -> None:
        if not hasattr(self.estimator_, "classes_"):
            raise InputError(f"{type(self.estimator_).__name__} is no classifier. Wrap it in ResMemRegressor.")
        self.classes_ = np.asarray(self.estimator_.classes_)
        if len(self.classes_) < 2:
            raise InputError("There is only one class to predict. Give examples of at least two.")
        tuned = self.memory_
        self.memory_ = ResMem(**self._kept(), device=self.device).fit(*self._inputs(X), self._numbers(y))
        self.memory_._adopt_tuning(tuned)

    def _choose(self, X: Any, y: Array, *, seen: bool) -> None:
        self.memory_.tune(*self._inputs(X), self._numbers(y), keep=list(self._kept()))
        self._warn_if_seen(seen, self.memory_.strength)

    def _numbers(self, labels: Array) -> Array:
        columns = {label: number for number, label in enumerate(self.classes_.tolist())}
        try:
            return np.array([columns[label] for label in labels.tolist()])
        except KeyError as error:
            raise InputError(f"The estimator knows no class {error}. Fit it on all classes.") from None

    def _inputs(self, X: Any) -> tuple[Array, Array]:
        check_is_fitted(self, "estimator_")
        base = self.estimator_
        if hasattr(base, "predict_proba"):
            logits = np.log(np.maximum(base.predict_proba(X), _LEAST_PROBABILITY))
        elif hasattr(base, "decision_function") and getattr(base, "decision_function_shape", None) != "ovo":
            logits = base.decision_function(X)
            logits = np.column_stack([np.zeros_like(logits), logits]) if logits.ndim == 1 else logits
        else:
            logits = np.eye(len(self.classes_))[self._numbers(np.asarray(base.predict(X)))]
        return self._keys(X), logits


class ResMemRegressor(RegressorMixin, _Wrapper):  # type: ignore[misc]
    """Any scikit-learn regressor, with a memory of its residuals. The arguments are as for `ResMemClassifier`.

    The settings in use are `k_`, `sigma_` and `strength_`, a factor on the correction from 0 to 1.
    """

    def __init__(
        self,
        estimator: Any,
        *,
        k: int | None = None,
        sigma: float | None = None,
        embedding: Any = None,
        validation_fraction: float = 0.2,
        random_state: Any = 0,
        device: str = "auto",
    ) -> None:
        self.estimator, self.k, self.sigma = estimator, k, sigma
        self.embedding, self.validation_fraction = embedding, validation_fraction
        self.random_state, self.device = random_state, device

    def predict(self, X: Any) -> Array:
        check_is_fitted(self, "estimator_")
        own = np.asarray(self.estimator_.predict(X))
        keys = as_matrix("keys", self._keys(X), self.keys_.shape[1])
        return own + correction(self.keys_, self.residuals_, keys, self._recipe(), self.device).reshape(own.shape)

    def _recipe(self) -> Recipe:
        return Recipe(self.k_, self.sigma_ or 1.0, strength=self.strength_)

    def _start(self) -> None:
        self.k_, self.strength_ = ResMem().k if self.k is None else whole("k", self.k, 1), 1.0
        self.sigma_ = None if self.sigma is None else between("sigma", self.sigma, 0)

    def _targets(self, y: Any) -> Array:
        y = check_array(y, ensure_2d=False, dtype=float, input_name="y")
        return y if get_tags(self).target_tags.multi_output else column_or_1d(y, warn=True)

    def _errors(self, X: Any, y: Array) -> Array:
        true, own = y.reshape(len(y), -1), np.reshape(self.estimator_.predict(X), (len(y), -1))
        if true.shape != own.shape:
            raise InputError(f"The targets have {true.shape[1]} columns, and the predictions {own.shape[1]}. Check y.")
        return as_matrix("residuals", true - own)

    def _store(self, X: Any, y: Array) -> None:
        self.residuals_, self.keys_ = self._errors(X, y), np.array(self._keys(X), order="C")
        self.sigma_ = self.sigma_ or default_sigma(self.keys_, self.device)

    def _choose(self, X: Any, y: Array, *, seen: bool) -> None:
        held = self._keys(X), self._errors(X, y)
        best = tune_regression(self.keys_, self.residuals_, *held, self._recipe(), list(self._kept()), self.device)
        self.k_, self.sigma_, self.strength_ = best.k, best.sigma, best.strength
        self._warn_if_seen(seen, best.strength)

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.target_tags.multi_output = get_tags(self.estimator).target_tags.multi_output
        return tags


def _indexable(X: Any) -> Any:
    return X if hasattr(X, "shape") or isinstance(X, list | tuple) else np.asarray(X)


def _unwrapped(estimator: Any) -> Any:
    """What a search or a FrozenEstimator holds."""
    frozen = type(estimator).__name__ == "FrozenEstimator"
    return estimator.estimator if frozen else getattr(estimator, "best_estimator_", None)


def _is_fitted(estimator: Any) -> bool:
    if isinstance(estimator, Pipeline):  # it would answer for its last step, which may need no fitting
        return all(_is_fitted(step) for _, step in estimator.steps if hasattr(step, "fit"))
    try:
        check_is_fitted(estimator)
    except NotFittedError:
        return False
    return True


def _fitted(estimator: Any, X: Any, y: Array) -> Any:
    return copy.deepcopy(estimator) if _is_fitted(estimator) else clone(estimator).fit(X, y)
