"""MLIR text to a module. Upstream's parser and printer recurse, so text that could exhaust them is refused first."""

import re

from ..core.errors import Diagnostic, Error, Refusal
from ..core.limits import MAX_NESTING, MAX_TEXT
from ..core.literals import data_in, without
from .mlir import diagnostic_at, ir

_STRING_OR_COMMENT = re.compile(r'"[^"\\\n]*+(?:\\.[^"\\\n]*+)*+"?|//[^\n]*')
_TOKEN = re.compile(r"->|[-+*()\[\]{}<>,%]|\b(?:mod|floordiv|ceildiv)\b|[#!][\w$.-]+(\s*=)?")
_ESCAPE = re.compile(rb"\\(?:([0-9A-Fa-f]{2})|.)")
_EMPTY_PERMUTATION = re.compile(r"permutation\s*=\s*(\[\s*\]|array<\s*i64\s*>)")
_OWN_OP = re.compile(r'"gemmc\.(gemm|micro_kernel|decode)"\(')
_OPERATORS = {"-", "+", "*", "mod", "floordiv", "ceildiv"}


def parse(text: str, allow_unregistered: bool = False) -> ir.Module:
    """Parses in the current context. gemmc's own ops are unregistered, so text that has any may have others."""
    encoded = text.removeprefix("\ufeff").encode(errors="replace")
    text = without(encoded, data_in(encoded))[0].decode()
    if len(text) > MAX_TEXT:
        advice = 'write weights as dense<"0x..."> or dense_resource, which do not count'
        raise Error(f"the MLIR is {len(text)} characters long, past the limit of {MAX_TEXT}; {advice}")
    if "\0" in text:
        raise Error("the MLIR holds a NUL character; is it UTF-16? Expected UTF-8 text")
    code = _STRING_OR_COMMENT.sub(_blank, text)
    _check_depth(text, code)
    if found := _EMPTY_PERMUTATION.search(code):  # upstream's verifier never returns from one
        raise _refusal_in(text, found.start(), "a transpose of rank 0 is not supported")
    try:
        ir.Context.current.allow_unregistered_dialects = allow_unregistered or bool(_OWN_OP.search(text))
        return ir.Module.parse(encoded)
    except ir.MLIRError as error:
        raise as_refusal(error) from None
    finally:
        ir.Context.current.allow_unregistered_dialects = True


def as_refusal(error: ir.MLIRError) -> Refusal:
    found = [each for reported in error.error_diagnostics for each in flatten(reported)]
    return Refusal(*found or [Diagnostic("error", str(error.message))])


def flatten(reported: ir.Diagnostic | ir.DiagnosticInfo) -> list[Diagnostic]:
    """Converts one of upstream's diagnostics, and its notes."""
    every = reported, *reported.notes
    return [diagnostic_at(each.location, each.severity.name.lower(), f"{each.message:.1000}") for each in every]


def _refusal_in(text: str, position: int, reason: str) -> Refusal:
    line, column = text.count("\n", 0, position) + 1, position - text.rfind("\n", 0, position)
    return Refusal(Diagnostic("error", reason, "", line, column))


def _blank(found: re.Match[str]) -> str:
    """Blanks out a string or a comment. It refuses a string that is not UTF-8, on which the bindings abort."""
    if found[0].startswith('"') and "\\" in found[0]:
        escaped = found[0].encode(errors="replace")
        try:
            _ESCAPE.sub(lambda escape: bytes.fromhex(escape[1].decode()) if escape[1] else b" ", escaped).decode()
        except UnicodeDecodeError:
            raise _refusal_in(found.string, found.start(), "this string is not UTF-8") from None
    return " " * len(found[0])


def _check_depth(text: str, code: str) -> None:
    """Refuses text that nests too deeply: in brackets, in affine expressions, or in aliases of aliases."""
    aliases: dict[str, tuple[int, int]] = {}  # how deep and how long each is, once expanded
    levels = [0]  # the operators since the last comma, at each open bracket
    depth, expanded = 0, len(text)
    defining, start, deepest, expanded_before = "", 0, 0, 0
    for found in _TOKEN.finditer(code):
        token, reached = found[0], depth
        if token in "([{<":
            levels.append(0)
            depth = reached = depth + 1
        elif token in ")]}>" and len(levels) > 1:
            depth -= 1 + levels.pop()
        elif token == ",":
            depth, levels[-1] = depth - levels[-1], 0
        elif token in _OPERATORS and len(levels) > 1:
            levels[-1] += 1
            depth = reached = depth + 1
        elif (found[1] and len(levels) == 1) or (token == "%" and defining):  # a value: the aliases have ended
            aliases[defining] = deepest, found.start() - start + expanded - expanded_before
            defining, start, deepest, expanded_before = token.rstrip("%= \t\r\n"), found.end(), 0, expanded
        elif token in aliases:
            inner_depth, length = aliases[token]
            reached, expanded = depth + inner_depth, expanded + length
        deepest = max(deepest, reached)
        if reached > MAX_NESTING:
            raise _refusal_in(text, found.start(), f"the MLIR nests deeper than {MAX_NESTING} levels")
        if expanded > 4 * MAX_TEXT:
            raise _refusal_in(text, found.start(), "the MLIR has aliases that expand past the size limit")
