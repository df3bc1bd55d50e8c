"""Reading, building and tiling linalg's structured ops."""

import re
from collections.abc import Callable, Container, Mapping, Sequence
from typing import NamedTuple

from .buffers import allocate, subview
from .index import Index, IndexLike, Span, dim, split_mixed
from .mlir import (
    arith,
    before,
    body_of,
    clone,
    find_all,
    inline,
    instead_of,
    ir,
    linalg,
    remembered,
    tensor,
    terminator,
    users,
)
from .scalars import constant, convert, element_of


class Blocked(NamedTuple):
    """An axis indexed by `loop floordiv size`: one element serves a block of iterations."""

    loop: int
    size: int


class Sliding(NamedTuple):
    """An axis of a convolution's image, indexed by the sum of two loops, each times its step."""

    loops: tuple[int, int]
    steps: tuple[int, int]


UNTUNED = "gemmc.untuned"  # on an op that every pass leaves alone, until upstream turns it into loops

Axis = int | Blocked | Sliding | None
Values = Sequence[ir.Value]
Body = Callable[..., Values]  # emits a region's ops on its scalar arguments, and returns what it yields


def is_structured(op: object) -> bool:
    if isinstance(op, linalg.GenericOp):
        return True
    return isinstance(op, ir.OpView) and op.operation.name.startswith("linalg.") and bool(len(op.regions))


def indexing_maps(op: ir.OpView) -> list[ir.AffineMap]:
    return list(_maps_in(linalg.get_indexing_maps(op.operation)))


@remembered
def _maps_in(maps: ir.ArrayAttr) -> tuple[ir.AffineMap, ...]:
    return tuple(each.value for each in maps)


def maps_attribute(maps: Sequence[ir.AffineMap]) -> ir.ArrayAttr:
    return ir.ArrayAttr.get([ir.AffineMapAttr.get(map) for map in maps])


def axes_of(map: ir.AffineMap) -> list[int | None]:
    """Returns the loop that indexes each axis of an operand, or None where anything else does."""
    return list(_axes_in(map))


@remembered
def _axes_in(map: ir.AffineMap) -> tuple[int | None, ...]:
    return tuple(result.position if isinstance(result, ir.AffineDimExpr) else None for result in results_of(map))


def inner_axes(map: ir.AffineMap, count: int) -> list[int | None]:
    """Does as `axes_of`, but numbers the `count` innermost loops from 0. A batch's loops are negative."""
    return [axis if axis is None else axis + count - map.n_dims for axis in axes_of(map)]


def runs_along_rows(map: ir.AffineMap) -> bool:
    """Whether neighbours in the last loop are neighbours in the operand."""
    return axes_of(map)[-1:] == [map.n_dims - 1]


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
        is_scaled = isinstance(side, ir.AffineMulExpr)
        loop, step = (side.lhs, side.rhs) if is_scaled else (side, ir.AffineExpr.get_constant(1))
        loop, step = loop.maybe_downcast(), step.maybe_downcast()
        is_plain = isinstance(loop, ir.AffineDimExpr) and isinstance(step, ir.AffineConstantExpr) and step.value > 0
        return (loop.position, step.value) if is_plain else None

    if not isinstance(result, ir.AffineAddExpr):
        return None
    left, right = term(result.lhs.maybe_downcast()), term(result.rhs.maybe_downcast())
    return Sliding((left[0], right[0]), (left[1], right[1])) if left and right else None


def has_computed_indices(op: ir.OpView) -> bool:
    """Whether it is a structured op with an index that is no loop, no block of one, and no 0 on a static axis."""
    for operand, map in zip(op.operands, indexing_maps(op), strict=True) if is_structured(op) else ():
        if not map.is_projected_permutation:
            others = [
                (axis, each) for axis, each in enumerate(results_of(map)) if not isinstance(each, ir.AffineDimExpr)
            ]
            if any(
                not blocked(each) and (str(each) != "0" or operand.type.is_dynamic_dim(axis)) for axis, each in others
            ):
                return True
            loops = [loop for loop in axes_of(map) if loop is not None] + [block.loop for block in blocks_in(map)]
            if len(set(loops)) < len(loops):
                return True
    return False


def blocks_in(*maps: ir.AffineMap) -> list[Blocked]:
    """Lists every `loop floordiv size` in the maps, however deep in an expression."""
    pending, found = [each for map in maps if not map.is_projected_permutation for each in results_of(map)], []
    while pending:
        if block := blocked(result := pending.pop()):
            found.append(block)
        elif isinstance(result, ir.AffineBinaryExpr):
            pending += result.lhs.maybe_downcast(), result.rhs.maybe_downcast()
    return found


def loops_in(map: ir.AffineMap) -> set[int]:
    """Collects the loops that any of its indices depends on."""
    return {int(loop) for loop in re.findall(r"\bd(\d+)", str(map).partition("->")[2])}


