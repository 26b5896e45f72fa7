"""Progress bars and log lines, on standard error."""

import logging
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from tqdm import tqdm
from tqdm.contrib.logging import logging_redirect_tqdm

from byheart.progress import Advance, shown_by
from byheart.report.formatting import one_line

# Without a terminal, a log file gets few updates, and no escape codes that stack nested bars.
_IN_A_LOG = {"mininterval": 15, "position": 0}


@contextmanager
def showing_progress() -> Iterator[None]:
    logger, handler = logging.getLogger("byheart"), logging.StreamHandler()
    level = logger.level
    handler.setFormatter(_OneLine())
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    try:
        with logging_redirect_tqdm([logger]), shown_by(_bar):
            yield
    finally:
        logger.removeHandler(handler)
        logger.setLevel(level)


class _OneLine(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return one_line(record.getMessage())


@contextmanager
def _bar(name: str, total: int | None, done: int) -> Iterator[Advance]:
    options: dict[str, Any] = {} if sys.stderr.isatty() else _IN_A_LOG
    without_count = None if total else "{desc} [{elapsed}]"
    with tqdm(
        desc=name, total=total, initial=done, miniters=1, smoothing=0, bar_format=without_count, **options
    ) as bar:

        def advance(amount: int) -> None:
            bar.bar_format = None  # tqdm's own, with the count
            bar.update(amount)

        yield advance
