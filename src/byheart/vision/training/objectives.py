"""Each self-supervised method as a module: the backbone, its heads, and the loss of a batch of views."""

import copy
import math
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from byheart.vision.training.losses import dino_loss, mae_loss, simclr_loss, simsiam_loss

_PROTOTYPES = 256
_TEACHER_MOMENTUM = 0.99  # at the start; the paper's 0.996 suits far longer runs
_CENTRE_MOMENTUM = 0.9
_MASK_RATIO = 0.75


class Objective(nn.Module):
    """`forward(views, generator)` gives the loss of normalized views, (views x images, C, H, W)."""

    views = 2

    def __init__(self, net: Any) -> None:
        super().__init__()
        self.net = net
        self.hidden = max(128, min(2 * net.num_features, 2048))

    def head(self, inputs: int, hidden: int, outputs: int) -> nn.Sequential:
        return nn.Sequential(nn.Linear(inputs, hidden), nn.BatchNorm1d(hidden), nn.ReLU(), nn.Linear(hidden, outputs))

    def after_step(self, done: float) -> None:
        """Update what the optimizer does not. `done` is the finished share of training."""


class SimCLR(Objective):
    def __init__(self, net: Any) -> None:
        super().__init__(net)
        self.projector = self.head(net.num_features, self.hidden, min(self.hidden // 2, 128))

    def forward(self, views: Tensor, generator: torch.Generator) -> Tensor:
        first, second = self.projector(self.net(views)).chunk(2)
        return simclr_loss(first, second)


class SimSiam(Objective):
    def __init__(self, net: Any) -> None:
        super().__init__(net)
        width = self.hidden
        self.projector = self.head(net.num_features, width, width).append(nn.BatchNorm1d(width, affine=False))
        self.predictor = self.head(width, width // 4, width)

    def forward(self, views: Tensor, generator: torch.Generator) -> Tensor:
        projections = self.projector(self.net(views))
        return simsiam_loss(self.predictor(projections).chunk(2), projections.chunk(2))


class _Prototypes(nn.Linear):
    """Cosine similarities with learned prototypes."""

    def forward(self, input: Tensor) -> Tensor:
        return functional.linear(functional.normalize(input), functional.normalize(self.weight))


class DINO(Objective):
    """With two global views and no local ones. The student is the encoder that is kept."""

    centre: Tensor

    def __init__(self, net: Any) -> None:
        super().__init__(net)
        self.projector = self.head(net.num_features, self.hidden, 64).append(_Prototypes(64, _PROTOTYPES, bias=False))
        self.teacher = copy.deepcopy(nn.Sequential(self.net, self.projector)).requires_grad_(False)
        self.register_buffer("centre", torch.zeros(_PROTOTYPES))

    def forward(self, views: Tensor, generator: torch.Generator) -> Tensor:
        teacher_output = self.teacher(views)
        loss = dino_loss(self.projector(self.net(views)).chunk(2), teacher_output.chunk(2), self.centre)
        self.centre.lerp_(teacher_output.mean(0), 1 - _CENTRE_MOMENTUM)
        return loss

    def after_step(self, done: float) -> None:
        rate = (1 - _TEACHER_MOMENTUM) * (1 + math.cos(math.pi * done)) / 2
        student = [*self.net.parameters(), *self.projector.parameters()]
        for old, new in zip(self.teacher.parameters(), student, strict=True):
            old.lerp_(new.detach(), rate)


class MAE(Objective):
    """For a timm ViT, which sees only the visible patches. A small decoder fills in the rest."""

    views = 1

    def __init__(self, net: Any) -> None:
        super().__init__(net)
        stem, width = net.patch_embed.proj, max(32, net.num_features // 8 * 4)
        self.patch = stem.kernel_size[0]
        self.narrow = nn.Linear(net.num_features, width)  # the decoder's embedding; checkpoints store these names
        self.blank = nn.Parameter(torch.zeros(width))  # the mask token
        self.places = nn.Parameter(0.2 * torch.randn(net.pos_embed.shape[1], width))  # position embeddings
        options: Any = {"dropout": 0.0, "activation": "gelu", "batch_first": True, "norm_first": True}
        blocks = [nn.TransformerEncoderLayer(width, 4, 2 * width, **options) for _ in range(2)]
        self.decoder = nn.Sequential(*blocks, nn.LayerNorm(width), nn.Linear(width, stem.weight[0].numel()))

    def forward(self, views: Tensor, generator: torch.Generator) -> Tensor:
        patches = functional.unfold(views, self.patch, stride=self.patch).mT
        order = torch.rand(patches.shape[:2], generator=generator).argsort(1).to(views.device)
        visible = order[:, : max(1, round((1 - _MASK_RATIO) * order.shape[1]))]
        masked = torch.ones_like(order).scatter(1, visible, 0)
        return mae_loss(self.reconstruct(views, visible), patches, masked)

    def reconstruct(self, views: Tensor, visible: Tensor) -> Tensor:
        """All patches, (images, patches, pixels), from those with the numbers in `visible`."""
        net, rows = self.net, torch.arange(len(views), device=views.device)[:, None]
        kept = functional.pad(visible + 1, (1, 0))  # the class token comes first
        tokens = torch.cat([net.cls_token.expand(len(views), -1, -1), net.patch_embed(views)], 1) + net.pos_embed
        seen = self.narrow(net.norm(net.blocks(tokens[rows, kept])))
        filled = self.blank.expand(*tokens.shape[:2], -1).index_put((rows, kept), seen)
        return self.decoder(filled + self.places)[:, 1:]


OBJECTIVES: dict[str, type[Objective]] = {"simclr": SimCLR, "simsiam": SimSiam, "dino": DINO, "mae": MAE}
