"""MLIR text to a module. Upstream's parser and printer recurse, so text that could exhaust them is refused first."""

import re

from .errors import Refusal
from .limits import MAX_NESTING, MAX_TEXT
from .mlir import ir, refusal_at

_STRING_OR_COMMENT = re.compile(r'"[^"\\\n]*+(?:\\.[^"\\\n]*+)*+"?|//[^\n]*')
_TOKEN = re.compile(r"->|[-+*()\[\]{}<>,%]|\b(?:mod|floordiv|ceildiv)\b|[#!][\w$.-]+(\s*=)?")
_OPERATORS = {"-", "+", "*", "mod", "floordiv", "ceildiv"}


def parse(text: str) -> ir.Module:
    """In the current context."""
    if len(text) > MAX_TEXT:
        raise Refusal(
            f"the MLIR is {len(text)} characters long, past the limit of {MAX_TEXT}; pass weights as arguments"
        )
    if "\0" in text:
        raise Refusal("the MLIR holds a NUL character; is it UTF-16, or bytecode? Expected UTF-8 text")
    text = text.removeprefix("\ufeff")
    _check_depth(text)
    try:
        return ir.Module.parse(text.encode(errors="replace"))
    except ir.MLIRError as error:
        raise first_error(error) from None


def first_error(error: ir.MLIRError) -> Refusal:
    if not error.error_diagnostics:
        return Refusal(str(error.message))
    diagnostic = error.error_diagnostics[0]
    return refusal_at(ir.Location.from_attr(diagnostic.location.attr), f"{diagnostic.message:.1000}")


def _check_depth(text: str) -> None:
    """Brackets nest, and so do the operators of an affine expression and aliases that name aliases."""
    code = _STRING_OR_COMMENT.sub(lambda found: " " * len(found[0]), text)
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
        if reached > MAX_NESTING or expanded > 4 * MAX_TEXT:
            problem = (
                f"nests deeper than {MAX_NESTING} levels"
                if reached > MAX_NESTING
                else "has aliases that expand past the size limit"
            )
            line = text.count("\n", 0, found.start()) + 1
            raise Refusal(f"the MLIR {problem}", "", line, found.start() - text.rfind("\n", 0, found.start()))
