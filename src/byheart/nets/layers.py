"""Choosing which taps to score: by pattern, or by what suits the architecture."""

import difflib
from collections.abc import Sequence
from dataclasses import replace
from fnmatch import fnmatchcase

from torch import nn

from byheart.errors import InputError
from byheart.nets.backbones import Add, ResNet9
from byheart.nets.taps import Tap

_ATTENTION = ["attn", "attention", "self_attn", "self_attention"]
_MLP = ["mlp", "ffn", "output", "linear2"]
_SECOND_NORM = ["norm2", "layernorm_after", "layer_norm2", "ln_2"]
_RESNET_BLOCKS = {"BasicBlock", "Bottleneck", "ResNetBasicLayer", "ResNetBottleNeckLayer", "ConvNeXtBlock"}
_ACTIVATIONS = ("ReLU", "ReLU6", "ELU", "GELU", "GELUActivation", "SiLU", "Mish", "Hardswish", "Tanh")


def choose_taps(net: nn.Module, taps: list[Tap], patterns: Sequence[str] | None) -> list[Tap]:
    """The taps that match `patterns`, or the default ones, in the order of the forward pass."""
    kinds = _transformer_kinds(net) | {(name, False): "stream" for name, m in net.named_modules() if type(m) is Add}
    taps = [replace(tap, kind=kinds.get((tap.module, tap.is_input), "layer")) for tap in taps]
    if not patterns:
        return _defaults(net, taps)
    chosen = {tap for pattern in patterns for tap in _matching(taps, pattern)}
    return [tap for tap in taps if tap in chosen]


def weighted_layers(net: nn.Module, taps: list[Tap]) -> list[Tap]:
    """The outputs of convolutions and linear layers."""
    kinds = nn.Conv1d, nn.Conv2d, nn.Linear
    return [tap for tap in taps if not tap.is_input and isinstance(net.get_submodule(tap.module), kinds)]


def _matching(taps: list[Tap], pattern: str) -> list[Tap]:
    side = [tap for tap in taps if tap.is_input == pattern.endswith(":input")]
    inner = [tap for tap in side if tap.module or tap.name == pattern]
    found = [tap for tap in inner if fnmatchcase(tap.name, pattern) or fnmatchcase(tap.module, pattern)]
    if not found:
        close = difflib.get_close_matches(pattern, [tap.name for tap in side], 6, cutoff=0)
        raise InputError(f"No layer matches {pattern!r}. The closest names are {', '.join(close)}.")
    return found


def _transformer_kinds(net: nn.Module) -> dict[tuple[str, bool], str]:
    """The paper's four taps in each block: attention, the stream after it, the MLP, and the stream after that."""
    kinds = {}
    for name, module in net.named_modules():
        children, prefix = dict(module.named_children()), f"{name}." if name else ""
        attention, mlp, norm = (
            next((each for each in names if each in children), None) for names in (_ATTENTION, _MLP, _SECOND_NORM)
        )
        if attention and mlp and norm:
            mlp += ".dense" * (mlp == "output" and hasattr(children[mlp], "dense"))  # "output" adds the stream too
            kinds[prefix + attention, False], kinds[prefix + mlp, False] = "attention", "mlp"
            kinds[prefix + norm, True] = kinds[name, False] = "stream"
    return kinds


def _defaults(net: nn.Module, taps: list[Tap]) -> list[Tap]:
    outputs = [tap for tap in taps if not tap.is_input]
    classes = {tap: type(net.get_submodule(tap.module)).__name__ for tap in outputs}
    if isinstance(net, ResNet9):
        return [tap for tap in outputs if tap.module and "." not in tap.module]
    if any(tap.kind == "mlp" for tap in taps):
        return [tap for tap in taps if tap.kind != "layer"]
    activations = [tap for tap in outputs if classes[tap].endswith(_ACTIVATIONS)]
    if blocks := [tap for tap in outputs if classes[tap] in _RESNET_BLOCKS]:
        inside = tuple(f"{block.module}." for block in blocks)
        stem = [tap for tap in activations if not tap.module.startswith(inside)]
        return [tap for tap in stem if outputs.index(tap) < outputs.index(blocks[0])][-1:] + blocks
    return activations or weighted_layers(net, taps) or outputs
