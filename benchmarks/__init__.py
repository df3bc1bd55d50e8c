"""Comparisons of gemmc with its peers. `docs/performance.md` has the method and the figures."""

import os


def without_cache() -> None:
    """The figures are for default options, whatever this user has tuned."""
    os.environ["GEMMC_CACHE"] = "0"
