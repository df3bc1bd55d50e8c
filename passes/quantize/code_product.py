"""A GEMM of two operands' codes, in the form that the target's instruction takes, and sums of those codes.

Both operands are seen as matrices. A stack's lie one under another, and so do a convolution's groups of weights.
"""

import math
from functools import partial
from typing import Any

from ..core.integers import ceildiv, round_up
from ..core.sizes import Shape, product
from ..dialect.base import K, M, N, Operand
from ..dialect.gemm import Gemm, emit_product
from ..dialect.ops import GemmOp, Loops
from ..ir.attributes import read_attribute
from ..ir.generics import NamedBody, Read, Reads, by_name, elementwise, operands_of, reduction
from ..ir.index import Index
from ..ir.lookups import computed, flattened
from ..ir.mlir import ancestors, arith, find_all, ir, refuse, tensor
from ..ir.packing import flipped, number_of
from ..ir.reshapes import behind_reshapes
from ..ir.scalars import add, constant, element_of, multiply, type_of
from ..ir.shapes import Shapes
from ..ir.structured import Axis, Blocked, copy, projection, zeros
from ..ir.windows import Windows
from ..machine.formats import FORMATS, Format
from ..machine.target import Target
from .schemes import Scheme, granule_of

SharedSums = dict[object, ir.Value]  # or padded copies, of activations, for the GEMMs that read the same ones


