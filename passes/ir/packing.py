"""An encoding in the IR: the ops that pack weights, and those that read one back.

A layout is an indexing map, such as `(n floordiv 64, k floordiv 2, n mod 64, k mod 2)`, so upstream's passes follow it.
"""

from collections.abc import Sequence

from ..machine.encodings import WORD_BITS, Encoding, Layout
from .attributes import to_attribute
from .index import Index, dim, dims
from .mlir import arith, ir
from .scalars import constant, convert, element_of, integer_type, like, type_of, widen
from .structured import Blocked, axes_of, counters, empty, generic, projection, written_by, zeros

SHIFTS = "gemmc.shifts"  # on the op that gathers codes into words: where it puts each


def packed_map(layout: Layout, rank: int, batch: Sequence[int] = ()) -> ir.AffineMap:
    """Maps loops whose last two are N and K to packed weights. `batch` has the loops of the leading axes."""
    *leading, n, k = map(ir.AffineDimExpr.get, (*batch, rank - 2, rank - 1))
    outer = [ir.AffineExpr.get_floor_div(n, layout.columns), ir.AffineExpr.get_floor_div(k, layout.group)]
    return ir.AffineMap.get(rank, 0, [*leading, *outer, n % layout.columns, k % (1 if layout.fields else layout.group)])


def layout_of(packed: ir.Value, map: ir.AffineMap) -> Layout | None:
    """Returns the layout through which `map` indexes `packed`, if it is one that `into_panels` writes."""
    if len(map.results) < 4 or map.n_dims < 2 or min(packed.type.shape[-2:]) < 1:
        return None
    layout, batch = Layout(*packed.type.shape[-2:]), [axis for axis in axes_of(map)[:-4] if axis is not None]
    return layout if packed_map(layout, map.n_dims, batch) == map else None


def packed_shape(layout: Layout, n: Index, k: Index) -> list[Index]:
    return [n.ceildiv(layout.columns), k.ceildiv(layout.group), Index(layout.columns), Index(layout.group)]


def into_panels(source: ir.Value, axes: Sequence[int], layout: Layout, buffer: ir.Value | None = None) -> ir.Value:
    """Copies matrices to a new tensor, or to `buffer` in its type. `axes` has each axis's loop, of (b..., n, k)."""
    rank = len(axes)
    *batch, n, k = (dim(source, axes.index(loop)) for loop in range(rank))
    buffer = empty([*batch, *packed_shape(layout, n, k)], element_of(source)) if buffer is None else buffer
    if not (n.is_multiple_of(layout.columns) and k.is_multiple_of(layout.group)):
        buffer = zeros(buffer)
    maps = [projection(rank, axes), packed_map(layout, rank, range(rank - 2))]
    return written_by(generic([source], [buffer], maps, lambda item, packed: [convert(item, packed.type)]))


def into_words(codes: ir.Value, layout: Layout) -> ir.Value:
    """Gathers the groups of an `[N, K]` matrix of codes into one word each."""

    def body(code: ir.Value, word: ir.Value) -> list[ir.Value]:
        bits = arith.extui(word.type, arith.bitcast(integer_type(code.type.width), code))
        bits = arith.andi(bits, constant(word.type, (1 << WORD_BITS // layout.group) - 1))
        return [arith.addi(word, arith.shli(bits, shift_of(layout, counters(2)[1])))]

    n, k = dims(codes)
    start = zeros(empty([n, k.ceildiv(layout.group)], integer_type(WORD_BITS)))
    op = generic([codes], [start], [projection(2, [0, 1]), projection(2, [0, Blocked(1, layout.group)])], body, [1])
    op.attributes[SHIFTS] = to_attribute(list(map(layout.shift, range(layout.group))))
    return op.result


def shift_of(layout: Layout, k: Index) -> ir.Value:
    return arith.index_cast(integer_type(WORD_BITS), layout.shift(k).value)


def value_of(stored: ir.Value, k: Index, encoding: Encoding, element: ir.Type) -> ir.Value:
    """Emits the number that weight `k` stands for, from the element that holds its code."""
    if encoding.layout and encoding.layout.fields:
        stored = arith.shrui(stored, shift_of(encoding.layout, k))
        if not encoding.codes.is_integer:
            stored = arith.bitcast(type_of(encoding.codes), arith.trunci(integer_type(encoding.bits), stored))
    if encoding.table:
        return convert(choose(encoding.table, stored), element)
    return widen(stored, encoding.codes, element)


def choose(table: Sequence[float], codes: ir.Value) -> ir.Value:
    """Looks the low bits of a scalar or a vector up without reading memory: each bit halves the candidates."""
    candidates, bit = [constant(like(codes, type_of("f32")), each) for each in table], 1
    while len(candidates) > 1:
        masked = arith.andi(codes, constant(codes.type, bit))
        is_clear = arith.cmpi(arith.CmpIPredicate.eq, masked, constant(codes.type, 0))
        pairs = zip(candidates[::2], candidates[1::2], strict=True)
        candidates, bit = [arith.select(is_clear, *pair) for pair in pairs], 2 * bit
    return candidates[0]