def composed(map: ir.AffineMap, loops: ir.AffineMap) -> ir.AffineMap:
    """Restates a map for other loops, which `loops` takes to its own."""
    return ir.AffineMap.get(loops.n_dims, 0, [each.compose(loops) for each in map.results])


def projection(rank: int, axes: Sequence[Axis]) -> ir.AffineMap:
    """Builds the map with those axes. None is the constant 0, which broadcasts an axis of size 1."""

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
    ir.AffineCeilDivExpr: Index.ceildiv,
}


def generic(
    inputs: Values, outputs: Values, maps: Sequence[ir.AffineMap], body: Body, reduced: Container[int] = ()
) -> linalg.GenericOp:
    """Emits a `linalg.generic`, all of whose loops but `reduced` are parallel."""
    results = [output.type for output in outputs if isinstance(output.type, ir.RankedTensorType)]
    op = linalg.GenericOp(results, inputs, outputs, maps_attribute(maps), iterators(maps[0].n_dims, reduced))
    block = op.regions[0].blocks.append(*(element_of(value) for value in (*inputs, *outputs)))
    with ir.InsertionPoint(block):
        linalg.YieldOp(list(body(*block.arguments)))
    return op


def with_inputs(
    op: linalg.GenericOp, inputs: Sequence[tuple[ir.Value, ir.AffineMap]], scalars: Body
) -> linalg.GenericOp:
    """Emits, ahead of a generic, one with other inputs. From their elements, `scalars` emits those of the old ones."""

    def body(*elements: ir.Value) -> Values:
        return inline(body_of(op), *scalars(*elements[: len(inputs)]), *elements[len(inputs) :])

    with before(op):
        maps = [*(map for _, map in inputs), *indexing_maps(op)[len(op.inputs) :]]
        new = generic([value for value, _ in inputs], list(op.outputs), maps, body)
    new.attributes["iterator_types"] = op.attributes["iterator_types"]
    return new


def copy(source: ir.Value, destination: ir.Value, maps: Sequence[ir.AffineMap] = ()) -> ir.Value:
    """Copies each element in the destination's type, to the same place unless `maps` lead elsewhere."""
    maps = maps or [ir.AffineMap.get_identity(source.type.rank)] * 2
    return written_by(generic([source], [destination], maps, lambda item, old: [convert(item, old.type)]))


def inline_body(op: ir.OpView, scalars: dict[ir.Value, ir.Value], counter: Callable[[int], Index]) -> list[ir.Value]:
    """Emits the op's body for one iteration, on `scalars` and on each loop's counter. Returns what it yields."""
    for inner in list(body_of(op).operations)[:-1]:
        if isinstance(inner, linalg.IndexOp):
            scalars[inner.result] = counter(inner.dim.value).value
        else:
            clone(inner, scalars)
    return [scalars.get(value, value) for value in terminator(op).operands]


def counters(rank: int) -> list[Index]:
    """Emits the counter of each loop, in the body of a generic."""
    return [Index(linalg.IndexOp(loop).result) for loop in range(rank)]


def iterators(count: int, reduced: Container[int] = ()) -> ir.ArrayAttr:
    return _iterators(*("reduction" if axis in reduced else "parallel" for axis in range(count)))


@remembered
def _iterators(*kinds: str) -> ir.ArrayAttr:
    return ir.ArrayAttr.get([ir.Attribute.parse(f"#linalg.iterator_type<{kind}>") for kind in kinds])


def is_elementwise(op: object) -> bool:
    if not isinstance(op, linalg.GenericOp) or UNTUNED in op.attributes:
        return False
    return not _reduces(op.attributes["iterator_types"])


@remembered
def _reduces(iterator_types: ir.ArrayAttr) -> bool:
    return "reduction" in str(iterator_types)


def is_blockwise(op: object) -> bool:
    """Whether it is a reduction, or has an operand with one element for a block. Neither fuses with anything."""
    return isinstance(op, linalg.GenericOp) and (not is_elementwise(op) or _has_blocks(op.attributes["indexing_maps"]))


@remembered
def _has_blocks(maps: ir.ArrayAttr) -> bool:
    return bool(blocks_in(*_maps_in(maps)))


def is_copy(op: object) -> bool:
    """Whether `op` only moves the elements of one tensor."""
    if not isinstance(op, linalg.GenericOp) or not is_elementwise(op) or len(op.operands) != 2:
        return False
    return bool(len(op.inputs) and terminator(op).operands[0] == body_of(op).arguments[0])


