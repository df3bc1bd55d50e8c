"""The two ops that are left of a GEMM once it is tiled: one on a register tile, and one on a panel of weights."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

from ..core.integers import ceildiv
from ..ir.index import Index, values
from ..ir.mlir import find_all, ir
from ..ir.scalars import element_of, type_of
from ..ir.structured import Body, axes_of, blocks_in
from ..machine.choices import Plan
from ..machine.encodings import Encoding
from ..machine.formats import Format
from .base import M, N, Operand, body_in, elements_of, fill_region, with_maps
from .gemm import Gemm
from .ops import DecodeOp, MicroKernelOp


class Ahead(NamedTuple):
    """The weights that are multiplied next. The row tiles that reuse the present ones share the fetching of those."""

    weights: ir.Value  # flat
    tile: Index
    tiles: Index


@dataclass(frozen=True, eq=False)
class MicroKernel:
    """`gemmc.micro_kernel`: a GEMM with no epilogue, whose operands are ready and whose sums fit in registers."""

    lhs: ir.Value
    panel: ir.Value
    sums: ir.Value
    height: Index
    depth: Index
    ahead: Ahead | None
    plan: Plan
    activations: Format
    encoding: Encoding
    accumulates: bool = False
    cached: bool = False  # whether the panel was written just now
    run_ahead: int | None = None  # how many bytes ahead to fetch a panel that is read once, where it lies
    in_turn: bool = False  # whether it is one short turn of many, whose loop fetches the parameters
    denormals: bool = False  # whether each weight is what `Encoding.as_denormal` makes of its code
    ahead_bits: int | None = None  # of each weight that is `ahead`, if those are still to be decoded
    streams: int | None = None  # the most that it reads at once, if that was tuned
    only_columns: int | None = None  # that it multiplies; it leaves the other sums as they are
    block: int | None = None
    parameters: tuple[Operand, ...] = ()
    rescale: Body | None = None
    wide: ir.Value | None = None  # where it keeps the weights that it decodes, for the tiles that follow
    op: Any = None

    @classmethod
    def of(cls, tile: Gemm) -> Self:
        """Restates a GEMM that is one register tile and has no epilogue."""
        (m, _, k), plan = tile.extents, tile.require_plan()
        kernel = cls(tile.lhs, tile.rhs, tile.outputs[0], m, k, None, plan, tile.activations, tile.encoding)
        if tile.rescale:
            kernel = replace(kernel, block=tile.block, parameters=tile.parameters, rescale=tile.rescale)
        return replace(kernel, accumulates=tile.accumulates)

    @classmethod
    def all_in(cls, root: ir.OpView | ir.Module) -> Iterator[Self]:
        for op in find_all(root, MicroKernelOp):
            ahead = Ahead(op.ahead[0], *map(Index, op.ahead[1:])) if op.ahead else None
            fields = op.read() | {"parameters": with_maps(op.parameters, op), "rescale": body_in(op.rescale)}
            fields["wide"] = next(iter(op.wide), None)
            yield cls(op.lhs, op.panel, op.sums, Index(op.height), Index(op.depth), ahead, op=op, **fields)

    def emit(self) -> None:
        parameters, sizes = [each.value for each in self.parameters], ([self.height.value], [self.depth.value])
        ahead = [self.ahead.weights, *values(self.ahead[1:])] if self.ahead else []
        operands = [[self.lhs], [self.panel], parameters, [self.sums], *sizes, ahead, [self.wide] if self.wide else []]
        op = MicroKernelOp.create(operands, self.parameters)
        op.write(self)
        partial = ir.Type.parse(self.plan.instruction.accumulator)
        fill_region(op.rescale, self.rescale, [partial, *elements_of(self.parameters), type_of("f32")])

    def ahead_in(self, steps: int) -> int:
        """Counts the elements of what is `ahead` that stand for so many steps of its own panel."""
        count = steps * math.prod(self.panel.type.shape[2:])
        if not (self.ahead and self.ahead_bits):
            return count
        return ceildiv(count * self.ahead_bits, element_of(self.ahead.weights).width)

    @property
    def tallest(self) -> int:
        return self.height.upper_bound or 0

    @property
    def columns(self) -> range:
        """The first column of each vector."""
        return range(0, self.only_columns or self.plan.tile[1], self.plan.instruction.lanes)


@dataclass(frozen=True, eq=False)
class PanelDecode:
    """`gemmc.decode`: writes the weights of a panel, as a GEMM defines them, in the type that is multiplied."""

    panel: ir.Value
    wide: ir.Value
    parameters: tuple[Operand, ...]
    decode: Body | None
    plan: Plan
    encoding: Encoding
    block: int | None = None
    op: Any = None

    @classmethod
    def all_in(cls, root: ir.OpView | ir.Module) -> Iterator[Self]:
        for op in find_all(root, DecodeOp):
            yield cls(op.panel, op.wide, with_maps(op.parameters, op), body_in(op.decode), op=op, **op.read())

    def emit(self) -> None:
        op = DecodeOp.create([[self.panel], [each.value for each in self.parameters], [self.wide]], self.parameters)
        op.write(self)
        fill_region(op.decode, self.decode, [type_of("f32"), *elements_of(self.parameters)])


def loops_of_values(body: ir.Block, parameters: Sequence[Operand]) -> dict[ir.Value, set[int]]:
    """Finds on which of M and N each value of a rescale or a decode depends. Packed parameters are for columns."""
    loops = {argument: {M, N} for argument in body.arguments}
    for scalar, (_, map) in zip(list(body.arguments)[1:], parameters, strict=False):
        loops[scalar] = {N} if N in dict(blocks_in(map)) else {M} & set(axes_of(map))
    for op in list(body.operations)[:-1]:
        loops[op.result] = set().union(*(loops.get(operand, ()) for operand in op.operands))
    return loops
