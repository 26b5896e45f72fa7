"""An audit of three shards, for the tests of faults and of sharing it out."""

SMALL = {"prompt_tokens": 4, "continuation_tokens": 4}
FLAGS = ["--prompt-tokens", "4", "--continuation-tokens", "4"]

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
    assert [name for name in whole.summary["tables"] if run.table(name) != whole.table(name)] == []
    assert run.summary == whole.summary and not list(run.path.rglob("*.unfinished"))
