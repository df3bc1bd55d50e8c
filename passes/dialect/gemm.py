"""`gemmc.gemm`: a matrix product with all that is fused to it, on tensors or on memrefs.

    weight(n, k) = decode(code(n, k), parameters...)           without that region, the code's own value
    sums(m, n)   = sum over k of activation(m, k) * weight(n, k)
    outputs      = epilogue(row, column, sums(m, n), inputs..., outputs...)

With a rescale, each block of K is summed apart, and `total = rescale(sum, parameters..., total)` adds the blocks.
With no epilogue, the one output gets the sums. A batch's sums are one matrix, whose rows are their axes up to M.

With `choices`, of `[M, C]`, the weights are a stack, and row `m * C + c` of the sums takes the activations' row m and
the weights `choices[m, c]`. With `adds` too, so many rows of the epilogue's results add up to each of the output.

A pass reads the op as a `Gemm`, derives another by `dataclasses.replace` or `part`, and emits that.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from ..core.sizes import Shape, product
from ..ir.attributes import read_attribute
from ..ir.buffers import subview
from ..ir.index import Index, Span, values
from ..ir.lookups import ravel, unravel
from ..ir.mlir import before, find_all, ir, refuse, replace
from ..ir.scalars import type_of
from ..ir.shapes import Shapes
from ..ir.structured import Body, blocks_in, counters, extract, generic
from ..ir.windows import Windows
from ..machine import blocking
from ..machine.choices import Choice, Plan, Schedule
from ..machine.encodings import Encoding
from ..machine.formats import Format
from .base import K, M, N, Operand, body_in, fill_region, with_maps, write_attribute
from .ops import GROUP, GemmOp, Loops


class Place(NamedTuple):
    """What a part of a GEMM has to know of the whole."""

    columns: Index  # that are real. The rest of N is the padding of the last panel, which no epilogue sees.
    top: Index  # the row and the column that its epilogue is told for the first of its outputs
    left: Index
    thread: Index  # the one whose work it is


@dataclass(frozen=True, eq=False)
class Gemm:
    lhs: ir.Value  # the activations or, with `windows`, their image
    rhs: ir.Value  # the weights' codes
    outputs: tuple[ir.Value, ...]
    sizes: tuple[Index, ...]  # the batch's, then M, N and K
    place: Place
    loops: Loops
    activations: Format
    encoding: Encoding
    accumulator: Format  # of a sum of products
    id: int = 0
    windows: Windows | None = None
    choices: ir.Value | None = None  # all inside the stack, whose loop is then the first of the parameters' maps
    adds: int | None = None
    block: int | None = None  # of K. The parameters' maps are from the loops (batch..., m, n, block).
    parameters: tuple[Operand, ...] = ()
    decode: Body | None = None
    rescale: Body | None = None
    scales_weights: bool = False  # the rescale only dequantizes them. A parameter with rows sums a block's activations.
    inputs: tuple[Operand, ...] = ()  # their maps are from the loops (row, column)
    epilogue: Body | None = None
    slice_of_k: Span | None = None  # all that it sums, where that may start inside a group of the parameters
    accumulates: bool = False  # whether it adds the sums to its output
    # How it is to be computed. None of these changes the result.
    plan: Plan | None = None
    last_columns: int | None = None  # of the last panel's that are multiplied, if the rest are padding
    staged: Format | None = None  # to which a block of activations is copied before it is multiplied
    panels: Encoding | None = None  # to which each panel of weights is decoded before it is multiplied
    schedule: Schedule | None = None  # the tuner's, until each class of M has a GEMM of its own
    choice: Choice | None = None  # for its class
    instances: tuple[Any, ...] = ()  # on a GPU, in place of all those: the one for each class of M
    fresh_rows: bool = False  # whether the threads have just written the activations, each an equal run of rows
    cached: bool = False  # whether this thread has just packed the weights
    resident: bool = False  # whether all the weights stay in L2 from one block of rows to the next
    group: int | None = None
    transient: tuple[int, ...] = ()  # the outputs that only the epilogues of its group read
    op: Any = None  # that it was read from

    @classmethod
    def of(cls, op: ir.OpView) -> Gemm:
        (lhs,), (rhs,), parameters, inputs, sizes, place, gathering, outputs = op.segments()
        operands, fields = with_maps((*parameters, *inputs), op), op.read()
        fields |= dict(zip(op.REGIONS, map(body_in, op.regions), strict=True))
        fields |= {"parameters": operands[: len(parameters)], "inputs": operands[len(parameters) :]}
        if "windows" in fields:
            fields["windows"] = Windows.from_parts(fields["windows"], [lhs, *gathering])
        if fields.pop("chooses", False):
            [fields["choices"]] = gathering
        if place[4:]:
            fields["slice_of_k"] = Span(*map(Index, place[4:]))
        extents, own = tuple(map(Index, sizes)), Place(*map(Index, place[:4]))
        return cls(lhs, rhs, tuple(outputs), extents, own, group=read_attribute(op, GROUP), op=op, **fields)

    @classmethod
    def all_in(cls, root: ir.OpView | ir.Module) -> Iterator[Gemm]:
        """Reads each GEMM only when its turn comes, since replacing one changes the operands of the next."""
        return map(cls.of, find_all(root, GemmOp))

    @classmethod
    def on_buffers(cls, root: ir.OpView | ir.Module) -> list[Gemm]:
        for op in (op for op in find_all(root, GemmOp) if len(op.results)):
            raise refuse(op, "is on tensors; run bufferize first")
        return list(cls.all_in(root))

    def emit(self) -> ir.OpView:
        place = values([*self.place, *(vars(self.slice_of_k).values() if self.slice_of_k else ())])
        mapped = ([each.value for each in operands] for operands in (self.parameters, self.inputs))
        gathering = self.windows.operands()[1:] if self.windows else [self.choices] * self.chooses
        segments = [self.lhs], [self.rhs], *mapped, values(self.sizes), place, gathering, self.outputs
        results = [each.type for each in self.outputs if isinstance(each.type, ir.RankedTensorType)]
        op = dataclasses.replace(self, op=GemmOp.create(segments, self.parameters + self.inputs, results)).update().op
        for name, types in zip(op.REGIONS, op.arguments(bool(self.rescale)), strict=True):
            fill_region(getattr(op, name), getattr(self, name), types)
        return op

    def update(self, **options: Any) -> Gemm:
        """Changes attributes of its op, in place."""
        self.op.write(updated := dataclasses.replace(self, **options))
        write_attribute(self.op, GROUP, updated.group)
        return updated

    def rewrite(self, **fields: Any) -> Gemm:
        """Puts a new op with those fields in the place of its own."""
        with before(self.op):
            op = dataclasses.replace(self, **fields).emit()
        replace(self.op, op.results)
        return Gemm.of(op)

    def numbered_inputs(self) -> Iterator[tuple[int, Operand]]:
        """Yields the epilogue's inputs, each with its place among the op's operands."""
        return enumerate(self.inputs, 2 + len(self.parameters))

    def require_plan(self) -> Plan:
        if self.plan is None:
            raise refuse(self.op, "has no instruction yet; run select-instruction first")
        return self.plan

    @property
    def extents(self) -> tuple[Index, ...]:
        """M, N and K."""
        return self.sizes[-3:]

    @property
    def shape(self) -> tuple[int | None, ...]:
        """M, N and K, or None for one that is dynamic."""
        return tuple(size.static for size in self.extents)

    @property
    def is_batched(self) -> bool:
        return len(self.sizes) > 3

    @property
    def chooses(self) -> bool:
        return self.choices is not None

    @property
    def is_winograd(self) -> bool:
        """Whether its activations are windows in that form, be they taken in yet or not."""
        windows = self.windows or Windows.of(self.lhs.owner)
        return bool(windows and windows.is_winograd)

    @property
    def products(self) -> Index:
        return Index.product(self.sizes[:-3])

    @property
    def is_one_fixed_matrix(self) -> bool:
        """Whether its weights are, as a linear layer's are."""
        return not self.is_batched and None not in self.shape[N:]

    @property
    def has_few_columns(self) -> bool:
        """Whether its weights are unpacked floats, with so few columns that dot products beat a register tile."""
        are_floats = not (self.activations.is_code or self.encoding.codes.is_code or self.encoding.layout)
        is_plain = are_floats and self.loops.lhs[-1] == K and not (self.chooses or self.schedule)
        n, k = self.place.columns.upper_bound, self.shape[K]
        return bool(is_plain and n and blocking.gains_by_dots(self.require_plan().instruction, n, k, self.activations))

    @property
    def total(self) -> ir.Type:
        """The type of its complete sums."""
        return type_of("f32" if self.rescale else self.accumulator)

    @property
    def packed(self) -> Encoding:
        """The weights' encoding once they are in panels."""
        plan = self.require_plan()
        return self.encoding if self.encoding.layout else self.encoding.packed(plan.tile[1], plan.instruction.group)

    @property
    def stages_weights(self) -> bool:
        """Whether a panel is packed or decoded into a buffer before it is multiplied."""
        return bool(self.panels or not self.encoding.layout)

    @property
    def granules(self) -> tuple[int, int, int]:
        """What blocks of M, N and K must be multiples of."""
        plan, layout = self.require_plan(), self.packed.layout
        assert layout is not None
        at_once = 1 if self.rescale else plan.instruction.depth * plan.instruction.group
        depth = math.lcm(layout.group, self.block or 1, at_once)
        blocks = blocks_in(*(each.map for each in self.parameters))
        groups = [(self.block or 1) * size for loop, size in blocks if loop == len(self.sizes) + self.chooses - 1]
        deepest = self.sizes[-1].upper_bound or math.inf  # a group that serves all of K may be cut
        return plan.tile[0], layout.columns, math.lcm(depth, *(size for size in groups if size < deepest))

    def spell(self, shape: Sequence[int | None]) -> str:
        sizes = (f"{name} = {size or 'dynamic'}" for name, size in zip("MNK", shape, strict=True))
        chosen = f", by each row's choice from {self.rhs.type.shape[0]}" if self.chooses else ""
        return "a batch of " * self.is_batched + ", ".join(sizes) + chosen

    def product(self, number: Index) -> Gemm:
        """Returns one product out of its batch, on views of its buffers."""
        *batch, m, _, _ = self.sizes
        position = dict(enumerate(unravel(number, batch), -len(batch)))

        def view(whole: ir.Value, axes: Sequence[int | None]) -> ir.Value:
            return subview(whole, [position.get(axis) for axis in axes] + [None] * (whole.type.rank - len(axes)))  # type: ignore[arg-type]

        extents, rows = (*batch, m, self.place.columns), self.loops.sums.index(M) + 1
        top, left = (
            ravel([position.get(axis, 0) for axis in axes], [extents[axis + len(batch)] for axis in axes])
            for axes in (self.loops.sums[:rows], self.loops.sums[rows:])
        )
        return dataclasses.replace(
            self._storing([Span(top, m), Span(left, self.place.columns)], {}),
            lhs=self.lhs if self.windows else view(self.lhs, self.loops.lhs),
            windows=self.windows and self.windows.of_group(position[-1]),
            rhs=view(self.rhs, self.loops.rhs),
            parameters=tuple(each.of_product(position) for each in self.parameters),
            sizes=self.extents,
            loops=Loops(*(tuple(axis for axis in axes if axis >= 0) for axes in self.loops)),
        )

    def part(self, rows: Span, columns: Span, depth: Span, views: dict[Any, ir.Value] | None = None) -> Gemm:
        """Returns the GEMM on a block of M, N and K. Those that are cut alike share their operands' `views`."""
        if self.is_batched or self.chooses:
            kind, step = ("a batch", "threads") if self.is_batched else ("choices", "experts")
            raise refuse(self.op, f"has {kind}; run tile-{step} first")
        views, spans, block = {} if views is None else views, (rows, columns, depth), self.block or 1
        real = self.real(columns)
        if self.windows is None and ("lhs", self.lhs) not in views:
            views["lhs", self.lhs] = extract(self.lhs, [spans[axis] for axis in self.loops.lhs])
        if layout := self.encoding.layout:
            panels = [columns.in_blocks(layout.columns), depth.in_blocks(layout.group)]
            rhs = extract(self.rhs, [*panels, *map(Span.whole, self.rhs.type.shape[2:])])
        else:
            rhs = extract(self.rhs, [depth if axis == K else real for axis in self.loops.rhs])
        stored = self._storing([rows, real if self.epilogue else columns], views)
        return dataclasses.replace(
            stored,
            lhs=self.lhs if self.windows else views["lhs", self.lhs],
            windows=self.windows and self.windows.moved(rows.offset, depth.offset),
            rhs=rhs,
            parameters=tuple(each.part([rows, columns, depth.in_blocks(block)]) for each in self.parameters),
            sizes=(rows.size, columns.size, depth.size),
            place=stored.place._replace(columns=real.size),
        )

    def real(self, columns: Span) -> Span:
        """Returns those of `columns` that are not padding."""
        return columns if self.place.columns.is_same(self.sizes[-2]) else columns.within(self.place.columns)

    def _storing(self, spans: Sequence[Span], views: dict[Any, ir.Value]) -> Gemm:
        """Returns the GEMM with its outputs and its epilogue's inputs cut to those rows and columns."""

        def view(operand: Operand) -> ir.Value:
            if operand not in views:
                views[operand] = operand.part(spans).value
            return views[operand]

        top, left = self.place.top + spans[0].offset, self.place.left + spans[1].offset
        outputs = tuple(view(Operand(each, ir.AffineMap.get_identity(2))) for each in self.outputs)
        inputs = tuple(Operand(view(each), each.map) for each in self.inputs)
        place = self.place._replace(top=top, left=left) if self.epilogue else self.place
        return dataclasses.replace(self, outputs=outputs, inputs=inputs, place=place)

    def only_sums(self, buffer: ir.Value, accumulates: bool = False) -> Gemm:
        """Returns the GEMM without its epilogue, which `finish` emits."""
        without: dict[str, Any] = {"epilogue": None, "inputs": (), "transient": ()}
        return dataclasses.replace(self, outputs=(buffer,), accumulates=accumulates, **without)

    def finish(self, sums: ir.Value) -> ir.OpView:
        """Emits the epilogue as a `linalg.generic`, on complete sums."""

        def body(*scalars: ir.Value) -> Sequence[ir.Value]:
            assert self.epilogue is not None
            row, column = counters(2)
            return self.epilogue((row + self.place.top).value, (column + self.place.left).value, *scalars)

        identity = ir.AffineMap.get_identity(2)
        if not (self.is_batched or self.chooses):
            sums = extract(sums, [Span.whole(self.sizes[M]), Span.whole(self.place.columns)])
        maps = [identity, *(each.map for each in self.inputs), *[identity] * len(self.outputs)]
        return generic([sums, *(each.value for each in self.inputs)], self.outputs, maps, body)


def emit_product(shapes: Shapes, operands: Sequence[ir.Value], loops: Loops, sizes: Shape, **fields: Any) -> ir.Value:
    """Emits a GEMM of two tensors, with no epilogue, and returns the matrix of its sums."""
    shape, extents = loops.matrix(sizes, product), tuple(map(shapes.index, sizes))
    if (choices := fields.get("choices")) is not None:
        shape = product(shapes.of(choices)), shape[1]
    sums = shapes.empty(shape, type_of("f32" if "rescale" in fields else fields["accumulator"]))
    lhs, rhs = operands
    gemm = Gemm(lhs, rhs, (sums,), extents, Place(extents[-2], *[Index(0)] * 3), loops, **fields)
    return shapes.record(gemm.emit().results[0], shape)
