"""A fused GEMM as the passes see it: a contraction and the ops that travel with it.

    %a    = linalg.generic {gemmc.decode} ins(%x)         optional: widens the activations, or gathers them
    %b    = linalg.generic {gemmc.decode} ins(%w)         optional: packs weights given at run time
    %zero = linalg.fill                                   absent when it adds to earlier sums
    %sums = linalg.generic {gemmc.id = 0} ins(%a, %b) outs(%zero)         loops (m, n, k)
    %y    = linalg.generic {gemmc.epilogue} ins(%sums, ...) outs(%out)    optional

If scales change along K, the contraction sums each block of K apart, and a rescale adds the blocks:

    %part = linalg.generic {gemmc.id = 0} ins(%a, %b)                     into (k floordiv 32, m, n)
    %sums = linalg.generic {gemmc.rescale} ins(%part, %scales...) outs(%zero)       loops (m, n, block)

Each tiling pass puts loops round such a group and emits the same group inside, on slices. The
contraction covers N padded to whole panels; the epilogue covers only the real columns.

Until `tile-threads`, a contraction may have the loops of a batch outside its three: see `batches.py`.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from math import inf, lcm
from typing import Self

from ..core.sizes import product
from ..ir.index import Index, Span, dim
from ..ir.layout import WORD_BITS, PackedLayout, nibble_shift
from ..ir.mlir import (
    DYNAMIC,
    arith,
    body_of,
    find_all,
    ir,
    is_marked,
    linalg,
    math,
    read_attribute,
    refuse,
    tensor,
    to_attribute,
    users,
)
from ..ir.scalars import add, element_of, multiply, type_of, unwiden, widen
from ..ir.shapes import Shapes
from ..ir.structured import (
    DECODE,
    Blocked,
    axes_of,
    blocks_in,
    empty,
    extract,
    footprint,
    generic,
    indexing_maps,
    inner_axes,
    is_structured,
    is_zero_fill,
    projection,
    scratch,
    tile,
    zeros,
)
from ..ir.windows import Windows
from ..machine.formats import Format
from ..machine.instruction import Instruction, Tile
from ..machine.instructions import INSTRUCTIONS

ID = "gemmc.id"
EPILOGUE = "gemmc.epilogue"
RESCALE = "gemmc.rescale"
# On a rescale that only dequantizes the weights. An input with rows is then the activations' sum for each block.
OF_WEIGHTS = "gemmc.of_weights"
PANELS = "gemmc.panels"  # on the loop over the panels of one cache block
ROW_TILES = "gemmc.row_tiles"  # on the loop that reuses one panel of weights
K_STEPS = "gemmc.k_steps"  # on a micro-kernel's main loop
RUNS_AHEAD = "gemmc.runs_ahead"  # on that loop: how many bytes ahead of its loads to prefetch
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
    term = next((op for op in products if not isinstance(op.result.type, ir.IndexType)), None)
    factors = [unwiden(factor) for factor in list(term.operands)[:2]] if term else []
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

    return generic(operands[:2], operands[2:], maps, body, set(range(depth + 1)) - set(axes_of(maps[2])))


def contract_in_groups(
    shapes: Shapes, rows: ir.Value, weights: ir.Value, formats: Sequence[Format], accumulator: str
) -> ir.Value:
    """`[M, K]` by `[N, K]`, or `[groups, M, K]` by the same, with a part of N for each group."""
    *groups, m, k = shapes.of(rows)
    *batch, m_loop, n_loop, k_loop = range(len(groups) + 3)
    n = shapes.of(weights)[0] // product(groups)  # type: ignore[operator]
    start = zeros(shapes.empty((m, *groups, n), type_of(accumulator)))
    axes = [*batch, m_loop, k_loop], [*batch, n_loop, k_loop], [m_loop, *batch, n_loop]
    maps = [projection(k_loop + 1, each) for each in axes]
    op = contract([rows, shapes.reshape(weights, (*groups, n, k)), start], maps, formats)
    return shapes.record(op.result, (m, *groups, n))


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
        self.block = block_of(contraction)
        self.is_batched = lhs_map.n_dims > 3
        self.lhs_axes, self.rhs_axes = inner_axes(lhs_map, 3), inner_axes(rhs_map, 3)
        self.sums_axes: list[int | None] = [M, N] if self.block else inner_axes(sums_map, 3)
        has_sums = (
            sums_map == projection(3, [Blocked(K, self.block), M, N])
            if self.block
            else _is_matrix(self.sums_axes, M, N) and self.sums_axes[-1] == N
        )
        if not (has_sums and _is_matrix(self.lhs_axes, M, K) and (self.layout or _is_matrix(self.rhs_axes, N, K))):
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
        self.windows = Windows.of(lhs.owner)
        self.rhs_decode = rhs.owner if is_marked(rhs.owner, DECODE) else None
        self.epilogue, self.unpadded = _epilogue_of(self.summing.result) if self.starts_at_zero else (None, None)
        self.last = self.epilogue or self.summing
        self.corner = Index(0), Index(0)  # where its sums lie among the epilogue's

    @classmethod
    def all_in(cls, root: ir.OpView | ir.Module) -> list[Self]:
        return [cls(op) for op in contractions(root)]

    def require_plan(self) -> Plan:
        if self.plan is None:
            raise refuse(self.contraction, "has no instruction yet; run select-instruction first")
        return self.plan

    def require_rows(self) -> None:
        """For the passes that cut the activations into blocks of rows."""
        if self.is_batched:
            raise refuse(self.contraction, "has a batch loop; run tile-threads first")
        if self.lhs_axes != [M, K]:
            raise refuse(self.contraction, "has transposed activations; run decode-activations first")

    @property
    def granules(self) -> tuple[int, int, int]:
        """What blocks of M, N and K should be multiples of."""
        rows, columns = self.plan.tile if self.plan else (1, 1)
        columns, depth = (self.layout.columns, self.layout.group) if self.layout else (columns, 1)
        uncut = []  # stretches of K that share a scale
        if self.rhs_decode:  # a word of codes that decodes to several steps must not be cut
            of_codes, *of_scales = indexing_maps(self.rhs_decode)[:-1]
            depth *= lcm(*(size for _, size in blocks_in(of_codes)))
            uncut += [size for _, size in blocks_in(*of_scales)]
        if self.plan and self.layout and not self.block:
            depth = lcm(depth, self.plan.instruction.depth * self.plan.instruction.group)
        if self.rescale and self.block:
            depth = lcm(depth, self.block)
            uncut += [self.block * size for loop, size in blocks_in(*indexing_maps(self.rescale)) if loop == K]
        if uncut:  # but one that serves all of K may be
            k = self.extents()[K].upper_bound or inf
            depth = lcm(depth, *(size for size in uncut if size < k))
        return rows, columns, depth

    def extents(self) -> tuple[Index, Index, Index]:
        m, n, k = (dim(tensor, axis) for tensor, axis in self._sources_of_extents())
        return m, n, k

    @property
    def shape(self) -> tuple[int | None, ...]:
        """M, N and K, or None for one that is dynamic."""
        sizes = (tensor.type.shape[axis] for tensor, axis in self._sources_of_extents())
        return tuple(None if size == DYNAMIC else size for size in sizes)

    def spell(self, shape: Sequence[int | None]) -> str:
        sizes = (f"{name} = {size or 'dynamic'}" for name, size in zip("MNK", shape, strict=True))
        return "a batch of " * self.is_batched + ", ".join(sizes)

    @property
    def is_one_fixed_matrix(self) -> bool:
        """Whether its weights are, as a linear layer's are."""
        return not self.is_batched and None not in self.shape[N:]

    def _sources_of_extents(self) -> list[tuple[ir.Value, int]]:
        lhs = self.contraction.operands[0]
        return [*((self.init, self.sums_axes.index(loop)) for loop in (M, N)), (lhs, self.lhs_axes.index(K))]

    @property
    def destinations(self) -> list[ir.Value]:
        """The tensors that the group writes into."""
        if self.epilogue:
            return list(self.epilogue.outputs)
        return [self.init.owner.outputs[0] if self.starts_at_zero else self.init]

    def stored(self, rows: Span, columns: Span) -> list[Span]:
        """The part of the destinations that a block of sums ends up in: its padding left out."""
        if self.unpadded is not None:
            columns = columns.within(dim(self.unpadded, self.unpadded.type.rank - 1))
        return [Span(start + span.offset, span.size) for start, span in zip(self.corner, (rows, columns), strict=True)]

    def lhs(self, rows: Span, depth: Span) -> ir.Value:
        """A block of the activations, decoded here if they need it."""
        self.require_rows()
        if self.lhs_decode is None:
            return extract(self.contraction.operands[0], [rows, depth])
        element, (height, width) = element_of(self.lhs_decode.result), (rows.size, depth.size.at_its_bound())
        allocated = [height, width + _ROW_PADDING]
        if self.plan and self.plan.instruction.on_tiles:
            # A tile is always read whole. Its rows each start a cache line, an odd number of lines apart.
            line = _LINE_BITS // element.width
            allocated = [height.round_up(self.plan.instruction.rows), width.round_up(2 * line) + line]
        block = scratch([height, depth.size], element, allocated)
        if self.windows:
            return self.windows.moved(rows.offset, depth.offset).gather(block)
        return tile(self.lhs_decode, [rows, depth], {1: block}).result

    def rhs(self, columns: Span, depth: Span) -> ir.Value:
        """A block of the weights, packed or decoded here if they need it."""
        spans = footprint(indexing_maps(self.contraction)[1], [columns, columns, depth])
        if self.rhs_decode is None:
            return extract(self.contraction.operands[1], spans)
        source, *scales, destination = self.rhs_decode.operands
        buffer = scratch([span.size for span in spans], element_of(destination))
        if source.type.rank == len(spans):
            return tile(self.rhs_decode, spans, {1 + len(scales): buffer}).result
        if is_zero_fill(destination.owner):
            buffer = zeros(buffer)
            columns = columns.within(dim(source, axes_of(indexing_maps(self.rhs_decode)[0]).index(0)))
        return tile(self.rhs_decode, [columns, depth], {1: buffer}).result

    def start(self, rows: Span, columns: Span, destinations: Sequence[ir.Value | None]) -> ir.Value:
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

    def rebuild(
        self, operands: Sequence[ir.Value], maps: Sequence[ir.AffineMap], formats: Sequence[Format]
    ) -> ir.OpView:
        """A contraction with this one's attributes, on operands that are stored another way."""
        rebuilt = contract(operands, maps, formats, self.plan)
        for name in filter(lambda name: name.startswith("gemmc."), self.contraction.attributes):
            rebuilt.attributes[name] = self.contraction.attributes[name]
        return rebuilt

    def finish(
        self,
        sums: ir.Value,
        stored: Sequence[Span],
        destinations: Sequence[ir.Value | None],
        at_hand: Mapping[ir.Value, ir.Value],
    ) -> list[ir.Value]:
        """The `stored` part of each result, from complete sums. One with no destination gets a temporary.

        `at_hand` has that same part of any operands of the epilogue that were computed just now.
        """
        if self.epilogue is None:
            return [sums]
        sizes = [span.size for span in stored]
        given = {0: extract(sums, list(map(Span.whole, sizes)))}
        given |= {position: at_hand[each] for position, each in enumerate(self.epilogue.inputs) if each in at_hand}
        outputs = (
            scratch(sizes, element_of(result)) if whole is None else extract(whole, stored)
            for result, whole in zip(self.epilogue.results, destinations, strict=True)
        )
        given.update(enumerate(outputs, len(self.epilogue.inputs)))
        return list(tile(self.epilogue, stored, given).results)


def _is_matrix(axes: list[int | None], *loops: int) -> bool:
    """Whether an operand has those two axes, one of them last, and no others but a batch's."""
    own = [axis for axis in axes if axis is None or axis >= 0]
    return len(own) == 2 and set(own) == set(loops) and axes[-1] in loops


def _epilogue_of(sums: ir.Value) -> tuple[linalg.GenericOp | None, ir.Value | None]:
    """With it, the slice that takes the padding off the sums on their way there, if there is one."""
    unpadded = None
    for kind in tensor.ExtractSliceOp, tensor.CollapseShapeOp:
        if len(readers := users(sums)) == 1 and isinstance(readers[0], kind):
            sums = readers[0].result
            unpadded = sums if kind is tensor.ExtractSliceOp else unpadded
    readers = users(sums)
    is_epilogue = len(readers) == 1 and is_marked(readers[0], EPILOGUE) and readers[0].inputs[0] == sums
    return (readers[0], unpadded) if is_epilogue else (None, None)
