"""ResMem around a scikit-learn estimator."""

from collections.abc import Callable
from functools import partial
from typing import Any, Self

import numpy as np
import torch
from scipy.special import softmax
from sklearn.base import ClassifierMixin, RegressorMixin
from sklearn.utils import check_array, get_tags
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_is_fitted, column_or_1d

from byheart.errors import InputError
from byheart.neighbors.search import nearest
from byheart.resmem.base import default_sigma
from byheart.resmem.copies import TuningRows
from byheart.resmem.formulas import Array, Hyperparameters, weigh
from byheart.resmem.memory import ResMem
from byheart.resmem.rows import as_matrix
from byheart.resmem.scikit.decisions import DecisionRule, class_numbers, class_weights, learned_weights
from byheart.resmem.scikit.meta_estimator import MetaEstimator
from byheart.resmem.scikit.nesting import was_trained
from byheart.resmem.tuning import NEIGHBOURS, Grid

_REGRESSION_STRENGTHS = (0.25, 0.5, 0.75, 1.0)
_BLOCK_NUMBERS = 1 << 22


class ResMemClassifier(ClassifierMixin, MetaEstimator):  # type: ignore[misc]
    """Any scikit-learn classifier, with a memory of its residuals. One that is fitted already stays as it is.

    Settings left at None are tuned. Keys are what `embedding`, a transformer or a function, makes of X; by default
    they are the input of a pipeline's last step, or else X itself. `memory_` is the fitted `ResMem`.
    The classifier's class weights and decision threshold hold for the corrected scores too.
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
        return self.classes_[self.memory_.predict(*inputs) if self.memory_.strength else self._base_predictions(X)]

    def predict_proba(self, X: Any) -> Array:
        inputs = self._inputs(X)
        return softmax(self.memory_.predict_log_proba(*inputs) - self._rule.offsets, 1)

    def _targets(self, y: Any) -> Array:
        y = column_or_1d(y, warn=True)
        if y.dtype.kind == "f":
            check_array(y, ensure_2d=False, input_name="y")
        check_classification_targets(y)
        return y

    def _inspect(self, X: Any, y: Array, refitted: Callable[[], Any]) -> None:
        if not hasattr(self.estimator_, "classes_"):
            raise InputError(f"{type(self.estimator_).__name__} is no classifier. Wrap it in ResMemRegressor.")
        self.classes_ = np.asarray(self.estimator_.classes_)
        if len(self.classes_) < 2:
            raise InputError("There is only one class to predict. Give examples of at least two.")
        labels = class_numbers(self.estimator_, y)
        self._learned = learned_weights(self.estimator_, refitted, X, labels) if was_trained(self.estimator) else None
        self._weights = class_weights(self.estimator_, labels, self._learned)

    def _resembles(self, refitted: Any, X: Any, y: Array, held_out_loss: float) -> bool:
        return self._learned is None and super()._resembles(refitted, X, y, held_out_loss)

    def _store(self, X: Any, y: Array) -> Array:
        self._rule = DecisionRule.of(self.estimator_)
        self.memory_ = ResMem(**self._kept(), device=self.device)
        self.memory_.fit(*self._inputs(X), class_numbers(self.estimator_, y))
        if self._weights is not None:
            self.memory_._about["class_weights"] = self._weights.tolist()
        return self.memory_._arrays["keys"]

    def _losses(self, estimator: Any, X: Any, y: Array) -> Array:
        return (np.ravel(estimator.predict(X)) != y).astype(float)

    def _tune_on(self, X: Any, y: Array) -> float:
        rows = *self._inputs(X), class_numbers(self.estimator_, y)
        return self.memory_._tune_rows(*rows, list(self._kept()), self._base_predictions(X)).strength

    def _adopt(self, tuned: Self) -> None:
        self.memory_._adopt_tuning(tuned.memory_)

    def _base_predictions(self, X: Any) -> Array:
        """The estimator's own predictions, which need not be its likeliest classes."""
        return class_numbers(self.estimator_, self.estimator_.predict(X))

    def _inputs(self, X: Any) -> tuple[Array, Array]:
        check_is_fitted(self, "estimator_")
        logits = self._rule.logits(self.estimator_, X)
        return self._keys(X), logits


