"""Doing a command's work. The imports wait until then, which keeps --help instant."""

from collections.abc import Callable
from typing import Any


def carry_out(work: Callable[[], Any], **options: bool) -> Any:
    """Show the progress of `work`, and print the answer of the run that it returns."""
    from byheart.cli.answers import print_answer
    from byheart.cli.watching import watching

    with watching():
        run = work()
    print_answer(run, **options)
    return run


class LimitExceededError(Exception):
    """The work is done, and its result fails --fail-above."""
