"""The maths of ResMem and of the methods that it is compared with.

With p the base model's distribution at temperature T, and for the k nearest stored rows weights w, labels y and
their own distributions p_i, write Y = sum w_i onehot(y_i) and P = sum w_i p_i. The scores are then

    resmem   p + strength * (Y - P)                the paper's, at strength 1
    mixing   (1 - strength) * p + strength * Y     kNN-LM's; plain kNN at strength 1, and the base model at 0
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

Array = NDArray[Any]

_SCALE_NEIGHBOUR = 10
_LEAD = 1e-4  # in log-probability; it survives rounding to float32


@dataclass(frozen=True)
class Recipe:
    """One method with its settings."""

    k: int
    sigma: float
    temperature: float = 1.0
    strength: float = 1.0
    residual: bool = True  # ResMem; otherwise mixing
    # The rest shapes probabilities only, and never a prediction.
    calibration: float = 1.0  # the temperature of p
    smoothing: float = 0.1
    power: float = 1.0


class Ballot(NamedTuple):
    """What probabilities are made from. Each is (queries, columns), apart from `winner`."""

    own: Tensor  # log p at temperature 1
    voted: Tensor  # Y
    expected: Tensor  # P
    winner: Tensor | None  # each query's predicted column; None where the columns are not all the classes


def weigh(distances: Tensor, sigma: float, factors: Tensor | None = None) -> Tensor:
    """factor * exp(-distance / sigma), scaled to sum to 1. Counted from the nearest, so that not all underflow."""
    gaps = distances - distances[..., :1]
    logs = torch.where(gaps > 0, -gaps / sigma, 0)
    return torch.softmax(logs if factors is None else logs + factors.log(), -1)


def usual_distance(distances: Array) -> float:
    """The unit that sigma is chosen in: the median distance to the tenth neighbour, or the next best thing."""
    for some in (distances[:, :_SCALE_NEIGHBOUR][:, -1:], distances):
        if (some > 0).any():
            return float(np.median(some[some > 0]))
    return 1.0


def combine(own: Tensor, voted: Tensor, expected: Tensor, strength: float, residual: bool) -> Tensor:
    return own + strength * (voted - (expected if residual else own))


def log_probabilities(ballot: Ballot, recipe: Recipe) -> tuple[Tensor, Tensor]:
    """A distribution's logarithm at the columns, and the log of the factor by which it differs from p elsewhere.

    Raw scores can be negative, so ResMem's is p * ((Y + smoothing) / (P + smoothing)) ** power, renormalized. The
    predicted class is raised to first place where it is not there already. Mixing gives Y the share `power`.
    """
    own = ballot.own if ballot.winner is None else torch.log_softmax(ballot.own / recipe.calibration, 1)
    if not recipe.residual:
        kept = torch.full_like(own[:, :1], 1 - recipe.power).log()
        return torch.logaddexp(own + kept, (recipe.power * ballot.voted).log()), kept[:, 0]
    logs = own + recipe.power * ((ballot.voted + recipe.smoothing) / (ballot.expected + recipe.smoothing)).log()
    if ballot.winner is None:
        elsewhere = (1 - own.exp().sum(1)).clamp(min=0).log()
        total = torch.logaddexp(logs.logsumexp(1), elsewhere)
        return logs - total[:, None], -total
    if recipe.strength:
        place = ballot.winner[:, None]
        rival = logs.scatter(1, place, -torch.inf).amax(1, keepdim=True)
        logs = logs.scatter(1, place, torch.maximum(logs.gather(1, place), rival + _LEAD))
    return torch.log_softmax(logs, 1), torch.zeros_like(logs[:, 0])


class Truth(NamedTuple):
    column: Tensor  # of each query's label, or -1 where it has none
    own: Tensor  # the base model's log-probability of the label


def losses(ballot: Ballot, truth: Truth, recipe: Recipe) -> Tensor:
    logs, elsewhere = log_probabilities(ballot, recipe)
    at_column = logs.gather(1, truth.column.clamp(min=0)[:, None])[:, 0]
    return -torch.where(truth.column >= 0, at_column, truth.own + elsewhere)


class Neighborhood(ABC):
    """Some queries with their nearest stored rows. A column is a class, or one of a query's candidate tokens."""

    distances: Tensor  # (queries, k)
    votes: Tensor  # (queries, k): the column of each neighbour's label
    factors: Tensor | None = None  # (queries, k): the weight of each neighbour's class
    whole = True  # whether the columns are all the classes

    @abstractmethod
    def own(self, temperature: float) -> Tensor:
        """log p, as (queries, columns)."""

    @abstractmethod
    def theirs(self, temperature: float) -> Tensor:
        """The neighbours' p, as (queries, k, columns)."""

    @abstractmethod
    def truth(self, labels: Tensor) -> Truth: ...

    def voted(self, weights: Tensor, columns: int) -> Tensor:
        """Y for each of several weightings (queries, weightings, k)."""
        empty = weights.new_zeros(*weights.shape[:2], columns)
        return empty.scatter_add_(2, self.votes[:, None].expand_as(weights), weights)

    def expected(self, weights: Tensor, temperature: float) -> Tensor:
        """P for one weighting (queries, k)."""
        return (weights[:, None] @ self.theirs(temperature))[:, 0]

    def terms(self, recipe: Recipe) -> tuple[Tensor, Tensor, Tensor]:
        """p, Y and P."""
        own = self.own(recipe.temperature).exp()
        weights = weigh(self.distances, recipe.sigma, self.factors).to(own)
        expected = self.expected(weights, recipe.temperature) if recipe.residual else own
        return own, self.voted(weights[:, None], own.shape[1])[:, 0], expected

    def scores(self, recipe: Recipe) -> Tensor:
        return combine(*self.terms(recipe), recipe.strength, recipe.residual)

    def choose(self, recipe: Recipe) -> Tensor:
        """The label with the highest score."""
        return self.scores(recipe).argmax(1)

    def ballot(self, recipe: Recipe) -> Ballot:
        terms = self.terms(recipe)
        winner = combine(*terms, recipe.strength, recipe.residual).argmax(1) if self.whole else None
        return Ballot(self.own(1.0), *terms[1:], winner)
