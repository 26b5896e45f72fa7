"""Standard output and error that outlast their reader, so that `| head` costs neither the work nor its status."""

import errno
import os
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, redirect_stderr, redirect_stdout
from typing import Any, TextIO

_READER_GONE = {errno.EPIPE, errno.EBADF, errno.EIO}  # a closed pipe, descriptor or terminal


class _Lasting:
    """A stream that drops what it is given once nobody reads it."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def write(self, text: str) -> int:
        try:
            self._stream.write(text)
            self._stream.flush()
        except OSError as error:
            if error.errno not in _READER_GONE:
                raise
            with open(os.devnull, "w") as nowhere:  # Python flushes the stream once more as it exits
                os.dup2(nowhere.fileno(), self._stream.fileno())
        return len(text)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)


@contextmanager
def lasting_streams() -> Iterator[None]:
    with ExitStack() as stack:
        for stream, redirect in ((sys.stdout, redirect_stdout), (sys.stderr, redirect_stderr)):
            lasting: Any = _Lasting(stream or stack.enter_context(open(os.devnull, "w")))  # it is None under `>&-`
            stack.enter_context(redirect(lasting))
        yield
