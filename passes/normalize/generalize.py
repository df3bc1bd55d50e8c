"""Leaves `linalg.generic` as the only op that computes on tensors.

func.func @f(%x: tensor<4xf32>, %alpha: f32)      func.func @f(%x: tensor<4xf32>, %boxed: tensor<f32>)
  %ones = arith.constant dense<1.0>                 %alpha = tensor.extract %boxed[]
  %y = arith.addf %x, %ones                 ->      %ones = linalg.generic { yield 1.0 }
                                                    %y = linalg.generic ins(%x, %ones) { addf }
"""

from collections.abc import Callable, Iterable
from math import inf
from typing import Any

from ..core.signature import SIZE
from ..ir.annotations import argument_notes, result_notes, retype
from ..ir.base import Pass, run_upstream
from ..ir.index import Index, IndexLike, dim, dims, values
from ..ir.lookups import all_of, ravel
from ..ir.mlir import (
    DYNAMIC,
    arith,
    before,
    body_of,
    clone,
    find_all,
    func,
    functions,
    inline,
    ir,
    linalg,
    name_of,
    refuse,
    replace,
    tensor,
    terminator,
    users,
)
from ..ir.ordering import needed_for, operations_of
from ..ir.reshapes import cast_tensor, collapse, expand
from ..ir.scalars import constant, convert, element_of, integer_type, softmax_term
from ..ir.structured import counters, empty, filled, generic, indexing_maps, projection
from . import layouts


class Generalize(Pass):
    """Turn named ops, softmax, splats and arithmetic on tensors into linalg.generic."""

    def run(self, module: ir.Module) -> None:
        for function in functions(module):
            _box_scalar_arguments(function)
            for op in (op for op in operations_of(function) if name_of(op) == "affine.apply"):
                _expand_size(op)
        found = find_all(module, *_REWRITES)
        for op in sorted(found, key=lambda op: not isinstance(op, tensor.ReshapeOp)):  # which reads a literal shape
            if rewrite := _REWRITES.get(type(op)):
                with before(op):
                    if (value := rewrite(op)) is not None:
                        replace(op, [cast_tensor(value, op.results[0].type)])
        affine = ["lower-affine"] if find_all(module, "affine.apply", "affine.min", "affine.max") else []
        run_upstream(module, *affine, "convert-elementwise-to-linalg", "linalg-generalize-named-ops")
        for op in find_all(module, linalg.GenericOp):
            if len(op.results) > 1:
                _drop_unused_results(op)


def _box_scalar_arguments(function: func.FuncOp) -> None:
    """Makes each scalar argument a tensor, since a layer takes every argument by pointer. An index is its length."""
    scalars = [argument for argument in function.arguments if not isinstance(argument.type, ir.ShapedType)]
    notes = argument_notes(function) if scalars else []
    for argument in scalars:
        is_size = isinstance(argument.type, ir.IndexType)
        notes[argument.arg_number] |= {"dtype": SIZE} if is_size else {}
        argument.set_type(ir.RankedTensorType.get([DYNAMIC] * is_size, integer_type(8) if is_size else argument.type))
        with ir.InsertionPoint.at_block_begin(function.entry_block):
            unboxed = dim(argument, 0).value if is_size else tensor.extract(argument, [])
        argument.replace_all_uses_except(unboxed, unboxed.owner.operation)
    if scalars:
        retype(function, notes, result_notes(function))


def _expand_size(op: ir.OpView) -> None:
    """Writes an `affine.apply` as arithmetic. Upstream's has a case for each sign, which hides a quotient of sizes."""
    map = op.attributes["map"].value

    def value_of(index: ir.AffineExpr) -> ir.Value:
        if isinstance(index := index.maybe_downcast(), ir.AffineConstantExpr):
            return constant(op.result.type, index.value)
        if isinstance(index, ir.AffineDimExpr | ir.AffineSymbolExpr):
            return op.operands[index.position + map.n_dims * isinstance(index, ir.AffineSymbolExpr)]
        return _AFFINE[type(index)](value_of(index.lhs), value_of(index.rhs))

    with before(op):
        replace(op, [value_of(map.results[0])])


_AFFINE = {
    ir.AffineAddExpr: arith.addi,
    ir.AffineMulExpr: arith.muli,
    ir.AffineFloorDivExpr: arith.floordivsi,
    ir.AffineCeilDivExpr: arith.ceildivsi,
    ir.AffineModExpr: lambda left, right: arith.subi(left, arith.muli(arith.floordivsi(left, right), right)),
}


def _sized_like(op: ir.OpView, dynamic: Iterable[ir.Value]) -> ir.Value:
    type, remaining = op.result.type, iter(dynamic)
    return empty([next(remaining) if size == DYNAMIC else size for size in type.shape], type.element_type)


def _literal(op: arith.ConstantOp) -> ir.Value | None:
    is_splat = (
        isinstance(op.result.type, ir.RankedTensorType)
        and isinstance(op.value, ir.DenseElementsAttr)
        and op.value.is_splat
    )
    if not is_splat:
        return None
    return filled(_sized_like(op, ()), arith.constant(op.result.type.element_type, op.value.get_splat_value()))


def _from_position(destination: ir.Value, element: Callable[[list[Index], ir.Value], ir.Value]) -> ir.Value:
    """Emits a generic whose body gives each element from its position, and from the one that was there."""
    rank = destination.type.rank
    return generic(
        [], [destination], [ir.AffineMap.get_identity(rank)], lambda old: [element(counters(rank), old)]
    ).result


def _generated(op: tensor.GenerateOp) -> ir.Value:
    return _from_position(
        _sized_like(op, op.dynamicExtents), lambda position, _: inline(body_of(op), *values(position))[0]
    )


