"""Ignoring a broken pipe on standard output and error, so that `| head` changes neither the work nor its status."""

import errno
import os
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, redirect_stderr, redirect_stdout
from typing import Any, TextIO

_BROKEN_PIPE = {errno.EPIPE, errno.EBADF, errno.EIO}  # a closed pipe, descriptor or terminal


class _PipeSafeStream:
    """A stream that discards its output once the pipe is broken."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def write(self, text: str) -> int:
        try:
            self._stream.write(text)
            self._stream.flush()
        except OSError as error:
            if error.errno not in _BROKEN_PIPE:
                raise
            with open(os.devnull, "w") as devnull:  # Python flushes the stream once more as it exits
                os.dup2(devnull.fileno(), self._stream.fileno())
        return len(text)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)


@contextmanager
def ignoring_broken_pipes() -> Iterator[None]:
    with ExitStack() as stack:
        for stream, redirect in ((sys.stdout, redirect_stdout), (sys.stderr, redirect_stderr)):
            safe: Any = _PipeSafeStream(stream or stack.enter_context(open(os.devnull, "w")))  # it is None under `>&-`
            stack.enter_context(redirect(safe))
        yield
