"""Writes the micro-kernel: a register tile of a contraction as one loop of vector instructions.

    linalg.fill outs(%sums)                       scf.index_switch %rows
    linalg.generic ins(%a, %b) outs(%sums)        case 6 {
                                                    %c:24 = scf.for %k iter_args(zeros) {
                                                      %b0..3 = vector.load %b[%k]
                                         ->           %a0..5 = vector.broadcast %a[row, %k]
                                                      vector.fma %a_i, %b_j, %c_ij
                                                    }
                                                    vector.store %c_ij, %sums
                                                  } case 5 { ...

Each lane is one output channel, so no sum is ever reduced across lanes. Every height comes from
the same generator. One to a few rows have too few sums to hide the instruction's latency, so they
stream several steps of K at once into separate sums.
"""

from dataclasses import dataclass

from .support.base import Pass
from .support.buffers import load_vector, merge_inner_axes, reinterpret, require_buffers
from .support.gemm import K_STEPS, Plan, contractions
from .support.index import Index, dim, loop, values
from .support.layout import PackedLayout
from .support.mlir import (
    arith,
    before,
    constant,
    integer_type,
    ir,
    llvm,
    memref,
    refuse,
    scf,
    to_attribute,
    users,
    vector,
)
from .support.structured import element_of, indexing_maps, is_zero_fill

Sums = list[ir.Value]  # one vector for each row and each group of lanes, row by row


@dataclass(frozen=True)
class LowerContraction(Pass):
    """Lower each register tile to a loop of the chosen multiply-accumulate instruction."""

    def run(self, module: ir.Module) -> None:
        for op in contractions(module):
            with before(op):
                _MicroKernel(op).emit_every_height()
            op.erase()


