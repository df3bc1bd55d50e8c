"""GEMMs that are tiled as one, because they read the same activations. A lone GEMM is a group of one.

    gemmc.gemm(%x, %w0) outs(%gate) {gemmc.group = 0, transient = [0]}         epilogue: silu
    gemmc.gemm(%x, %w1, %gate) outs(%y) {gemmc.group = 0}                      epilogue: times %gate
    gemmc.gemm(%x, %w2) outs(%z) {gemmc.group = 0}

All of a group share their rows. Those whose epilogues feed each other, here the first two, are a
chain: they share their columns too, and a transient output is a temporary of one block.
"""

from collections.abc import Iterable, Sequence
from typing import Any, Self

from ..ir.index import Index, Span, branch
from ..ir.mlir import ir, refuse
from ..ir.scalars import element_of
from ..ir.structured import scratch
from .base import K, M, N, Operand
from .gemm import Gemm

Chain = list[Gemm]


class Group:
    def __init__(self, members: list[Gemm]) -> None:
        self.members, self.leader, self.last = members, members[0], members[-1].op
        self.chains: list[Chain] = []
        for gemm in members:
            if len(members) > 1 and (gemm.is_batched or gemm.shape[::2] != self.leader.shape[::2]):
                raise refuse(gemm.op, "is in a group that it cannot be tiled with; leave that to group-gemms")
            read = {each.value for each in gemm.inputs}
            feeders = [chain for chain in self.chains if any(read & set(each.outputs) for each in chain)]
            feeding = [link for chain in feeders for link in chain]
            if any((link.shape[N], link.granules[N]) != (gemm.shape[N], gemm.granules[N]) for link in feeding):
                raise refuse(gemm.op, "takes a result from its group, so it needs the same N and Nr")
            self.chains = [chain for chain in self.chains if chain[0] not in feeding]
            self.chains.append([*sorted(feeding, key=members.index), gemm])

    @classmethod
    def all_in(cls, root: ir.OpView | ir.Module) -> list[Self]:
        return list(map(cls, in_groups(Gemm.on_buffers(root))))

    def parts(self, rows: Span, columns: Sequence[Span], depth: Span) -> list[Gemm]:
        """Returns the members on a block, with `columns` for each chain."""
        lhs: dict[Any, ir.Value] = {}
        shares = zip(self.chains, columns, strict=True)
        return [gemm for chain, own in shares for gemm in parts_of(chain, rows, own, depth, lhs)]

    def branch(self, loop: int, most: int) -> tuple[Self, Self]:
        """Replaces the group by two copies: one for when its M or its K is up to `most`, and one for the rest."""
        extents = list(self.leader.extents)

        def bounded() -> list[Gemm]:
            extents[loop] = extents[loop].min(most)  # the later passes see this bound
            columns = [Span.whole(chain[0].sizes[N]) for chain in self.chains]
            return list(self.parts(Span.whole(extents[M]), columns, Span.whole(extents[K])))

        small, large = branch(extents[loop].at_most(most), lambda: _emit(bounded()), lambda: _emit(self.members))
        self.erase()
        return type(self)(small), type(self)(large)

    def split_rows(self, most: int) -> tuple[Self | None, Self | None]:
        """Returns the group for up to `most` rows and the group for more, or None for a case that cannot arise."""
        rows = self.leader.extents[M]
        if rows.upper_bound is not None and rows.upper_bound <= most:
            return self, None
        return (None, self) if rows.static is not None or not most else self.branch(M, most)

    def erase(self) -> None:
        for gemm in self.members:
            gemm.op.erase()


def in_groups(gemms: Iterable[Gemm]) -> list[list[Gemm]]:
    found: dict[object, list[Gemm]] = {}
    for gemm in gemms:
        found.setdefault(gemm if gemm.group is None else (gemm.group, gemm.op.operation.block), []).append(gemm)
    return list(found.values())


def parts_of(chain: Chain, rows: Span, columns: Span, depth: Span, lhs: dict[Any, ir.Value]) -> list[Gemm]:
    """Returns a chain on a block. `lhs` keeps the views of the activations, which a group's chains share."""
    views = dict(lhs)
    for gemm in (gemm for gemm in chain if gemm.transient):
        sizes: list[Index] = [rows.size, gemm.real(columns).size]
        for output in (gemm.outputs[position] for position in gemm.transient):
            views[Operand(output, ir.AffineMap.get_identity(2))] = scratch(sizes, element_of(output))
    parts = [gemm.part(rows, columns, depth, views) for gemm in chain]
    lhs.update({key: view for key, view in views.items() if not isinstance(key, Operand)})
    return parts


def _emit(gemms: Sequence[Gemm]) -> list[Gemm]:
    return [Gemm.of(gemm.emit()) for gemm in gemms]
