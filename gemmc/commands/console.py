"""How the commands end: with one clear message and a status, never a traceback."""

import os
import sys
from collections.abc import Callable

from ..graph.paths import MODEL_SUFFIXES, refuse_path
from ..passes.core.errors import Diagnostic, Error
from ..passes.core.limits import MAX_TEXT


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
        reason = f"{error.filename}: {error.strerror}" if isinstance(error, OSError) and error.filename else str(error)
        report(Diagnostic("error", reason or "out of memory"), command)
        return 1
    return status


def read_mlir(path: str) -> str:
    """Returns the text of a file or, for `-`, of the standard input."""
    if "func.func" in path and not os.path.exists(path):
        raise Error("expected the path of a file, but got MLIR text; save it, or give - and pipe it in")
    if path.lower().endswith(MODEL_SUFFIXES):
        raise Error(f"expected a file of MLIR text, but {path} is the path of a model; gemmc bench and tune take those")
    try:
        with open(sys.stdin.fileno() if path == "-" else path, encoding="utf-8-sig") as file:
            text = file.read(MAX_TEXT + 1)
    except UnicodeDecodeError:
        raise Error(f"{path} is not UTF-8 text; save it as UTF-8 (MLIR bytecode is not read)") from None
    refuse_path(text, f"{'the standard input' if path == '-' else path} must hold MLIR text", "give it as the argument")
    return text
