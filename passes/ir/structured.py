"""Reading, building and tiling linalg's structured ops."""

from collections.abc import Callable, Container, Mapping, Sequence
from typing import NamedTuple

from .index import Index, IndexLike, Span, dim, split_mixed
from .mlir import arith, before, body_of, constant, find_all, ir, linalg, tensor, terminator, users
from .scalars import element_of

DECODE = "gemmc.decode"  # on an op that makes an operand of a GEMM, and is tiled with it


class Blocked(NamedTuple):
    """An axis indexed by `loop floordiv size`: one element serves a block of iterations."""

    loop: int
    size: int


class Sliding(NamedTuple):
    """An axis of a convolution's image, indexed by the sum of two loops, each times its step."""

    loops: tuple[int, int]
    steps: tuple[int, int]


Axis = int | Blocked | Sliding | None


def is_structured(op: object) -> bool:
    return isinstance(op, ir.OpView) and op.operation.name.startswith("linalg.") and bool(len(op.regions))


def indexing_maps(op: ir.OpView) -> list[ir.AffineMap]:
    return [attribute.value for attribute in linalg.get_indexing_maps(op.operation)]


def maps_attribute(maps: Sequence[ir.AffineMap]) -> ir.ArrayAttr:
    return ir.ArrayAttr.get([ir.AffineMapAttr.get(map) for map in maps])


def axes_of(map: ir.AffineMap) -> list[int | None]:
    """For each axis of an operand, the loop that indexes it; None where anything else does."""
    return [result.position if isinstance(result, ir.AffineDimExpr) else None for result in results_of(map)]


def inner_axes(map: ir.AffineMap, count: int) -> list[int | None]:
    """As `axes_of`, but numbered from the first of the `count` innermost loops. A batch's loops are negative."""
    return [axis if axis is None else axis + count - map.n_dims for axis in axes_of(map)]


def results_of(map: ir.AffineMap) -> list[ir.AffineExpr]:
    return [result.maybe_downcast() for result in map.results]


def blocked(result: ir.AffineExpr) -> Blocked | None:
    if not isinstance(result, ir.AffineFloorDivExpr):
        return None
    loop, size = result.lhs.maybe_downcast(), result.rhs.maybe_downcast()
    is_plain = isinstance(loop, ir.AffineDimExpr) and isinstance(size, ir.AffineConstantExpr) and size.value > 0
    return Blocked(loop.position, size.value) if is_plain else None


def sliding(result: ir.AffineExpr) -> Sliding | None:
    def term(side: ir.AffineExpr) -> tuple[int, int] | None:
        loop, step = (
            (side.lhs, side.rhs) if isinstance(side, ir.AffineMulExpr) else (side, ir.AffineExpr.get_constant(1))
        )
        loop, step = loop.maybe_downcast(), step.maybe_downcast()
        is_plain = isinstance(loop, ir.AffineDimExpr) and isinstance(step, ir.AffineConstantExpr) and step.value > 0
        return (loop.position, step.value) if is_plain else None

    if not isinstance(result, ir.AffineAddExpr):
        return None
    left, right = term(result.lhs.maybe_downcast()), term(result.rhs.maybe_downcast())
    return Sliding((left[0], right[0]), (left[1], right[1])) if left and right else None


def blocks_in(*maps: ir.AffineMap) -> list[Blocked]:
    """Every `loop floordiv size` in the maps, however deep in an expression."""
    pending, found = [result for map in maps for result in results_of(map)], []
    while pending:
        if block := blocked(result := pending.pop()):
            found.append(block)
        elif isinstance(result, ir.AffineBinaryExpr):
            pending += result.lhs.maybe_downcast(), result.rhs.maybe_downcast()
    return found


def projection(rank: int, axes: Sequence[Axis]) -> ir.AffineMap:
    """The inverse of `axes_of`. None is the constant 0, which broadcasts an axis of size 1."""

    def expression(axis: Axis) -> ir.AffineExpr:
        if isinstance(axis, Sliding):
            return expression(axis.loops[0]) * axis.steps[0] + expression(axis.loops[1]) * axis.steps[1]
        if isinstance(axis, Blocked):
            return ir.AffineExpr.get_floor_div(ir.AffineDimExpr.get(axis.loop), axis.size)
        return ir.AffineConstantExpr.get(0) if axis is None else ir.AffineDimExpr.get(axis)

    return ir.AffineMap.get(rank, 0, [expression(axis) for axis in axes])


