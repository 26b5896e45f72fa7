"""Choosing a device, and running a model on it in true float32."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import torch

from byheart.errors import InputError
from byheart.runs.executors import DeviceName, WorkersDevice


def choose_device(name: DeviceName) -> torch.device:
    """The device called `name`. "auto" is CUDA if there is any, else MPS, else the CPU."""
    if isinstance(name, WorkersDevice):
        return torch.device("cpu")
    counts = {"cuda": torch.cuda.device_count(), "mps": int(torch.backends.mps.is_available()), "cpu": 1}
    present = [kind for kind, count in counts.items() if count]
    with suppress(RuntimeError):
        device = torch.device(present[0] if name == "auto" else name)
        if (device.index or 0) < counts.get(device.type, 0):
            return torch.empty(0, device=device).device  # with its index filled in
    raise InputError(f"There is no device {name!r} here. Pass --device {' or '.join(present)}, or auto.")


@contextmanager
def evaluating(module: torch.nn.Module, device: torch.device) -> Iterator[None]:
    """Eval mode without gradients, autocast or TF32. Everything is restored afterwards."""
    modes = [(each, each.training) for each in module.modules()]
    try:
        module.eval()
        with torch.no_grad(), full_precision(device):
            yield
    finally:
        for each, mode in modes:
            each.training = mode


@contextmanager
def only_float32(module: torch.nn.Module) -> Iterator[None]:
    """Refuse a float32 module whose forward passes, inside this block, cast to half precision."""

    def check(layer: torch.nn.Module, inputs: Any, output: Any) -> None:
        if getattr(output, "dtype", None) in (torch.float16, torch.bfloat16):
            raise InputError(
                f"The model computes in {output.dtype} inside its own forward, which changes what it reproduces. "
                "Take its autocast out, or save it and give the folder."
            )

    with ExitStack() as stack:
        for layer in module.modules() if next(module.parameters()).dtype == torch.float32 else ():
            if hasattr(layer, "weight"):
                stack.enter_context(layer.register_forward_hook(check))
        yield


@contextmanager
def full_precision(device: torch.device) -> Iterator[None]:
    """Without autocast or TF32."""
    backends: Any = torch.backends
    operators = [backends.cuda.matmul, backends.cudnn.conv, backends.mkldnn.matmul, backends.mkldnn.conv]
    with ExitStack() as stack:
        for operator in operators:
            stack.callback(setattr, operator, "fp32_precision", operator.fp32_precision)
        # torch keeps an older, overall setting beside these, and refuses to return it once the two disagree.
        with suppress(RuntimeError):
            stack.callback(torch.set_float32_matmul_precision, torch.get_float32_matmul_precision())
        torch.set_float32_matmul_precision("highest")
        for operator in operators:
            operator.fp32_precision = "ieee"
        with torch.autocast(device.type, enabled=False):
            yield
