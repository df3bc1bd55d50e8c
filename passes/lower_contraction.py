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

If the contraction sums K in blocks, a loop over the blocks goes round that one, and applies the
rescale to each block's sums while they are in registers. Their buffer is never used.
"""

from collections import deque
from dataclasses import dataclass

from .support.base import Pass
from .support.blocking import ceildiv
from .support.buffers import load_vector, merge_inner_axes, reinterpret, require_buffers
from .support.decoding import decode_step
from .support.gemm import DECODES, K_STEPS, RESCALE, Plan, block_of, contractions, formats_of, rescale_of
from .support.index import Index, Loop, dim, loop, values
from .support.layout import PackedLayout
from .support.mlir import (
    arith,
    before,
    call_intrinsic,
    constant,
    integer_type,
    ir,
    mark,
    memref,
    refuse,
    scf,
    to_attribute,
    users,
    vector,
)
from .support.rescaling import Place, Rescaler
from .support.scalars import add, element_of
from .support.structured import indexing_maps, is_zero_fill

Sums = list[ir.Value]  # one vector for each row and each group of lanes, row by row


@dataclass(frozen=True)
class LowerContraction(Pass):
    """Lower each register tile to a loop of the chosen multiply-accumulate instruction."""

    def run(self, module: ir.Module) -> None:
        for op in contractions(module):
            kernel = _MicroKernel(op)
            with before(kernel.summing):
                kernel.emit_every_height()
            for lowered in dict.fromkeys((kernel.summing, op)):
                lowered.erase()


class _MicroKernel:
    def __init__(self, op: ir.OpView) -> None:
        require_buffers(op)
        self.lhs, panel, partial = op.operands
        plan, self.formats = Plan.of(op), formats_of(op)
        layout = PackedLayout.of(panel, indexing_maps(op)[1])
        if (
            not plan
            or not layout
            or layout != PackedLayout.for_weights(self.formats[1], plan.instruction, plan.tile[1])
        ):
            raise refuse(op, "has no packed weights; run select-instruction and pack-weights first")
        self.instruction, (self.full_height, width), self.layout = plan.instruction, plan.tile, layout
        if self.formats[0].type != self.instruction.operand:
            raise refuse(op, f"has activations that are not {self.instruction.operand}; run decode-activations first")
        self.block = block_of(op)
        summing = rescale_of(partial) if self.block else op
        if summing is None or (self.block and not _take_zero_fill(op, partial)):
            raise refuse(op, f"sums blocks of K apart, so it must start from zero and have a {RESCALE}")
        self.summing, self.sums = summing, list(summing.operands)[-1]
        self.height, self.depth = dim(self.sums, 0), dim(self.lhs, 1)
        tallest = self.height.upper_bound
        if tallest is None or tallest > self.full_height or dim(self.sums, 1).static != width:
            raise refuse(op, "is larger than its register tile; run tile-registers first")
        self.tallest, self.stored_panel = tallest, panel
        self.columns = range(0, width, self.instruction.lanes)
        self.sum_type = ir.VectorType.get([self.instruction.lanes], element_of(partial))
        self.starts_at_zero = _take_zero_fill(self.summing, self.sums)

    def emit_every_height(self) -> None:
        self.panel = merge_inner_axes(self.stored_panel)
        self.rescaler = Rescaler(self.summing, self.instruction.lanes) if self.block else None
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
        places = [(row, column) for row in range(height) for column in self.columns]
        type = ir.VectorType.get([self.instruction.lanes], element_of(self.sums))
        zero = constant(type, 0)
        sums = [zero if self.starts_at_zero else vector.load(type, self.sums, values(place)) for place in places]
        if self.rescaler and self.block:
            self._sum_blocks(self.rescaler, self.block, places, sums)
            return
        self._store(self._short_step(self._sum(Index(0), self.depth, sums)), places)

    def _store(self, sums: Sums, places: list[Place]) -> None:
        for total, place in zip(sums, places, strict=True):
            vector.store(total, self.sums, values(place))

    def _mark(self, main: Loop, steps: int) -> None:
        """For `prefetch-weights`."""
        if main.op:
            main.op.attributes[K_STEPS] = to_attribute(steps)
            if self.instruction.decode_steps(self.formats[1]) > 1:
                mark(main.op, DECODES)

    def _sum_blocks(self, rescaler: Rescaler, block: int, places: list[Place], totals: Sums) -> None:
        """The totals stay in registers if there is room beside one block's sums, and otherwise in L1."""
        is_resident = self.instruction.holds_totals((places[-1][0] + 1, self.layout.columns), self.formats[1])
        if self.starts_at_zero and not is_resident:
            self._store(totals, places)
        with loop(0, self.depth.ceildiv(block), carried=totals if is_resident else []) as blocks:
            start = blocks.index * block
            depth = Index(block) if self.depth.is_multiple_of(block) else (self.depth - start).min(block)
            first = rescaler.starts(blocks.index, places) or [constant(self.sum_type, 0)] * len(places)
            sums = self._sum(blocks.index * (block // self.layout.group), depth, first)
            known: dict[object, ir.Value] = {}
            for position, (place, partial) in enumerate(zip(places, sums, strict=True)):
                if is_resident:
                    blocks.carried[position] = rescaler.apply(
                        blocks.index, place, partial, blocks.carried[position], known
                    )
                else:
                    total = load_vector(self.sums, place, self.instruction.lanes)
                    self._store([rescaler.apply(blocks.index, place, partial, total, known)], [place])
        self._mark(blocks, block // self.layout.group)
        if is_resident:
            self._store(blocks.carried, places)

    def _sum(self, first_step: Index, depth: Index, sums: Sums) -> Sums:
        """Adds the whole steps in `depth` of K."""
        count, stored = len(sums), self.layout.group
        chains = self.instruction.chains_for((count // len(self.columns), self.layout.columns), self.formats[1])
        # Given conversions to schedule across steps, LLVM starts them early and spills sums to make room.
        is_tight = count == self.full_height * len(self.columns) and self.formats[1].type == self.instruction.operand
        unroll = max(ceildiv(chains * self.instruction.group, stored), self.instruction.unroll if is_tight else 1)

        # The counter is the step itself. Given an offset to add, LLVM loads a whole trip's operands first, and spills.
        steps = depth // stored
        unrolled_end = first_step + steps.round_down(unroll)
        with loop(first_step, unrolled_end, unroll, sums + [constant(self.sum_type, 0)] * count * (chains - 1)) as main:
            partial = deque(main.carried[start : start + count] for start in range(0, len(main.carried), count))
            for offset in range(unroll):
                self._step(main.index + offset, partial)
            main.carried = [total for chain in partial for total in chain]
        if not self.block:
            self._mark(main, unroll)
        sums = main.carried[:count]
        for position, total in enumerate(main.carried[count:]):
            sums[position % count] = add(sums[position % count], total)

        if not depth.is_multiple_of(stored * unroll) and unroll > 1:
            with loop(unrolled_end, first_step + steps, carried=sums) as rest:
                [rest.carried] = self._step(rest.index, deque([rest.carried]))
            sums = rest.carried
        return sums

    def _short_step(self, sums: Sums) -> Sums:
        """K may end inside a group. The weights are padded with zeros; the activations must not be over-read."""
        group = self.layout.group
        for length in () if self.layout.in_words or self.depth.is_multiple_of(group) else range(1, group):
            is_short = arith.cmpi(arith.CmpIPredicate.eq, *values([self.depth % group, length]))
            branch = scf.IfOp(is_short, [self.sum_type] * len(sums), has_else=True)
            with ir.InsertionPoint(branch.then_block):
                scf.YieldOp(*self._step(self.depth // group, deque([sums]), length))
            with ir.InsertionPoint(branch.else_block):
                scf.YieldOp(sums)
            sums = list(branch.results)
        return sums

    def _step(self, step: Index, chains: deque[Sums], length: int | None = None) -> deque[Sums]:
        """Adds one stored step of K, or its first `length` products. The chains take turns."""
        group, start = self.instruction.group, step * self.layout.group
        for part, weights in enumerate(decode_step(self.panel, (Index(0), step), self.formats[1], self.instruction)):
            sums, updated = iter(chains[0]), []
            for row in range(len(chains.popleft()) // len(weights)):
                activations = self._broadcast(row, start + part * group, length or group)
                updated += [self._multiply_accumulate(activations, weight, next(sums)) for weight in weights]
            chains.append(updated)
        return chains

    def _broadcast(self, row: int, k: Index, length: int) -> ir.Value:
        """One group of a row's activations, in every lane."""
        lanes, group, element = self.instruction.lanes, self.instruction.group, element_of(self.lhs)
        if group == 1:
            return vector.broadcast(ir.VectorType.get([lanes], element), memref.load(self.lhs, values([row, k])))
        word = reinterpret(load_vector(self.lhs, [row, k], length), integer_type(length * element.width))
        if length < group:
            word = arith.extui(ir.VectorType.get([1], integer_type(group * element.width)), word)
        return reinterpret(vector.broadcast(ir.VectorType.get([lanes], element_of(word)), word), element)

    def _multiply_accumulate(self, a: ir.Value, b: ir.Value, total: ir.Value) -> ir.Value:
        instruction = self.instruction
        if instruction.intrinsic is None:
            return vector.fma(a, b, total)
        factors = (b, a) if self.formats[0].name == "s8" else (a, b)
        if instruction.accumulates:
            return call_intrinsic(instruction.intrinsic, self.sum_type, total, *factors)
        if instruction.widening is None:
            return add(total, call_intrinsic(instruction.intrinsic, self.sum_type, *factors))
        halves = ir.VectorType.get([2 * instruction.lanes], integer_type(16))
        narrow = call_intrinsic(instruction.intrinsic, halves, *factors)
        return add(total, call_intrinsic(instruction.widening, self.sum_type, narrow, constant(halves, 1)))


def _take_zero_fill(op: ir.OpView, sums: ir.Value) -> bool:
    """Erases a fill of just these sums, since registers can start at zero."""
    earlier = [u for u in users(sums) if u.operation.block == op.operation.block and u.operation.is_before_in_block(op)]
    writers = [user for user in earlier if not isinstance(user, memref.SubViewOp | memref.DimOp)]
    if len(writers) != 1 or not is_zero_fill(writers[0]):
        return False
    writers[0].erase()
    return True
