"""Every way in which gemmc says no."""

from numbers import Integral
from typing import NamedTuple


class Error(Exception):
    """A refusal. The message says what was wrong, what was expected and what to do."""

    __module__ = "gemmc"


class Diagnostic(NamedTuple):
    severity: str  # error, warning, remark or note
    reason: str
    file: str = ""  # empty for the text being compiled
    line: int = 0  # 0 if it has no location
    column: int = 0


class Refusal(Error):
    """IR that cannot be parsed or compiled: an error, then any notes and further errors."""

    def __init__(self, *diagnostics: Diagnostic) -> None:
        super().__init__(*diagnostics)
        self.diagnostics = diagnostics

    def __str__(self) -> str:
        _, reason, file, line, column = self.diagnostics[0]
        return f"{file or '<mlir>'}:{line}:{column}: {reason}" if line else reason


class InternalError(Error):
    """A fault in gemmc itself, not in its input."""


def require_count(what: str, value: object, most: int) -> int:
    """Returns `value` as an int, if it is a whole number from 1 to `most`."""
    if isinstance(value, bool) or not isinstance(value, Integral) or not 1 <= int(value) <= most:
        raise Error(f"{what} must be a whole number from 1 to {most}, not {value!r:.60}")
    return int(value)
