"""Choosing settings on held-out rows, from one neighbour search.

k, sigma, temperature and strength are chosen for weighted accuracy. The settings that only shape probabilities are
then fitted for log-loss. ResMem's peers are tuned in the same pass, so that a comparison is fair.
"""

import dataclasses
import itertools
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from scipy.optimize import minimize
from torch import Tensor

from byheart.resmem.formulas import Array, Ballot, Neighborhood, Recipe, Truth, combine, losses, usual_distance, weigh

Blocks = Callable[[int], Iterator[tuple[slice, Neighborhood]]]  # the held-out rows, with k neighbours each

NEIGHBOURS = (1, 3, 10, 25, 50, 100)
_SIGMA_SHARES = (1 / 64, 1 / 32, 1 / 16, 1 / 8, 1 / 4, 1 / 2, 2)  # of the usual distance
_MIXING_SHARES = (0.1, 0.2, 0.3, 0.4, 0.5, 0.65, 0.8, 0.9)
_SHAPES: dict[str, tuple[float, float, float]] = {
    "calibration": (1.0, 0.1, 100),
    "smoothing": (0.1, 1e-5, 10),
    "power": (0.5, 1e-3, 10),
}  # start, limits
_SHAPING_NUMBERS = 4_000_000  # rows times columns; more would not move three numbers


class Targets(NamedTuple):
    """What the held-out rows should get, and what a setting must beat."""

    labels: Array
    weights: Array
    base: Array | None = None  # the base model's predictions, where they are not simply its likeliest classes
    by_class: bool = False  # whether the weights differ by class

    def margin(self, variance: float) -> float:
        """The gain that luck could give: one standard error, or two where a few heavy rows decide.

        Those may all be unchanged by luck, so the variance then includes one more of them.
        """
        return 2 * (variance + self.weights.max() ** 2) ** 0.5 if self.by_class else variance**0.5


class Grid(NamedTuple):
    kernels: list[tuple[int, float]]  # k and sigma
    temperatures: Sequence[float] = (1.0,)
    strengths: Sequence[float] = (1.0,)

    @classmethod
    def around(
        cls,
        distances: Array,
        own: Recipe,
        keep: Sequence[str],
        temperatures: Sequence[float],
        strengths: Sequence[float],
    ) -> Self:
        """The usual settings, with those named in `keep` held at their values in `own`."""
        unit = usual_distance(distances)
        counts = [own.k] if "k" in keep else sorted({min(k, distances.shape[1]) for k in (*NEIGHBOURS, own.k)})
        sigmas = [own.sigma] if "sigma" in keep else [unit * share for share in _SIGMA_SHARES]
        kernels = [(k, sigma) for k in counts for sigma in sigmas[: 1 if k == 1 else None]]
        return cls(kernels, [own.temperature] if "temperature" in keep else temperatures, strengths)

    def weights(self, distances: Tensor, factors: Tensor | None = None) -> Tensor:
        """As (queries, kernels, neighbours)."""
        weights = distances.new_zeros(len(distances), len(self.kernels), distances.shape[1])
        for number, (k, sigma) in enumerate(self.kernels):
            weights[:, number, :k] = weigh(distances[:, :k], sigma, None if factors is None else factors[:, :k])
        return weights


def tune(blocks: Blocks, targets: Targets, grid: Grid) -> dict[str, Recipe]:
    """The best recipe for "base", "knn", "mixing" and "resmem"."""
    tallies, recipes = _tally(blocks, targets, grid), {}
    for method in ("knn", "mixing", "resmem"):
        # Among equally accurate settings, the least squared error wins.
        (_, temperature, strength), kernel = max(
            ((tried, kernel) for tried in tallies if tried[0] == method for kernel in range(len(grid.kernels))),
            key=lambda each: (tallies[each[0]][0, each[1]], -tallies[each[0]][2, each[1]]),
        )
        gained, variance, _ = tallies[method, temperature, strength][:, kernel]
        # The best of many settings gains a little by luck alone, so a correction must beat a margin.
        if method != "knn" and gained <= targets.margin(variance):
            temperature, strength = grid.temperatures[0], 0.0
        recipe = Recipe(*grid.kernels[kernel], temperature, strength, method == "resmem", power=strength)
        recipes[method] = _shaped(blocks, targets, recipe) if strength and method != "knn" else recipe
    base = Recipe(1, 1.0, 1.0, 0.0, residual=False, power=0.0)
    return {"base": _shaped(blocks, targets, base)} | recipes