class ResMemRegressor(RegressorMixin, MetaEstimator):  # type: ignore[misc]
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
        correction = np.zeros((len(keys), self.residuals_.shape[1]))
        if self.strength_:
            found = nearest(self.keys_, keys, self.k_, device=self.device)
            weights = self.strength_ * weigh(torch.from_numpy(found.distances), self.sigma_).numpy()
            for rank in range(weights.shape[1]):
                correction += weights[:, rank, None] * self.residuals_[found.rows[:, rank]]
        return own + correction.reshape(own.shape)

    def _targets(self, y: Any) -> Array:
        y = check_array(y, ensure_2d=False, dtype=float, input_name="y")
        return y if get_tags(self).target_tags.multi_output else column_or_1d(y, warn=True)

    def _residuals(self, estimator: Any, X: Any, y: Array) -> Array:
        true, own = y.reshape(len(y), -1), np.reshape(estimator.predict(X), (len(y), -1))
        if true.shape != own.shape:
            raise InputError(f"The targets have {true.shape[1]} columns, and the predictions {own.shape[1]}. Check y.")
        return as_matrix("residuals", true - own)

    def _store(self, X: Any, y: Array) -> Array:
        self.residuals_, self.keys_ = self._residuals(self.estimator_, X, y), np.array(self._keys(X), order="C")
        untuned = ResMem(**self._kept())
        self.k_, self.sigma_, self.strength_ = untuned.k, untuned.sigma or default_sigma(self.keys_, self.device), 1.0
        return self.keys_

    def _losses(self, estimator: Any, X: Any, y: Array) -> Array:
        return (self._residuals(estimator, X, y) ** 2).sum(1)

    def _adopt(self, tuned: Self) -> None:
        self.k_, self.sigma_, self.strength_ = tuned.k_, tuned.sigma_, tuned.strength_

    def _tune_on(self, X: Any, y: Array) -> float:
        """Choose the settings with the least squared error, if they gain more than one standard error."""
        keep, errors = list(self._kept()), self._residuals(self.estimator_, X, y)
        held = TuningRows(self.keys_, self.residuals_, self._keys(X), errors)
        search = partial(nearest, self.keys_, device=self.device)
        found, errors = held.neighbors(search, self.k_ if "k" in keep else max(NEIGHBOURS)), errors[held.rows]
        grid = Grid.around(found.distances, Hyperparameters(self.k_, self.sigma_), keep, (1.0,), _REGRESSION_STRENGTHS)
        sums = np.zeros((2, len(grid.strengths), len(grid.kernels)))  # of each row's gain, and of its square
        step = max(1, _BLOCK_NUMBERS // (found.rows.shape[1] * (len(grid.kernels) + errors.shape[1])))
        for start in range(0, len(errors), step):
            rows = slice(start, start + step)
            means = grid.weights(torch.from_numpy(found.distances[rows])).numpy() @ self.residuals_[found.rows[rows]]
            for number, strength in enumerate(grid.strengths):
                gains = (errors[rows, None] ** 2 - (errors[rows, None] - strength * means) ** 2).sum(2)
                gains *= held.counts[rows, None]
                sums[:, number] += gains.sum(0), (gains**2).sum(0)
        best, kernel = np.unravel_index(sums[0].argmax(), sums[0].shape)
        gain, squares = sums[:, best, kernel]
        self.k_, self.sigma_ = grid.kernels[kernel]
        self.strength_ = grid.strengths[best] if gain > squares**0.5 else 0.0
        return self.strength_

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.target_tags.multi_output = get_tags(self.estimator).target_tags.multi_output
        return tags