def _is_at(index: IndexLike, wanted: IndexLike) -> ir.Value:
    return arith.cmpi(arith.CmpIPredicate.eq, *values([index, wanted]))


def _listed(op: tensor.FromElementsOp) -> ir.Value:
    def element(position: list[Index], _: ir.Value) -> ir.Value:
        number, (chosen, *others) = ravel([0, *position], [1, *op.result.type.shape]), op.elements
        for place, each in enumerate(others, 1):
            chosen = arith.select(_is_at(number, place), each, chosen)
        return chosen

    return _from_position(_sized_like(op, ()), element)


def _inserted(op: tensor.InsertOp) -> ir.Value:
    def element(position: list[Index], old: ir.Value) -> ir.Value:
        return arith.select(all_of(map(_is_at, position, op.indices)), op.scalar, old) if position else op.scalar

    return _from_position(op.dest, element)


def _reshaped(op: tensor.ReshapeOp) -> ir.Value:
    listed, rank, source = op.shape.owner, op.result.type.rank, op.source
    if isinstance(listed, arith.ConstantOp):
        sizes: list[IndexLike] = [int(each) for each in listed.value]
    elif isinstance(listed, tensor.FromElementsOp):
        index = ir.IndexType.get()
        sizes = [each if each.type == index else arith.index_cast(index, each) for each in listed.elements]
    else:
        sizes = [DYNAMIC] * rank
    sizes = [given if size == DYNAMIC else size for given, size in zip(sizes, op.result.type.shape, strict=True)]
    if any(isinstance(size, int) and size < 1 for size in sizes):
        raise refuse(op, "must take its sizes, all positive, from a literal or from 'tensor.from_elements'")
    flat = collapse(source, [range(source.type.rank)]) if source.type.rank else expand(source, [], [1])
    count = Index.product(Index(Index(size).static or size) for size in sizes).static or DYNAMIC
    if DYNAMIC not in (count, *flat.type.shape) and [count] != flat.type.shape:
        raise refuse(op, f"makes {count} elements of {flat.type.shape[0]}")
    flat = cast_tensor(flat, ir.RankedTensorType.get([count], element_of(flat)))
    return expand(flat, [range(rank)], sizes) if rank else collapse(flat, [])


def _softmax(op: linalg.SoftmaxOp) -> ir.Value:
    source, axis, f32 = op.input, op.dimension.value, ir.F32Type.get()
    rank, wide = source.type.rank, element_of(source) if element_of(source).width > 32 else f32
    sizes, kept = dims(source), [each for each in range(rank) if each != axis]
    whole, row = ir.AffineMap.get_identity(rank), projection(rank, kept)

    def over_axis(terms: ir.Value, start: float, combine: Callable[..., ir.Value]) -> ir.Value:
        totals = filled(empty([sizes[each] for each in kept], wide), constant(wide, start))
        return generic(
            [terms], [totals], [whole, row], lambda x, total: [combine(total, convert(x, wide))], [axis]
        ).result

    def by_rows(x: ir.Value, totals: ir.Value, element: ir.Type, body: Callable[..., ir.Value]) -> ir.Value:
        return generic(
            [x, totals], [empty(sizes, element)], [whole, row, whole], lambda x, total, _: [body(x, total)]
        ).result

    most = over_axis(source, -inf, arith.maxnumf)
    powers = by_rows(source, most, wide, lambda x, most: softmax_term(arith.subf(convert(x, wide), most)))
    element = element_of(op.output)
    return by_rows(
        powers, over_axis(powers, 0, arith.addf), element, lambda x, total: convert(arith.divf(x, total), element)
    )


_REWRITES: dict[type, Callable[[Any], ir.Value | None]] = {
    arith.ConstantOp: _literal,
    tensor.SplatOp: lambda op: filled(_sized_like(op, op.dynamicSizes), op.input),
    tensor.GenerateOp: _generated,
    tensor.FromElementsOp: _listed,
    tensor.InsertOp: _inserted,
    tensor.ReshapeOp: _reshaped,
    tensor.ExpandShapeOp: layouts.padded_last,
    linalg.PackOp: layouts.packed,
    linalg.UnPackOp: layouts.unpacked,
    linalg.SoftmaxOp: _softmax,
}


def _drop_unused_results(op: linalg.GenericOp) -> None:
    """Drops results that nothing needs, such as the index that an exporter finds beside each maximum."""
    count, yielded, arguments = len(op.inputs), list(terminator(op).operands), list(body_of(op).arguments)
    kept = [at for at, result in enumerate(op.results) if users(result)]
    needed = needed_for([yielded[at] for at in kept], body_of(op))
    if len(kept) in (0, len(op.results)) or any(
        each in needed for at, each in enumerate(arguments[count:]) if at not in kept
    ):
        return
    if find_all(op, "cf.assert"):
        return
    positions, maps = [*range(count), *(count + at for at in kept)], indexing_maps(op)

    def body(*scalars: ir.Value) -> list[ir.Value]:
        mapping = {arguments[at]: scalar for at, scalar in zip(positions, scalars, strict=True)}
        for inner in (inner for inner in body_of(op).operations if not needed.isdisjoint(inner.results)):
            clone(inner, mapping)
        return [mapping.get(yielded[at], yielded[at]) for at in kept]

    with before(op):
        new = generic(op.inputs, [op.outputs[at] for at in kept], [maps[at] for at in positions], body)
    new.attributes["iterator_types"] = op.attributes["iterator_types"]
    for at, result in zip(kept, new.results, strict=True):
        op.results[at].replace_all_uses_with(result)
    op.erase()