class CodeProduct:
    def __init__(self, gemm: Gemm, scheme: Scheme, target: Target, shapes: Shapes, shared: SharedSums) -> None:
        self.gemm, self.scheme, self.shapes, self.shared, self.block = gemm, scheme, shapes, shared, scheme.block
        self.windows, self.sizes = Windows.of(gemm.lhs.owner), tuple(map(shapes.size, gemm.sizes))
        self.groups, self.stack = (self.windows.groups, ()) if self.windows else (1, self.sizes[:-3])
        self.m, self.k = product(self.stack) * self.sizes[-3], gemm.shape[K] or 0
        self.experts = gemm.rhs.type.shape[:1] if gemm.chooses else []
        self.n = math.prod(self.experts, start=gemm.products.static or 1) * (gemm.shape[N] or 0)
        self.sum_format = FORMATS["s32" if scheme.is_integer else "f32"]

        lhs, rhs = scheme.activations.format, scheme.weights.encoding
        instruction = target.instruction_for(lhs, rhs, rhs.flipped)
        if instruction is None:
            raise refuse(gemm.op, f"multiplies {lhs} x {rhs}; {target.name} has no instruction for that")
        self.gains_without_converting = target.gains_without_converting(instruction)
        layout = rhs.packed(instruction.lanes, instruction.group).layout
        self.step = layout.group if layout and (rhs.is_sub_byte or self.block) else 1  # that K is padded to
        self.granule = min(self.step, granule_of(scheme.weights, self.k))  # and each block
        # An integer dot wants one operand of each sign. Flipping the weights' top bit only moves their zero point.
        self.stored = rhs if instruction.takes(lhs, rhs) else rhs.flipped
        self.shift = int(min(self.stored.values) - min(rhs.values)) if self.stored != rhs else 0

        self.activations = scheme.activations.codes
        if gemm.loops.lhs == (K, M):
            self.activations = shapes.copy(self.activations, [1, 0], (self.m, self.k))
        self.weights, self.k_axis = scheme.weights.codes, gemm.loops.rhs[-2:].index(K)
        if self.k_axis == 0 and (self.block or rhs.is_sub_byte):
            self.weights, self.k_axis = shapes.copy(self.weights, [1, 0], (self.n, self.k)), 1

    def sums(self) -> ir.Value:
        """Emits the GEMM, over the whole of K. The weights in it are `shift` greater than those given."""
        return self._gemm(self._flipped(), self.sizes[-2], self.gemm.id)

    def rescaled(self, reads: Reads, body: NamedBody, scales_weights: bool) -> ir.Value:
        """Emits the GEMM in blocks of K. `body` takes the total, a block's sums as `partial`, and `reads`."""

        def rescale(sums: ir.Value, *rest: ir.Value) -> list[ir.Value]:
            return [body(rest[-1], partial=sums, **by_name(reads, rest[:-1]))]

        present = (self._in_stack(read) for read in operands_of(reads))
        parameters = tuple(
            Operand(read.tensor, projection(len(self.sizes) + len(self.experts), read.axes)) for read in present
        )
        fields = {"block": round_up(self.block or 1, self.granule), "parameters": parameters, "rescale": rescale}
        return self._gemm(self._flipped(), self.sizes[-2], self.gemm.id, scales_weights=scales_weights, **fields)

    def over_sums(self, format: Format, reads: Reads, body: NamedBody) -> ir.Value:
        """Emits an elementwise op whose loops are M and N."""
        if self.experts:
            shape = self.shapes.of(self.gemm.outputs[0])
            chosen = {name: read and self._as_chosen(read) for name, read in reads.items()}
            return elementwise(self.shapes, shape, format, chosen, body)
        shape = *self.stack, self.sizes[-3], self.groups * self.sizes[-2]
        stacked = {name: read and self._in_stack(read) for name, read in reads.items()}
        return elementwise(self.shapes, shape, format, stacked, body)

    def _as_chosen(self, read: Read) -> Read:
        """Spreads an operand that is for each row of the activations, or for each expert's columns, over the sums."""
        if list(read.axes) in ([M, N], [None, None]):
            return read
        shapes, (rows, n) = self.shapes, self.shapes.of(self.gemm.outputs[0])
        flat, choices = flattened(shapes, read.tensor), flattened(shapes, self.gemm.choices)
        width = shapes.of(self.gemm.choices)[1]

        def body(row: Index, column: Index) -> ir.Value:
            if read.axes[0] == M:
                return tensor.extract(flat, [(row // shapes.index(width)).value])
            expert = Index(arith.index_cast(ir.IndexType.get(), tensor.extract(choices, [row.value])))
            return tensor.extract(flat, [(expert * shapes.index(n) + column).value])

        return read._replace(tensor=computed(shapes, (rows, n), element_of(flat), body), axes=[M, N])

    def _in_stack(self, read: Read) -> Read:
        """Puts the stack's loops ahead of the operand's own."""
        if not (stack := self.stack or self.experts):
            return read
        count, (rows, _) = len(stack), read.axes

        def shifted(axis: Axis) -> Axis:
            if isinstance(axis, Blocked):
                return axis._replace(loop=axis.loop + count)
            return axis + count if isinstance(axis, int) else None

        axes = list(map(shifted, read.axes))
        if not isinstance(rows, int) or (self.experts and rows == M):
            return read._replace(axes=axes)
        shape = *stack, self.sizes[rows - 3], self.shapes.of(read.tensor)[1]
        return read._replace(tensor=self.shapes.reshape(read.tensor, shape), axes=[*range(count), *axes])

    def _flipped(self) -> ir.Value:
        if not self.shift or self.stored.table:
            return self.weights
        return self.shapes.record(flipped(self.weights, self.stored.codes), self.shapes.of(self.weights))

    def _gemm(self, weights: ir.Value, n: Any, number: int, **fields: Any) -> ir.Value:
        """Emits a GEMM of the activations by `weights`, with `n` columns in each product."""
        lhs, batch = self.activations, tuple(range(3 - len(self.sizes), 0))
        if self.groups == 1:
            key = "aligned", behind_reshapes(lhs), self.k, self.block, self.step
            lhs, weights = self.shared.setdefault(key, self._aligned(lhs)), self._aligned(weights)
        sizes: Shape = *self.sizes[:-2], n, self.shapes.of(lhs)[-1]
        loops = Loops((*batch, M, K), (*batch, N, K) if self.k_axis else (K, N), self.gemm.loops.sums)
        if self.experts:
            loops, fields = self.gemm.loops, fields | {"choices": self.gemm.choices}
        of_lhs, of_rhs = (tuple((*self.experts, *sizes)[axis - 3] for axis in axes) for axes in loops[:2])
        operands = self.shapes.reshape(lhs, of_lhs), self.shapes.reshape(weights, of_rhs)
        kinds = {"activations": self.scheme.activations.format, "encoding": self.stored, "accumulator": self.sum_format}
        return emit_product(self.shapes, operands, loops, sizes, id=number, **kinds, **fields)

    def activation_sums(self, times: int = 1, plus: int = 0, format: Format | None = None) -> ir.Value:
        """Emits the sums of the activations' codes, as `[M, blocks]` or `[M, groups]`."""
        activations, format = self.scheme.activations, format or self.sum_format
        key = behind_reshapes(self.activations), activations.format, self.k, self.block, format, times, plus
        if key in self.shared:
            return self.shared[key]
        shape = self.m, ceildiv(self.k, self.block or self.k)

        def scaled(p: ir.Value) -> ir.Value:
            p = multiply(p, constant(p.type, times))
            return add(p, constant(p.type, plus)) if plus else p

        with ir.Location.name("sum the activations", self.gemm.op.location):
            if self.windows:  # only a GEMM can read them without their being stored
                one = partial(constant, type_of(self.stored.codes), 1)
                ones = elementwise(self.shapes, (self.groups, self.k), self.stored.codes, {}, one)
                sums = self._gemm(ones, 1, self._new_id())
            elif (times, plus) == (1, 0) and format == self.sum_format:
                reads = {"p": Read(self.activations, [0, 1], activations.format, format.name)}
                axes = [0, Blocked(1, self.block) if self.block else None]
                sums = reduction(self.shapes, shape, format, axes, reads, lambda total, p: add(total, p))
            else:
                reads = {"p": Read(self.activation_sums(), [0, 1], self.sum_format, format.name)}
                sums = elementwise(self.shapes, shape, format, reads, scaled)
        return self.shared.setdefault(key, sums)

    def weight_sums(self) -> ir.Value:
        """Emits the sums of the weights' codes as they were given, as `[N, 1]`."""
        encoding = self.scheme.weights.encoding
        reads = {"q": Read(self.weights, [0, 1], encoding.codes, encoding.codes.name)}
        shape, axes = ((self.n, 1), [0, None]) if self.k_axis else ((1, self.n), [None, 1])
        sums = reduction(
            self.shapes,
            shape,
            "s32",
            axes,
            reads,
            lambda total, q: add(total, number_of(q, encoding, total.type)),
            along=self.k_axis,
        )
        return self.shapes.reshape(sums, (self.n, 1))

    def _new_id(self) -> int:
        *_, module = ancestors(self.gemm.op)
        return 1 + max(read_attribute(op, "id", 0) for op in find_all(module, GemmOp))

    def _aligned(self, codes: ir.Value) -> ir.Value:
        """Pads with zeros each block that is not a whole number of the micro-kernel's steps."""
        if self.block and self.block % self.granule:
            block, gap = self.block, -self.block % self.granule
        elif self.k % self.step:
            block, gap = round_up(self.k, self.step), 1  # one block; a plain k would have to cover the whole result
        else:
            return codes
        shape = self.shapes.of(codes)[0], round_up(self.k + (self.k - 1) // block * gap, self.step)
        row, k = ir.AffineDimExpr.get(0), ir.AffineDimExpr.get(1)
        spread = ir.AffineMap.get(2, 0, [row, k + ir.AffineExpr.get_floor_div(k, block) * gap])
        with ir.Location.name("pad K", self.gemm.op.location):
            start = zeros(self.shapes.empty(shape, element_of(codes)))
            return self.shapes.record(copy(codes, start, [projection(2, [0, 1]), spread]), shape)
