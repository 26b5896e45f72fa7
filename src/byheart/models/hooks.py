"""Reading and masking what a network's layers compute, through hooks on its real forward pass."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from byheart.errors import InputError


@dataclass(frozen=True)
class HookPoint:
    """One tensor of a forward pass."""

    name: str  # the module's, with "#2" for its second call if it has several, and ":input" for what goes in
    module: str
    call: int
    is_input: bool
    image_axis: int
    unit_axis: int
    units: int
    positions: int
    kind: str = "layer"  # or "attention", "mlp", or "stream" for a residual sum

    def arrange(self, tensor: Tensor) -> Tensor:
        """As (images, positions, units), without a copy where the layout allows."""
        if tensor.ndim == 1:
            return tensor[:, None, None]
        return tensor.movedim((self.image_axis, self.unit_axis), (0, -1)).reshape(-1, self.positions, self.units)


def first_tensor(value: Any) -> Tensor | None:
    if isinstance(value, Mapping | tuple | list):
        inner = map(first_tensor, value.values() if isinstance(value, Mapping) else value)
        return next((each for each in inner if each is not None), None)
    return value if isinstance(value, Tensor) and value.is_floating_point() else None


def trace(net: nn.Module, run: Callable[[int], Any]) -> list[HookPoint]:
    """Every tensor that enters or leaves a module of `net`, in order. `run(n)` passes n images through it."""
    two, three = _shapes(net, run, 2), _shapes(net, run, 3)
    calls, hook_points = Counter((module, is_input) for module, is_input, _ in two), []
    layouts: dict[torch.Size, bool] = {}
    for (module, is_input, call), shape in two.items():
        other = three.get((module, is_input, call), ())
        changed = [axis for axis, (a, b) in enumerate(zip(shape, other, strict=False)) if a != b]
        if len(changed) != 1 or not shape.numel():  # not computed image by image, like position embeddings
            continue
        rest = [axis for axis in range(len(shape)) if axis != changed[0]]
        first = _has_channels_first(net.get_submodule(module), len(shape))
        # A module without weights, such as an activation, keeps the layout that it was handed.
        layouts[shape] = layouts.get(shape, len(shape) != 3) if first is None else first
        unit_axis = (rest or [0])[0 if layouts[shape] else -1]
        units = shape[unit_axis] if rest else 1
        suffix = (f"#{call + 1}" if calls[module, is_input] > 1 else "") + (":input" if is_input else "")
        name, positions = (module or "output") + suffix, shape.numel() // 2 // units
        hook_points.append(HookPoint(name, module, call, is_input, changed[0], unit_axis, units, positions))
    return hook_points


def _shapes(net: nn.Module, run: Callable[[int], Any], images: int) -> dict[tuple[str, bool, int], torch.Size]:
    shapes = {}
    sites = [(name, is_input) for name, _ in net.named_modules() for is_input in (True, False)]
    with _hooked(net, sites, lambda *key, tensor: shapes.update({key: tensor.shape})):
        run(images)
    return shapes


def _has_channels_first(module: nn.Module, dimensions: int) -> bool | None:
    weighted = [each for each in module.modules() if not list(each.children()) and list(each.parameters())]
    if not weighted:
        return None
    if dimensions == 3:
        return isinstance(weighted[-1], nn.Conv1d | nn.BatchNorm1d)
    # Swin and the inside of ConvNeXt's blocks keep maps with their channels last.
    return any(isinstance(each, nn.Conv2d | nn.Conv3d | nn.BatchNorm2d | nn.GroupNorm) for each in weighted) or (
        not isinstance(weighted[-1], nn.Linear) and type(weighted[-1]).__name__ != "LayerNorm"
    )


@contextmanager
def _hooked(net: nn.Module, sites: Sequence[tuple[str, bool]], callback: Callable[..., None]) -> Iterator[None]:
    calls: Counter[tuple[str, bool]] = Counter()

    def hook(name: str, is_input: bool, module: nn.Module, *values: Any) -> None:
        calls[name, is_input] += 1
        if (tensor := first_tensor(values[-1])) is not None:
            callback(name, is_input, calls[name, is_input] - 1, tensor=tensor)

    with ExitStack() as stack:
        for name, is_input in sites:
            module = net.get_submodule(name)
            register = module.register_forward_pre_hook if is_input else module.register_forward_hook
            stack.enter_context(register(partial(hook, name, is_input)))
        yield


def read_hook_points(
    net: nn.Module, hook_points: Sequence[HookPoint], run: Callable[[], Tensor], reduce: Callable[[Tensor], Any]
) -> tuple[Tensor, list[Any]]:
    """The result of one pass, and `reduce` of each hook point's (images, positions, units).

    Each tensor is reduced at once, before a later layer can overwrite it, and is not kept.
    """
    by_site, results = {(point.module, point.is_input, point.call): point for point in hook_points}, {}

    def callback(*site: Any, tensor: Tensor) -> None:
        if point := by_site.get(site):
            results[point] = reduce(point.arrange(tensor))

    with _hooked(net, list(dict.fromkeys(site[:2] for site in by_site)), callback):
        output = run()
    if missing := [point.name for point in hook_points if point not in results]:
        raise InputError(f"The encoder runs {missing[0]} for some images only. Choose other layers with --layers.")
    return output, [results[point] for point in hook_points]


@dataclass
class Mask:
    """A forward hook that zeroes some units in one call of a module. `reset` it before each pass."""

    module: str
    call: int
    axis: int
    units: list[int]

    def reset(self, *_: Any) -> None:
        self._calls = 0

    def __call__(self, module: nn.Module, inputs: Any, output: Any) -> Any:
        self._calls += 1
        tensor = first_tensor(output)
        if self._calls != self.call + 1 or tensor is None:
            return output
        masked = tensor.index_fill(self.axis, torch.tensor(self.units, dtype=torch.long, device=tensor.device), 0)
        if isinstance(output, Tensor):
            return masked
        if isinstance(output, Mapping):
            return type(output)(**{key: masked if each is tensor else each for key, each in output.items()})
        return type(output)(masked if each is tensor else each for each in output)
