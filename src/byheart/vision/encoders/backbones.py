"""The networks that byheart can train: the paper's ResNet9, timm's ResNets and ViT-Tiny.

Saved encoders are rebuilt from these names and shapes, so they are part of the stored format.
"""

import math
from typing import Any

from torch import Tensor, nn

from byheart.errors import InputError
from byheart.models.loading.hub import timm

VIT = "vit-tiny"
_VIT_HEAD_WIDTH = 64


def build_backbone(
    architecture: str, norm: str, channels: int, size: int, width: int | None, depth: int | None, pool: str
) -> nn.Module:
    """An untrained network from images to embeddings. `pool` is how a ViT pools its tokens: token or avg."""
    if architecture == "resnet9":
        return ResNet9(channels, width or 32, norm)
    if architecture == VIT:
        width = width or 192
        return timm().models.VisionTransformer(
            img_size=size,
            patch_size=4 if size <= 64 else 16,
            in_chans=channels,
            num_classes=0,
            global_pool=pool,
            fc_norm=False,
            embed_dim=width,
            depth=depth or 12,
            num_heads=width // _VIT_HEAD_WIDTH if width % _VIT_HEAD_WIDTH == 0 else 1,
            norm_layer=nn.LayerNorm if norm == "layer" else nn.Identity,
        )
    if architecture not in timm().list_models(module="resnet"):
        raise InputError(f"--architecture is {architecture!r}. Use resnet9, {VIT} or a timm ResNet such as resnet18.")

    def norm_layer(channels: int, **_: Any) -> nn.Module:
        return _norm(norm, channels)

    net = timm().create_model(architecture, in_chans=channels, num_classes=0, norm_layer=norm_layer)
    if size <= 64 and isinstance(net.conv1, nn.Conv2d):  # the usual stem would throw most of a small image away
        net.conv1, net.maxpool = nn.Conv2d(channels, net.conv1.out_channels, 3, padding=1, bias=False), nn.Identity()
    return net


def _norm(kind: str, channels: int) -> nn.Module:
    if kind == "batch":
        return nn.BatchNorm2d(channels)
    if kind == "none":
        return nn.Identity()
    return nn.GroupNorm(1 if kind == "layer" else math.gcd(channels, 8), channels)


class Add(nn.Module):
    """A residual sum as a module, so that it can be a hook point."""

    def forward(self, branch: Tensor, stream: Tensor) -> Tensor:
        return branch + stream


class ResNet9(nn.Module):
    """As in Wang et al. (arXiv 2409.19069), whose `width` is 32, and with their layer numbers."""

    def __init__(self, channels: int, width: int, norm: str) -> None:
        super().__init__()

        def layer(inputs: int, outputs: int, pool: bool) -> nn.Sequential:
            block = nn.Sequential(nn.Conv2d(inputs, outputs, 3, padding=1), _norm(norm, outputs), nn.ReLU())
            return block.append(nn.MaxPool2d(2, ceil_mode=True)) if pool else block

        self.layer1 = layer(channels, width, True)
        self.layer2 = layer(width, 2 * width, True)
        self.layer3 = layer(2 * width, 2 * width, False)
        self.layer4 = layer(2 * width, 2 * width, False)
        self.res2 = Add()
        self.layer5 = layer(2 * width, 4 * width, True)
        self.layer6 = layer(4 * width, 8 * width, True)
        self.layer7 = layer(8 * width, 8 * width, False)
        self.layer8 = layer(8 * width, 8 * width, False)
        self.res6 = Add()
        self.num_features = 8 * width

    def forward(self, x: Tensor) -> Tensor:
        x = self.layer2(self.layer1(x))
        x = self.res2(self.layer4(self.layer3(x)), x)
        x = self.layer6(self.layer5(x))
        return self.res6(self.layer8(self.layer7(x)), x).amax((2, 3))
