"""Comparisons of gemmc with its peers. `docs/performance.md` has the method and the figures."""
