"""Comparisons of gemmc with its peers. `docs/performance.md` has the method and the figures."""

import os
from collections.abc import Iterable, Sequence


def without_cache() -> None:
    """The figures are for default options, whatever this user has tuned."""
    os.environ["GEMMC_CACHE"] = "0"


def markdown(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in (header, ["---"] * len(header), *rows))


def counted(threads: int) -> str:
    return f"{threads} thread{'s' * (threads > 1)}"
