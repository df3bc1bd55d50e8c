"""A fused GEMM as the passes see it: a contraction and the ops that travel with it.

    %a    = linalg.generic {gemmc.decode} ins(%x)         optional: widens the activations
    %b    = linalg.generic {gemmc.decode} ins(%w)         optional: packs weights given at run time
    %zero = linalg.fill                                   absent when it adds to earlier sums
    %sums = linalg.generic {gemmc.id = 0} ins(%a, %b) outs(%zero)         loops (m, n, k)
    %y    = linalg.generic {gemmc.epilogue} ins(%sums, ...) outs(%out)    optional

If scales change along K, the contraction sums each block of K apart, and a rescale adds the blocks:

    %part = linalg.generic {gemmc.id = 0} ins(%a, %b)                     into (k floordiv 32, m, n)
    %sums = linalg.generic {gemmc.rescale} ins(%part, %scales...) outs(%zero)       loops (m, n, block)

Each tiling pass puts loops round such a group and emits the same group inside, on slices. The
contraction covers N padded to whole panels; the epilogue covers only the real columns.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from math import inf, lcm
from typing import Self

from .formats import Format
from .index import Index, Span, dim
from .instruction import Instruction, Tile
from .instructions import INSTRUCTIONS
from .layout import WORD_BITS, PackedLayout, nibble_shift
from .mlir import (
    arith,
    body_of,
    find_all,
    ir,
    is_marked,
    linalg,
    math,
    read_attribute,
    refuse,
    replace,
    scf,
    tensor,
    to_attribute,
    users,
)
from .scalars import add, element_of, multiply, unwiden, widen
from .structured import (
    Blocked,
    axes_of,
    blocks_in,
    empty,
    extract,
    footprint,
    generic,
    indexing_maps,
    insert,
    is_structured,
    is_zero_fill,
    projection,
    scratch,
    tile,
    zeros,
)

ID = "gemmc.id"
EPILOGUE = "gemmc.epilogue"
RESCALE = "gemmc.rescale"
DECODE = "gemmc.decode"
PANELS = "gemmc.panels"  # on the loop over the panels of one cache block
ROW_TILES = "gemmc.row_tiles"  # on the loop that reuses one panel of weights
K_STEPS = "gemmc.k_steps"  # on a micro-kernel's main loop
DECODES = "gemmc.decodes"  # on that loop, if decoding takes more instructions than loading does
ON_TILES = "gemmc.on_tiles"  # on the region that holds a matrix unit's micro-kernel
_PLAN = "gemmc.plan"

M, N, K = range(3)
_ROW_PADDING = 16  # elements; keeps the rows of a decoded block out of each other's cache sets
_LINE_BITS = 512


def is_contraction(op: ir.OpView) -> bool:
    """Upstream knows one by its maps and body, but not once its weights are packed or its sums are in blocks."""
    if not is_structured(op) or is_marked(op, DECODE) or is_marked(op, RESCALE):
        return False
    if is_marked(op, ID) or is_marked(op, _PLAN):
        return True
    # To upstream, the dot product of each row with another matrix's is a contraction too. Here it is a reduction.
    is_by_rows = all(map.n_dims == 2 and 0 in axes_of(map) for map in indexing_maps(op))
    return linalg.isa_contraction_op(op.operation) and not is_by_rows


def contractions(root: ir.OpView | ir.Module) -> list[ir.OpView]:
    return [op for op in find_all(root) if is_contraction(op)]


def formats_of(contraction: ir.OpView) -> tuple[Format, Format]:
    """Of the activations and the weights, as the body reads them."""
    products = (
        op for op in body_of(contraction).operations if isinstance(op, arith.MulFOp | arith.MulIOp | math.FmaOp)
    )
    product = next((op for op in products if not isinstance(op.result.type, ir.IndexType)), None)
    factors = [unwiden(factor) for factor in list(product.operands)[:2]] if product else []
    match sorted(factors, key=lambda factor: factor[0] != body_of(contraction).arguments[0]):
        case (_, Format() as lhs), (_, Format() as rhs):
            return lhs, rhs
    types = " x ".join(str(element_of(operand)) for operand in contraction.operands[:2])
    raise refuse(contraction, f"multiplies {types}, for which there is no instruction")


def contract(
    operands: Sequence[ir.Value], maps: Sequence[ir.AffineMap], formats: Sequence[Format], plan: "Plan | None" = None
) -> linalg.GenericOp:
    """`sums += lhs * rhs`, with K as the last loop. `plan` says where codes that share a word lie in it."""
    depth = maps[0].n_dims - 1

    def body(a: ir.Value, b: ir.Value, total: ir.Value) -> list[ir.Value]:
        if plan and b.type.width == WORD_BITS and formats[1].bits == 4:
            b = arith.shrui(b, nibble_shift(Index(linalg.IndexOp(depth).result), plan.instruction))
        return [add(total, multiply(widen(a, formats[0], total.type), widen(b, formats[1], total.type)))]

    return generic(operands[:2], operands[2:], maps, body, reduced=depth)


def rescale_of(partial_sums: ir.Value) -> linalg.GenericOp | None:
    return next((op for op in users(partial_sums) if is_marked(op, RESCALE) and op.inputs[0] == partial_sums), None)


def block_of(contraction: ir.OpView) -> int | None:
    """How much of K goes into each of its sums, if not all."""
    return next((block.size for block in blocks_in(indexing_maps(contraction)[2])), None)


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
                name in INSTRUCTIONS and 0 < rows <= 64 and columns > 0 and columns % INSTRUCTIONS[name].lanes == 0
            ):
                return cls(INSTRUCTIONS[name], (rows, columns))
        raise refuse(contraction, f"has a {_PLAN} that names no instruction and register tile")


class Gemm:
    def __init__(self, contraction: ir.OpView) -> None:
        if len(contraction.operands) != 3:
            raise refuse(contraction, "is not a product of two operands")
        lhs, rhs, _ = contraction.operands
        lhs_map, rhs_map, sums_map = indexing_maps(contraction)
        self.layout = PackedLayout.of(rhs, rhs_map)
        is_plain = axes_of(rhs_map) in ([N, K], [K, N])
        self.block = block_of(contraction)
        has_sums = sums_map == projection(3, [Blocked(K, self.block), M, N] if self.block else [M, N])
        if axes_of(lhs_map) != [M, K] or not has_sums or not (is_plain or self.layout):
            raise refuse(contraction, "is not a plain M x N x K product; run normalize-contractions first")
        if not contraction.results:
            raise refuse(contraction, "is on memrefs; this pass runs before bufferize")
        self.contraction = contraction
        self.id: int | None = read_attribute(contraction, ID)
        self.plan = Plan.of(contraction)
        self.rescale = rescale_of(contraction.result) if self.block else None
        if self.block and not self.rescale:
            raise refuse(contraction, f"sums blocks of K apart, but no {RESCALE} adds them")
        self.summing = self.rescale or contraction  # the op that gives the M x N sums
        self.init = self.summing.outputs[0]
        self.starts_at_zero = is_zero_fill(self.init.owner)
        self.lhs_decode = lhs.owner if is_marked(lhs.owner, DECODE) else None
        self.rhs_decode = rhs.owner if is_marked(rhs.owner, DECODE) else None
        self.epilogue = _epilogue_of(self.summing.result) if self.starts_at_zero else None
        self.last = self.epilogue or self.summing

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
        columns, depth = (self.layout.columns, self.layout.group) if self.layout else (columns, 1)
        if self.rhs_decode:  # a word of codes that decodes to several steps must not be cut
            depth *= lcm(*(size for _, size in blocks_in(indexing_maps(self.rhs_decode)[0])))
        if self.plan and self.layout and not self.block:
            depth = lcm(depth, self.plan.instruction.depth * self.plan.instruction.group)
        if self.rescale and self.block:
            # A scale that serves several blocks must not be cut, unless it serves them all.
            k = dim(self.contraction.operands[0], 1).upper_bound or inf
            sizes = (self.block * size for loop, size in blocks_in(*indexing_maps(self.rescale)) if loop == K)
            depth = lcm(depth, self.block, *(size for size in sizes if size < k))
        return rows, columns, depth

    def extents(self) -> tuple[Index, Index, Index]:
        return dim(self.init, 0), dim(self.init, 1), dim(self.contraction.operands[0], 1)

    @property
    def destinations(self) -> list[ir.Value]:
        """The tensors that the group writes into."""
        if self.epilogue:
            return list(self.epilogue.outputs)
        return [self.init.owner.outputs[0] if self.starts_at_zero else self.init]

    def stored(self, rows: Span, columns: Span) -> list[Span]:
        """The part of the destinations that a block of sums ends up in: its padding left out."""
        if self.epilogue is None or self.epilogue.inputs[0] == self.summing.result:
            return [rows, columns]
        return [rows, columns.within(dim(self.epilogue.inputs[0], 1))]

    def lhs(self, rows: Span, depth: Span) -> ir.Value:
        """A block of the activations, decoded here if they need it."""
        if self.lhs_decode is None:
            return extract(self.contraction.operands[0], [rows, depth])
        element, (height, width) = element_of(self.lhs_decode.result), (rows.size, depth.size.at_its_bound())
        allocated = [height, width + _ROW_PADDING]
        if self.plan and self.plan.instruction.on_tiles:
            # A tile is always read whole. Its rows each start a cache line, an odd number of lines apart.
            line = _LINE_BITS // element.width
            allocated = [height.round_up(self.plan.instruction.rows), width.round_up(2 * line) + line]
        return tile(self.lhs_decode, [rows, depth], {1: scratch([height, depth.size], element, allocated)}).result

    def rhs(self, columns: Span, depth: Span) -> ir.Value:
        """A block of the weights, packed or decoded here if they need it."""
        spans = footprint(indexing_maps(self.contraction)[1], [columns, columns, depth])
        if self.rhs_decode is None:
            return extract(self.contraction.operands[1], spans)
        source, destination = self.rhs_decode.operands
        buffer = scratch([span.size for span in spans], element_of(destination))
        if source.type.rank == len(spans):
            return tile(self.rhs_decode, spans, {1: buffer}).result
        if is_zero_fill(destination.owner):
            buffer = zeros(buffer)
            columns = columns.within(dim(source, axes_of(indexing_maps(self.rhs_decode)[0]).index(0)))
        return tile(self.rhs_decode, [columns, depth], {1: buffer}).result

    def start(self, rows: Span, columns: Span, destinations: Sequence[ir.Value]) -> ir.Value:
        """The sums of a block before any of K."""
        if self.epilogue:
            return zeros(scratch([rows.size, columns.size], element_of(self.init)))
        sums = extract(destinations[0], [rows, columns])
        return zeros(sums) if self.starts_at_zero else sums

    def accumulate(self, spans: Sequence[Span], lhs: ir.Value, rhs: ir.Value, sums: ir.Value) -> ir.Value:
        """Adds to `sums` the product of the blocks that `spans` of M, N and K cover."""
        if not self.rescale or not self.block:
            return tile(self.contraction, spans, {0: lhs, 1: rhs, 2: sums}).result
        blocks, rows, columns = footprint(indexing_maps(self.contraction)[2], spans)
        start = zeros(empty([blocks.size, rows.size, columns.size], element_of(self.contraction.result)))
        partial = tile(self.contraction, spans, {0: lhs, 1: rhs, 2: start}).result
        return tile(self.rescale, [rows, columns, blocks], {0: partial, len(self.rescale.inputs): sums}).result

    def decode_and_accumulate(self, rows: Span, columns: Span, depth: Span, sums: ir.Value) -> ir.Value:
        return self.accumulate([rows, columns, depth], self.lhs(rows, depth), self.rhs(columns, depth), sums)

    def rebuild(
        self, operands: Sequence[ir.Value], maps: Sequence[ir.AffineMap], formats: Sequence[Format]
    ) -> ir.OpView:
        """A contraction with this one's attributes, on operands that are stored another way."""
        rebuilt = contract(operands, maps, formats, self.plan)
        for name in filter(lambda name: name.startswith("gemmc."), self.contraction.attributes):
            rebuilt.attributes[name] = self.contraction.attributes[name]
        return rebuilt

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

    def branch(self, condition: ir.Value) -> list[Self]:
        """Replaces the GEMM by two copies: one for when `condition` holds, and one for when it does not."""
        branch = scf.IfOp(condition, [value.type for value in self.destinations], has_else=True)
        for block in branch.then_block, branch.else_block:
            with ir.InsertionPoint(block):
                rows, columns, depth = map(Span.whole, self.extents())
                sums = self.decode_and_accumulate(rows, columns, depth, self.start(rows, columns, self.destinations))
                scf.YieldOp(self.store(sums, rows, columns, self.destinations))
        self.replace_with(branch.results)
        return self.all_in(branch)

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
