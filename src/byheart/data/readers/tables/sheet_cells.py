"""A program that prints the rows of a workbook as JSON: python sheet_cells.py FILE BYTES_OF_MEMORY.

It runs in its own process because calamine holds a sheet as a full grid, and aborts the process when one stray cell
in a far corner makes that too large. For a quick start, it imports nothing from byheart.
"""

import json
import sys
from contextlib import suppress
from typing import Any

import python_calamine

UNREADABLE = 2
ENCRYPTED = 3
TOO_LARGE = 4


def _text(cell: Any) -> str:
    """A sheet stores a phone number as a float."""
    return str(int(cell) if isinstance(cell, float) and cell.is_integer() else cell)


def _sheets(path: str) -> list[tuple[str, list[tuple[int, list[str]]]]]:
    with open(path, "rb") as file:
        book = python_calamine.CalamineWorkbook.from_filelike(file)
    sheets = []
    for number, name in enumerate(book.sheet_names):
        sheet = book.get_sheet_by_index(number)
        rows = enumerate(sheet.to_python(), sheet.start[0] + 1 if sheet.start else 1)
        filled = [(line, list(map(_text, cells))) for line, cells in rows if cells.count("") < len(cells)]
        sheets.append((name, [(line, cells) for line, cells in filled if any(map(str.strip, cells))]))
    return sheets


def _limit_memory(size: int) -> None:
    if sys.platform != "win32":
        import resource

        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        with suppress(ValueError):  # a lower limit is set already
            resource.setrlimit(resource.RLIMIT_AS, (size, size))


if __name__ == "__main__":
    _limit_memory(int(sys.argv[2]))
    try:
        sys.stdout.write(json.dumps(_sheets(sys.argv[1])))
    except python_calamine.PasswordError:
        sys.exit(ENCRYPTED)
    except (python_calamine.CalamineError, OSError) as error:
        sys.exit(TOO_LARGE if "limit exceeded" in str(error) else UNREADABLE)
