"""Writes gemmc's ops as the linalg that they mean, so that upstream's passes can lower the IR from any stage.

    gemmc.gemm(%x, %words, %scales, %bias) outs(%y)

    %blocks = linalg.generic ins(%x, %words)            a sum for each block of K, of the codes as they are packed
    %sums   = linalg.generic ins(%blocks, %scales)      the rescale
    %y      = linalg.generic ins(%sums, %bias)          the epilogue

It follows no plan, so it is the definition that the passes which tile and lower are tested against.
"""

from collections.abc import Sequence
from dataclasses import replace

from ..ir import mlir
from ..ir.base import Pass, erase_dead_ops
from ..ir.buffers import allocate
from ..ir.index import Index, Span, dim, dims, loop, values
from ..ir.lookups import is_below, less
from ..ir.mlir import arith, before, find_all, instead_of, ir, math, memref, tensor
from ..ir.packing import packed_maps, value_of
from ..ir.reshapes import collapse
from ..ir.scalars import add, constant, convert, element_of, multiply, type_of, widen
from ..ir.structured import (
    Blocked,
    Body,
    composed,
    copy,
    counters,
    empty,
    extract,
    generic,
    inner_axes,
    projection,
    written_by,
    zeros,
)
from ..machine.formats import F32_MAX, FORMATS
from .attention import Attention, Band, Placed
from .base import K, M, N, Operand
from .gemm import Gemm, Place
from .lazy_rows import LazyRowsOp, computed
from .micro_kernel import MicroKernel, PanelDecode
from .ops import Loops


class Decompose(Pass):
    """Replace gemmc's own ops by linalg. The pipeline never runs it; `--run` does."""

    def run(self, module: ir.Module) -> None:
        for rows in find_all(module, LazyRowsOp):
            with before(rows):
                sizes = Index(rows.rows), dim(rows.result, 1)
                whole = allocate(sizes, element_of(rows.result))
                copy(computed(rows.result, *sizes), whole)
                mlir.replace(rows, [whole])
        for gemm in Gemm.all_in(module):
            with before(gemm.op):
                mlir.replace(gemm.op, (_by_choices if gemm.chooses else _linalg_of)(gemm).results)
        for attention in Attention.all_in(module):
            with before(attention.op):
                mlir.replace(attention.op, _attend(attention).results)
        for kernel in MicroKernel.all_in(module):
            with instead_of(kernel.op):
                _linalg_of(_as_gemm(kernel))
                if kernel.wide:
                    _decode(PanelDecode(kernel.panel, kernel.wide, (), None, kernel.plan, kernel.encoding))
        for decode in PanelDecode.all_in(module):
            with instead_of(decode.op):
                _decode(decode)
        erase_dead_ops(module)


def _as_gemm(kernel: MicroKernel) -> Gemm:
    width, is_float = Index(kernel.plan.tile[1]), kernel.plan.instruction.accumulator == "f32"
    sizes, place = (kernel.height, width, kernel.depth), Place(width, *[Index(0)] * 3)
    formats = kernel.activations, kernel.encoding, FORMATS["f32" if is_float else "s32"]
    same = {name: getattr(kernel, name) for name in ("block", "parameters", "rescale", "accumulates")}
    gemm = Gemm(kernel.lhs, kernel.panel, (kernel.sums,), sizes, place, Loops(), *formats, **same)
    if not (kernel.denormals and kernel.encoding.as_denormal):
        return gemm
    lowest, factor = kernel.encoding.as_denormal
    return replace(gemm, decode=lambda w, *_: [multiply(add(w, constant(w.type, -lowest)), constant(w.type, factor))])


