"""A simulation of the paper's theory: linear regression with a base model that is too weak to reach the truth.

Inputs are uniform on a cube with identity covariance, and y = <theta, x> with |theta| = 1. The base is least squares
held to a norm of at most L < 1, so its risk cannot fall below (1 - L)^2. ResMem adds the nearest row's residual.
"""

import numpy as np
from scipy.optimize import brentq

from byheart.neighbors.search import nearest
from byheart.resmem.formulas import Array

NORM = 0.5
DIMENSIONS = (2, 8)
SIZES = (32, 128, 512, 2048, 8192, 32_768)

_TEST_ROWS = 2000


def risks(dimensions: int, rows: int, seed: int) -> dict[str, float]:
    """Mean squared errors on new inputs. ResMem's should tend to `expected`: (1 - L)^2 times plain 1-NN's."""
    random = np.random.default_rng([seed, dimensions, rows])
    theta = random.normal(size=dimensions)
    theta /= np.linalg.norm(theta)
    train, test = (random.uniform(-(3**0.5), 3**0.5, (count, dimensions)) for count in (rows, _TEST_ROWS))
    fitted = constrained_least_squares(train, train @ theta, NORM)
    neighbors = train[nearest(train, test, 1).rows[:, 0]]
    guesses = {"base": test @ fitted, "resmem": test @ fitted + neighbors @ (theta - fitted), "knn": neighbors @ theta}
    found = {name: float(((guess - test @ theta) ** 2).mean()) for name, guess in guesses.items()}
    return found | {"expected": (1 - NORM) ** 2 * found["knn"]}


def constrained_least_squares(inputs: Array, targets: Array, norm: float) -> Array:
    """The ridge solution whose penalty is just large enough."""
    gram, moment = inputs.T @ inputs, inputs.T @ targets

    def ridge(penalty: float) -> Array:
        return np.linalg.solve(gram + penalty * np.eye(len(gram)), moment)

    if np.linalg.norm(ridge(0)) <= norm:
        return ridge(0)
    return ridge(brentq(lambda penalty: np.linalg.norm(ridge(penalty)) - norm, 0, np.linalg.norm(moment) / norm))
