"""The four self-supervised losses. A pair of views is two tensors (images, width) with matching rows."""

import torch
from torch import Tensor
from torch.nn import functional


def simclr_loss(first: Tensor, second: Tensor, temperature: float = 0.5) -> Tensor:
    """NT-Xent (Chen et al., arXiv 2002.05709): each view must pick its partner out of all other views."""
    views = functional.normalize(torch.cat([first, second]))
    itself = torch.eye(len(views), dtype=torch.bool, device=views.device)
    partners = torch.arange(len(views), device=views.device).roll(len(first))
    return functional.cross_entropy((views @ views.T / temperature).masked_fill(itself, -torch.inf), partners)


def simsiam_loss(predictions: tuple[Tensor, ...], projections: tuple[Tensor, ...]) -> Tensor:
    """Chen and He (arXiv 2011.10566): minus the cosine of each prediction and the other view's fixed projection."""
    targets = torch.cat(projections[::-1]).detach()
    return -functional.cosine_similarity(torch.cat(predictions), targets).mean()


def dino_loss(student: tuple[Tensor, ...], teacher: tuple[Tensor, ...], centre: Tensor) -> Tensor:
    """Caron et al. (arXiv 2104.14294): cross-entropy with the centred, sharpened teacher on the other view."""
    targets = ((torch.cat(teacher[::-1]).detach() - centre) / 0.04).softmax(1)
    return functional.cross_entropy(torch.cat(student) / 0.1, targets)


def mae_loss(predicted: Tensor, patches: Tensor, masked: Tensor) -> Tensor:
    """He et al. (arXiv 2111.06377): the squared error on the `masked` patches of (images, patches, pixels)."""
    return ((predicted - patches).square().mean(2) * masked).sum() / masked.sum()
