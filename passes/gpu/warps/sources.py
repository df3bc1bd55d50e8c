"""An operand in global memory, as a thread reads a span of one of its rows.

Reading has two halves, so that a pipeline can put work between them: `fetch` only starts loads, and `finish` is the
first to use what they give. Past the edge of a matrix, a load is moved back inside it. Along M and N that is all,
since those sums are never stored. Along K the elements are then replaced by zeros.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from typing import NamedTuple, Self

from ...dialect.base import K, N, Operand
from ...dialect.gemm import Gemm
from ...ir.buffers import subview
from ...ir.index import Index, dim, select, values
from ...ir.lookups import is_below
from ...ir.mlir import arith, ir, refuse
from ...ir.scalars import bytes_of, constant, element_of, integer_type, like, widen
from ...ir.structured import axes_of, blocked, results_of
from ...machine.formats import Format
from ..ir.accesses import alignment_of, clamped, load, scalars_of
from ..ir.launches import create
from ..machine.instances import VECTOR_BYTES, alignment
from .decoding import decoded

_LEAST_ASYNCHRONOUS_BYTES = 4


class Source(ABC):
    span: int  # the most elements that are worth reading together
    k_axis = 1
    is_plain = False  # whether its bytes can be copied as they are

    @abstractmethod
    def fetch(self, row: Index, column: Index, span: int) -> list[ir.Value]: ...

    @abstractmethod
    def finish(self, fetched: Sequence[ir.Value], row: Index, column: Index, span: int) -> list[ir.Value]:
        """Returns the span's elements, in the type that is multiplied."""

    def before_loop(self, row: Index) -> None:  # noqa: B027  (most have nothing to do)
        """Loads what a row needs for all of K."""


class Matrix(Source):
    def __init__(
        self, view: ir.Value, format: Format, element: ir.Type, k_axis: int, vector: int, padded: Sequence[bool]
    ) -> None:
        self.view, self.format, self.element, self.vector, self.padded = view, format, element, vector, padded
        self.span, self.k_axis = VECTOR_BYTES // bytes_of(element), k_axis
        self.is_plain = element_of(view) == element and vector * bytes_of(element) >= _LEAST_ASYNCHRONOUS_BYTES

    def fetch(self, row: Index, column: Index, span: int) -> list[ir.Value]:
        return [load(self.view, self._place(row, column + at), self.vector) for at in range(0, span, self.vector)]

    def finish(self, fetched: Sequence[ir.Value], row: Index, column: Index, span: int) -> list[ir.Value]:
        if self.padded[self.k_axis]:
            fetched = [_or_zeros(self._is_within_k(row, column + i * self.vector), x) for i, x in enumerate(fetched)]
        return [widen(each, self.format, self.element) for each in scalars_of(*fetched)]

    def copy(self, row: Index, column: Index, tile: ir.Value, place: Sequence[Index]) -> None:
        """Starts to copy one vector to shared memory. The instruction itself writes the zeros."""
        present = [select(self._is_within_k(row, column), self.vector, 0)] if self.padded[self.k_axis] else []
        is_whole = self.vector == self.span
        create(
            "nvgpu.device_async_copy",
            [ir.Type.parse("!nvgpu.device.async.token")],
            [tile, *values(place), self.view, *values(self._place(row, column)), *values(present)],
            dstElements=f"{self.vector} : index",
            operandSegmentSizes=ir.DenseI32ArrayAttr.get([1, len(place), 1, 2, len(present)]),
            **({"bypassL1": ir.UnitAttr.get()} if is_whole else {}),
        )

    def _place(self, row: Index, column: Index) -> list[Index]:
        ends = zip((row, column), (1, self.vector), self.padded, strict=True)
        return [clamped(at, self.view, axis, size) if pads else at for axis, (at, size, pads) in enumerate(ends)]

    def _is_within_k(self, *position: Index) -> ir.Value:
        return is_below(position[self.k_axis], dim(self.view, self.k_axis))


