"""The exact probability that sampling gives a token."""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from byheart.compiling import compiled
from byheart.models.language_model import Sampling

Array = NDArray[Any]

_BUCKET_SHIFT = 19  # leaves a float32's exponent and four bits more


def log_probabilities(logits: Tensor, truth: Tensor, sampling: Sampling) -> Tensor:
    """For each row, minus infinity if its true token is cut off. Overwrites `logits`."""
    own = logits.gather(1, truth[:, None])
    least = torch.full_like(own, -torch.inf)
    if sampling.top_k and sampling.top_k < logits.shape[1]:
        best = logits.topk(sampling.top_k).values
        least = best[:, -1:].clone()
        # Tokens that tie with the last one are kept too, and only then is the whole row needed.
        logits = (
            best if int((logits >= least).sum()) == best.numel() else logits.masked_fill_(logits < least, -torch.inf)
        )
    top = logits.amax(1, keepdim=True)
    weights, own_log = logits.sub_(top).div_(sampling.temperature).exp_(), ((own - top) / sampling.temperature)[:, 0]
    totals, is_kept = weights.sum(1), (own >= least)[:, 0]
    if sampling.top_p and sampling.top_p < 1:
        totals, floors = _nucleus(weights, totals, sampling.top_p)
        is_kept &= own_log.exp() >= floors * (1 - 1e-6)
    return torch.where(is_kept, own_log - totals.log(), -torch.inf).clamp(max=0)


def _nucleus(weights: Tensor, sums: Tensor, share: float) -> tuple[Tensor, Tensor]:
    """The total and the least weight of the tokens that have less than `share` of the weight above them."""
    if weights.device.type == "cpu":
        totals, floors = _nucleus_by_buckets(np.ascontiguousarray(weights.numpy()), sums.numpy(), share)
        return torch.from_numpy(totals), torch.from_numpy(floors)
    return _nucleus_by_sorting(weights, share)


def _nucleus_by_sorting(weights: Tensor, share: float) -> tuple[Tensor, Tensor]:
    ordered = weights.sort(descending=True).values
    sums = ordered.cumsum(1)
    floors = ordered.gather(1, (sums < share * sums[:, -1:]).sum(1, keepdim=True))
    return (weights * (weights >= floors)).sum(1), floors[:, 0]


@compiled(nogil=True)
def _nucleus_by_buckets(weights: Array, sums: Array, share: float) -> tuple[Array, Array]:
    """Sorting a vocabulary costs more than the model's pass, so only the bucket where the nucleus ends is sorted."""
    totals, floors = np.empty(len(weights), np.float32), np.empty(len(weights), np.float32)
    heavy, members = np.empty(weights.shape[1], np.float32), np.empty(weights.shape[1], np.float32)
    bits = heavy.view(np.uint32)
    for row in range(len(weights)):
        # All the tokens lighter than this weigh too little together to reach into the nucleus.
        light, size = np.float32((1 - share) * sums[row] / (2 * len(heavy))), 0
        for weight in weights[row]:
            heavy[size] = weight
            size += weight >= light
        masses = np.zeros(1 << (32 - _BUCKET_SHIFT))
        for token in range(size):
            masses[bits[token] >> _BUCKET_SHIFT] += heavy[token]
        wanted, total, bucket, count = share * sums[row], 0.0, len(masses) - 1, 0
        while bucket and total + masses[bucket] < wanted:
            total, bucket = total + masses[bucket], bucket - 1
        for token in range(size):
            if bits[token] >> _BUCKET_SHIFT == bucket:
                members[count], count = heavy[token], count + 1
        floors[row] = 0
        for weight in np.sort(members[:count])[::-1]:
            if total >= wanted and weight < floors[row]:
                break
            total, floors[row] = total + weight, weight
        totals[row] = total
    return totals, floors
