"""Every way in which gemmc says no."""

from numbers import Integral


class Error(Exception):
    """A refusal. The message says what was wrong, what was expected and what to do."""

    __module__ = "gemmc"


class Refusal(Error):
    """IR that cannot be parsed or compiled, and where it stands."""

    def __init__(self, reason: str, file: str = "", line: int = 0, column: int = 0) -> None:
        super().__init__(reason, file, line, column)
        self.reason, self.file, self.line, self.column = reason, file, line, column

    def __str__(self) -> str:
        if not self.line:
            return self.reason
        return f"{self.file or '<mlir>'}:{self.line}:{self.column}: {self.reason}"


class InternalError(Error):
    """A fault in gemmc itself, not in its input."""


def require_count(what: str, value: object, most: int) -> int:
    """`value` as an int, if it is a whole number from 1 to `most`."""
    if isinstance(value, bool) or not isinstance(value, Integral) or not 1 <= int(value) <= most:
        raise Error(f"{what} must be a whole number from 1 to {most}, not {value!r:.60}")
    return int(value)
