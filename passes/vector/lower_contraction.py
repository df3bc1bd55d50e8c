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
stream several steps of K at once into separate sums. Where the instruction can pick a group from a
register, as Arm's can, one load of each row serves several steps. A low tile waits for memory, so
it takes its steps from two or four stretches of K in turn, and the hardware fetches each of them.

If the contraction sums K in blocks, a loop over the blocks goes round that one, and applies the
rescale to each block's sums while they are in registers. Their buffer is never used. A short
block of 16-bit products is summed in 16 bits, and widened once.
"""

from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache, partial

from ..core.integers import ceildiv, round_up
from ..dialect.gemm import K_STEPS, RUNS_AHEAD, contractions
from ..dialect.micro_kernel import RegisterTile
from ..ir.annotations import target_of
from ..ir.base import Pass
from ..ir.buffers import is_temporary, load_vector, merge_inner_axes
from ..ir.index import Index, Loop, loop, remembering_constants, values
from ..ir.mlir import before, constant, ir, llvm, refuse, scf, to_attribute, vector
from ..ir.scalars import add, element_of
from ..machine import blocking
from ..machine.target import Target
from .decoding import decode_step
from .products import Activations, Sums, multiply_accumulate, narrow_type, split_weights, swap_quadrants, widened
from .rescaling import Place, Rescaler

_LOW_TRIP = 20  # multiply-accumulates that a low tile is unrolled to, at most, so that its loop costs little


@dataclass(frozen=True)
class LowerContraction(Pass):
    """Lower each register tile to a loop of the chosen multiply-accumulate instruction."""

    needs_target = True

    def run(self, module: ir.Module) -> None:
        for op in contractions(module):
            kernel = _MicroKernel(op, target_of(module))
            with before(kernel.summing), remembering_constants():
                kernel.emit_every_height()
                _claim_registers(target_of(module))
            kernel.erase()


def _claim_registers(target: Target) -> None:
    """Otherwise LLVM may keep an epilogue's constants in registers throughout, and spill the sums to make room."""
    count = 16 if target.architecture == "x86_64" and "avx512f" not in target.features else 32
    names = (f"{'xmm' if target.architecture == 'x86_64' else 'v'}{number}" for number in range(count))
    llvm.InlineAsmOp(None, [], "", ",".join(f"~{{{name}}}" for name in names), has_side_effects=True)


