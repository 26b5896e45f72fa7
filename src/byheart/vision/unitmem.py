"""UnitMem and ClassMem: Eq. 5 to 8 and Appendix D of Wang et al. (arXiv 2409.19069), with controls.

Every function takes non-negative mean activations, as (images, units).
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]

_DEAD_BELOW = 1e-6  # of the layer's highest activation
_PERMUTATIONS = 199  # with the real split, 200
_LABEL_SHUFFLES = 5


def dead_units(activity: Array) -> NDArray[np.bool_]:
    top = activity.max(0)
    return top <= _DEAD_BELOW * top.max()


def unitmem(activity: Array, others: str = "mean") -> Array:
    """(top - others) / (top + others) for each unit: 1 if only one image drives it, 0 if all do alike or none."""
    top = activity.max(0).astype(float)
    if others == "mean":
        rest = (activity.sum(0, dtype=float) - top) / (len(activity) - 1)
    else:
        middle = [(len(activity) - 2) // 2, (len(activity) - 1) // 2]  # of all but the highest
        rest = np.partition(activity, middle, axis=0)[middle].mean(0, dtype=float)
    return np.divide(top - rest, top + rest, out=np.zeros_like(top), where=~dead_units(activity)).clip(0, 1)


def classmem(activity: Array, labels: Array) -> Array:
    """The same ratio between the means of two or more classes. On unseen images it is class selectivity."""
    classes, numbers = np.unique(labels, return_inverse=True)
    return unitmem(np.stack([activity[numbers == number].mean(0, dtype=float) for number in range(len(classes))]))


def shuffled_classmem(activity: Array, labels: Array, seed: int) -> float:
    """The layer's mean ClassMem under shuffled labels."""
    random = np.random.default_rng(seed)
    return float(np.mean([classmem(activity, random.permutation(labels)) for _ in range(_LABEL_SHUFFLES)]))


def against_heldout(members: Array, heldout: Array, others: str, seed: int) -> dict[str, float]:
    """The gap in mean UnitMem between two equally large sets, and the share of units whose top image is a member.

    The bootstrap fails for a maximum, so the confidence intervals come from a permutation test on the pooled images.
    """
    pooled, count = np.concatenate([members, heldout]), len(members)
    alive = ~dead_units(pooled)

    def measure(first: Array, second: Array) -> tuple[float, float]:
        wins = (1 + np.sign(first.max(0) - second.max(0))[alive]) / 2
        return (unitmem(first, others) - unitmem(second, others)).mean(), wins.mean() if alive.any() else 0.5

    random = np.random.default_rng(seed)
    orders = (random.permutation(2 * count) for _ in range(_PERMUTATIONS))
    null = np.array([measure(pooled[order[:count]], pooled[order[count:]]) for order in orders]) - [0, 0.5]
    gap_spread, share_spread = np.quantile(np.abs(null), 0.95, axis=0, method="higher")
    gap, share = measure(members, heldout)
    values = {"gap": gap, "gap_low": gap - gap_spread, "gap_high": gap + gap_spread, "member_share": share}
    values |= {"member_share_low": max(0, share - share_spread), "member_share_high": min(1, share + share_spread)}
    return {name: float(value) for name, value in values.items()}
