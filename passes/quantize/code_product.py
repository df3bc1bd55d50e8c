"""A contraction of two operands' codes, in the form that the target's instruction takes, and sums of those codes."""

from functools import partial

from ..core.integers import ceildiv, round_up
from ..core.sizes import Shape
from ..dialect.gemm import ID, Gemm, K, M, N, contract, contract_in_groups, contractions
from ..ir.generics import Read, elementwise, reduction
from ..ir.layout import NIBBLES
from ..ir.mlir import ancestors, arith, constant, ir, read_attribute, refuse, to_attribute
from ..ir.reshapes import behind_reshapes
from ..ir.scalars import add, element_of, multiply, type_of
from ..ir.shapes import Shapes
from ..ir.structured import Axis, Blocked, generic, projection, zeros
from ..machine.formats import FORMATS
from ..machine.target import Target
from .schemes import Scheme

SharedSums = dict[object, ir.Value]  # or padded copies, of activations, for the contractions that read the same ones


class CodeProduct:
    def __init__(self, gemm: Gemm, scheme: Scheme, target: Target, shapes: Shapes, shared: SharedSums) -> None:
        self.gemm, self.scheme, self.shapes, self.shared, self.block = gemm, scheme, shapes, shared, scheme.block
        self.m, self.groups = shapes.of(gemm.init)[gemm.sums_axes.index(M)], gemm.windows.groups if gemm.windows else 1
        self.n = self.groups * (gemm.shape[N] or 0)
        self.k = gemm.shape[K] or 0
        self.sum_format = FORMATS["s32" if scheme.is_integer else "f32"]

        lhs, rhs = scheme.activations.format, scheme.weights.format
        instruction = target.instruction_for(lhs.name, rhs.name, rhs.flipped.name)
        if instruction is None:
            raise refuse(gemm.contraction, f"multiplies {lhs} x {rhs}; {target.name} has no instruction for that")
        self.step = NIBBLES if rhs.bits == 4 else instruction.group if self.block else 1
        # An integer dot wants one operand of each sign. Flipping the weights' top bit only moves their zero point.
        self.stored = rhs if (lhs.name, rhs.name) in instruction.accepts else rhs.flipped
        self.shift = self.stored.low - rhs.low

        self.activations = scheme.activations.codes
        if gemm.lhs_axes == [K, M]:
            self.activations = shapes.copy(self.activations, [1, 0], (self.m, self.k))
        self.weights, self.k_axis = scheme.weights.codes, gemm.rhs_axes[-2:].index(K)
        if self.k_axis == 0 and (self.block or rhs.bits == 4):
            self.weights, self.k_axis = shapes.copy(self.weights, [1, 0], (self.n, self.k)), 1

    def sums(self) -> ir.Value:
        """`[M, N]`, or `[blocks, M, N]`. The weights in it are `shift` greater than those given."""
        weights = self.weights
        if self.shift:
            top_bit = constant(element_of(weights), -abs(self.shift))
            flipped, maps = self.shapes.empty(self.shapes.of(weights), top_bit.type), [projection(2, [0, 1])] * 2
            flip = generic([weights], [flipped], maps, lambda code, _: [arith.xori(code, top_bit)])
            weights = self.shapes.record(flip.result, self.shapes.of(weights))
        if self.groups > 1:
            return self._in_groups(weights, self.gemm.id or 0)
        shape: Shape = self.m, self.n
        axes: list[Axis] = [M, N]
        if self.block:
            shape, axes = (ceildiv(self.k, self.block), *shape), [Blocked(K, round_up(self.block, self.step)), *axes]
        activations, start = self.scheme.activations, zeros(self.shapes.empty(shape, type_of(self.sum_format)))
        key = "aligned", behind_reshapes(self.activations), self.k, self.block, self.step
        operands = self.shared.setdefault(key, self._aligned(self.activations)), self._aligned(weights), start
        maps = [projection(3, each) for each in ([M, K], [N, K] if self.k_axis else [K, N], axes)]
        contraction = contract(operands, maps, (activations.format, self.stored))
        contraction.attributes[ID] = to_attribute(self.gemm.id or 0)
        return self.shapes.record(contraction.result, shape)

    def activation_sums(self, times: int = 1) -> ir.Value:
        """`[M, blocks]`, or `[M, groups]`."""
        activations, format = self.scheme.activations, self.sum_format
        key = behind_reshapes(self.activations), activations.format, self.k, self.block, format, times
        if key in self.shared:
            return self.shared[key]
        shape = self.m, ceildiv(self.k, self.block or self.k)
        with ir.Location.name("sum the activations", self.gemm.contraction.location):
            if self.gemm.windows:  # only a GEMM can read them without their being stored
                one = partial(constant, type_of(self.stored), 1)
                sums = self._in_groups(
                    elementwise(self.shapes, (self.groups, self.k), self.stored, {}, one), self._new_id()
                )
            elif times == 1:
                reads = {"p": Read(self.activations, [0, 1], activations.format, format.name)}
                axes = [0, Blocked(1, self.block) if self.block else None]
                sums = reduction(self.shapes, shape, format, axes, reads, lambda total, p: add(total, p))
            else:
                reads = {"p": Read(self.activation_sums(), [0, 1], format, format.name)}
                sums = elementwise(self.shapes, shape, format, reads, lambda p: multiply(p, constant(p.type, times)))
        return self.shared.setdefault(key, sums)

    def weight_sums(self) -> ir.Value:
        """`[N, 1]`, of the codes as they were given."""
        reads = {"q": Read(self.weights, [0, 1], self.scheme.weights.format, "s32")}
        shape, axes = ((self.n, 1), [0, None]) if self.k_axis else ((1, self.n), [None, 1])
        sums = reduction(self.shapes, shape, "s32", axes, reads, lambda total, q: add(total, q), loops=(2, self.k_axis))
        return self.shapes.reshape(sums, (self.n, 1))

    def _in_groups(self, weights: ir.Value, number: int) -> ir.Value:
        formats = self.scheme.activations.format, self.stored
        sums = contract_in_groups(self.shapes, self.activations, weights, formats, self.sum_format.name)
        sums.owner.attributes[ID] = to_attribute(number)
        return self.shapes.reshape(sums, (self.m, self.shapes.of(weights)[0]))

    def _new_id(self) -> int:
        *_, module = ancestors(self.gemm.contraction)
        return 1 + max(read_attribute(op, ID, 0) for op in contractions(module))

    def _aligned(self, codes: ir.Value) -> ir.Value:
        """With zeros after each block that is not a whole number of the micro-kernel's steps."""
        if self.block and self.block % self.step:
            block, gap = self.block, -self.block % self.step
        elif self.k % self.step:
            block, gap = round_up(self.k, self.step), 1  # one block; a plain k would have to cover the whole result
        else:
            return codes
        shape = self.shapes.of(codes)[0], round_up(self.k + (self.k - 1) // block * gap, self.step)
        row, k = ir.AffineDimExpr.get(0), ir.AffineDimExpr.get(1)
        spread = ir.AffineMap.get(2, 0, [row, k + ir.AffineExpr.get_floor_div(k, block) * gap])
        with ir.Location.name("pad K", self.gemm.contraction.location):
            start = zeros(self.shapes.empty(shape, element_of(codes)))
            copy = generic([codes], [start], [projection(2, [0, 1]), spread], lambda code, _: [code])
        return self.shapes.record(copy.result, shape)
