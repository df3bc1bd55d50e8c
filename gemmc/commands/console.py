"""How the commands end: with one clear message and a status. Only a fault of gemmc's own has a traceback."""

import os
import sys
import traceback
from collections.abc import Callable

from ..driver.mlir_files import read_text
from ..graph.paths import MODEL_SUFFIXES, refuse_path
from ..passes.core.errors import Diagnostic, Error, InternalError
from ..passes.core.literals import Buffer

_SHORT = 1 << 16  # bytes; a longer file is no path


def report(diagnostic: Diagnostic, command: str) -> None:
    severity, reason, file, line, column = diagnostic
    print(f"{file}:{line}:{column}" if line else command, severity, reason, sep=": ", file=sys.stderr)


def run_command(command: str, body: Callable[[], int]) -> int:
    try:
        status = body()
        sys.stdout.flush()
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # Python flushes it again at exit
        return 141
    except KeyboardInterrupt:
        return 130
    except (Error, OSError, MemoryError) as error:
        show_fault(error)
        reason = f"{error.filename}: {error.strerror}" if isinstance(error, OSError) and error.filename else str(error)
        report(Diagnostic("error", reason or "out of memory"), command)
        return 1
    return status


def show_fault(error: BaseException) -> None:
    """Prints the traceback of the exception behind an internal error, for whoever will mend it."""
    if isinstance(error, InternalError) and error.__cause__:
        traceback.print_exception(error.__cause__)


def read_mlir(path: str) -> tuple[Buffer, bool]:
    """Returns the text of a file or, for `-`, of the standard input, and whether it was bytecode."""
    if "func.func" in path and not os.path.exists(path):
        raise Error("expected the path of a file, but got MLIR text; save it, or give - and pipe it in")
    if path.lower().endswith(MODEL_SUFFIXES):
        raise Error(f"expected a file of MLIR, but {path} is the path of a model; gemmc bench and tune take those")
    with open(sys.stdin.fileno() if path == "-" else path, "rb") as file:
        text, was_bytecode = read_text(file, input_name(path))
    if len(text) < _SHORT and text.isascii():
        refuse_path(bytes(text), f"{input_name(path)} must hold MLIR text", "give it as the argument")
    return text, was_bytecode


def input_name(path: str) -> str:
    return "the standard input" if path == "-" else path
