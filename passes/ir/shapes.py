"""Symbolic shapes for a function on tensors, and the reshapes between them.

MLIR's `?` says that a size is dynamic but not which. This analysis gives each a name, and learns
from the ops which names are one and the same.
"""

import itertools
from collections.abc import Iterable, Sequence
from typing import Any

from ..core import sizes
from ..core.errors import Error
from ..core.integers import ceildiv
from ..core.limits import MAX_RANK
from ..core.size_facts import SizeFacts
from ..core.sizes import Dynamic, Shape, Size, check_shape, derived, factors, names_in, product
from . import structured
from .annotations import argument_notes, noted_shape
from .attributes import integers, read_attribute
from .index import Index, dim
from .mlir import DYNAMIC, arith, before, func, ir, linalg, name_of, refuse, replace, scf, tensor, terminator
from .reshapes import cast_tensor, collapse, expand, grouping, is_reshape, tensor_type
from .scalars import element_of
from .size_values import SIZE_OPS, size_from, surplus
from .structured import axes_of, blocked, copy, empty, indexing_maps, is_structured, projection, results_of

# The ops of which a model has many alike, with the attributes that their shapes depend on.
_REPEATED = {
    tensor.EmptyOp: (),
    tensor.CollapseShapeOp: ("reassociation",),
    tensor.ExpandShapeOp: ("reassociation", "static_output_shape"),
    tensor.ExtractSliceOp: ("static_offsets", "static_sizes", "static_strides"),
}