def _linalg_of(gemm: Gemm) -> ir.OpView:
    *batch, m, _, k = gemm.sizes
    sizes, rank = [*batch, m, gemm.place.columns, k], len(gemm.sizes)
    new = empty if isinstance(gemm.lhs.type, ir.RankedTensorType) else allocate
    of_lhs, of_rhs, of_sums = ([axis + len(batch) for axis in axes] for axes in gemm.loops)
    shape, layout = [sizes[axis] for axis in of_sums], gemm.encoding.layout

    lhs = gemm.windows.gather(new([sizes[axis] for axis in of_lhs], gemm.windows.element)) if gemm.windows else gemm.lhs
    to_weights = packed_maps(gemm.encoding, rank, of_rhs[:-2]) if layout else [projection(rank, of_rhs)]
    operands = [Operand(lhs, projection(rank, of_lhs)), *(Operand(gemm.rhs, map) for map in to_weights)]
    in_blocks = projection(rank, [*range(rank - 1), Blocked(rank - 1, gemm.block or 1)])
    operands += [_through(each, in_blocks) for each in gemm.parameters if gemm.decode]

    def body(a: ir.Value, *rest: ir.Value) -> list[ir.Value]:
        stored, (*parameters, total) = rest[: len(to_weights)], rest[len(to_weights) :]
        weight = value_of(stored, counters(rank)[-1], gemm.encoding, total.type)
        weight = convert(gemm.decode(weight, *parameters)[0], total.type) if gemm.decode else weight
        added = add(total, multiply(widen(a, gemm.activations, total.type), weight))
        if span := gemm.slice_of_k:
            return [arith.select(is_below(less(counters(rank)[-1], span.offset), span.size), added, total)]
        return [added]

    if gemm.rescale and gemm.block:
        start = new([k.ceildiv(gemm.block), *shape], type_of(gemm.accumulator))
        blocks = _reduce(operands, Operand(start, projection(rank, [Blocked(rank - 1, gemm.block), *of_sums])), body)
        operands = [Operand(blocks, projection(rank, [rank - 1, *of_sums])), *gemm.parameters]
    sums = _reduce(operands, Operand(new(shape, gemm.total), projection(rank, of_sums)), gemm.rescale or body)
    rows = gemm.loops.sums.index(M) + 1
    sums = collapse(sums, [range(rows), range(rows, len(shape))])
    if gemm.epilogue:
        return gemm.finish(sums)
    matrix = gemm.loops.matrix(sizes, Index.product)
    is_whole = gemm.is_batched or new is empty
    output = gemm.outputs[0] if is_whole else extract(gemm.outputs[0], list(map(Span.whole, matrix)))
    stores: Body = lambda _, __, total, old: [add(old, total) if gemm.accumulates else total]  # noqa: E731
    return replace(gemm, outputs=(output,), epilogue=stores).finish(sums)