class _MicroKernel:
    def __init__(self, op: ir.OpView) -> None:
        require_buffers(op)
        self.lhs, panel, self.sums = op.operands
        plan, layout = Plan.of(op), PackedLayout.of(panel, indexing_maps(op)[1])
        if plan is None or layout != PackedLayout(plan.tile[1], plan.instruction.group):
            raise refuse(op, "has no packed weights; run select-instruction and pack-weights first")
        self.instruction, (self.full_height, width) = plan.instruction, plan.tile
        self.height, self.depth = dim(self.sums, 0), dim(self.lhs, 1)
        tallest = self.height.upper_bound
        if tallest is None or tallest > self.full_height or dim(self.sums, 1).static != width:
            raise refuse(op, "is larger than its register tile; run tile-registers first")
        self.tallest = tallest
        self.vectors = width // self.instruction.lanes
        self.panel = merge_inner_axes(panel)
        self.sum_type = ir.VectorType.get([self.instruction.lanes], element_of(self.sums))
        self.starts_at_zero = _take_zero_fill(op, self.sums)

    def emit_every_height(self) -> None:
        if self.height.static is not None or self.tallest <= 1:
            self._emit(self.tallest)
            return
        heights = list(range(1, self.tallest))
        switch = scf.IndexSwitchOp([], self.height.value, heights)
        for block, height in zip([*switch.case_blocks, switch.default_block], [*heights, self.tallest], strict=True):
            with ir.InsertionPoint(block):
                self._emit(height)
                scf.YieldOp([])

    def _emit(self, height: int) -> None:
        lanes, group = self.instruction.lanes, self.instruction.group
        places = [values([row, column * lanes]) for row in range(height) for column in range(self.vectors)]
        chains = max(self.instruction.chains // len(places), 1)
        # Given conversions to schedule across steps, LLVM starts them early and spills sums to make room.
        is_tight = height == self.full_height and str(element_of(self.panel)) == self.instruction.operand
        unroll = max(chains, self.instruction.unroll if is_tight else 1)
        zero = constant(self.sum_type, 0)
        first = [zero if self.starts_at_zero else vector.load(self.sum_type, self.sums, place) for place in places]

        steps = self.depth // group
        trips = steps // unroll
        with loop(0, trips, carried=first + [zero] * len(places) * (chains - 1)) as main:
            partial = [main.carried[start : start + len(places)] for start in range(0, len(main.carried), len(places))]
            for offset in range(unroll):
                partial[offset % chains] = self._step(main.index * unroll + offset, partial[offset % chains], group)
            main.carried = [total for chain in partial for total in chain]
        if main.op:
            main.op.attributes[K_STEPS] = to_attribute(unroll)
        sums = main.carried[: len(places)]
        for position, total in enumerate(main.carried[len(places) :]):
            sums[position % len(places)] = arith.addf(sums[position % len(places)], total)

        if not self.depth.is_multiple_of(group * unroll) and unroll > 1:
            with loop(trips * unroll, steps, carried=sums) as rest:
                rest.carried = self._step(rest.index, rest.carried, group)
            sums = rest.carried
        # K may end inside a group. The weights are padded with zeros; the activations must not be over-read.
        for length in range(1, 1 if self.depth.is_multiple_of(group) else group):
            is_short = arith.cmpi(arith.CmpIPredicate.eq, *values([self.depth % group, length]))
            branch = scf.IfOp(is_short, [self.sum_type] * len(sums), has_else=True)
            with ir.InsertionPoint(branch.then_block):
                scf.YieldOp(self._step(steps, sums, length))
            with ir.InsertionPoint(branch.else_block):
                scf.YieldOp(sums)
            sums = list(branch.results)

        for total, place in zip(sums, places, strict=True):
            vector.store(total, self.sums, place)

    def _step(self, step: Index, sums: Sums, length: int) -> Sums:
        """Adds the first `length` products of one group of K to every sum."""
        width = self.instruction.lanes * self.instruction.group
        weights = [self._decode(load_vector(self.panel, [0, step, j * width], width)) for j in range(self.vectors)]
        k = step * self.instruction.group
        updated = []
        for row in range(len(sums) // self.vectors):
            activations = self._broadcast(row, k, length)
            for column, weight in enumerate(weights):
                updated.append(self._multiply_accumulate(activations, weight, sums[row * self.vectors + column]))
        return updated

    def _decode(self, stored: ir.Value) -> ir.Value:
        operand = ir.Type.parse(self.instruction.operand)
        is_ready = element_of(stored) == operand
        return stored if is_ready else arith.extf(ir.VectorType.get(stored.type.shape, operand), stored)

    def _broadcast(self, row: int, k: Index, length: int) -> ir.Value:
        """One group of a row's activations, in every lane."""
        lanes, group, element = self.instruction.lanes, self.instruction.group, element_of(self.lhs)
        if group == 1:
            scalar = memref.load(self.lhs, values([row, k]))
            return self._decode(vector.broadcast(ir.VectorType.get([lanes], element), scalar))
        word = reinterpret(load_vector(self.lhs, [row, k], length), integer_type(length * element.width))
        if length < group:
            word = arith.extui(ir.VectorType.get([1], integer_type(group * element.width)), word)
        return reinterpret(vector.broadcast(ir.VectorType.get([lanes], element_of(word)), word), element)

    def _multiply_accumulate(self, a: ir.Value, b: ir.Value, total: ir.Value) -> ir.Value:
        if self.instruction.intrinsic is None:
            return vector.fma(a, b, total)
        return llvm.CallIntrinsicOp(self.sum_type, self.instruction.intrinsic, [total, a, b], [], []).results[0]


def _take_zero_fill(op: ir.OpView, sums: ir.Value) -> bool:
    """Erases a fill of just these sums, since registers can start at zero."""
    earlier = [u for u in users(sums) if u.operation.block == op.operation.block and u.operation.is_before_in_block(op)]
    writers = [user for user in earlier if not isinstance(user, memref.SubViewOp | memref.DimOp)]
    if len(writers) != 1 or not is_zero_fill(writers[0]):
        return False
    writers[0].erase()
    return True