def _or_zeros(condition: ir.Value, piece: ir.Value) -> ir.Value:
    """Selects the piece or zeros, on its bits, since 16-bit floats would be widened for it."""
    bits = like(piece, integer_type(element_of(piece).width))
    return arith.bitcast(piece.type, arith.select(condition, arith.bitcast(bits, piece), constant(bits, 0)))


class Decoded(Source):
    """A GEMM's weights as its decode gives them, from words of codes and their scales. They are never stored.

    It needs no zeros past the end of K. It gives finite numbers there, and the activations' zeros cancel them.
    """

    def __init__(self, gemm: Gemm, first: Index, padded: Sequence[bool]) -> None:
        layout = gemm.encoding.layout
        if not layout or (layout.columns, gemm.block) != (1, 1) or layout.fields not in (1, 2):
            raise refuse(gemm.op, "is not as decode-weights leaves it")
        self.gemm, self.first, self.padded = gemm, first, padded  # `first` is where its part of K starts
        rows = subview(gemm.rhs, [None, None, Index(0), Index(0)])  # which are whole, in a buffer of their own
        words = _Stored(rows, alignment(rows.type.shape[1]), has_rows=True, block=layout.group)
        self.operands = [words, *map(_Stored.of, gemm.parameters)]
        self.span = layout.group * VECTOR_BYTES // bytes_of(element_of(gemm.rhs))
        self.together = layout.fields
        self.steady: dict[tuple[Index, int], ir.Value] = {}

    def before_loop(self, row: Index) -> None:
        for number, operand in enumerate(self.operands):
            if operand.block is None and (row, number) not in self.steady:
                self.steady[row, number] = load(operand.view, [operand.row(row, self.padded[0]), 0], 1)

    def fetch(self, row: Index, column: Index, span: int) -> list[ir.Value]:
        fetched = []
        for operand in (each for each in self.operands if each.block):
            for at, length in operand.pieces(span):
                place = (self.first + column + at) // (operand.block or 1)
                place = clamped(place, operand.view, 1, length) if self.padded[1] else place
                fetched.append(load(operand.view, [operand.row(row, self.padded[0]), place], length))
        return fetched

    def finish(self, fetched: Sequence[ir.Value], row: Index, column: Index, span: int) -> list[ir.Value]:
        remaining, spread = iter(fetched), []
        for number, operand in enumerate(self.operands):
            if operand.block:
                distinct = scalars_of(*(next(remaining) for _ in operand.pieces(span)))
            else:
                distinct = [self.steady[row, number]]
            spread.append([each for each in distinct for _ in range(span // len(distinct))])
        # K only finds a code in its word, and a span starts on a word.
        each_k, count = list(zip(*spread, strict=True)), self.together
        return scalars_of(*(decoded(self.gemm, k, each_k[k : k + count]) for k in range(0, span, count)))


class _Stored(NamedTuple):
    view: ir.Value
    alignment: int  # of its rows, in elements
    has_rows: bool
    block: int | None  # how much of K each element serves, if not all

    @classmethod
    def of(cls, parameter: Operand) -> Self:
        (rows, depth), block = axes_of(parameter.map), blocked(results_of(parameter.map)[1])
        return cls(
            parameter.value,
            alignment_of(parameter.value),
            rows == N,
            block.size if block else 1 if depth == K else None,
        )

    def row(self, row: Index, is_padded: bool) -> Index:
        return (clamped(row, self.view, 0) if is_padded else row) if self.has_rows else Index(0)

    def pieces(self, span: int) -> Iterator[tuple[int, int]]:
        """Yields the loads for a span: where in the span each starts, and its length."""
        step = math.gcd(self.block or span, span)
        most = VECTOR_BYTES // bytes_of(element_of(self.view))
        length = math.gcd(span // step, self.alignment, most) if step == self.block else 1
        return ((at, length) for at in range(0, span, step * length))
