"""Symbolic shapes for a function on tensors, and the reshapes between them.

MLIR's `?` says that a size is dynamic but not which. This analysis gives each a name, and learns
from the ops which names are one and the same.
"""

import itertools
import math
from collections.abc import Sequence

from .annotations import argument_notes, noted_shape
from .blocking import ceildiv
from .errors import Error
from .index import Index, IndexLike, dim, split_mixed
from .mlir import DYNAMIC, arith, func, integers, ir, refuse, tensor
from .scalars import element_of
from .sizes import Dynamic, Shape, Size, check_shape, factors, product, quotient, sources, spell, substitute
from .structured import axes_of, blocked, empty, generic, indexing_maps, is_structured, projection, results_of


class Shapes:
    def __init__(self, function: func.FuncOp) -> None:
        self._arguments = list(function.arguments)
        self._shapes: dict[ir.Value, Shape] = {}
        self._indices: dict[ir.Value, Size] = {}
        self._known: dict[str, Size] = {}
        self._age: dict[str, int] = {}
        op = function
        try:
            self._name_arguments(function)
            for op in function.entry_block.operations:
                self._visit(op)
            op = function
            self._sources = sources(self.of(argument) for argument in self._arguments)
        except Error as error:
            raise refuse(op, f"cannot be compiled: {error}") from None

    def of(self, value: ir.Value) -> Shape:
        if not isinstance(value.type, ir.ShapedType):
            return ()
        return tuple(substitute(size, self._known) for size in self._shapes[value])

    def loops(self, op: ir.OpView) -> Shape:
        """The extent of each loop of a structured op."""
        maps = indexing_maps(op)
        extents: dict[int, Size] = {}
        for operand, map in zip(op.operands, maps, strict=True):
            for axis, size in zip(axes_of(map), self.of(operand), strict=True):
                if axis is not None:
                    self._equate(extents.setdefault(axis, size), size)
        loops = tuple(substitute(extents[axis], self._known) for axis in range(maps[0].n_dims))
        for operand, map in zip(op.operands, maps, strict=True):
            for block, size in zip([blocked(each) for each in results_of(map)], self.of(operand), strict=True):
                if block is not None:
                    if not isinstance(extent := loops[block.loop], int):
                        raise Error(f"it divides the size {extent} into blocks, so that size must be static")
                    self._equate(size, ceildiv(extent, block.size))
        return loops

    def index(self, size: Size) -> Index:
        """Emits the computation of `size` from the function's arguments."""
        factor, names = factors(size)
        places = (self._sources[name] for name in names)
        terms = (dim(self._arguments[position], axis) // by for position, axis, by in places)
        return math.prod(terms, start=Index(factor))

    def empty(self, shape: Shape, element: ir.Type) -> ir.Value:
        return self.record(empty([self.index(size) for size in shape], element), shape)

    def copy(self, source: ir.Value, axes: Sequence[int | None], shape: Shape) -> ir.Value:
        """A transpose or a broadcast: axis i of `source` is axis `axes[i]` of the copy."""
        maps = [projection(len(shape), axes), ir.AffineMap.get_identity(len(shape))]
        op = generic([source], [self.empty(shape, element_of(source))], maps, lambda item, _: [item])
        return self.record(op.result, shape)

    def record(self, value: ir.Value, shape: Shape) -> ir.Value:
        """Notes the shape of a value that the caller has built."""
        self._shapes[value] = shape
        return value

    def reshape(self, value: ir.Value, shape: Shape) -> ir.Value:
        """`value` with the same elements in the same order, and exactly the type that `shape` implies."""
        while self.of(value) != shape and is_reshape(value.owner):
            value = value.owner.operands[0]
        source = self.of(value)
        value = self.record(cast_tensor(value, tensor_type(source, element_of(value))), source)
        if source == shape:
            return value
        if (groups := _grouping(source, shape)) is not None:
            return self.record(collapse(value, groups), shape)
        if (groups := _grouping(shape, source)) is None:
            value = self.record(collapse(value, [range(len(source))]), (product(source),))
            groups = [range(len(shape))]
        return self.record(expand(value, groups, [self.index(size) for size in shape]), shape)

    def _name_arguments(self, function: func.FuncOp) -> None:
        given = [noted_shape(notes) for notes in argument_notes(function)]
        for size in itertools.chain.from_iterable(filter(None, given)):
            self._age.update({name: len(self._age) for name in factors(size)[1] if name not in self._age})
        unused = (name for number in itertools.count() if (name := f"d{number}") not in self._age)
        for argument, shape in zip(self._arguments, given, strict=True):
            if not isinstance(argument.type, ir.ShapedType):
                continue
            if not isinstance(argument.type, ir.RankedTensorType):
                raise Error(f"it takes {argument.type}; expected ranked tensors")
            if shape is None:
                shape = tuple(self._new_name(next(unused)) if size == DYNAMIC else size for size in argument.type.shape)
            if len(shape) != argument.type.rank:
                raise Error(f"gemmc.shape {spell(shape)} does not fit {argument.type}")
            self._define(argument, shape)

    def _new_name(self, name: str) -> Dynamic:
        self._age[name] = len(self._age)
        return Dynamic(1, (name,))

    def _define(self, value: ir.Value, shape: Sequence[Size]) -> None:
        self._shapes[value] = tuple(shape)
        for size, declared in zip(shape, value.type.shape, strict=True):
            if declared != DYNAMIC:
                self._equate(size, declared)
        check_shape(self.of(value))

    def _visit(self, op: ir.OpView) -> None:
        if is_structured(op):
            self.loops(op)
            for result, destination in zip(reversed(list(op.results)), reversed(list(op.operands)), strict=False):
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
                self._equate(size, product(shape[axis] for axis in integers(group)))
            self._define(op.result, shape)
        elif isinstance(op, arith.ConstantOp) and isinstance(op.result.type, ir.RankedTensorType):
            self._define(op.result, op.result.type.shape)
        elif len(op.results) == 1 and isinstance(op.result.type, ir.IndexType):
            self._indices[op.result] = self._evaluate(op)
        elif any(isinstance(result.type, ir.ShapedType) for result in op.results):
            raise Error("its shape does not follow from the function's arguments")

    def _evaluate(self, op: ir.OpView) -> Size:
        if isinstance(op, arith.ConstantOp):
            return int(op.value.value)
        if isinstance(op, tensor.DimOp):
            axis, shape = self._size(op.index), self.of(op.source)
            if isinstance(axis, int) and 0 <= axis < len(shape):
                return shape[axis]
        elif isinstance(op, arith.MulIOp):
            size = self._size(op.lhs) * self._size(op.rhs)
            check_shape((factors(size)[0] or 1, *(1 for _ in factors(size)[1])))
            return size
        elif isinstance(op, arith.DivUIOp | arith.DivSIOp):
            exact = quotient(self._size(op.lhs), self._size(op.rhs))
            if exact is not None:
                return exact
        raise Error("sizes must be the arguments' own sizes, or products or exact quotients of them")

    def _size(self, value: ir.Value) -> Size:
        if value not in self._indices:
            raise Error("a size must come from the shapes of the arguments")
        return substitute(self._indices[value], self._known)

    def _mixed(self, static: Sequence[int], dynamic: Sequence[ir.Value]) -> Shape:
        operands = iter(dynamic)
        return tuple(self._size(next(operands)) if size == DYNAMIC else size for size in static)

    def _equate(self, left: Size, right: Size) -> None:
        """Solves `left == right` for the youngest name that it can, so that the first names survive."""
        left, right = substitute(left, self._known), substitute(right, self._known)
        if left == right:
            return
        solutions: dict[str, Size] = {}
        for one, other in (left, right), (right, left):
            factor, names = factors(one)
            if len(names) == 1 and names[0] not in factors(other)[1] and (value := quotient(other, factor)):
                solutions[names[0]] = value
        if not solutions:
            raise Error(f"it needs the sizes {left} and {right} to be equal")
        name = max(solutions, key=self._age.__getitem__)
        learned = {name: solutions[name]}
        self._known = {key: substitute(size, learned) for key, size in self._known.items()} | learned


def is_reshape(op: object) -> bool:
    return isinstance(op, tensor.CollapseShapeOp | tensor.ExpandShapeOp | tensor.CastOp)


def behind_reshapes(value: ir.Value) -> ir.Value:
    while is_reshape(value.owner):
        value = value.owner.operands[0]
    return value


def tensor_type(shape: Shape, element: ir.Type) -> ir.RankedTensorType:
    return ir.RankedTensorType.get([size if isinstance(size, int) else DYNAMIC for size in shape], element)


def cast_tensor(value: ir.Value, type: ir.Type) -> ir.Value:
    return value if value.type == type else tensor.cast(type, value)


def _grouping(fine: Shape, coarse: Shape) -> list[range] | None:
    """The runs of axes of `fine` that merge into each axis of `coarse`, if there are such."""
    if len(coarse) >= len(fine):
        return None
    groups, start = [], 0
    for position, size in enumerate(coarse):
        stops = range(start + 1, len(fine) + 1) if position + 1 < len(coarse) else [len(fine)]
        stop = next((stop for stop in stops if stop > start and product(fine[start:stop]) == size), None)
        if stop is None:
            return None
        groups.append(range(start, stop))
        start = stop
    return groups


def _reassociation(groups: Sequence[range]) -> ir.ArrayAttr:
    i64 = ir.IntegerType.get_signless(64)
    return ir.ArrayAttr.get([ir.ArrayAttr.get([ir.IntegerAttr.get(i64, axis) for axis in group]) for group in groups])


def collapse(value: ir.Value, groups: Sequence[range]) -> ir.Value:
    if len(groups) == value.type.rank:
        return value
    merged = [value.type.shape[group.start : group.stop] for group in groups]
    shape = [DYNAMIC if DYNAMIC in sizes else math.prod(sizes) for sizes in merged]
    return tensor.collapse_shape(ir.RankedTensorType.get(shape, element_of(value)), value, _reassociation(groups))


def expand(value: ir.Value, groups: Sequence[range], sizes: Sequence[IndexLike]) -> ir.Value:
    if len(sizes) == value.type.rank:
        return value
    dynamic, static = split_mixed(sizes)
    type = ir.RankedTensorType.get(static, element_of(value))
    return tensor.expand_shape(type, value, _reassociation(groups), dynamic, static)
