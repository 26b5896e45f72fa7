"""Running batches side by side on a CPU, each on its own share of the cores.

Split across cores, every small operation waits for the slowest of them. Separate batches never wait.
"""

import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor

import torch


def threads_up_to(most: int) -> int:
    """The most lanes that can share torch's threads evenly."""
    return max(count for count in range(1, max(most, 1) + 1) if torch.get_num_threads() % count == 0)


def run_threads(lanes: list[Iterator[int]], advance: Callable[[int], None]) -> None:
    """Exhaust each generator on its own thread, without gradients, and pass on the progress that it yields.

    An error in one lane, or an interrupt, stops the others at their next yield.
    """
    if len(lanes) == 1:
        for amount in lanes[0]:
            advance(amount)
        return
    threads, turn, stopping = torch.get_num_threads(), threading.Lock(), threading.Event()

    def run(lane: Iterator[int]) -> None:
        with turn:
            torch.get_num_threads()  # torch sets a thread up on its first call, which would undo the next line
            torch.set_num_threads(threads // len(lanes))
        try:
            with torch.no_grad():
                for amount in lane:
                    if stopping.is_set():
                        return
                    with turn:
                        advance(amount)
        except BaseException:
            stopping.set()
            raise

    executor = ThreadPoolExecutor(len(lanes))
    try:
        list(executor.map(run, lanes))
    finally:
        stopping.set()
        executor.shutdown()
        torch.set_num_threads(threads)
