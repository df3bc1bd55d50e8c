"""GEMMs that are tiled as one, because they read the same activations. A lone GEMM is a group of one.

    %gate = gemm(%x, %w0) {gemmc.group = 0}            epilogue: silu
    %y    = gemm(%x, %w1) {gemmc.group = 0}            epilogue: times %gate
    %z    = gemm(%x, %w2) {gemmc.group = 0}

All of a group share their rows. Those whose epilogues feed each other, here the first two, are a
chain: they share their columns too, and what only passes between them is a temporary of one block.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Self

from ..ir.index import Index, Span
from ..ir.mlir import ir, read_attribute, refuse, scf, users
from ..tile.tasks import Parts, inserted
from .gemm import Gemm, K, M, N

GROUP = "gemmc.group"

Homes = list[ir.Value | None]  # the destination of each result of a GEMM, unless only its chain reads it
Summation = Callable[[Gemm, Span, Homes], ir.Value]  # a GEMM's complete sums, for some of its columns


class Chain:
    def __init__(self, members: list[Gemm]) -> None:
        self.members = members
        if len({(gemm.shape[N], gemm.granules[N]) for gemm in members}) > 1:
            raise refuse(members[-1].contraction, "takes a result from its group, so it needs the same N and Nr")
        epilogues = [gemm.epilogue for gemm in members if gemm.epilogue]
        outside = [
            (result, destination)
            for gemm in members
            for result, destination in zip(gemm.last.results, gemm.destinations, strict=True)
            if not users(result) or any(user not in epilogues for user in users(result))
        ]
        self.results, self.destinations = [result for result, _ in outside], [each for _, each in outside]

    @property
    def width(self) -> Index:
        return self.members[0].extents()[N]

    def compute(self, rows: Span, columns: Span, destinations: Sequence[ir.Value], summation: Summation) -> Parts:
        homes = dict(zip(self.results, destinations, strict=True))
        computed: dict[ir.Value, ir.Value] = {}
        parts: Parts = []
        for gemm in self.members:
            own = [homes.get(result) for result in gemm.last.results]
            sums, stored = summation(gemm, columns, own), gemm.stored(rows, columns)
            computed.update(zip(gemm.last.results, gemm.finish(sums, stored, own, computed), strict=True))
            parts += [(computed[result], stored) for result in gemm.last.results if result in homes]
        return parts


class Group:
    def __init__(self, members: list[Gemm]) -> None:
        self.members, self.leader, self.last = members, members[0], members[-1].last
        linked: list[list[Gemm]] = []
        for gemm in members:
            makers = [operand.owner for operand in gemm.epilogue.inputs] if gemm.epilogue else []
            feeding = [each for chain in linked if any(link.last in makers for link in chain) for each in chain]
            linked = [chain for chain in linked if chain[0] not in feeding]
            linked.append([*sorted(feeding, key=members.index), gemm])
        self.chains = list(map(Chain, linked))
        self.destinations = [each for chain in self.chains for each in chain.destinations]

    @classmethod
    def all_in(cls, root: ir.OpView | ir.Module) -> Iterator[Self]:
        """Each is looked at only when its turn comes, since rewriting one changes the operands of the next."""
        found: dict[object, list[ir.OpView]] = {}
        for gemm in Gemm.all_in(root):
            number = read_attribute(gemm.contraction, GROUP)
            key = gemm.contraction if number is None else (number, gemm.contraction.operation.block)
            found.setdefault(key, []).append(gemm.contraction)
        for contractions in found.values():
            yield cls(_checked(list(map(Gemm, contractions))))

    def with_chains(self, values: Sequence[ir.Value]) -> list[tuple[Chain, list[ir.Value]]]:
        """Each chain, with its part of `values`, which go with the destinations."""
        remaining = iter(values)
        return [(chain, [next(remaining) for _ in chain.results]) for chain in self.chains]

    def activations(self, rows: Span, depth: Span) -> dict[Gemm, ir.Value]:
        """A block of them for each member. Those that decode them alike share it."""
        blocks: dict[object, ir.Value] = {}
        keys = {
            gemm: (gemm.contraction.operands[0], bool(gemm.plan and gemm.plan.instruction.on_tiles))
            for gemm in self.members
        }
        for gemm, key in keys.items():
            if key not in blocks:
                blocks[key] = gemm.lhs(rows, depth)
        return {gemm: blocks[key] for gemm, key in keys.items()}

    def compute(self, rows: Span, columns: Sequence[Span], depth: Span, destinations: Sequence[ir.Value]) -> Parts:
        """The group again, on `rows`, and on `columns` for each chain. `depth` is all of K."""
        lhs = self.activations(rows, depth)

        def summation(gemm: Gemm, own: Span, homes: Homes) -> ir.Value:
            return gemm.accumulate([rows, own, depth], lhs[gemm], gemm.rhs(own, depth), gemm.start(rows, own, homes))

        return self.finish(rows, columns, destinations, summation)

    def finish(
        self, rows: Span, columns: Sequence[Span], destinations: Sequence[ir.Value], summation: Summation
    ) -> Parts:
        chains = zip(self.with_chains(destinations), columns, strict=True)
        return [part for (chain, homes), own in chains for part in chain.compute(rows, own, homes, summation)]

    def branch(self, loop: int, most: int) -> tuple[Self, Self]:
        """Replaces the group by two copies: one for when its M or its K is up to `most`, and one for the rest."""
        extents = self.leader.extents()
        branch = scf.IfOp(extents[loop].at_most(most), [value.type for value in self.destinations], has_else=True)
        for block in branch.then_block, branch.else_block:
            with ir.InsertionPoint(block):
                spans = list(map(Span.whole, extents))
                if block == branch.then_block:  # the later passes see this bound
                    spans[loop] = Span.whole(extents[loop].min(most))
                columns = [Span.whole(chain.width) for chain in self.chains]
                scf.YieldOp(inserted(self.compute(spans[M], columns, spans[K], self.destinations), self.destinations))
        self.replace_with(branch.results)
        small, large = self.all_in(branch)
        return small, large

    def split_rows(self, most: int) -> tuple[Self | None, Self | None]:
        """The group for up to `most` rows and the group for more; None for a case that cannot arise."""
        rows = self.leader.extents()[M]
        if rows.upper_bound is not None and rows.upper_bound <= most:
            return self, None
        return (None, self) if rows.static is not None or not most else self.branch(M, most)

    def replace_with(self, results: Sequence[ir.Value]) -> None:
        """All but the last ops of the old group are left dead."""
        for old, new in zip((each for chain in self.chains for each in chain.results), results, strict=True):
            old.replace_all_uses_with(new)
        for gemm in reversed(self.members):
            gemm.last.erase()


def _checked(members: list[Gemm]) -> list[Gemm]:
    if len(members) == 1:
        return members
    order = {op: position for position, op in enumerate(members[0].last.operation.block.operations)}
    lasts = [gemm.last for gemm in members]
    for gemm in members:
        readers = (user for result in gemm.last.results for user in users(result) if user not in lasts)
        is_read_early = any(order.get(user, len(order)) < order[lasts[-1]] for user in readers)
        is_read_early |= order[gemm.last] > order[lasts[-1]]
        if is_read_early or gemm.is_batched or gemm.shape[::2] != members[0].shape[::2]:
            raise refuse(gemm.contraction, f"has a {GROUP} that it cannot be tiled with; leave that to group-gemms")
    return members
