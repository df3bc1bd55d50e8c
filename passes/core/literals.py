"""Finds the data in MLIR text: `dense<"0x...">`, and the resources in `{-# ... #-}`.

It loads without MLIR, as a cached layer must, and it is how weights are read: the bindings cannot read a resource.
"""

import binascii
import re
from collections.abc import Iterator
from typing import NamedTuple

from .errors import Diagnostic, Refusal

LARGE = 256  # bytes. A larger literal is weights; a smaller one may be a table or sizes, which the passes read.
UNNAMED = "__gemmc_literal_"  # with a number, the resource that stands for a `dense<"0x...">`

_STRING = rb'"(?:[^"\\\n]++|\\.)*+"?'
_IN_CODE = rb'//[^\n]*|\{-#|dense\s*+<\s*+(?P<hex>"0x)|' + _STRING
_VALUE = rb'(?P<group>\{)|(?P<hex>"0x)|(?P<text>%b)' % _STRING
_IN_RESOURCES = rb"//[^\n]*|#-\}|(?P<key>[\w$.-]++|%b)(?:\s*+:\s*+(?:%b))?" % (_STRING, _VALUE)
_ALIGNMENT_DIGITS = 8  # a blob starts with its alignment
_STAND_IN = b'"0x0100000000"'

Buffer = bytes | bytearray


class Literal(NamedTuple):
    """A string in the text. `group` and `key` name it if it is a resource."""

    group: str | None
    key: str
    lead: int  # where its `dense<` or its key starts
    start: int  # its opening quote
    end: int  # past its closing one


def literals_in(text: Buffer) -> Iterator[Literal]:
    """Yields each `dense<"0x...">`, and each resource that is a string."""
    position, pattern, group = 0, _IN_CODE, ""
    while found := re.compile(pattern).search(text, position):  # compiled here, to keep the import quick
        position, parts = found.end(), found.groupdict()
        key = (parts.get("key") or b"").decode(errors="replace").strip('"')
        if parts["hex"]:
            if not (position := text.find(b'"', position) + 1):  # much faster than a pattern
                return
            if text[position - 2] == ord("\\") and (whole := re.compile(_STRING).match(text, found.start("hex"))):
                position = whole.end()  # no data has an escape, but the rest must be read as MLIR reads it
                continue
            yield Literal(None if pattern is _IN_CODE else group, key, found.start(), found.start("hex"), position)
        elif parts.get("text"):
            yield Literal(group, key, found.start(), *found.span("text"))
        elif parts.get("group"):
            group = key
        elif found[0] in (b"{-#", b"#-}"):
            pattern = _IN_RESOURCES if pattern is _IN_CODE else _IN_CODE


def data_in(text: Buffer, more_than: int = LARGE) -> list[Literal]:
    """Lists the hexadecimal literals and the blobs that hold more than so many bytes."""
    found = (each for each in literals_in(text) if each.group in (None, "builtin"))
    return [each for each in found if text.startswith(b'"0x', each.start) and len(_digits(each)) > 2 * more_than]


def decoded(text: Buffer, literal: Literal) -> bytes:
    digits = _digits(literal)
    try:
        return binascii.a2b_hex(memoryview(text)[digits.start : digits.stop])
    except binascii.Error:
        line, column = text.count(b"\n", 0, literal.start) + 1, literal.start - text.rfind(b"\n", 0, literal.start)
        what = "this literal" if literal.group is None else f"the resource {literal.key!r:.80}"
        raise Refusal(Diagnostic("error", f"{what} is not pairs of hexadecimal digits", "", line, column)) from None


def without(text: Buffer, literals: list[Literal]) -> tuple[bytes, dict[str, Literal]]:
    """Leaves a `dense_resource` with no data in place of each literal. Returns the text, and the literals by name."""
    parts: list[Buffer] = []
    named, position = {}, 0
    for number, literal in enumerate(literals):
        if literal.group is None:
            name, lines = f"{UNNAMED}{number}", b"\n" * text.count(b"\n", literal.lead, literal.start)
            parts += text[position : literal.lead], b"dense_resource<", lines, name.encode()
        else:
            name = literal.key
            parts += text[position : literal.start], _STAND_IN
        named[name], position = literal, literal.end
    return b"".join([*parts, text[position:]]), named


def spell_dense(data: bytes) -> str:
    return f'dense<"0x{data.hex()}">'


def _digits(literal: Literal) -> range:
    return range(literal.start + len('"0x') + _ALIGNMENT_DIGITS * (literal.group is not None), literal.end - 1)
