"""Reads files of MLIR, as text or bytecode."""

from typing import BinaryIO

from ..passes.core.errors import Error
from ..passes.core.limits import MAX_FILE, MAX_TEXT
from ..passes.core.literals import Buffer

MAGIC = b"ML\xefR"  # how bytecode starts

_CHUNK = 1 << 24


def read_text(file: BinaryIO, name: str) -> tuple[Buffer, bool]:
    """Returns the file's MLIR as text that is not yet decoded, and whether it was bytecode."""
    content, has_data = bytearray(), False
    while chunk := file.read(_CHUNK):
        content += chunk
        if len(content) > MAX_FILE:
            raise Error(f"{name} is past the limit of {MAX_FILE} bytes")
        has_data = has_data or content.startswith(MAGIC) or b'"0x' in content
        if len(content) > 4 * MAX_TEXT and not has_data:  # so that an endless stream is not read to the limit
            raise Error(f"{name} is past the limit of {MAX_TEXT} characters")
    if not content.startswith(MAGIC):
        return content, False
    from ..lowering.bytecode import text_of_bytecode

    return text_of_bytecode(content, name), True


def decode(text: Buffer, name: str) -> str:
    try:
        return text.decode("utf-8-sig")
    except UnicodeDecodeError:
        raise Error(f"{name} is neither UTF-8 text nor MLIR bytecode; save it as one of those") from None