def is_conversion(op: object) -> bool:
    """Whether it moves the elements of one tensor, and at most converts them from one float to another."""
    if not isinstance(op, linalg.GenericOp) or not is_elementwise(op) or len(op.operands) != 2:
        return False
    value = terminator(op).operands[0]
    while isinstance(value.owner, arith.ExtFOp | arith.TruncFOp):
        value = value.owner.operands[0]
    return bool(len(op.inputs) and value == body_of(op).arguments[0])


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


def is_lone_transpose(op: ir.OpView) -> bool:
    """Whether it is one that `fuse` has made a kernel of. Those have a batch."""
    return swaps_last_axes(op) and indexing_maps(op)[0].n_dims == 3


def empty(sizes: Sequence[IndexLike], element: ir.Type) -> ir.Value:
    known = [Index(size) for size in sizes]
    return tensor.EmptyOp([size.value if size.static is None else size.static for size in known], element).result


def filled(destination: ir.Value, scalar: ir.Value) -> ir.Value:
    is_tensor = isinstance(destination.type, ir.RankedTensorType)
    fill = linalg.FillOp([destination.type] if is_tensor else [], [scalar], [destination])
    linalg.fill_builtin_region(fill.operation)
    return written_by(fill)


def zeros(destination: ir.Value) -> ir.Value:
    return filled(destination, constant(element_of(destination), 0))


def is_zero_fill(op: object) -> bool:
    if not isinstance(op, linalg.FillOp) or not isinstance(op.inputs[0].owner, arith.ConstantOp):
        return False
    return bool(op.inputs[0].owner.value.value == 0)


def written_by(op: ir.OpView) -> ir.Value:
    """Returns the one result of a structured op or, on memrefs, its destination."""
    return (list(op.results) or list(op.operands))[-1]


def _covers(whole: ir.Value, spans: Sequence[Span]) -> bool:
    def same(axis: int, span: Span) -> bool:
        if not whole.type.is_dynamic_dim(axis):
            return bool(span.size.static == whole.type.shape[axis])
        return span.size.static is None and span.size.is_same(dim(whole, axis))

    return all(span.offset.static == 0 and same(axis, span) for axis, span in enumerate(spans))


def slice_arguments(spans: Sequence[Span]) -> tuple[list[ir.Value] | list[int], ...]:
    offsets, static_offsets = split_mixed(span.offset for span in spans)
    sizes, static_sizes = split_mixed(span.size for span in spans)
    return offsets, sizes, [], static_offsets, static_sizes, [1] * len(spans)


def extract(whole: ir.Value, spans: Sequence[Span]) -> ir.Value:
    """Emits a slice of a tensor, or a view of part of a memref."""
    if _covers(whole, spans):
        return whole
    if isinstance(whole.type, ir.MemRefType):
        return subview(whole, spans)
    arguments = slice_arguments(spans)
    return tensor.ExtractSliceOp(ir.RankedTensorType.get(arguments[4], element_of(whole)), whole, *arguments).result


def scratch(sizes: Sequence[Index], element: ir.Type, allocated: Sequence[Index] = ()) -> ir.Value:
    """Allocates a temporary. Its inner sizes are at their static bounds, so that its strides are constants."""
    allocated = allocated or [sizes[0], *(size.at_its_bound() for size in sizes[1:])]
    return extract(allocate(allocated, element), [Span.whole(size) for size in sizes])


def footprint(map: ir.AffineMap, loops: Sequence[Span]) -> list[Span]:
    """Returns the part of an operand that `loops` touch. Spans of a blocked axis must start on a block."""

    def span(result: ir.AffineExpr) -> Span:
        if isinstance(result, ir.AffineDimExpr):
            return loops[result.position]
        if isinstance(result, ir.AffineConstantExpr):
            return Span(Index(result.value), Index(1))
        block = result.rhs.maybe_downcast().value
        if isinstance(result, ir.AffineModExpr):
            return Span.whole(block)
        return loops[result.lhs.maybe_downcast().position].in_blocks(block)

    return [span(result) for result in results_of(map)]


def tile(op: ir.OpView, loops: Sequence[Span], given: Mapping[int, ir.Value]) -> ir.OpView:
    """Emits a copy of `op` that runs only `loops`. Operands are sliced to fit, except those `given` by position."""
    mapped = enumerate(zip(op.operands, indexing_maps(op), strict=True))
    operands = [given[at] if at in given else extract(each, footprint(map, loops)) for at, (each, map) in mapped]
    part = op.operation.clone().opview
    for position, operand in enumerate(operands):
        part.operands[position] = operand
    for result, destination in zip(part.results, operands[len(operands) - len(part.results) :], strict=True):
        result.set_type(destination.type)
    for counter in find_all(part, linalg.IndexOp):
        with instead_of(counter):
            shifted = Index(linalg.IndexOp(counter.dim).result) + loops[counter.dim.value].offset
            counter.result.replace_all_uses_with(shifted.value)
    return part
