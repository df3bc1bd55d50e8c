"""Recognizes an operand of a contraction as `(codes - zero_point) * scale + offset`.

The formula may be one `linalg.generic` or a chain of them, of any rank, with any of its parameters
left out. The codes may index a table, and a scale or an offset may have two levels.
It is restated for a matrix whose rows run along K.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from ..core.integers import ceildiv
from ..core.sizes import Shape, Size, factors, product
from ..ir.gather import look_up, looked_up, table_of
from ..ir.generics import Read, Reads, elementwise
from ..ir.mlir import arith, body_of, clone, find_all, ir, terminator, users
from ..ir.reshapes import behind_reshapes
from ..ir.scalars import convert, element_of, subtract, unwiden
from ..ir.shapes import Shapes
from ..ir.structured import Axis, Blocked, axes_of, blocked, indexing_maps, is_elementwise, results_of
from ..machine.encodings import Encoding
from ..machine.formats import FORMATS, Format, format_of_type

_MOST_OPS = 8  # that are searched for codes, only to explain


class Parameter(NamedTuple):
    """A scale, a zero point or an offset."""

    values: ir.Value  # [rows or 1, groups]
    format: Format
    for_each_row: bool
    group: int | None  # how much of K one value serves, if not all
    times: Parameter | None = None  # small integers for shorter groups, which multiply it, as in a K-quant
    shift: int = 0  # of its bits, where it shares a byte

    def read(self, row_loop: int, k_loop: int, stride: int | None = 1, to: str = "f32") -> Read:
        """Reads it in a loop over rows, and in one along K that covers `stride` at a time."""
        axes = (
            row_loop if self.for_each_row else None,
            Blocked(k_loop, self.group // stride) if self.group and stride else None,
        )
        return Read(
            self.values, axes, self.format, to, self.times and self.times.read(row_loop, k_loop, stride, to), self.shift
        )

    def multiplied_out(self, shapes: Shapes) -> Parameter:
        """Emits it with one level."""
        if not self.times:
            return self
        group, for_each_row = (
            math.gcd(self.group or 0, self.times.group or 0),
            self.for_each_row or self.times.for_each_row,
        )
        (rows, groups), (other_rows, other_groups) = (shapes.of(each.values) for each in (self, self.times))
        shape = rows if self.for_each_row else other_rows, groups if group == self.group else other_groups
        values = elementwise(shapes, shape, "f32", {"product": self.read(0, 1, group)}, lambda product: product)
        return Parameter(values, FORMATS["f32"], for_each_row, group or None)


@dataclass(frozen=True)
class Quantized:
    codes: ir.Value  # with the operand's shape
    format: Format
    scale: Parameter | None = None
    zero_point: Parameter | None = None
    offset: Parameter | None = None
    table: tuple[float, ...] = ()

    @property
    def encoding(self) -> Encoding:
        return Encoding(self.format, self.table)

    @property
    def parameters(self) -> list[Parameter]:
        """Every level of each that it has."""
        return [
            level
            for each in (self.scale, self.zero_point, self.offset)
            if each
            for level in (each, each.times)
            if level
        ]

    @property
    def groups(self) -> set[int]:
        return {each.group for each in self.parameters if each.group}

    @property
    def exact_format(self) -> str:
        """The format in which the zero point is taken from the codes."""
        return "s32" if self.format.is_integer else "f32"


def dequantize(
    codes: ir.Value, scale: ir.Value, zero_point: ir.Value | None, offset: ir.Value | None = None
) -> ir.Value:
    centred = codes if zero_point is None else subtract(codes, zero_point)
    scaled = arith.mulf(convert(centred, scale.type), scale)
    return scaled if offset is None else arith.addf(scaled, offset)


def dequantized(shapes: Shapes, codes: ir.Value, encoding: Encoding, parameters: Reads) -> ir.Value:
    """Emits the formula on a tensor of codes, in the form that `recognize` reads."""
    shape, table = shapes.of(codes), table_of(encoding) if encoding.table else None
    formats = (FORMATS["u8"], "u8") if table else (encoding.codes, "s32" if encoding.is_integer else "f32")

    def body(codes: ir.Value, **scalars: ir.Value) -> ir.Value:
        return dequantize(look_up(table, codes, encoding) if table else codes, **scalars)

    return elementwise(shapes, shape, "f32", {"codes": Read(codes, range(len(shape)), *formats), **parameters}, body)


def recognize(operand: ir.Value, k_axis: int, shapes: Shapes) -> Quantized | str | None:
    """Reads the operand as the formula. Returns why it is not, or None if it does not come from codes at all.

    It emits what gives the parameters their form, which is dead if the caller then has no use for it.
    """
    if (formula := _formula_of(root := behind_reshapes(operand))) is None:
        return _why_no_formula(root, shapes)
    codes, *leaves = formula
    assert codes is not None
    matrix = _RowsAndDepth(shapes, shapes.of(root), shapes.of(operand), k_axis)
    parameters = [leaf and matrix.parameter(leaf) for leaf in leaves]
    if parameters.count(None) != leaves.count(None):
        return "a reshape has cut across their scales"
    if leaves[1] and not _may_be_in_range(leaves[1].source, codes.format):
        return "their zero point is outside the codes' range"
    scale, zero_point, offset = parameters
    if zero_point and not (
        zero_point.format.is_integer and not zero_point.shift and Encoding(codes.format, codes.table).is_integer
    ):
        offset, zero_point = matrix.as_offset(zero_point, scale, offset), None
    source = shapes.reshape(codes.source, shapes.of(operand))
    return Quantized(source, codes.format, scale, zero_point, offset, codes.table)


def _why_no_formula(tensor: ir.Value, shapes: Shapes) -> str | None:
    """Looks for codes behind the elementwise ops that make a tensor."""
    pending, seen, count = [tensor], set[ir.OpView](), product(shapes.of(tensor))
    while pending and len(seen) < _MOST_OPS and isinstance(element_of(tensor), ir.FloatType):
        if (op := pending.pop().owner) in seen or not is_elementwise(op):
            continue
        seen.add(op)
        for source, scalar in zip(op.inputs, body_of(op).arguments, strict=False):
            format = format_of_type(scalar.type)
            if format and format.is_code and not all(isinstance(user, arith.CmpIOp) for user in users(scalar)):
                if not isinstance(element_of(tensor), ir.F32Type):
                    return "that rounds them, which a product of their codes would not do"
                return "they are not computed as `(codes - zero_point) * scale + offset`, in f32, with a code for each"
            pending += [behind_reshapes(source)] * (product(shapes.of(source)) == count)
    return None


def is_dequantized(operand: ir.Value) -> bool:
    return _formula_of(behind_reshapes(operand)) is not None


def _formula_of(tensor: ir.Value) -> list[_Leaf | None] | None:
    if not _is_pointwise(tensor.owner) or not isinstance(element_of(tensor), ir.F32Type):
        return None
    return _formula(_Scalar(tensor.owner, terminator(tensor.owner).operands[0]))


def _may_be_in_range(zero_point: ir.Value, format: Format) -> bool:
    is_literal = isinstance(zero_point.owner, arith.ConstantOp) and isinstance(zero_point.owner.value, ir.IntegerAttr)
    return not is_literal or zero_point.type.width <= 8 or format.low <= zero_point.owner.value.value <= format.high + 1


class _Leaf(NamedTuple):
    source: ir.Value  # a tensor or a scalar
    axes: list[Axis]
    format: Format
    table: tuple[float, ...] = ()
    shift: int = 0
    times: _Leaf | None = None


def _is_pointwise(op: ir.OpView) -> bool:
    if not is_elementwise(op) or len(op.results) != 1:
        return False
    return bool(indexing_maps(op)[-1] == ir.AffineMap.get_identity(op.result.type.rank))


class _Scalar(NamedTuple):
    """A value in the body of `op`. Every op that it leads to has the same loops."""

    op: ir.OpView
    value: ir.Value

    def definitions(self) -> Iterator[_Scalar]:
        """Yields this value and, while it is only passed on, the same in the ops before."""
        scalar = self
        while True:
            yield scalar
            leaf = scalar._read(scalar.value)
            if not leaf or leaf[1] != list(range(self.op.result.type.rank)) or not _is_pointwise(leaf[0].owner):
                return
            scalar = _Scalar(leaf[0].owner, terminator(leaf[0].owner).operands[0])

    def operands(self, kind: type) -> list[_Scalar]:
        """Returns the operands of the op that computes this value, if it is of that kind."""
        *_, (op, value) = self.definitions()
        is_wanted = any(value in list(each.results) for each in find_all(op, kind))
        return [_Scalar(op, operand) for operand in value.owner.operands] if is_wanted else []

    def leaves(self, are_codes: bool = False) -> list[_Leaf]:
        """Lists the stored numbers that this value is, widened at most, nearest first. Codes may index a table."""
        found = []
        for op, value in self.definitions():
            stored, format = unwiden(value)
            if are_codes and (lookup := looked_up(value)) and (read := _Scalar(op, value)._read(lookup[0])):
                found.append(_Leaf(*read, lookup[1].codes, lookup[1].table))
            is_outside = isinstance(stored.owner, ir.OpView) and stored.owner.operation.parent != op.operation
            if format and (is_outside or isinstance(stored.owner, arith.ConstantOp)):
                found.append(_Leaf(stored, [], format))
            elif format and (read := _Scalar(op, value)._read(stored)):
                found.append(_Leaf(read[0], read[1], format))
            elif format and format.bits < 8 and not are_codes and isinstance(stored.owner, arith.ShRUIOp):
                read, amount = _Scalar(op, value)._read(stored.owner.lhs), stored.owner.rhs.owner
                if read and isinstance(amount, arith.ConstantOp):
                    found.append(_Leaf(*read, format, shift=amount.value.value))
        return found

    def parameter(self) -> list[_Leaf]:
        """Lists the one stored number that this is, or the product of one and a small integer, if it is either."""
        factors = [leaf for each in self.operands(arith.MulFOp) for leaf in each.leaves()[-1:]]
        factors.sort(key=lambda leaf: leaf.format.is_integer)
        has_levels = [leaf.format.is_integer and leaf.format.is_code for leaf in factors] == [False, True]
        return self.leaves()[-1:] or [factors[0]._replace(times=factors[1]) for _ in range(has_levels)]

    def _read(self, value: ir.Value) -> tuple[ir.Value, list[Axis]] | None:
        if value not in list(body_of(self.op).arguments)[:-1]:
            return None
        map = indexing_maps(self.op)[value.arg_number]
        axes: list[Axis] = [blocked(each) or axis for each, axis in zip(results_of(map), axes_of(map), strict=True)]
        return self.op.operands[value.arg_number], axes


def _formula(scalar: _Scalar) -> list[_Leaf | None] | None:
    """Finds the codes, the scale, the zero point and the offset."""
    for scaled, offset in _without(arith.AddFOp, scalar):
        for centred, scale in _without(arith.MulFOp, scaled):
            for codes, zero_point in _without_zero_point(centred):
                every_axis = list(range(scalar.op.result.type.rank))
                for leaf in codes.leaves(are_codes=True):
                    if leaf.format.is_code and leaf.axes == every_axis:
                        return [leaf, scale, zero_point, offset]
    return None


def _without(kind: type, scalar: _Scalar) -> Iterator[tuple[_Scalar, _Leaf | None]]:
    """Yields the ways to see `scalar` as something combined with a parameter, or with none."""
    operands = scalar.operands(kind)
    for rest, parameter in (operands, operands[::-1]) if operands else ():
        yield from ((rest, leaf) for leaf in parameter.parameter())
    yield scalar, None


def _without_zero_point(scalar: _Scalar) -> Iterator[tuple[_Scalar, _Leaf | None]]:
    integers = [each for each in scalar.operands(arith.SIToFPOp) if each.value.type.width == 32]
    operands = integers[0].operands(arith.SubIOp) if integers else scalar.operands(arith.SubFOp)
    if operands:
        yield from ((operands[0], leaf) for leaf in operands[1].leaves()[-1:])
    yield scalar, None


class _RowsAndDepth:
    """The formula's loops, divided between the rows of the operand and its K."""

    def __init__(self, shapes: Shapes, loops: Shape, matrix: Shape, k_axis: int) -> None:
        self.shapes, self.loops, self.rows, self.depth = shapes, loops, matrix[1 - k_axis], matrix[k_axis]
        varying = [axis for axis, size in enumerate(loops) if size != 1]
        splits = ((varying[:count], varying[count:]) for count in range(len(varying) + 1))
        sides = next((each for each in splits if product(loops[axis] for axis in each[0]) == matrix[0]), ([], []))
        self.row_loops, self.k_loops = sides[1 - k_axis], sides[k_axis]

    def parameter(self, leaf: _Leaf) -> Parameter | None:
        sizes = self.shapes.of(leaf.source)
        used = [each for each, size in zip(leaf.axes, sizes, strict=True) if each is not None and size != 1]
        blocks = dict(each if isinstance(each, Blocked) else (each, 1) for each in used)
        if not blocks.keys() <= {*self.row_loops, *self.k_loops}:
            return None
        row_loops = self.row_loops if blocks.keys() & self.row_loops else []
        count = max((position for position, loop in enumerate(self.k_loops, 1) if loop in blocks), default=0)
        k_loops = self.k_loops[:count]
        extents: dict[int, Size] = {loop: self.loops[loop] for loop in row_loops + k_loops}
        group = None
        if k_loops:
            block, extent = blocks.pop(k_loops[-1]), factors(extents[k_loops[-1]])[0]
            if count > 1 and extent % block:
                return None
            extents[k_loops[-1]] = ceildiv(extent, block)
            group = block * factors(product(self.loops[loop] for loop in self.k_loops[count:]))[0]
        if any(block != 1 for block in blocks.values()):
            return None
        shape = self.rows if row_loops else 1, product(extents[loop] for loop in k_loops)
        values, times = (
            self.shapes.reshape(self._spread(leaf, extents), shape),
            leaf.times and self.parameter(leaf.times),
        )
        if leaf.times and not times:
            return None
        found = Parameter(values, leaf.format, bool(row_loops), group, times, leaf.shift)
        return found if times and times.group else found.multiplied_out(self.shapes)

    def as_offset(self, zero_point: Parameter, scale: Parameter | None, offset: Parameter | None) -> Parameter:
        """Emits `offset - zero_point * scale`, for a zero point that is no code."""
        named = {"zero_point": zero_point, "scale": scale, "offset": offset}
        given = [level for each in named.values() if each for level in (each, each.times) if level]
        group, for_each_row = math.gcd(*(each.group or 0 for each in given)), any(each.for_each_row for each in given)

        def body(zero_point: ir.Value, scale: ir.Value | None, offset: ir.Value | None) -> ir.Value:
            lowered = zero_point if scale is None else arith.mulf(zero_point, scale)
            return arith.negf(lowered) if offset is None else arith.subf(offset, lowered)

        shape = self.rows if for_each_row else 1, ceildiv(factors(self.depth)[0], group) if group else 1
        values = elementwise(
            self.shapes, shape, "f32", {name: each and each.read(0, 1, group) for name, each in named.items()}, body
        )
        return Parameter(values, FORMATS["f32"], for_each_row, group or None)

    def _spread(self, leaf: _Leaf, extents: dict[int, Size]) -> ir.Value:
        """Emits a tensor with one axis for each loop of `extents`, in that order."""
        order, source = list(extents), leaf.source
        loops = (axis.loop if isinstance(axis, Blocked) else axis for axis in leaf.axes)
        sized = zip(loops, self.shapes.of(source), strict=True)
        axes = [order.index(loop) if size != 1 and loop in extents else None for loop, size in sized]
        if not isinstance(source.type, ir.ShapedType):
            source = clone(source.owner, {}).result if isinstance(source.owner, arith.ConstantOp) else source
        elif [axis for axis in axes if axis is not None] == list(range(len(order))):
            return source
        return self.shapes.copy(source, axes, tuple(extents.values()))
