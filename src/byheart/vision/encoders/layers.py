"""A network's layers: which hook points to score, by pattern or by architecture, and whether two networks match."""

import difflib
from collections.abc import Mapping, Sequence
from dataclasses import replace
from fnmatch import fnmatchcase

from torch import nn

from byheart.errors import InputError
from byheart.models.hooks import HookPoint
from byheart.vision.encoders.backbones import Add, ResNet9

_ATTENTION = ["attn", "attention", "self_attn", "self_attention"]
_MLP = ["mlp", "ffn", "output", "linear2"]
_SECOND_NORM = ["norm2", "layernorm_after", "layer_norm2", "ln_2"]
_RESNET_BLOCKS = {"BasicBlock", "Bottleneck", "ResNetBasicLayer", "ResNetBottleNeckLayer", "ConvNeXtBlock"}
_ACTIVATIONS = ("ReLU", "ReLU6", "ELU", "GELU", "GELUActivation", "SiLU", "Mish", "Hardswish", "Tanh")


def choose_hook_points(net: nn.Module, hook_points: list[HookPoint], patterns: Sequence[str] | None) -> list[HookPoint]:
    """The hook points that match `patterns`, or the default ones, in the order of the forward pass."""
    kinds = _transformer_kinds(net) | {(name, False): "stream" for name, m in net.named_modules() if type(m) is Add}
    hook_points = [replace(point, kind=kinds.get((point.module, point.is_input), "layer")) for point in hook_points]
    if not patterns:
        return _defaults(net, hook_points)
    chosen = {point for pattern in patterns for point in _matching(hook_points, pattern)}
    return [point for point in hook_points if point in chosen]


def weighted_layers(net: nn.Module, hook_points: list[HookPoint]) -> list[HookPoint]:
    """The outputs of convolutions and linear layers."""
    kinds = nn.Conv1d, nn.Conv2d, nn.Linear
    return [point for point in hook_points if not point.is_input and isinstance(net.get_submodule(point.module), kinds)]


def stem_channels(net: nn.Module) -> int | None:
    """The input channels of the first convolution, if it takes grey or RGB images."""
    channels = next((each.in_channels for each in net.modules() if isinstance(each, nn.Conv2d)), None)
    return channels if channels in (1, 3) else None


def check_same_layers(ours: Mapping[str, object], theirs: Mapping[str, object], other: str, advice: str) -> None:
    """Compare the shapes, by name, of the encoder and the `other` network."""
    for name in [*ours, *theirs]:
        if ours.get(name) != theirs.get(name):
            raise InputError(
                f"The layers of the encoder and the {other} differ: {name} is {ours.get(name, 'missing')} in one and "
                f"{theirs.get(name, 'missing')} in the other. {advice}"
            )


def _matching(hook_points: list[HookPoint], pattern: str) -> list[HookPoint]:
    side = [point for point in hook_points if point.is_input == pattern.endswith(":input")]
    inner = [point for point in side if point.module or point.name == pattern]
    found = [point for point in inner if fnmatchcase(point.name, pattern) or fnmatchcase(point.module, pattern)]
    if not found:
        close = difflib.get_close_matches(pattern, [point.name for point in side], 6, cutoff=0)
        raise InputError(f"No layer matches {pattern!r}. The closest names are {', '.join(close)}.")
    return found


def _transformer_kinds(net: nn.Module) -> dict[tuple[str, bool], str]:
    """The paper's four hook points in a block: attention, the MLP, and the residual stream after each."""
    kinds = {}
    for name, module in net.named_modules():
        children, prefix = dict(module.named_children()), f"{name}." if name else ""
        attention, mlp, norm = (
            next((each for each in names if each in children), None) for names in (_ATTENTION, _MLP, _SECOND_NORM)
        )
        if attention and mlp and norm:
            if mlp == "output" and hasattr(children[mlp], "dense"):
                mlp = "output.dense"  # "output" includes the residual
            kinds[prefix + attention, False], kinds[prefix + mlp, False] = "attention", "mlp"
            kinds[prefix + norm, True] = kinds[name, False] = "stream"
    return kinds


def _defaults(net: nn.Module, hook_points: list[HookPoint]) -> list[HookPoint]:
    outputs = [point for point in hook_points if not point.is_input]
    classes = {point: type(net.get_submodule(point.module)).__name__ for point in outputs}
    if isinstance(net, ResNet9):
        return [point for point in outputs if point.module and "." not in point.module]
    if any(point.kind == "mlp" for point in hook_points):
        return [point for point in hook_points if point.kind != "layer"]
    activations = [point for point in outputs if classes[point].endswith(_ACTIVATIONS)]
    if blocks := [point for point in outputs if classes[point] in _RESNET_BLOCKS]:
        inside = tuple(f"{block.module}." for block in blocks)
        stem = [point for point in activations if not point.module.startswith(inside)]
        return [point for point in stem if outputs.index(point) < outputs.index(blocks[0])][-1:] + blocks
    return activations or weighted_layers(net, hook_points) or outputs