class Shapes:
    def __init__(self, function: func.FuncOp) -> None:
        self._arguments = list(function.arguments)
        self._shapes: dict[ir.Value, Shape] = {}
        self._indices: dict[ir.Value, Size] = {}
        self._counters: dict[ir.Value, tuple[int, Size]] = {}  # the least value of each, and how many it takes
        self._computed, self._read = dict[Size, Index](), dict[str, Index]()  # by `index`
        self._seen: dict[object, Any] = {}  # a model repeats its layers, so most questions have been asked before
        self.facts, self._visited = SizeFacts(), function
        try:
            self._name_arguments(function)
            self._visit_all(function.entry_block)
            self._visited = function
            self._sources = sizes.sources(self.of(argument) for argument in self._arguments)
        except Error as error:
            raise refuse(self._visited, f"cannot be compiled: {error}") from None

    def of(self, value: ir.Value) -> Shape:
        if (shape := self._shapes.get(value)) is None and not isinstance(value.type, ir.ShapedType):
            return ()
        return self.facts.simplest_shape(self._shapes[value] if shape is None else shape)

    def loops(self, op: ir.OpView) -> Shape:
        """Returns the extent of each loop of a structured op."""
        if (key := (linalg.get_indexing_maps(op.operation), *map(self._shapes.get, op.operands))) in self._seen:
            return self.facts.simplest_shape(self._seen[key])
        maps, extents = indexing_maps(op), dict[int, Size]()
        for operand, each in zip(op.operands, maps, strict=True):
            for axis, size in zip(axes_of(each), self.of(operand), strict=True):
                if axis is not None:
                    self.facts.equate(extents.setdefault(axis, size), size)
        loops = self._seen[key] = tuple(self.facts.simplest(extents[axis]) for axis in range(maps[0].n_dims))
        for operand, each in zip(op.operands, maps, strict=True):
            for block, size in zip(map(blocked, results_of(each)), self.of(operand), strict=True):
                if block is not None:
                    if not isinstance(extent := loops[block.loop], int):
                        raise Error(f"it divides the size {extent} into blocks, so that size must be static")
                    self.facts.equate(size, ceildiv(extent, block.size))
        return loops

    def require_inside(self, op: ir.OpView) -> None:
        """Requires that no indexing map of a structured op leads outside its operand."""
        loops = self.loops(op)

        def ends(index: ir.AffineExpr) -> tuple[Size, Size]:
            if isinstance(index := index.maybe_downcast(), ir.AffineDimExpr):
                return 0, loops[index.position] - 1
            if isinstance(index, ir.AffineConstantExpr):
                return index.value, index.value
            (low, high), (other, most) = ends(index.lhs), ends(index.rhs)
            if isinstance(index, ir.AffineAddExpr):
                return low + other, high + most
            if not isinstance(other, int) or other != most or (other < 1 and not isinstance(index, ir.AffineMulExpr)):
                raise Error(f"its index {index} is not affine")
            if isinstance(index, ir.AffineMulExpr):
                return (low * other, high * other) if other > 0 else (0 - high * -other, 0 - low * -other)
            self.facts.require(low, 0, "an indexing map")
            up = (other - 1) * isinstance(index, ir.AffineCeilDivExpr)
            return (
                (0, other - 1)
                if isinstance(index, ir.AffineModExpr)
                else (derived(low, up, other), derived(high, up, other))
            )

        for operand, map in zip(op.operands, indexing_maps(op), strict=True):
            for index, axis, size in zip(results_of(map), axes_of(map), self.of(operand), strict=True):
                if axis is None and not blocked(index):
                    low, high = ends(index)
                    self._require_within(low, high + 1, size, "an indexing map")

    def known(self, value: ir.Value) -> Size | None:
        """Returns what an integer that was in the function stands for, if that is a size."""
        size = self._indices.get(value)
        return size if size is None else self.facts.simplest(size)

    def size(self, index: Index) -> Size:
        """Returns what an index that was in the function stands for."""
        return self._size(index.value) if index.static is None else index.static

    def index(self, size: Size) -> Index:
        """Computes `size` from the function's arguments, once, at the top.

        Upstream's bufferization is quadratic in the uses of a tensor, and each op slows every later pass.
        """
        if isinstance(size, int):
            return Index(size)
        if size not in self._computed:
            with ir.InsertionPoint(self._top()):
                for name in (name for name in names_in(size) if name not in self._read):
                    position, axis, factor = self._sources[name]
                    self._read[name] = dim(self._arguments[position], axis) // factor
                self._computed[size] = index = sizes.evaluate(size, self._read, Index)
            self._indices[index.value] = size
        return self._computed[size]

    def _top(self) -> ir.OpView | ir.Block:
        """Returns the first op after the constants, and after what `index` has emitted."""
        block, pending = self._arguments[0].owner, {each.value for each in self._computed.values()}
        for op in block.operations:
            if not pending and not isinstance(op, arith.ConstantOp):
                return op
            pending.difference_update(op.results)
        return block

    def empty(self, shape: Shape, element: ir.Type) -> ir.Value:
        return self.record(empty([self.index(size) for size in shape], element), shape)

    def copy(self, source: ir.Value, axes: Sequence[int | None], shape: Shape) -> ir.Value:
        """Emits a transpose or a broadcast: axis i of `source` is axis `axes[i]` of the copy."""
        maps = [projection(len(shape), axes), ir.AffineMap.get_identity(len(shape))]
        return self.record(copy(source, self.empty(shape, element_of(source)), maps), shape)

    def turn_operand(self, op: ir.OpView, position: int, order: Sequence[int]) -> None:
        """Makes a generic read a transposed copy of an operand, whose axes are the old ones in `order`."""
        source, maps = op.operands[position], indexing_maps(op)
        places = [order.index(axis) for axis in range(len(order))]
        op.operands[position] = self.copy(source, places, tuple(self.of(source)[axis] for axis in order))
        maps[position] = ir.AffineMap.get(maps[position].n_dims, 0, [maps[position].results[axis] for axis in order])
        op.attributes["indexing_maps"] = structured.maps_attribute(maps)

    def record(self, value: ir.Value, shape: Shape) -> ir.Value:
        """Notes the shape of a value that the caller has built."""
        self._shapes[value] = shape
        return value

    def replace(self, op: ir.OpView, results: Iterable[ir.Value]) -> None:
        """Replaces an op by values with as many elements as its results, and notes their shapes."""
        with before(op):
            fitted = [
                self.record(
                    cast_tensor(self.reshape(new, self.of(old)) if new in self._shapes else new, old.type), self.of(old)
                )
                for old, new in zip(op.results, results, strict=True)
            ]
        for old in op.results:
            del self._shapes[old]  # since a new value may get its address
        replace(op, fitted)

    def reshape(self, value: ir.Value, shape: Shape) -> ir.Value:
        """Gives `value` that shape, with its elements in the same order and exactly the type that this implies."""
        while self.of(value) != shape and is_reshape(value.owner):
            value = value.owner.operands[0]
        source = self.of(value)
        value = self.record(cast_tensor(value, tensor_type(source, element_of(value))), source)
        if source == shape:
            return value
        if (groups := grouping(source, shape)) is not None:
            return self.record(collapse(value, groups), shape)
        if (groups := grouping(shape, source)) is None:
            value = self.record(collapse(value, [range(len(source))]), (product(source),))
            groups = [range(len(shape))]
        return self.record(expand(value, groups, [self.index(size) for size in shape]), shape)

    def _name_arguments(self, function: func.FuncOp) -> None:
        noted = argument_notes(function)
        given = list(map(noted_shape, noted))
        self._names = {
            value: notes["name"] for value, notes in zip(self._arguments, noted, strict=True) if "name" in notes
        }
        for size in itertools.chain.from_iterable(filter(None, given)):
            self.facts.introduce(names_in(size))
        unused = (name for number in itertools.count() if (name := f"d{number}") not in self.facts.ages)
        for argument, shape in zip(self._arguments, given, strict=True):
            if not isinstance(argument.type, ir.ShapedType):
                continue
            if not isinstance(argument.type, ir.RankedTensorType):
                raise Error(f"it takes {argument.type}; expected ranked tensors")
            if shape is None:
                shape = tuple(self._new_name(next(unused)) if size == DYNAMIC else size for size in argument.type.shape)
            if len(shape) != argument.type.rank:
                raise Error(f"gemmc.shape {sizes.spell(shape)} does not fit {argument.type}")
            self._define(argument, shape)

    def _new_name(self, name: str) -> Dynamic:
        self.facts.introduce([name])
        return Dynamic(1, (name,))

    def _define(self, value: ir.Value, shape: Sequence[Size]) -> None:
        self._shapes[value] = tuple(shape)
        if self._seen.setdefault((value.type, *shape), value) is value:
            for size, declared in zip(shape, value.type.shape, strict=True):
                self.facts.require_defined(size)
                self.facts.equate(size, size if declared == DYNAMIC else declared)
            check_shape(self.of(value))

    def _visit_all(self, block: ir.Block) -> None:
        for op in block.operations:
            self._visited = op
            if isinstance(op, linalg.GenericOp | linalg.FillOp):  # most of all the ops
                self.loops(op)
                for result, destination in zip(reversed(op.results), reversed(op.operands), strict=False):
                    self._shapes[result] = self._shapes[destination]
                continue
            if (names := _REPEATED.get(type(op))) is None:
                self._visit(op)
                continue
            operands = (
                self._shapes[each] if each in self._shapes else self._indices.get(each, each) for each in op.operands
            )
            key = type(op), (result := op.results[0]).type, *map(op.attributes.__getitem__, names), *operands
            if (shape := self._seen.get(key)) is None:
                self._visit(op)
                self._seen[key] = self._shapes[result]
            else:
                self._shapes[result] = shape

    def _visit(self, op: ir.OpView) -> None:
        if (has_loops := is_structured(op)) or name_of(op).startswith("gemmc."):  # both write into their last operands
            if has_loops:
                self.loops(op)
            for result, destination in zip(op.results, op.operands[-len(op.results) :], strict=False):
                self._define(result, self.of(destination))
        elif isinstance(op, tensor.EmptyOp | tensor.SplatOp):
            self._define(op.result, self._mixed(op.result.type.shape, op.dynamicSizes))
        elif isinstance(op, tensor.CastOp):
            self._define(op.result, self.of(op.source))
        elif isinstance(op, tensor.CollapseShapeOp):
            source = self.of(op.src)
            self._define(op.result, [product(source[axis] for axis in integers(group)) for group in op.reassociation])
        elif isinstance(op, tensor.ExpandShapeOp):
            shape = self._mixed(integers(op.static_output_shape), op.output_shape)
            for size, group in zip(self.of(op.src), op.reassociation, strict=True):
                self.facts.equate(size, product(shape[axis] for axis in integers(group)))
            self._define(op.result, shape)
        elif isinstance(op, arith.ConstantOp) and isinstance(op.result.type, ir.RankedTensorType):
            self._define(op.result, op.result.type.shape)
        elif isinstance(op, tensor.PadOp):
            margins = (self._mixed(integers(op.static_low), op.low), self._mixed(integers(op.static_high), op.high))
            by_axis = zip(self.of(op.source), *margins, strict=True)
            self._define(op.result, [size + low + high for size, low, high in by_axis])
            for size, padded in zip(self.of(op.source), self.of(op.result), strict=True):
                self.facts.require(size, int(size != padded), "a padded axis")
        elif isinstance(op, tensor.ConcatOp):
            (first, *others), axis = map(self.of, op.inputs), op.dim.value
            for other in others:
                self._equate_all(first[:axis] + first[axis + 1 :], other[:axis] + other[axis + 1 :])
            self._define(
                op.result, [*first[:axis], sum((each[axis] for each in others), first[axis]), *first[axis + 1 :]]
            )
        elif isinstance(op, tensor.ExtractOp):
            for index, size in zip(map(self._size, op.indices), self.of(op.tensor), strict=True):
                self._require_within(index, index + 1, size, "an index")
        elif name_of(op) == "cf.assert":
            self._learn(op.operands[0], read_attribute(op, "msg"))
        elif isinstance(op, tensor.ExtractSliceOp):
            self._define(op.result, self._slice(op, op.source, op.result))
        elif isinstance(op, tensor.InsertSliceOp):
            self._equate_all(self.of(op.source), self._slice(op, op.dest, op.source))
            self._define(op.result, self.of(op.dest))
        elif isinstance(op, scf.ForOp):
            self._visit_loop(op)
        elif isinstance(op, arith.SubIOp) and (counter := self._counted_down(op)):
            self._counters[op.result] = counter
        elif len(op.results) == 1 and isinstance(op.result.type, ir.IndexType | ir.IntegerType):
            if (known := self._evaluate(op)) is not None:
                self._indices[op.result] = known
        elif any(isinstance(result.type, ir.ShapedType) for result in op.results):
            raise Error("its shape does not follow from the function's arguments")

    def _equate_all(self, left: Shape, right: Shape) -> None:
        for one, other in zip(left, right, strict=True):
            self.facts.equate(one, other)

    def _visit_loop(self, op: scf.ForOp) -> None:
        if (self._size(op.lowerBound), self._size(op.step)) != (0, 1):
            raise Error("a loop must count from 0 in steps of 1")
        self._counters[op.induction_variable] = 0, self._size(op.upperBound)
        for start, carried in zip(op.initArgs, op.inner_iter_args, strict=True):
            self._define(carried, self.of(start))
        self._visit_all(op.body)
        for start, last, result in zip(op.initArgs, terminator(op).operands, op.results, strict=True):
            self._equate_all(self.of(start), self.of(last))
            self._define(result, self.of(start))

    def _counted_down(self, op: arith.SubIOp) -> tuple[int, Size] | None:
        """Recognizes `count - counter - 1`, at which a loop that runs backwards reads."""
        if op.rhs in self._counters and self._counters[op.rhs] == (0, self._size(op.lhs)):
            return 1, self._size(op.lhs)
        if op.lhs in self._counters and self._counters[op.lhs][0] == self._size(op.rhs):
            return 0, self._counters[op.lhs][1]
        return None

    def _slice(self, op: ir.OpView, whole: ir.Value, part: ir.Value) -> Shape:
        """Returns the shape of `part`, and requires that it lies inside `whole`."""
        shape, moving = self._mixed(integers(op.static_sizes), op.sizes), iter(op.offsets)
        steps, purpose = self._mixed(integers(op.static_strides), op.strides), self._purpose(op, whole)
        for offset, size, step, extent in zip(integers(op.static_offsets), shape, steps, self.of(whole), strict=True):
            if not isinstance(step, int) or step == 0:
                raise Error("a slice must have static strides other than 0")
            if offset == DYNAMIC and (start := next(moving)) in self._counters:
                least, count = self._counters[start]
                if (least, self.facts.simplest(count), size) != (0, extent, 1):
                    raise Error(
                        "a slice at a loop's counter must take one index of an axis that is as long as the loop"
                    )
                continue
            first = self._size(start) if offset == DYNAMIC else offset
            if step > 0:
                self._require_within(first, first + size * step - (step - 1), extent, purpose)
            else:
                self._require_within(first + -step - size * -step, first + 1, extent, purpose)
        return tuple(shape[axis] for axis in kept_axes(op, part))

    def _purpose(self, slice: ir.OpView, whole: ir.Value) -> str:
        if not isinstance(slice, tensor.InsertSliceOp) or whole not in self._names:
            return "a slice"
        return f"the write to {self._names[whole]!r}"

    def _require_within(self, start: Size, stop: Size, extent: Size, purpose: str) -> None:
        spare = extent - stop
        if any(isinstance(each, int) and each < 0 for each in (start, spare)):
            raise Error(f"{purpose} from {start} to {stop} does not lie in an axis of {extent}")
        self.facts.require(start, 0, purpose)
        self.facts.require(spare, 0, purpose)

    def _learn(self, condition: ir.Value, message: str) -> None:
        """Has each call check an assertion that compares two sizes, which then holds."""
        compare = condition.owner
        if self.known(condition) == 0:
            raise Error(f"it always fails: {message:.200}")
        if not isinstance(compare, arith.CmpIOp) or self.known(condition) == 1:
            return
        left, right = map(self.known, compare.operands)
        predicate = arith.CmpIPredicate(compare.predicate.value).name
        if left is None or right is None or predicate == "ne" or predicate.startswith("u"):
            return
        if predicate != "eq":
            self.facts.require(surplus(predicate, left, right), 0, f"the assertion {message!r:.200}")
        elif not self.facts.solve(left, right):
            return
        self._indices[condition] = 1

    def _evaluate(self, op: ir.OpView) -> Size | None:
        if isinstance(op, arith.ConstantOp):
            return abs(int(op.value.value)) if str(op.result.type) == "i1" else int(op.value.value)
        if isinstance(op, tensor.DimOp):
            axis, shape = self._size(op.index), self.of(op.source)
            if not isinstance(axis, int) or not 0 <= axis < len(shape):
                raise Error(f"its tensor has no axis {axis}")
            return shape[axis]
        size = size_from(op, list(map(self.known, op.operands))) if name_of(op) in SIZE_OPS else None
        if size is not None and "div" in name_of(op):
            self.facts.require_defined(size)
        return size if size is None or len(factors(size)[1]) <= MAX_RANK else None

    def _size(self, value: ir.Value) -> Size:
        if value not in self._indices:
            raise Error(
                f"a size or an offset from {_made_by(value)} is no sum, product or quotient of the arguments' sizes"
            )
        return self.facts.simplest(self._indices[value])

    def _mixed(self, static: Sequence[int], dynamic: Sequence[ir.Value]) -> Shape:
        operands = iter(dynamic)
        return tuple(self._size(next(operands)) if size == DYNAMIC else size for size in static)


def _made_by(value: ir.Value) -> str:
    return "a loop's counter" if isinstance(value.owner, ir.Block) else f"'{name_of(value.owner)}'"


def kept_axes(slice: ir.OpView, part: ir.Value) -> list[int]:
    """Lists the axes of the whole tensor that a slice keeps. It may drop those of size 1."""
    wanted, kept = list(part.type.shape), list[int]()
    for axis, size in enumerate(integers(slice.static_sizes)):
        if wanted[len(kept) :][:1] == [size]:
            kept.append(axis)
    return kept
