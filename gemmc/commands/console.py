"""How the commands end: with one clear message and a status, never a traceback."""

import os
import sys
from collections.abc import Callable

from ..passes.support.errors import Error, Refusal


def describe(error: Exception, command: str) -> str:
    if isinstance(error, Refusal) and error.line:
        return f"{error.file}:{error.line}:{error.column}: error: {error.reason}"
    if isinstance(error, OSError) and error.filename:
        return f"{command}: error: {error.filename}: {error.strerror}"
    return f"{command}: error: {str(error) or 'out of memory'}"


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
        print(describe(error, command), file=sys.stderr)
        return 1
    return status
