"""An encoding in the IR: the ops that pack weights, and those that read one back.

A layout is an indexing map, such as `(n floordiv 64, k floordiv 2, n mod 64, k mod 2)`, so upstream's passes follow it.
"""

from collections.abc import Sequence
from functools import reduce

from ..machine.encodings import WORD_BITS, Encoding, Layout, Piece
from ..machine.formats import Format
from .attributes import to_attribute
from .index import Index, dim, dims, values
from .mlir import arith, find_all, ir, tensor
from .reshapes import collapse, expand
from .scalars import constant, convert, element_of, integer_type, like, type_of, widen
from .structured import Blocked, axes_of, copy, counters, empty, generic, projection, zeros

WORDS = "gemmc.words"  # on the op that gives the words into which codes were gathered: their encoding


def packed_map(layout: Layout, rank: int, batch: Sequence[int] = (), word: int = 0) -> ir.AffineMap:
    """Maps loops whose last two are N and K to packed weights, or to one of a group's words.

    `batch` has the loops of the leading axes.
    """
    *leading, n, k = map(ir.AffineDimExpr.get, (*batch, rank - 2, rank - 1))
    outer = [ir.AffineExpr.get_floor_div(n, layout.columns), ir.AffineExpr.get_floor_div(k, layout.group)]
    inner = [n % layout.columns + word * layout.columns, k % (1 if layout.fields else layout.group)]
    return ir.AffineMap.get(rank, 0, [*leading, *outer, *inner])


def packed_maps(encoding: Encoding, rank: int, batch: Sequence[int] = ()) -> list[ir.AffineMap]:
    """Returns the map to each element that may hold a part of a weight's code."""
    assert encoding.layout is not None
    words = encoding.words if encoding.layout.fields else 1
    return [packed_map(encoding.layout, rank, batch, word) for word in range(words)]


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
    return copy(source, buffer, maps)


def flipped(codes: ir.Value, format: Format) -> ir.Value:
    """Inverts the top bit of each code of a matrix, and the bits above it."""
    bits, maps = constant(element_of(codes), -(1 << format.bits - 1)), [projection(2, [0, 1])] * 2
    return generic([codes], [empty(dims(codes), bits.type)], maps, lambda code, _: [arith.xori(code, bits)]).result


