"""A tensor as a view of stored elements, behind the reshapes, transposes, broadcasts and slices that lead to it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

from ..core.sizes import Shape, Size, product, quotient
from .attributes import integers
from .index import Index, select
from .lookups import all_of, flattened, is_below, less, unravel
from .mlir import DYNAMIC, arith, before, body_of, inline, ir, tensor
from .reshapes import is_reshape
from .scalars import element_of
from .shapes import Shapes, kept_axes
from .structured import axes_of, counters, indexing_maps, indices_at, is_conversion, is_copy, with_inputs

Reader = Callable[[Sequence[Index]], ir.Value]  # emits, in a body, the element at a position


class Run(NamedTuple):
    """Elements that lie evenly apart. An axis is one run, or several if it was merged from axes that lie apart."""

    size: Size
    stride: Size


class Strided(NamedTuple):
    root: ir.Value
    axes: tuple[tuple[Run, ...], ...]  # with no run of size 1
    origin: tuple[Run, ...] = ()  # the first element lies past all of these

    @classmethod
    def whole(cls, value: ir.Value, shapes: Shapes) -> Strided:
        shape = shapes.of(value)
        runs = (Run(size, product(shape[axis + 1 :])) for axis, size in enumerate(shape))
        return cls(value, tuple((run,) * (run.size != 1) for run in runs))

    @classmethod
    def of(cls, value: ir.Value, shapes: Shapes, may_be_narrower: bool = False) -> Strided:
        """Looks as far behind the value as it can. If the root `may_be_narrower`, that is past a cast from 16 bits."""
        steps = []
        while _is_view(op := value.owner) or (may_be_narrower and _only_widens(op)):
            steps.append(op)
            value = op.operands[0]
        view = cls.whole(value, shapes)
        for op in reversed(steps):
            step = (
                cls._reshaped
                if is_reshape(op)
                else cls._sliced
                if isinstance(op, tensor.ExtractSliceOp)
                else cls._moved
            )
            view = (
                step(view, op, shapes)
                or step(cls.whole(op.operands[0], shapes), op, shapes)
                or cls.whole(op.result, shapes)
            )
        return view

    def regrouped(self, shape: Shape) -> Strided | None:
        """Returns the same elements in that shape, unless one of its axes would end inside a run."""
        runs, axes = merged([run for axis in self.axes for run in axis]), []
        for size in reversed(shape):
            own: list[Run] = []
            while size != 1:
                if not runs:
                    return None
                if (rest := quotient(size, runs[-1].size)) is not None:
                    own, size = [runs.pop(), *own], rest
                elif (rest := quotient(runs[-1].size, size)) is not None:
                    stride = runs.pop().stride
                    runs.append(Run(rest, stride * size))
                    own, size = [Run(size, stride), *own], 1
                else:
                    return None
            axes.append(tuple(own))
        return self._replace(axes=tuple(reversed(axes)))

    @property
    def is_one_run(self) -> bool:
        return [run.stride for run in merged([run for axis in self.axes for run in axis])] == [1]

    def offset(self, shapes: Shapes) -> Index:
        return sum((shapes.index(run.size) * shapes.index(run.stride) for run in self.origin), Index(0))

    def reader(self, shapes: Shapes) -> Reader:
        """Emits what a body needs to read this view."""
        flat, origin = flattened(shapes, self.root), self.offset(shapes)
        axes = [[(shapes.index(size), shapes.index(stride)) for size, stride in axis] for axis in self.axes]

        def read(position: Sequence[Index]) -> ir.Value:
            number = origin
            for index, runs in zip(position, axes, strict=True):
                if any(stride.static != 0 for _, stride in runs):
                    for part, (_, stride) in zip(unravel(index, [size for size, _ in runs]), runs, strict=True):
                        number += part * stride
            return tensor.extract(flat, [number.value])

        return read

    def _reshaped(self, op: ir.OpView, shapes: Shapes) -> Strided | None:
        return self.regrouped(shapes.of(op.result))

    def _moved(self, op: ir.OpView, shapes: Shapes) -> Strided:
        read, written = map(axes_of, indexing_maps(op))
        sized = zip(written, shapes.of(op.result), strict=True)
        axes = (self.axes[read.index(loop)] if loop in read else (Run(size, 0),) * (size != 1) for loop, size in sized)
        return self._replace(axes=tuple(axes))

    def _sliced(self, op: ir.OpView, shapes: Shapes) -> Strided | None:
        moving, kept = iter(op.offsets), dict(zip(kept_axes(op, op.result), shapes.of(op.result), strict=True))
        axes, origin = [], self.origin
        cuts = zip(self.axes, integers(op.static_offsets), integers(op.static_strides), strict=True)
        for axis, (runs, static, step) in enumerate(cuts):
            start, size = shapes.known(next(moving)) if static == DYNAMIC else static, kept.get(axis, 1)
            if (start, step, size) != (0, 1, product(run.size for run in runs)):
                if start is None or step == DYNAMIC or len(runs) > 1:
                    return None
                stride = runs[0].stride if runs else 0
                runs, origin = (Run(size, stride * step),) * (size != 1), (*origin, Run(start, stride))
            axes += [runs] * (axis in kept)
        return Strided(self.root, tuple(axes), origin)


def merged(runs: Sequence[Run]) -> list[Run]:
    """Joins each run to the next, if it takes up where that one ends."""
    found: list[Run] = []
    for run in runs:
        is_joined = found and found[-1].stride == run.size * run.stride
        found.append(Run(found.pop().size * run.size, run.stride) if is_joined else run)
    return found


def only_moves(op: object) -> bool:
    if not is_copy(op) or not isinstance(op.operands[0].type, ir.ShapedType):  # type: ignore[attr-defined]
        return False
    source, result = indexing_maps(op)
    walked = [str(index) for index in source.results if str(index) != "0"]
    return result.is_permutation and len(set(axes_of(source)) - {None}) == len(walked)


def _is_view(op: object) -> bool:
    return is_reshape(op) or isinstance(op, tensor.ExtractSliceOp) or only_moves(op)


def _only_widens(op: ir.OpView) -> bool:
    if not is_conversion(op) or not all(map.is_permutation and map.n_dims for map in indexing_maps(op)):
        return False
    steps = [inner.name for inner in body_of(op)]
    return element_of(op.operands[0]).width == 16 and steps == ["arith.extf", "linalg.yield"]


def reader_of(value: ir.Value, shapes: Shapes, is_reread: bool = False) -> Reader:
    """Emits what a body needs to read a tensor where its elements lie. Padding is not stored either.

    One that `is_reread`, as by overlapping windows, is stored if the neighbours in its rows lie apart.
    """
    if not isinstance(value.type, ir.ShapedType):
        return lambda _: value
    if not isinstance(pad := value.owner, tensor.PadOp):
        view = Strided.of(value, shapes)
        is_apart = any(run.stride not in (0, 1) for axis in view.axes[-1:] for run in axis[-1:])
        return (Strided.whole(value, shapes) if is_reread and is_apart else view).reader(shapes)
    inner, moving, shape = reader_of(pad.source, shapes, is_reread), iter(pad.low), shapes.of(pad.source)
    lows = [Index(next(moving) if low == DYNAMIC else low) for low in integers(pad.static_low)]
    padded = [axis for axis, size in enumerate(shapes.of(value)) if size != shape[axis] or lows[axis].static != 0]
    extents = list(map(shapes.index, shape))

    def read(position: Sequence[Index]) -> ir.Value:
        inside, conditions = list(map(less, position, lows)), []
        for axis in padded:
            conditions.append(is_below(inside[axis], extents[axis]))
            inside[axis] = select(conditions[-1], inside[axis], 0)
        if not conditions:
            return inner(inside)
        return arith.select(
            all_of(conditions), inner(inside), *inline(body_of(pad), *(each.value for each in position))
        )

    return read


def read_in_body(op: ir.OpView, positions: Sequence[int], shapes: Shapes) -> None:
    """Replaces a generic by one whose body reads the inputs at those positions from where their elements lie."""
    inputs = list(zip(op.inputs, indexing_maps(op), strict=False))
    with before(op):
        readers = {at: reader_of(inputs[at][0], shapes) for at in positions}

    def scalars(*elements: ir.Value) -> list[ir.Value]:
        remaining, position = iter(elements), counters(inputs[0][1].n_dims)
        return [
            readers[at](indices_at(map, position)) if at in readers else next(remaining)
            for at, (_, map) in enumerate(inputs)
        ]

    shapes.replace(op, with_inputs(op, [each for at, each in enumerate(inputs) if at not in readers], scalars).results)
