"""MLIR bytecode to text. Upstream's reader trusts its input, and damage can crash it, so a child process runs it."""

import os
import signal
import subprocess
import sys
from contextlib import suppress

from ..passes.core.errors import Error
from ..passes.core.limits import MAX_FILE, MAX_TEXT

REFUSED = 3  # the child's status when what it wrote is MLIR's reason
CHUNK = 1 << 20

_CHILD = "-m", f"{__package__}.bytecode_printer"


def text_of_bytecode(code: bytes | bytearray, name: str) -> bytearray:
    """Returns the module's text, with its locations and resources. `name` is for messages."""
    paths = os.pathsep.join(os.path.abspath(each) for each in sys.path if isinstance(each, str))
    environment = os.environ | {"PYTHONPATH": paths, "OPENBLAS_NUM_THREADS": "1"}
    command, pipe = [sys.executable, "-P", *_CHILD, str(len(code))], subprocess.PIPE
    text, most = bytearray(), min(MAX_FILE, 2 * len(code) + 4 * MAX_TEXT)
    with subprocess.Popen(command, 0, stdin=pipe, stdout=pipe, stderr=subprocess.DEVNULL, env=environment) as child:
        assert child.stdin and child.stdout
        try:
            with suppress(BrokenPipeError), open(child.stdin.fileno(), "wb", closefd=False) as stream:
                stream.write(code)
            child.stdin.close()
            while chunk := child.stdout.read(CHUNK):
                text += chunk
                if len(text) > most:
                    raise Error(f"the bytecode in {name} is past the limit of {most} bytes once it is text")
            status = child.wait()
        finally:
            child.kill()
    if status == REFUSED:
        raise Error(f"cannot read the bytecode in {name}: {text.decode(errors='replace'):.500}")
    if status:
        end = signal.strsignal(-status) if status < 0 else f"status {status}"
        raise Error(f"cannot read the bytecode in {name}: MLIR's reader stopped ({end}); is the file damaged?")
    return text