def into_words(codes: ir.Value, encoding: Encoding) -> ir.Value:
    """Gathers each group of an `[N, K]` matrix of codes into its words, which lie side by side."""
    (n, k), i32, count = dims(codes), integer_type(WORD_BITS), encoding.words
    groups, maps = k.ceildiv(encoding.least_group), [[0, 1], [0, Blocked(1, encoding.least_group)]]

    def one_of_each_group(word: int) -> ir.Value:
        def body(code: ir.Value, total: ir.Value) -> list[ir.Value]:
            bits = arith.extui(i32, arith.bitcast(integer_type(code.type.width), code))
            shift, at, mask = _piece_in(word, counters(2)[1], encoding)
            return [arith.addi(total, arith.shli(arith.andi(arith.shrui(bits, at), mask), shift))]

        start = zeros(empty([n, groups], i32))
        return generic([codes], [start], [projection(2, axes) for axes in maps], body, [1]).result  # type: ignore[arg-type]

    def in_turn(_: ir.Value) -> list[ir.Value]:
        row, column = counters(2)
        candidates = [tensor.extract(each, values([row, column // count])) for each in apart]
        return [_picked(candidates + candidates[:1] * (8 - count), arith.index_cast(i32, (column % count).value))]

    [words, *others] = apart = list(map(one_of_each_group, range(count)))
    if others:
        words = generic([], [empty([n, groups * count], i32)], [ir.AffineMap.get_identity(2)], in_turn).result
    words.owner.attributes[WORDS] = to_attribute(encoding.to_fields())
    return words


def packed_words(codes: ir.Value, encoding: Encoding) -> ir.Value:
    """Packs codes of `[..., N, K]` in a layout that has fields."""
    assert encoding.layout is not None
    rank, columns = codes.type.rank, encoding.layout.columns
    groups = [range(rank - 1), range(rank - 1, rank)]
    words = into_words(collapse(codes, groups), encoding)
    panels = into_panels(expand(words, groups, [*dims(codes)[:-1], dims(words)[1]]), range(rank), Layout(columns, 1))
    if encoding.words == 1:
        return panels
    *outer, count, _, _ = dims(panels)
    groups = [*(range(axis, axis + 1) for axis in range(rank - 1)), range(rank - 1, rank + 2)]
    return expand(
        collapse(panels, groups), groups, [*outer, count // encoding.words, Index(encoding.words * columns), Index(1)]
    )


def codes_behind(words: ir.OpView) -> ir.Value:
    """Returns the codes that `into_words` was given."""
    return (words if len(words.inputs) else find_all(words, tensor.ExtractOp)[0].tensor.owner).inputs[0]


def _piece_in(word: int, k: Index, encoding: Encoding) -> list[ir.Value]:
    """Emits the `shift`, the `at` and a mask of the `width` of the piece that a word has of code `k`."""
    assert encoding.layout is not None
    i32, (_, group, fields) = integer_type(WORD_BITS), encoding.layout
    if encoding.words == 1:
        shift = k % group // fields * encoding.bits + k % fields * (WORD_BITS // fields)
        return [arith.index_cast(i32, shift.value), constant(i32, 0), constant(i32, (1 << encoding.bits) - 1)]
    pieces = (
        next((each for each in encoding.pieces(at) if each.word == word), Piece(word, 0, 0)) for at in range(group)
    )
    as_bytes = [each.shift | each.at << 8 | (1 << each.width) - 1 << 16 for each in pieces]
    three = choose(as_bytes, arith.index_cast(i32, k.value), i32)
    return [arith.andi(arith.shrui(three, constant(i32, at)), constant(i32, 0xFF)) for at in (0, 8, 16)]


def code_in(words: Sequence[ir.Value], k: Index, encoding: Encoding) -> ir.Value:
    """Emits the bits of code `k`, from the words of its group."""

    def part(word: int) -> ir.Value:
        shift, at, mask = _piece_in(word, k, encoding)
        return arith.shli(arith.andi(arith.shrui(words[word], shift), mask), at)

    return reduce(arith.ori, map(part, range(encoding.words)))


def value_of(stored: Sequence[ir.Value], k: Index, encoding: Encoding, element: ir.Type) -> ir.Value:
    """Emits the number that weight `k` stands for, from the elements that hold its code."""
    if not (encoding.layout and encoding.layout.fields):
        return number_of(stored[0], encoding, element)
    code = code_in(stored, k, encoding)
    if not encoding.codes.is_integer:
        code = arith.bitcast(type_of(encoding.codes), arith.trunci(integer_type(encoding.bits), code))
    return number_of(code, encoding, element)


def number_of(code: ir.Value, encoding: Encoding, element: ir.Type) -> ir.Value:
    """Emits the number that the low bits of a scalar or a vector stand for."""
    if not encoding.table:
        return widen(code, encoding.codes, element)
    if isinstance(element, ir.IntegerType):
        half = 1 << element.width - 1  # MLIR takes an unsigned byte as the signed one with its bits
        return choose([(int(each) + half) % (2 * half) - half for each in encoding.table], code, element)
    return convert(choose(encoding.table, code, type_of("f32")), element)


def choose(table: Sequence[float], codes: ir.Value, element: ir.Type) -> ir.Value:
    """Looks the low bits of a scalar or a vector up without reading memory."""
    return _picked([constant(like(codes, element), each) for each in table], codes)


def _picked(candidates: list[ir.Value], number: ir.Value) -> ir.Value:
    """Picks one of a power of two of candidates. Each bit of its number halves them."""
    bit = 1
    while len(candidates) > 1:
        masked = arith.andi(number, constant(number.type, bit))
        is_clear = arith.cmpi(arith.CmpIPredicate.eq, masked, constant(number.type, 0))
        pairs = zip(candidates[::2], candidates[1::2], strict=True)
        candidates, bit = [arith.select(is_clear, *pair) for pair in pairs], 2 * bit
    return candidates[0]
