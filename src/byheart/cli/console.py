"""Progress and log lines, on standard error."""

import datetime
import logging
import time
from collections.abc import Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn, TimeRemainingColumn

from byheart.progress import Advance, shown_by
from byheart.report.formatting import one_line

_LINE_SECONDS = 15  # between progress lines, where there is no terminal to redraw


@contextmanager
def watching() -> Iterator[None]:
    console = Console(stderr=True, markup=False, emoji=False, highlight=False, soft_wrap=True)
    logger, handler = logging.getLogger("byheart"), _Lines(console)
    level = logger.level
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    show = _bar if console.is_terminal else _lines
    try:
        with shown_by(lambda name, total, done: show(console, name, total, done)):
            yield
    finally:
        logger.removeHandler(handler)
        logger.setLevel(level)


class _Lines(logging.Handler):
    def __init__(self, console: Console) -> None:
        super().__init__()
        self._console = console

    def emit(self, record: logging.LogRecord) -> None:
        self._console.print(one_line(record.getMessage()))


@contextmanager
def _bar(console: Console, name: str, total: int | None, done: int) -> Iterator[Advance]:
    columns = [TextColumn("{task.description:<21}"), BarColumn(24), TimeElapsedColumn()]
    if total is not None:
        amount = TextColumn("{task.completed:,} of {task.total:,}")
        columns += [amount, TimeRemainingColumn(), TextColumn("left")]
    with Progress(*columns, console=console, refresh_per_second=2, speed_estimate_period=3600) as bar:
        task = bar.add_task(name, total=total, completed=done)
        bar.advance(task, 0)  # the first estimate needs a sample to start from
        yield lambda amount: bar.advance(task, amount)
        bar.update(task, total=total or 1, completed=total or 1)


@contextmanager
def _lines(console: Console, name: str, total: int | None, done: int) -> Iterator[Advance]:
    console.print(f"{name}...")
    start = shown = time.monotonic()
    now = done

    def advance(amount: int) -> None:
        nonlocal now, shown
        now += amount
        if time.monotonic() - shown >= _LINE_SECONDS and now > done:
            shown = time.monotonic()
            line = f"{name}: {now:,}"
            if total is not None:
                left = datetime.timedelta(seconds=round((shown - start) * (total - now) / (now - done)))
                line += f" of {total:,}, {left} left"
            console.print(line)

    yield advance