def _tally(blocks: Blocks, targets: Targets, grid: Grid) -> dict[tuple[str, float, float], Array]:
    """For each method, temperature and strength, (3, kernels): the gain on the base, its variance, squared error."""
    tallies: dict[tuple[str, float, float], Array] = defaultdict(lambda: np.zeros((3, len(grid.kernels))))
    for rows, around in blocks(max(k for k, _ in grid.kernels)):
        own = around.own(1.0).exp().float()[:, None]
        truth = around.truth(torch.from_numpy(targets.labels[rows])).column[:, None]
        decided = own.max(2).indices if targets.base is None else torch.from_numpy(targets.base[rows, None])
        base, weights = (decided == truth).int(), grid.weights(around.distances, around.factors).to(own)
        worth = torch.from_numpy(targets.weights[rows, None]).to(own)
        voted = around.voted(weights, own.shape[2])
        target = torch.arange(own.shape[2], device=own.device) == truth[..., None]
        for tried, scores in _trials(around, own, voted, weights, grid):
            gains = ((scores.max(2).indices == truth).int() - base) * worth
            error = scores.sub_(target.float()).square_().sum(2).mul_(worth).sum(0)
            tallies[tried] += torch.stack([gains.sum(0), gains.square().sum(0), error]).cpu().numpy()
    return tallies


def _trials(around: Neighborhood, own: Tensor, voted: Tensor, weights: Tensor, grid: Grid) -> Iterator[Any]:
    for share in (*_MIXING_SHARES, 1.0):
        yield ("mixing" if share < 1 else "knn", 1.0, share), combine(own, voted, own, share, False)
    for temperature in grid.temperatures:
        tempered, expected = (
            around.own(temperature).exp().float()[:, None],
            weights @ around.theirs(temperature).float(),
        )
        for strength in grid.strengths:
            yield ("resmem", temperature, strength), combine(tempered, voted, expected, strength, True)


def _shaped(blocks: Blocks, targets: Targets, recipe: Recipe) -> Recipe:
    """`recipe` with the probability settings that give the least log-loss."""
    pieces: list[tuple[Ballot, Truth]] = []
    for rows, around in blocks(recipe.k):
        pieces.append((around.ballot(recipe), around.truth(torch.from_numpy(targets.labels[rows]))))
    # Rows may come sorted by class, so a large set is thinned evenly.
    step = -(-len(targets.labels) * pieces[0][0].own.shape[1] // _SHAPING_NUMBERS)
    ballot, truth = (_joined(each, step) for each in zip(*pieces, strict=True))
    worth = torch.from_numpy(targets.weights[::step] / targets.weights.mean()).to(truth.own)
    wanted = {"calibration": ballot.winner is not None, "smoothing": recipe.residual, "power": recipe.strength > 0}
    shapes = {name: _SHAPES[name] for name in itertools.compress(wanted, wanted.values())}
    if not recipe.residual and "power" in shapes:
        shapes["power"] = (0.3, 1e-3, 0.999)
    if not shapes:
        return recipe
    start, *limits = np.log(list(shapes.values())).T

    def made(logs: Array) -> Recipe:
        return dataclasses.replace(recipe, **dict(zip(shapes, np.exp(logs).tolist(), strict=True)))

    def loss(logs: Array) -> float:  # the pull towards the start keeps a handful of rows from choosing extremes
        return float((losses(ballot, truth, made(logs)) * worth).sum()) + 0.25 * float(((logs - start) ** 2).sum())

    options = {"initial_simplex": [start, *(start + np.eye(len(start)))], "xatol": 0.05, "fatol": np.inf}
    return made(minimize(loss, start, method="Nelder-Mead", bounds=np.transpose(limits), options=options).x)


def _joined(pieces: Sequence[Any], step: int) -> Any:
    columns = zip(*pieces, strict=True)
    return type(pieces[0])(*(None if each[0] is None else torch.cat(each)[::step] for each in columns))
