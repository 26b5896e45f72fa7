"""An audit of three shards, for the tests of faults and of sharing it out."""

import math

WINDOW = {"prompt_tokens": 4, "continuation_tokens": 4}
SMALL = WINDOW | {"tests": ["windows"]}
FLAGS = ["--tests", "windows", "--prompt-tokens", "4", "--continuation-tokens", "4"]

# Runs the command line, and dies by SIGKILL just before it would publish the named file.
DYING = """
import os, pathlib, signal, sys
from byheart.cli import main
replace = pathlib.Path.replace
def dying(draft, path):
    if path.name == sys.argv[1]:
        os.kill(os.getpid(), signal.SIGKILL)
    return replace(draft, path)
pathlib.Path.replace = dying
main(sys.argv[2:])
"""


def assert_same(run, whole):
    unequal = [name for name in whole.summary["tables"] if run.table(name) != whole.table(name)]
    assert [name for name in unequal if not alike(run.table(name).to_pydict(), whole.table(name).to_pydict())] == []
    assert alike(run.summary, whole.summary) and not list(run.path.rglob("*.unfinished"))


def alike(a, b):
    """Verdicts, counts and text are equal. Two processes may round a float's last digits differently."""
    if isinstance(a, dict) and isinstance(b, dict):
        return a.keys() == b.keys() and all(alike(a[name], b[name]) for name in a)
    if isinstance(a, list) and isinstance(b, list):
        return len(a) == len(b) and all(map(alike, a, b))
    if isinstance(a, float) and isinstance(b, float):
        return math.isclose(a, b, rel_tol=1e-3, abs_tol=1e-4)
    return a == b
