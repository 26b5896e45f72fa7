"""Telling one model from another."""

import hashlib

import torch


def weights_fingerprint(module: torch.nn.Module, *, buffers: bool = False) -> str:
    """A hash of every parameter's float32 values. Names are left out, as libraries change them."""
    digest = hashlib.sha256()
    for parameter in [*module.parameters(), *(module.buffers() if buffers else ())]:
        digest.update(repr(tuple(parameter.shape)).encode())
        digest.update(parameter.detach().to("cpu", torch.float32).contiguous().numpy().data)
    return digest.hexdigest()


def weights_stamp(module: torch.nn.Module) -> list[tuple[int, int]]:
    """Changes when a weight is replaced or written to, and costs nothing: a sign to take the fingerprint again."""
    tensors = [*module.parameters(), *module.buffers()]
    return [(each.data_ptr(), 0 if each.is_inference() else each._version) for each in tensors]
