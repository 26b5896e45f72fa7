import logging
import sys

import pytest

from byheart import progress
from byheart.cli.console import showing_progress


@pytest.mark.parametrize("terminal", [False, True])
def test_steps_and_inert_log_lines_go_to_standard_error(terminal, capsys, monkeypatch):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: terminal)
    with showing_progress():
        with progress.step("Loading"):
            logging.getLogger("byheart.data").info("Skipped %s", "a\x1b]0;title\nb")
        with progress.step("Counting") as advance:
            advance(7)
        with progress.step("Testing", 10, done=4) as advance:
            advance(6)
    out, err = capsys.readouterr()
    assert out == "" and "\x1b" not in err and err.count("Skipped a") == 1 and "title\\nb\n" in err
    assert "Loading [" in err and "Counting: 7it" in err and "4/10" in err and "10/10" in err
    assert logging.getLogger("byheart").handlers == []


def test_a_log_file_gets_few_updates_and_no_escape_codes(capsys):
    with showing_progress(), progress.step("Outer"), progress.step("Inner", 1000) as advance:
        for _ in range(1000):
            advance(1)
    err = capsys.readouterr().err
    assert err.count("Inner") == 2 and "\x1b" not in err
