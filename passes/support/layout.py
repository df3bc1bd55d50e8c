"""The packed layout of weights. It is an indexing map, so upstream's passes understand it too."""

from dataclasses import dataclass
from typing import Self

from .mlir import ir


@dataclass(frozen=True)
class PackedLayout:
    """`[N / columns][K / group][columns][group]`: a panel of columns is one contiguous stream along K."""

    columns: int
    group: int

    def map(self, rank: int, n_axis: int, k_axis: int) -> ir.AffineMap:
        n, k = ir.AffineDimExpr.get(n_axis), ir.AffineDimExpr.get(k_axis)
        outer = [ir.AffineExpr.get_floor_div(n, self.columns), ir.AffineExpr.get_floor_div(k, self.group)]
        return ir.AffineMap.get(rank, 0, [*outer, n % self.columns, k % self.group])

    @classmethod
    def of(cls, packed: ir.Value, map: ir.AffineMap) -> Self | None:
        """The layout through which `map` indexes `packed`, if it is one. N and K are the last two loops."""
        if len(map.results) != 4 or map.n_dims < 2 or min(packed.type.shape[2:]) < 1:
            return None
        layout = cls(*packed.type.shape[2:])
        return layout if layout.map(map.n_dims, map.n_dims - 2, map.n_dims - 1) == map else None
