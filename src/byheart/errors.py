"""The errors that byheart raises on purpose."""


class InputError(ValueError):
    """The input cannot be used. The message names the cause and the way out."""


class RunMismatchError(InputError):
    """The output folder holds work done with other settings, data or weights."""


class RunBusyError(InputError):
    """Another command is working in the output folder."""


def first_line(error: BaseException, limit: int = 200) -> str:
    """The gist of another library's error, short enough to quote in one of ours."""
    lines = str(error).strip().splitlines()
    return lines[0][:limit].rstrip(". ") if lines else type(error).__name__
