"""How the commands end: with one clear message and a status, never a traceback."""

import os
import sys
from collections.abc import Callable

from ..passes.support.errors import Diagnostic, Error
from ..passes.support.limits import MAX_TEXT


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
    try:
        with open(sys.stdin.fileno() if path == "-" else path, encoding="utf-8-sig") as file:
            return file.read(MAX_TEXT + 1)
    except UnicodeDecodeError:
        raise Error(f"{path} is not UTF-8 text; save it as UTF-8 (MLIR bytecode is not read)") from None
