"""The errors that byheart raises on purpose."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar


class InputError(ValueError):
    """The input cannot be used. The message names the cause and the way out."""


class RunMismatchError(InputError):
    """The output folder holds work done with other settings, data or weights."""


class RunBusyError(InputError):
    """Another command is working in the output folder."""


class WorkerLostError(RuntimeError):
    """A cluster could not finish a shard. Finished ones are kept."""


def first_line(error: BaseException, limit: int = 200) -> str:
    """The gist of another library's error, short enough to quote in one of ours."""
    lines = str(error).strip().splitlines()
    return lines[0][:limit].rstrip(". ") if lines else type(error).__name__


_redacting: ContextVar[bool] = ContextVar("redacting", default=False)


def is_redacting() -> bool:
    return _redacting.get()


def quoted(text: str, limit: int = 40) -> str:
    """A short excerpt of something that came from a corpus, for a message. Nothing of it while `redacting`."""
    return "(withheld)" if is_redacting() else repr(text[:limit])


@contextmanager
def redacting(on: bool) -> Iterator[None]:
    token = _redacting.set(on)
    try:
        yield
    finally:
        _redacting.reset(token)