class _MicroKernel(RegisterTile):
    def __init__(self, op: ir.OpView, target: Target) -> None:
        super().__init__(op)
        if self.instruction.on_tiles:
            raise refuse(op, f"is planned for {self.instruction.name}; run lower-amx first")
        self.instruction = target.as_run(self.instruction)
        self.is_narrow = self.instruction.sums_narrow(self.block)
        self.decode_steps = self.instruction.decode_steps(self.formats[1])
        wide = ir.VectorType.get([self.instruction.lanes], element_of(self.partial))
        self.sum_type = narrow_type(self.instruction) if self.is_narrow else wide

    def emit_every_height(self) -> None:
        self.weights = merge_inner_axes(self.panel)
        self.rescaler = Rescaler(self.summing, self.instruction.lanes, not self.is_narrow) if self.block else None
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
        places: list[Place] = [(row, column) for row in range(height) for column in self.columns]
        type = ir.VectorType.get([self.instruction.lanes], element_of(self.sums))
        zero = constant(type, 0)
        sums = [zero if self.starts_at_zero else vector.load(type, self.sums, values(place)) for place in places]
        if self.rescaler and self.block:
            self._sum_blocks(self.rescaler, self.block, places, sums)
            return
        self._store(self._sum(Index(0), self.depth, sums), places)

    def _store(self, sums: Sums, places: list[Place]) -> None:
        for total, place in zip(sums, places, strict=True):
            vector.store(total, self.sums, values(place))

    def _mark(self, main: Loop, steps: int, height: int) -> None:
        """For `prefetch-weights`."""
        if main.op:
            main.op.attributes[K_STEPS] = to_attribute(steps)
            if distance := blocking.run_ahead(self.decode_steps, height < self.full_height, self._streams(height)):
                main.op.attributes[RUNS_AHEAD] = to_attribute(distance)

    def _sum_blocks(self, rescaler: Rescaler, block: int, places: list[Place], totals: Sums) -> None:
        """The totals stay in registers if there is room beside one block's sums, and otherwise in L1."""
        height = len(places) // len(self.columns)
        is_resident = self.instruction.holds_totals((height, self.layout.columns), self.formats[1])
        if self.starts_at_zero and not is_resident:
            self._store(totals, places)
        with loop(0, self.depth.ceildiv(block), carried=totals if is_resident else []) as blocks:
            start = blocks.index * block
            depth = Index(block) if self.depth.is_multiple_of(block) else (self.depth - start).min(block)
            first = rescaler.starts(blocks.index, places) or [constant(self.sum_type, 0)] * len(places)
            sums = self._sum(blocks.index * (block // self.layout.group), depth, first)
            known: dict[object, ir.Value] = {}
            for position, (place, part) in enumerate(zip(places, sums, strict=True)):
                part = widened(self.instruction, part) if self.is_narrow else part
                if is_resident:
                    blocks.carried[position] = rescaler.apply(
                        blocks.index, place, part, blocks.carried[position], known
                    )
                else:
                    total = load_vector(self.sums, place, self.instruction.lanes)
                    self._store([rescaler.apply(blocks.index, place, part, total, known)], [place])
        self._mark(blocks, block // self.layout.group, height)
        if is_resident:
            self._store(blocks.carried, places)

    def _sum(self, first_step: Index, depth: Index, sums: Sums) -> Sums:
        """Adds `depth` of K."""
        height, swap = (
            len(sums) // len(self.columns),
            partial(swap_quadrants, self.instruction, width=len(self.columns)),
        )
        summed = self._whole_steps(first_step, depth, swap(sums), height)
        return swap(summed if self.block else self._short_step(summed, height))[: len(sums)]

    def _whole_steps(self, first_step: Index, depth: Index, sums: Sums, height: int) -> Sums:
        instruction, count, stored = self.instruction, len(sums), self.layout.group
        chains = instruction.chains_for((height, self.layout.columns), self.formats[1])
        streams = self._streams(height)
        wanted = round_up(ceildiv(max(chains, self._unrolled(height)), streams), instruction.reach)
        unroll = ceildiv(wanted * instruction.group, stored)

        # The counter is the step itself. Given an offset to add, LLVM loads a whole trip's operands first, and spills.
        steps = depth // stored
        stretch, spare = (steps // streams).round_down(unroll), [constant(self.sum_type, 0)] * count * (chains - 1)
        with loop(first_step, first_step + stretch, unroll, sums + spare) as main:
            parts = deque(main.carried[start : start + count] for start in range(0, len(main.carried), count))
            for stream in range(streams):
                self._steps(main.index + stretch * stream, unroll * stored, parts, height)
            main.carried = [total for chain in parts for total in chain]
        if not self.block:
            self._mark(main, unroll * streams, height)
        sums = main.carried[:count]
        for position, total in enumerate(main.carried[count:]):
            sums[position % count] = add(sums[position % count], total)

        if not depth.is_multiple_of(stored * unroll * streams) and unroll * streams > 1:
            with loop(first_step + stretch * streams, first_step + steps, carried=sums) as rest:
                [rest.carried] = self._steps(rest.index, stored, deque([rest.carried]), height)
            sums = rest.carried
        return sums

    def _unrolled(self, height: int) -> int:
        """Given conversions to schedule across steps, LLVM starts them early, and a full tile spills to make room."""
        if height == self.full_height:
            return self.instruction.unroll if self.formats[1].type == self.instruction.operand else 1
        fitting = _LOW_TRIP // (height * len(self.columns))
        return 1 if self.is_narrow or fitting < 2 else 2 if fitting < 4 else 4

    def _streams(self, height: int) -> int:
        """One where the weights were packed just now, and where `prefetch-weights` runs ahead of a slow decode."""
        if self.block or self.decode_steps > 1 or is_temporary(self.panel):
            return 1
        size = (self.depth.upper_bound or 0) * self.layout.columns * self.formats[1].bits // 8
        return blocking.streams(height, self.full_height, size)

    def _short_step(self, sums: Sums, height: int) -> Sums:
        """K may end inside a group. The weights are padded with zeros; the activations must not be over-read."""
        group = self.layout.group
        if self.layout.in_words or self.depth.is_multiple_of(group):
            return sums
        left = self.depth % group
        branch = scf.IfOp(Index(1).at_most(left), [self.sum_type] * len(sums), has_else=True)
        with ir.InsertionPoint(branch.then_block):
            scf.YieldOp(*self._steps(self.depth // group, group, deque([sums]), height, left))
        with ir.InsertionPoint(branch.else_block):
            scf.YieldOp(sums)
        return list(branch.results)

    def _steps(
        self, first: Index, length: int, chains: deque[Sums], height: int, present: Index | None = None
    ) -> deque[Sums]:
        """Adds `length` of K, from the stored step `first` on. The chains take turns."""
        instruction, stored = self.instruction, self.layout.group
        activations = Activations(self.lhs, instruction, height, first * stored, length, present)
        for start in range(0, length, stored):
            decoded = decode_step(self.weights, (Index(0), first + start // stored), self.formats[1], instruction)
            for part, weights in enumerate(decoded):
                chains.append(self._step(activations, start + part * instruction.group, weights, chains.popleft()))
        return chains

    def _step(self, activations: Activations, k: int, weights: Iterator[ir.Value], sums: Sums) -> Sums:
        """LLVM keeps close to this order, so it decides which operands stay in registers."""
        instruction, width, sums = self.instruction, len(self.columns), list(sums)
        rows, operand = range(0, activations.height, instruction.rows), cache(partial(activations.operand, k=k))
        if instruction.reach == 1:
            vectors = list(enumerate(weights))
            order = ((row, column, each) for row in rows for column, each in vectors)
        else:
            list(map(operand, rows))
            order = ((row, column, each) for column, each in enumerate(weights) for row in rows)
        for row, column, each in order:
            for side, b in enumerate(split_weights(instruction, each)):
                position = (row + side) * width + column
                sums[position] = multiply_accumulate(instruction, self.formats, operand(row), b, sums[position])
        return sums
