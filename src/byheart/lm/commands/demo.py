"""What `byheart demo` audits: real text that every machine has."""

import sysconfig
from pathlib import Path

from byheart.errors import InputError

MODEL = "EleutherAI/pythia-70m-deduped"
SAMPLE = 2500

# Not every installation has the tests, and they hold files in other encodings on purpose.
_LEFT_OUT = {"test", "tests", "idle_test", "site-packages", "dist-packages", "__pycache__"}


def standard_library() -> list[Path]:
    """The Python files of the running interpreter's standard library, in sorted order."""
    root = Path(sysconfig.get_path("stdlib"))
    packages = [entry for entry in root.iterdir() if entry.is_dir() and entry.name not in _LEFT_OUT]
    files = [*root.glob("*.py"), *(file for package in packages for file in package.rglob("*.py"))]
    files = [file for file in files if file.is_file() and _LEFT_OUT.isdisjoint(file.relative_to(root).parts)]
    if not files:
        raise InputError(f"This Python has no source files in {root}. Run byheart audit on text of your own.")
    return sorted(files)
