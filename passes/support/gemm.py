"""A fused GEMM as the passes see it: a contraction and the ops that travel with it.

    %a    = linalg.generic {gemmc.decode} ins(%x)         optional: widens the activations
    %b    = linalg.generic {gemmc.decode} ins(%w)         optional: packs weights given at run time
    %zero = linalg.fill                                   absent when it adds to earlier sums
    %sums = linalg.generic {gemmc.id = 0} ins(%a, %b) outs(%zero)         loops (m, n, k)
    %y    = linalg.generic {gemmc.epilogue} ins(%sums, ...) outs(%out)    optional

Each tiling pass puts loops round such a group and emits the same group inside, on slices. The
contraction covers N padded to whole panels; the epilogue covers only the real columns.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

from .index import Index, Span, dim
from .instructions import INSTRUCTIONS, Instruction, Tile
from .layout import PackedLayout
from .mlir import find_all, ir, is_marked, linalg, read_attribute, refuse, replace, tensor, to_attribute, users
from .structured import (
    axes_of,
    element_of,
    extract,
    footprint,
    indexing_maps,
    insert,
    is_structured,
    is_zero_fill,
    scratch,
    tile,
    zeros,
)

ID = "gemmc.id"
EPILOGUE = "gemmc.epilogue"
DECODE = "gemmc.decode"
PANELS = "gemmc.panels"  # on the loop over the panels of one cache block
ROW_TILES = "gemmc.row_tiles"  # on the loop that reuses one panel of weights
K_STEPS = "gemmc.k_steps"  # on a micro-kernel's main loop
_PLAN = "gemmc.plan"

M, N, K = range(3)
_ROW_PADDING = 16  # elements; keeps the rows of a decoded block out of each other's cache sets


def is_contraction(op: ir.OpView) -> bool:
    """Upstream knows one by its maps and body, but not once its weights are packed."""
    return is_structured(op) and (is_marked(op, _PLAN) or linalg.isa_contraction_op(op.operation))


def contractions(root: ir.OpView | ir.Module) -> list[ir.OpView]:
    return [op for op in find_all(root) if is_contraction(op)]


@dataclass(frozen=True)
class Plan:
    """What `select-instruction` chose, as the contraction's attribute `gemmc.plan`."""

    instruction: Instruction
    tile: Tile

    def attach_to(self, contraction: ir.OpView) -> None:
        contraction.attributes[_PLAN] = to_attribute({"instruction": self.instruction.name, "tile": self.tile})

    @classmethod
    def of(cls, contraction: ir.OpView) -> Self | None:
        match read_attribute(contraction, _PLAN):
            case None:
                return None
            case {"instruction": str(name), "tile": (int(rows), int(columns))} if (
                name in INSTRUCTIONS and 0 < rows < 32 and columns > 0 and columns % INSTRUCTIONS[name].lanes == 0
            ):
                return cls(INSTRUCTIONS[name], (rows, columns))
        raise refuse(contraction, f"has a {_PLAN} that names no instruction and register tile")


