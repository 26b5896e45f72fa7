"""Looking inside scikit-learn's pipelines and meta-estimators, however they are nested."""

import logging
from typing import Any

import numpy as np
from sklearn import ensemble, multiclass, multioutput
from sklearn.base import clone
from sklearn.calibration import CalibratedClassifierCV
from sklearn.compose import TransformedTargetRegressor
from sklearn.exceptions import NotFittedError
from sklearn.feature_selection import RFE
from sklearn.frozen import FrozenEstimator
from sklearn.linear_model import RANSACRegressor
from sklearn.model_selection import FixedThresholdClassifier, TunedThresholdClassifierCV
from sklearn.pipeline import Pipeline
from sklearn.semi_supervised import SelfTrainingClassifier
from sklearn.utils.validation import check_is_fitted

_log = logging.getLogger(__name__)

THRESHOLDS = (FixedThresholdClassifier, TunedThresholdClassifierCV)

_STACKS = (ensemble.StackingClassifier, ensemble.StackingRegressor)
_BAGS = (ensemble.BaggingClassifier, ensemble.BaggingRegressor)
_ENSEMBLES = (
    *_STACKS,
    *_BAGS,
    ensemble.VotingClassifier,
    ensemble.VotingRegressor,
    ensemble.AdaBoostClassifier,
    ensemble.AdaBoostRegressor,
    multiclass.OneVsRestClassifier,
    multiclass.OneVsOneClassifier,
    multiclass.OutputCodeClassifier,
    multioutput.MultiOutputRegressor,
)


def _wrapped(estimator: Any) -> Any:
    """The one fitted estimator that this one hands its calls on to, or None."""
    if isinstance(estimator, FrozenEstimator):
        return estimator.estimator
    if isinstance(estimator, Pipeline):
        return estimator.steps[-1][1]
    if isinstance(estimator, TransformedTargetRegressor):
        return estimator.regressor_
    if isinstance(estimator, (*THRESHOLDS, RFE, RANSACRegressor, SelfTrainingClassifier)):
        return getattr(estimator, "estimator_", estimator.estimator)
    return getattr(estimator, "best_estimator_", None)


def members(estimator: Any) -> list[Any]:
    """The fitted estimators that an ensemble passes its input to."""
    if isinstance(estimator, CalibratedClassifierCV):
        return [each.estimator for each in estimator.calibrated_classifiers_]
    if isinstance(estimator, multioutput.RegressorChain):
        return [estimator.estimators_[0]]  # the others get its predictions too
    return list(estimator.estimators_) if isinstance(estimator, _ENSEMBLES) else []


def decision_chain(estimator: Any) -> list[Any]:
    """The estimator, the one whose scores it returns, and so on, down to the one that computes them."""
    inner = estimator.final_estimator_ if isinstance(estimator, _STACKS) else _wrapped(estimator)
    return [estimator] if inner is None else [estimator, *decision_chain(inner)]


def last_input(estimator: Any, X: Any) -> Any:
    """X as it reaches the last step of the innermost pipeline. In an ensemble, the first pipeline counts."""
    if not _has_steps(estimator):
        return X
    if isinstance(estimator, Pipeline):
        fitted_on_arrays = hasattr(estimator, "n_features_in_") and not hasattr(estimator, "feature_names_in_")
        if hasattr(X, "columns") and fitted_on_arrays:  # some ensembles drop a frame's names
            X = np.asarray(X)
        for _, step in estimator.steps[:-1]:
            X = step.transform(X) if hasattr(step, "transform") else X
    elif isinstance(estimator, RFE):
        X = estimator.transform(X)
    with_steps = ((number, each) for number, each in enumerate(_inner(estimator)) if _has_steps(each))
    number, inner = next(with_steps, (0, None))
    if isinstance(estimator, _BAGS):
        X = (X.tocsr() if hasattr(X, "tocsr") else np.asarray(X))[:, estimator.estimators_features_[number]]
    return last_input(inner, X)


def _inner(estimator: Any) -> list[Any]:
    wrapped = _wrapped(estimator)
    return members(estimator) if wrapped is None else [wrapped]


def _has_steps(estimator: Any) -> bool:
    return (isinstance(estimator, Pipeline) and len(estimator) > 1) or any(map(_has_steps, _inner(estimator)))


def is_fitted(estimator: Any) -> bool:
    if isinstance(estimator, Pipeline):  # it would answer for its last step, which may need no fitting
        return all(is_fitted(step) for _, step in estimator.steps if hasattr(step, "fit"))
    try:
        check_is_fitted(estimator)
    except NotFittedError:
        return False
    return True


def was_trained(estimator: Any) -> bool:
    """Whether the estimator, or a frozen predictor in it, learned from data before it was given to us."""
    return is_fitted(estimator) or bool(_frozen_predictors(estimator))


def refit(estimator: Any, X: Any, y: Any) -> Any:
    """A clone whose predictors, even frozen ones, have learned from these rows alone. None if that cannot be done."""
    try:
        fresh = _untrained(estimator).fit(X, y)
    except Exception as error:  # it may need arguments, classes or code that only its owner has
        _log.debug("A clone of %s could not be fitted (%s).", type(estimator).__name__, type(error).__name__)
        return None
    has_fewer_classes = len(getattr(fresh, "classes_", ())) < len(getattr(estimator, "classes_", ()))
    return None if has_fewer_classes else fresh


def _untrained(estimator: Any) -> Any:
    if isinstance(estimator, FrozenEstimator):
        return _untrained(estimator.estimator)
    fresh = clone(estimator)
    return fresh.set_params(**{name: _untrained(each) for name, each in _frozen_predictors(fresh).items()})


def _frozen_predictors(estimator: Any) -> dict[str, Any]:
    settings = estimator.get_params().items()
    return {name: each for name, each in settings if isinstance(each, FrozenEstimator) and hasattr(each, "predict")}
