"""How a group of GEMMs is divided between threads, as arithmetic that folds where the sizes are static."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from math import lcm
from operator import attrgetter
from typing import Self

from ..core.integers import ceildiv
from ..core.limits import MAX_DIMENSION
from ..dialect.base import K, N
from ..dialect.groups import Group
from ..ir.index import Index, IndexLike, Span, select
from ..ir.mlir import ir
from ..machine import blocking, costs
from ..machine.blocking import Grid
from .tasks import part_of


@dataclass(frozen=True)
class Division:
    first: Grid
    later: list[tuple[ir.Value, Grid]]  # a call takes the last grid whose condition holds
    threads: Index | None = None  # that share the tasks, if there may be several for each

    @classmethod
    def by_rows(cls, group: Group, classes: Mapping[int, Grid], most_threads: int) -> Self:
        """Picks the grid by M. `classes` has one for each least M, which may have more pieces than threads."""
        (_, first), *later = classes.items()
        m = group.leader.extents[0]
        takes_turns = group.leader.is_batched or any(grid.threads > most_threads for grid in classes.values())
        threads = Index(most_threads) if takes_turns else None
        return cls(first, [(Index(least).at_most(m), grid) for least, grid in later], threads)

    @classmethod
    def by_cost(cls, group: Group, most_threads: int) -> Self:
        """Picks the grid with which the busiest thread has least to do. Products stay whole unless cuts gain."""
        gemm = group.leader
        products, (m, n, k), (mr, nr, _) = gemm.products, gemm.extents, gemm.granules
        worthwhile = products * m.max(blocking.STREAMING_ROWS) * n * k // blocking.THREAD_GRAIN
        threads = worthwhile.min(most_threads).max(1) if most_threads > 1 else Index(1)

        def cost(grid: Grid) -> Index:
            rows, columns = m.ceildiv(grid.m), _share(n, grid.n, nr)
            block = rows * columns + (rows + columns) * costs.EDGE
            return (products * grid.threads).ceildiv(threads) * block

        tiles = (ceildiv(extent.static or MAX_DIMENSION, granule) for extent, granule in ((m, mr), (n, nr)))
        first, *others = blocking.grids_to_weigh(threads.static or most_threads, *tiles)
        least, later = cost(first), []
        for grid in others:
            this = cost(grid)
            if this.static is None or least.static is None:
                later.append(((this + 1).at_most(least), grid))
            elif this.static < least.static:
                first = grid
            least = least.min(this)
        return cls(first, later, threads)

    @property
    def grids(self) -> list[Grid]:
        return [self.first, *(grid for _, grid in self.later)]

    def of_grid(self, property: Callable[[Grid], IndexLike]) -> Index:
        chosen = Index(property(self.first))
        for condition, grid in self.later:
            chosen = select(condition, property(grid), chosen)
        return chosen


class Shares:
    """The rows, columns and depth that each place in the grid gets."""

    def __init__(self, group: Group, division: Division) -> None:
        self.m, _, self.k = group.leader.extents
        self.widths = [(chain[0].sizes[-2], chain[0].granules[N], len(chain)) for chain in group.chains]
        parts = (division.of_grid(attrgetter(name)) for name in ("threads", "m", "n", "k"))
        self.count, self.m_parts, self.n_parts, self.k_parts = parts
        (width, granule, _), *others = self.widths
        if others:
            width, granule = sum((each.round_up(nr) * links for each, nr, links in self.widths), Index(0)), 1
        depth_granule = lcm(*(gemm.granules[K] for gemm in group.members))
        self.n_share = division.of_grid(lambda grid: _share(width, grid.n, granule))
        self.k_share = division.of_grid(lambda grid: _share(self.k, grid.k, depth_granule))

    def rows(self, place: Index) -> Span:
        return part_of(place // self.n_parts, self.m_parts, self.m.ceildiv(self.m_parts), self.m)

    def depth(self, slice: Index) -> Span:
        return part_of(slice, self.k_parts, self.k_share, self.k)

    def columns(self, place: Index) -> list[Span]:
        """Returns each chain's columns. They lie side by side, each as wide as its members, and are cut as one."""
        position = place % self.n_parts
        if len(self.widths) == 1 or self.n_parts.static == 1:
            return [part_of(position, self.n_parts, self.n_share, width) for width, _, _ in self.widths]
        spans, left = [], Index(0)
        for width, granule, links in self.widths:
            ends = (end * self.n_share + granule * links // 2 for end in (position, position + 1))
            start, stop = (((end - end.min(left)) // (granule * links) * granule).min(width) for end in ends)
            spans.append(Span(start, stop - start))
            left += width.round_up(granule) * links
        return spans


def _share(extent: Index, parts: int, granule: int) -> Index:
    return extent.ceildiv(parts).round_up(granule)