class Gemm:
    def __init__(self, contraction: ir.OpView) -> None:
        if len(contraction.operands) != 3:
            raise refuse(contraction, "is not a product of two operands")
        lhs, rhs, init = contraction.operands
        lhs_map, rhs_map, sums_map = indexing_maps(contraction)
        self.layout = PackedLayout.of(rhs, rhs_map)
        is_plain = axes_of(rhs_map) in ([N, K], [K, N])
        if axes_of(lhs_map) != [M, K] or axes_of(sums_map) != [M, N] or not (is_plain or self.layout):
            raise refuse(contraction, "is not a plain M x N x K product; run normalize-contractions first")
        if not contraction.results:
            raise refuse(contraction, "is on memrefs; this pass runs before bufferize")
        self.contraction = contraction
        self.id: int | None = read_attribute(contraction, ID)
        self.plan = Plan.of(contraction)
        self.starts_at_zero = is_zero_fill(init.owner)
        self.lhs_decode = lhs.owner if is_marked(lhs.owner, DECODE) else None
        self.rhs_decode = rhs.owner if is_marked(rhs.owner, DECODE) else None
        self.epilogue = _epilogue_of(contraction.result) if self.starts_at_zero else None
        self.last = self.epilogue or contraction

    @classmethod
    def all_in(cls, root: ir.OpView | ir.Module) -> list[Self]:
        return [cls(op) for op in contractions(root)]

    def require_plan(self) -> Plan:
        if self.plan is None:
            raise refuse(self.contraction, "has no instruction yet; run select-instruction first")
        return self.plan

    @property
    def granules(self) -> tuple[int, int, int]:
        """What blocks of M, N and K should be multiples of."""
        rows, columns = self.plan.tile if self.plan else (1, 1)
        return (rows, self.layout.columns, self.layout.group) if self.layout else (rows, columns, 1)

    def extents(self) -> tuple[Index, Index, Index]:
        lhs, _, init = self.contraction.operands
        return dim(init, 0), dim(init, 1), dim(lhs, 1)

    @property
    def destinations(self) -> list[ir.Value]:
        """The tensors that the group writes into."""
        if self.epilogue:
            return list(self.epilogue.outputs)
        init = self.contraction.operands[2]
        return [init.owner.outputs[0] if self.starts_at_zero else init]

    def stored(self, rows: Span, columns: Span) -> list[Span]:
        """The part of the destinations that a block of sums ends up in: its padding left out."""
        if self.epilogue is None or self.epilogue.inputs[0] == self.contraction.result:
            return [rows, columns]
        return [rows, columns.within(dim(self.epilogue.inputs[0], 1))]

    def lhs(self, rows: Span, depth: Span) -> ir.Value:
        """A block of the activations, decoded here if they need it."""
        if self.lhs_decode is None:
            return extract(self.contraction.operands[0], [rows, depth])
        buffer = scratch([rows.size, depth.size], element_of(self.lhs_decode.result), pad=_ROW_PADDING)
        return tile(self.lhs_decode, [rows, depth], {1: buffer}).result

    def rhs(self, columns: Span, depth: Span) -> ir.Value:
        """A block of the weights, packed here if they need it."""
        spans = footprint(indexing_maps(self.contraction)[1], [columns, columns, depth])
        if self.rhs_decode is None:
            return extract(self.contraction.operands[1], spans)
        source, destination = self.rhs_decode.operands
        buffer = scratch([span.size for span in spans], element_of(destination))
        if is_zero_fill(destination.owner):
            buffer = zeros(buffer)
            columns = columns.within(dim(source, axes_of(indexing_maps(self.rhs_decode)[0]).index(0)))
        return tile(self.rhs_decode, [columns, depth], {1: buffer}).result

    def start(self, rows: Span, columns: Span, destinations: Sequence[ir.Value]) -> ir.Value:
        """The sums of a block before any of K."""
        if self.epilogue:
            return zeros(scratch([rows.size, columns.size], element_of(self.contraction.result)))
        sums = extract(destinations[0], [rows, columns])
        return zeros(sums) if self.starts_at_zero else sums

    def accumulate(self, lhs: ir.Value, rhs: ir.Value, sums: ir.Value) -> ir.Value:
        return tile(self.contraction, [], {0: lhs, 1: rhs, 2: sums}).result

    def finish(self, sums: ir.Value, stored: Sequence[Span], destinations: Sequence[ir.Value]) -> list[ir.Value]:
        """The `stored` part of each destination, from complete sums."""
        if self.epilogue is None:
            return [sums]
        given = {0: extract(sums, [Span.whole(span.size) for span in stored])}
        first_output = len(self.epilogue.inputs)
        given.update(enumerate((extract(whole, stored) for whole in destinations), first_output))
        return list(tile(self.epilogue, stored, given).results)

    def store(self, sums: ir.Value, rows: Span, columns: Span, destinations: Sequence[ir.Value]) -> list[ir.Value]:
        """The destinations, with the finished block in them."""
        stored = self.stored(rows, columns)
        parts = self.finish(sums, stored, destinations)
        return [insert(part, whole, stored) for part, whole in zip(parts, destinations, strict=True)]

    def replace_with(self, results: Sequence[ir.Value]) -> None:
        """The rest of the old group is left dead."""
        replace(self.last, results)


def _epilogue_of(sums: ir.Value) -> linalg.GenericOp | None:
    readers = users(sums)
    if len(readers) == 1 and isinstance(readers[0], tensor.ExtractSliceOp):
        sums = readers[0].result
        readers = users(sums)
    is_epilogue = len(readers) == 1 and is_marked(readers[0], EPILOGUE) and readers[0].inputs[0] == sums
    return readers[0] if is_epilogue else None