def indices_at(map: ir.AffineMap, position: Sequence[Index]) -> list[Index]:
    def evaluate(result: ir.AffineExpr) -> Index:
        if isinstance(result, ir.AffineDimExpr):
            return position[result.position]
        if isinstance(result, ir.AffineConstantExpr):
            return Index(result.value)
        return _OPERATORS[type(result)](evaluate(result.lhs.maybe_downcast()), evaluate(result.rhs.maybe_downcast()))

    return [evaluate(result) for result in results_of(map)]


_OPERATORS = {
    ir.AffineAddExpr: Index.__add__,
    ir.AffineMulExpr: Index.__mul__,
    ir.AffineModExpr: Index.__mod__,
    ir.AffineFloorDivExpr: Index.__floordiv__,
}


def generic(
    inputs: Sequence[ir.Value],
    outputs: Sequence[ir.Value],
    maps: Sequence[ir.AffineMap],
    body: Callable[..., Sequence[ir.Value]],
    reduced: Container[int] = (),
) -> linalg.GenericOp:
    """A `linalg.generic`, all of whose loops but `reduced` are parallel."""
    op = linalg.GenericOp(
        [output.type for output in outputs if isinstance(output.type, ir.RankedTensorType)],
        inputs,
        outputs,
        maps_attribute(maps),
        iterators(maps[0].n_dims, reduced),
    )
    block = op.regions[0].blocks.append(*(element_of(value) for value in (*inputs, *outputs)))
    with ir.InsertionPoint(block):
        linalg.YieldOp(list(body(*block.arguments)))
    return op


def iterators(count: int, reduced: Container[int] = ()) -> ir.ArrayAttr:
    kinds = ("reduction" if axis in reduced else "parallel" for axis in range(count))
    return ir.ArrayAttr.get([ir.Attribute.parse(f"#linalg.iterator_type<{kind}>") for kind in kinds])


def is_elementwise(op: object) -> bool:
    return isinstance(op, linalg.GenericOp) and all("parallel" in str(kind) for kind in op.iterator_types)


def is_blockwise(op: object) -> bool:
    """A reduction, or an op with an operand that has one element for a block. Neither fuses with anything."""
    return isinstance(op, linalg.GenericOp) and (not is_elementwise(op) or bool(blocks_in(*indexing_maps(op))))


def combiners(op: ir.OpView) -> list[ir.OpView] | None:
    """For each result of a reduction, the op that folds a term into it."""
    found = []
    for total, result in zip(list(body_of(op).arguments)[len(op.inputs) :], terminator(op).operands, strict=True):
        combiner = result.owner
        is_alone = len(list(total.uses)) == len(list(result.uses)) == 1
        if not is_alone or type(combiner) not in REDUCTIONS or total not in list(combiner.operands):
            return None
        found.append(combiner)
    return found


# The ops by which a reduction may combine, with their names in `vector.reduction`.
REDUCTIONS = {arith.AddFOp: "add", arith.AddIOp: "add", arith.MaxUIOp: "maxui", arith.MaxSIOp: "maxsi"}


def is_copy(op: object) -> bool:
    """Whether `op` only moves the elements of one tensor."""
    if not isinstance(op, linalg.GenericOp) or not is_elementwise(op) or len(op.operands) != 2:
        return False
    return bool(terminator(op).operands[0] == body_of(op).arguments[0])


def is_transpose(op: ir.OpView) -> bool:
    return is_copy(op) and all(map.is_permutation and map.n_dims for map in indexing_maps(op))


def swaps_last_axes(op: ir.OpView) -> bool:
    """Whether `op` transposes a matrix, or a batch of them, and at most converts its elements."""
    if not is_elementwise(op) or len(op.operands) != 2 or users(body_of(op).arguments[1]):
        return False
    source, result = indexing_maps(op)
    only_converts = all(len(inner.operands) == 1 for inner in body_of(op).operations)
    is_turned = source.is_permutation and axes_of(source)[-1:] == [source.n_dims - 2]
    return only_converts and is_turned and result == ir.AffineMap.get_identity(result.n_dims)


