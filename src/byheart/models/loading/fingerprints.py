"""Fingerprints of a model's weights."""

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
    """A cheap value that changes when a weight is replaced or written to, and so invalidates a fingerprint."""
    tensors = [*module.parameters(), *module.buffers()]
    return [(each.data_ptr(), 0 if each.is_inference() else each._version) for each in tensors]
