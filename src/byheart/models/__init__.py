"""Touching a torch model: loading, devices, fingerprints and fast linear layers."""