def _by_choices(gemm: Gemm) -> ir.OpView:
    """Emits a batch of products of one row each, on copies of what each row chose."""
    assert gemm.choices is not None
    is_tensor, width = isinstance(gemm.lhs.type, ir.RankedTensorType), dim(gemm.choices, 1)
    new, load, count = (
        empty if is_tensor else allocate,
        tensor.extract if is_tensor else memref.load,
        gemm.sizes[M] * width,
    )

    def for_each_row(source: ir.Value, is_stack: bool) -> ir.Value:
        shape = [count, *[Index(1)] * (not is_stack), *dims(source)[1:]]

        def body(_: ir.Value) -> list[ir.Value]:
            row, *rest = counters(len(shape))
            expert = arith.index_cast(ir.IndexType.get(), load(gemm.choices, values([row // width, row % width])))
            return [load(source, values([expert, *rest] if is_stack else [row // width, *rest[1:]]))]

        return written_by(generic([], [new(shape, element_of(source))], [ir.AffineMap.get_identity(len(shape))], body))

    def parameter(operand: Operand) -> Operand:
        if (first := inner_axes(operand.map, 3)[0]) != M:
            return operand._replace(value=for_each_row(operand.value, True)) if first == -1 else operand
        map = ir.AffineMap.get(4, 0, [ir.AffineDimExpr.get(0), *operand.map.results])
        return Operand(for_each_row(operand.value, False), map)

    outputs = (new([count, gemm.place.columns], type_of("f32")),) if gemm.adds else gemm.outputs
    operands = {"lhs": for_each_row(gemm.lhs, False), "rhs": for_each_row(gemm.rhs, True), "outputs": outputs}
    loops, sizes = Loops((-1, M, K), gemm.loops.rhs, (-1, M, N)), (count, Index(1), *gemm.sizes[N:])
    parameters = tuple(map(parameter, gemm.parameters))
    op = _linalg_of(replace(gemm, **operands, parameters=parameters, loops=loops, sizes=sizes, choices=None))
    if not gemm.adds:
        return op
    maps = [projection(2, [0, 1]), projection(2, [Blocked(0, gemm.adds), 1])]
    return generic([written_by(op)], [zeros(gemm.outputs[0])], maps, lambda term, total: [add(total, term)], [0])


def _reduce(operands: Sequence[Operand], sums: Operand, body: Body) -> ir.Value:
    """Emits a reduction over the last loop, from zero."""
    maps = [each.map for each in (*operands, sums)]
    inputs = [each.value for each in operands]
    return written_by(generic(inputs, [zeros(sums.value)], maps, body, [sums.map.n_dims - 1]))


def _through(operand: Operand, loops: ir.AffineMap) -> Operand:
    return Operand(operand.value, composed(operand.map, loops))


def _decode(op: PanelDecode) -> None:
    """Emits a generic whose loops are the axes of the wide panel: panel, step, column, and place in the group."""
    group = op.plan.instruction.group
    _, step, column, place = map(ir.AffineDimExpr.get, range(4))
    k, zero = step * group + place, ir.AffineConstantExpr.get(0)
    of_codes = [
        _through(Operand(op.panel, map), ir.AffineMap.get(4, 0, [column, k])) for map in packed_maps(op.encoding, 2)
    ]
    in_blocks = ir.AffineMap.get(4, 0, [zero, column, ir.AffineExpr.get_floor_div(k, op.block or 1)])
    operands = [*of_codes, *(_through(each, in_blocks) for each in op.parameters)]

    def body(*rest: ir.Value) -> Sequence[ir.Value]:
        stored, (*parameters, wide) = rest[: len(of_codes)], rest[len(of_codes) :]
        _, step, _, place = counters(4)
        weight = value_of(stored, step * group + place, op.encoding, wide.type)
        return op.decode(weight, *parameters) if op.decode else [weight]

    maps = [*(each.map for each in operands), ir.AffineMap.get_identity(4)]
    generic([each.value for each in operands], [op.wide], maps, body)


def _attend(op: Attention) -> ir.OpView:
    """Emits a generic that computes each element of the result by itself."""
    f32, sizes = type_of("f32"), [*op.heads, Index(op.group), op.queries]
    load = tensor.extract if isinstance(op.k.flat.type, ir.RankedTensorType) else memref.load

    def read(placed: Placed, position: Sequence[Index], column: Index) -> ir.Value:
        return convert(load(placed.flat, [(placed.start(position) + column).value]), f32)

    def body(old: ir.Value) -> list[ir.Value]:
        [number], zero, band = counters(1), constant(f32, 0), op.band or Band()
        *head, query = (number // stride.max(1) % size for stride, size in zip(op.result.strides, sizes, strict=True))
        keys = band.first_key(query, op.queries, op.keys), band.stop_key(query, op.queries, op.keys)

        def score(key: Index) -> ir.Value:
            length = op.depth // len(op.op.pieces)
            with loop(0, length, carried=[zero]) as d:
                for piece, element in enumerate(op.query(*values([*head, query, d.index]))):
                    d.carried = [
                        add(
                            d.carried[0],
                            multiply(convert(element, f32), read(op.k, [*head, key], d.index + length * piece)),
                        )
                    ]
            return op.score(*values([*head, query, key]), *d.carried)[0]

        with loop(*keys, carried=[constant(f32, -F32_MAX)]) as most:
            most.carried = [arith.maxnumf(most.carried[0], score(most.index))]
        with loop(*keys, carried=[zero, zero]) as sums:
            weight = math.exp(arith.subf(score(sums.index), most.carried[0]))
            terms = multiply(weight, read(op.v, [*head, sums.index], number % op.width)), weight
            sums.carried = list(map(add, sums.carried, terms))
        return [convert(arith.divf(sums.carried[0], op.divisor(sums.carried[1])), old.type)]

    return generic([], [op.result.flat], [ir.AffineMap.get_identity(1)], body)