def empty(sizes: Sequence[IndexLike], element: ir.Type) -> ir.Value:
    known = [Index(size) for size in sizes]
    return tensor.EmptyOp([size.value if size.static is None else size.static for size in known], element).result


def scratch(sizes: Sequence[Index], element: ir.Type, allocated: Sequence[Index] = ()) -> ir.Value:
    """A temporary. Its inner sizes are allocated at their static bounds, so that its strides are constants."""
    allocated = allocated or [sizes[0], *(size.at_its_bound() for size in sizes[1:])]
    return extract(empty(allocated, element), [Span.whole(size) for size in sizes])


def zeros(destination: ir.Value) -> ir.Value:
    return linalg.fill(constant(element_of(destination), 0), outs=[destination])


def is_zero_fill(op: object) -> bool:
    if not isinstance(op, linalg.FillOp) or not isinstance(op.inputs[0].owner, arith.ConstantOp):
        return False
    return bool(op.inputs[0].owner.value.value == 0)


def _covers(whole: ir.Value, spans: Sequence[Span]) -> bool:
    def same(axis: int, span: Span) -> bool:
        if not whole.type.is_dynamic_dim(axis):
            return bool(span.size.static == whole.type.shape[axis])
        return span.size.static is None and bool(span.size.value == dim(whole, axis).value)

    return all(span.offset.static == 0 and same(axis, span) for axis, span in enumerate(spans))


def slice_arguments(spans: Sequence[Span]) -> tuple[list[ir.Value] | list[int], ...]:
    offsets, static_offsets = split_mixed(span.offset for span in spans)
    sizes, static_sizes = split_mixed(span.size for span in spans)
    return offsets, sizes, [], static_offsets, static_sizes, [1] * len(spans)


def extract(whole: ir.Value, spans: Sequence[Span]) -> ir.Value:
    if _covers(whole, spans):
        return whole
    arguments = slice_arguments(spans)
    return tensor.ExtractSliceOp(ir.RankedTensorType.get(arguments[4], element_of(whole)), whole, *arguments).result


def insert(part: ir.Value, whole: ir.Value, spans: Sequence[Span]) -> ir.Value:
    return part if _covers(whole, spans) else tensor.InsertSliceOp(part, whole, *slice_arguments(spans)).result


def footprint(map: ir.AffineMap, loops: Sequence[Span]) -> list[Span]:
    """The part of an operand that `loops` touch. Spans of a blocked axis must start on a block."""

    def span(result: ir.AffineExpr) -> Span:
        if isinstance(result, ir.AffineDimExpr):
            return loops[result.position]
        if isinstance(result, ir.AffineConstantExpr):
            return Span(Index(result.value), Index(1))
        block = result.rhs.maybe_downcast().value
        if isinstance(result, ir.AffineModExpr):
            return Span.whole(block)
        covered = loops[result.lhs.maybe_downcast().position]
        return Span(covered.offset // block, covered.size.ceildiv(block))

    return [span(result) for result in results_of(map)]


def tile(op: ir.OpView, loops: Sequence[Span], given: Mapping[int, ir.Value]) -> ir.OpView:
    """A copy of `op` that runs only `loops`. Operands are sliced to fit, except those `given` by position."""
    operands = [
        given[position] if position in given else extract(operand, footprint(map, loops))
        for position, (operand, map) in enumerate(zip(op.operands, indexing_maps(op), strict=True))
    ]
    copy = op.operation.clone().opview
    for position, operand in enumerate(operands):
        copy.operands[position] = operand
    for result, destination in zip(copy.results, operands[len(operands) - len(copy.results) :], strict=True):
        result.set_type(destination.type)
    for counter in find_all(copy, linalg.IndexOp):
        with before(counter):
            shifted = Index(linalg.IndexOp(counter.dim).result) + loops[counter.dim.value].offset
            counter.result.replace_all_uses_with(shifted.value)
        counter.erase()
    return copy
