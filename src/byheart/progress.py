"""Progress reporting. The library shows nothing unless a display is set."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar

Advance = Callable[[int], None]
Display = Callable[[str, int | None, int], AbstractContextManager[Advance]]

_display: ContextVar[Display | None] = ContextVar("display", default=None)


def ignore(amount: int) -> None:
    """The `Advance` of work whose progress is not shown."""


def silence(name: str, total: int | None, done: int) -> AbstractContextManager[Advance]:
    """The `Display` for work inside a step that shows its own progress."""
    return nullcontext(ignore)


def step(name: str, total: int | None = None, done: int = 0) -> AbstractContextManager[Advance]:
    """Begin a named step, of which `done` is finished already; call the result with each further amount."""
    return (_display.get() or silence)(name, total, done)


@contextmanager
def shown_by(display: Display) -> Iterator[None]:
    token = _display.set(display)
    try:
        yield
    finally:
        _display.reset(token)
