"""What a function's code can read, as its bytecode shows."""

import dis
import functools
import hashlib
from collections.abc import Iterator
from types import CodeType
from typing import NamedTuple

_ATTRIBUTES = "LOAD_ATTR", "LOAD_METHOD"
_BUILDS_TEXT = "BUILD_STRING", "FORMAT_VALUE", "FORMAT_SIMPLE"


class Reads(NamedTuple):
    digest: bytes
    names: frozenset[str]  # of attributes, and strings that may be such
    globals: tuple[tuple[str, ...], ...]  # each with the attributes that are taken from it at once
    imports: tuple[tuple[str, int], ...]  # with their levels
    takes_any_attribute: bool  # by a name that it computes


def key_of(code: CodeType) -> tuple[str, int]:
    """Names some code in any process. Its digest tells namesakes apart."""
    return code.co_qualname, code.co_firstlineno


@functools.lru_cache(8192)
def reads_of(code: CodeType) -> Reads:
    """Describes the code, with the functions that it defines."""
    codes = list(codes_in(code))
    steps = [step for each in codes for step in dis.get_instructions(each) if step.opname != "EXTENDED_ARG"]
    chains, imports = list[list[str]](), list[tuple[str, int]]()
    for at, step in enumerate(steps):
        if step.opname in ("LOAD_GLOBAL", "LOAD_NAME"):
            chains.append([step.argval])
            while (at := at + 1) < len(steps) and steps[at].opname in _ATTRIBUTES:
                chains[-1].append(steps[at].argval)
        elif step.opname == "IMPORT_NAME":
            imports.append((step.argval, steps[at - 2].argval))
    constants = [each for inner in codes for each in _flat(inner.co_consts)]
    names = {name for each in codes for name in each.co_names} | {each for each in constants if type(each) is str}
    described = [
        (each.co_code, each.co_names, each.co_varnames, each.co_freevars, each.co_argcount, each.co_flags)
        for each in codes
    ]
    digest = hashlib.sha256(repr((described, constants)).encode(errors="surrogatepass")).digest()[:16]
    computes_names = "getattr" in names and any(step.opname in _BUILDS_TEXT for step in steps)
    takes_any = computes_names or not names.isdisjoint(("vars", "__dict__"))
    identifiers = frozenset(filter(str.isidentifier, names))
    return Reads(digest, identifiers, tuple(dict.fromkeys(map(tuple, chains))), tuple(imports), takes_any)


def codes_in(code: CodeType) -> Iterator[CodeType]:
    yield code
    for inner in (each for each in code.co_consts if isinstance(each, CodeType)):
        yield from codes_in(inner)


def _flat(constants: tuple[object, ...] | frozenset[object]) -> Iterator[object]:
    for each in sorted(constants, key=repr) if isinstance(constants, frozenset) else constants:
        if isinstance(each, tuple | frozenset):
            yield from (len(each), *_flat(each))
        elif not isinstance(each, CodeType):
            yield each
