"""Running a command's shards on a cluster, or only one task's share of them."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from byheart.runs.engines import engine


@contextmanager
def sharing(cluster: Any, shard: Any, device: str) -> Iterator[None]:
    """With a cluster, `device` is the workers'. The driver loads models only to check them, and stays on its CPU."""
    if cluster is None:
        with engine(cluster, shard):
            yield
        return
    import torch

    from byheart.nets.devices import on_cpu

    with engine(cluster, shard, 0 if device == "cpu" else torch.cuda.device_count()), on_cpu():
        yield
