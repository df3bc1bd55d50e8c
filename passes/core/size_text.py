"""Reads a size as `sizes.py` spells it."""

import functools
import re

from .errors import Error
from .limits import MAX_RANK
from .sizes import Dynamic, Size, derived, factors

_MOST_TOKENS = 200


@functools.lru_cache(1024)
def parse_size(text: str) -> Size:
    """Reads a size such as `M`, `12*B*S` or `(H+1)//2`."""
    tokens = [token.strip() for token in re.split(r"(//|[-+*()])", text, maxsplit=_MOST_TOKENS) if token.strip()]
    try:
        size = _sum(pending := ["", *reversed(tokens)])
        if pending == [""] and len(factors(size)[1]) <= MAX_RANK:
            return size
    except ValueError:
        pass
    raise Error(
        f"{text!r:.60} is not a size: use a name such as 'M', or a formula such as '4*B*S', 'past+S' or '(H+1)//2'"
    )


def _sum(pending: list[str]) -> Size:
    size = _product(pending)
    while pending[-1] in ("+", "-"):
        size = size + _product(pending) if pending.pop() == "+" else size - _product(pending)
    return size


def _product(pending: list[str]) -> Size:
    size = _atom(pending)
    while pending[-1] in ("*", "//"):
        size = size * _atom(pending) if pending.pop() == "*" else derived(size, 0, _number(pending.pop(), least=1))
    return size


def _atom(pending: list[str]) -> Size:
    if (token := pending.pop()) != "(":
        return Dynamic(1, (token,)) if token.isidentifier() else _number(token)
    size = _sum(pending)
    if pending.pop() != ")":
        raise ValueError
    return size


def _number(token: str, least: int = 0) -> int:
    if not token.isdecimal() or len(token) >= 20 or int(token) < least:
        raise ValueError
    return int(token)
