"""Telling one model from another."""

import hashlib

import torch


def weights_fingerprint(module: torch.nn.Module) -> str:
    """A hash of every parameter's float32 values. Names are left out, as libraries change them."""
    digest = hashlib.sha256()
    for parameter in module.parameters():
        digest.update(repr(tuple(parameter.shape)).encode())
        digest.update(parameter.detach().to("cpu", torch.float32).contiguous().numpy().data)
    return digest.hexdigest()
