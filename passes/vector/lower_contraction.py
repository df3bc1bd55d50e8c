"""Writes each micro-kernel as one loop of vector instructions.

                                                  scf.index_switch %rows
                                                  case 6 {
                                                    %c:24 = scf.for %k iter_args(zeros) {
                                                      %b0..3 = vector.load %b[%k]
    gemmc.micro_kernel(%a, %b, %sums)    ->           %a0..5 = vector.broadcast %a[row, %k]
                                                      vector.fma %a_i, %b_j, %c_ij
                                                    }
                                                    vector.store %c_ij, %sums
                                                  } case 5 { ...

Each lane is one output channel, so no sum is ever reduced across lanes. Every height comes from
the same generator. One to a few rows have too few sums to hide the instruction's latency, so they
stream several steps of K at once into separate sums. Where the instruction can pick a group from a
register, as Arm's can, one load of each row serves several steps. A low tile waits for memory, so
on most cores it takes its steps from two or four stretches of K in turn, for the hardware to fetch.

If it sums K in blocks, a loop over the blocks goes round that one, and applies the
rescale to each block's sums while they are in registers. `steps.py` writes what is inside the loops.
"""

from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import cache, partial

from ..core.integers import ceildiv, round_up
from ..dialect.micro_kernel import MicroKernel
from ..ir.annotations import target_of
from ..ir.base import Pass
from ..ir.buffers import FOR_ONE_USE, INTO_L1, hidden_view, load_vector
from ..ir.index import Index, Loop, loop, remembering_constants, values, when
from ..ir.mlir import before, instead_of, ir, llvm, pinned, refuse, scf, vector
from ..ir.scalars import add, bytes_of, constant, element_of
from ..machine import blocking
from ..machine.target import Target
from .denormals import DenormalBlock, keep_denormals
from .prefetching import fetching_loop, run_ahead
from .products import Sums, narrow_type, swap_quadrants, widened
from .rescaling import Cell, Rescaler
from .steps import Steps

_LOW_TRIP = 20  # multiply-accumulates that a low tile is unrolled to, at most, so that its loop costs little


class LowerContraction(Pass, needs_target=True):
    """Lower each micro-kernel to a loop of the chosen multiply-accumulate instruction."""

    def run(self, module: ir.Module) -> None:
        keep_denormals(MicroKernel.all_in(module), target_of(module))
        for kernel in MicroKernel.all_in(module):
            with instead_of(kernel.op), remembering_constants():
                (emitter := _VectorKernel(kernel, target_of(module))).emit_every_height()
                if kernel.in_turn and kernel.run_ahead:  # it may be too short to have a loop of its own
                    run_ahead(kernel.op.parent.opview, emitter.steps.weights, kernel.run_ahead)
                _claim_registers(target_of(module))


def _claim_registers(target: Target) -> None:
    """Clobbers the vector registers, or LLVM may keep an epilogue's constants in them and spill the sums."""
    names = (f"{'xmm' if target.architecture == 'x86_64' else 'v'}{number}" for number in range(target.registers))
    llvm.InlineAsmOp(None, [], "", ",".join(f"~{{{name}}}" for name in names), has_side_effects=True)


class _VectorKernel:
    def __init__(self, kernel: MicroKernel, target: Target) -> None:
        instruction = self.instruction = target.as_run(kernel.plan.instruction)
        if not instruction.decodes_in_registers:
            raise refuse(kernel.op, f"is planned for {instruction.name}; run lower-amx first")
        assert kernel.encoding.layout is not None
        self.kernel, self.target, self.encoding, self.layout = kernel, target, kernel.encoding, kernel.encoding.layout
        self.sums, self.depth, self.block = kernel.sums, kernel.depth, kernel.block
        self.columns, self.full_height = kernel.columns, kernel.plan.tile[0]
        self.most_streams = kernel.streams or target.most_streams
        self.steps = Steps(kernel, instruction)
        wide = ir.VectorType.get([instruction.lanes], ir.Type.parse(instruction.accumulator))
        self.sum_type = narrow_type(instruction) if self.steps.is_narrow else wide
        rescale = kernel.op.rescale, kernel.parameters
        self.rescaler = Rescaler(*rescale, instruction.lanes, not self.steps.is_narrow) if self.block else None

    def emit_every_height(self) -> None:
        tallest = self.kernel.tallest
        if self.kernel.height.static is not None or tallest <= 1:
            self._emit(tallest)
            return
        heights = list(range(1, tallest))
        switch = scf.IndexSwitchOp([], self.kernel.height.value, heights)
        for block, height in zip([*switch.case_blocks, switch.default_block], [*heights, tallest], strict=True):
            with ir.InsertionPoint(block):
                self._emit(height)
                scf.YieldOp([])

    def _emit(self, height: int) -> None:
        places: list[Cell] = [(row, column) for row in range(height) for column in self.columns]
        type = ir.VectorType.get([self.instruction.lanes], element_of(self.sums))
        zero = constant(type, 0)
        sums = [vector.load(type, self.sums, values(place)) if self.kernel.accumulates else zero for place in places]
        if self.block:
            is_long = self.steps.is_written_out(height) and not self.kernel.in_turn
            (self._with_own_addresses() if is_long else self)._sum_blocks(places, sums)
            return
        self._store(self._sum(Index(0), self.depth, sums), places)

    def _with_own_addresses(self) -> "_VectorKernel":
        """Hides where the operands lie, for a loop with hundreds of loads.

        LLVM would take a second to weigh the ways to add up their addresses, and reload what the heights share.
        """
        kernel, hide = self.kernel, cache(hidden_view)
        parameters = tuple(each._replace(value=hide(each.value)) for each in kernel.parameters)
        hidden = replace(kernel, lhs=hide(kernel.lhs), panel=hide(kernel.panel), parameters=parameters)
        return _VectorKernel(replace(hidden, wide=kernel.wide and hide(kernel.wide)), self.target)

    def _store(self, sums: Sums, places: list[Cell]) -> None:
        for total, place in zip(sums, places, strict=True):
            vector.store(total, self.sums, values(place))

    @contextmanager
    def _main_loop(self, stop: Index, step: int, carried: Sums, steps: int, height: int) -> Iterator[Loop]:
        """Emits the outermost loop over K, which prefetches. A trip takes `steps` stored steps of the panel."""
        # Four streams leave no register for it, and so low a tile is nearly always alone.
        per_trip, ahead = self.kernel.ahead_in(steps), self.kernel.ahead if self._streams(height) < 4 else None
        is_long = height >= blocking.STREAMING_ROWS and self.steps.is_written_out(height)
        fewest = is_long * (4 if self.kernel.ahead_bits else 2)  # a panel is decoded only for many tiles
        with fetching_loop(stop, step, carried, ahead, per_trip, min(self.most_streams, 2), fewest) as main:
            yield main
        if not main.op or self.kernel.cached or self.kernel.in_turn:
            return
        reach = self._run_ahead(height)
        locality = FOR_ONE_USE if reach.is_read_once and self.target.spares_caches else INTO_L1
        with before(main.op):
            is_alone = ahead.tiles.at_most(1) if ahead and reach.only_if_alone else None
        if reach.distance:
            run_ahead(main.op, self.steps.weights, reach.distance, locality, is_alone)
        for each in dict.fromkeys(self.rescaler.panels if self.rescaler else ()):
            distance = reach.of_parameter(8 * bytes_of(element_of(each)), self.block or 1, self.encoding)
            run_ahead(main.op, each, distance, locality)

    def _run_ahead(self, height: int) -> blocking.RunAhead:
        kernel, instruction = self.kernel, self.instruction
        if kernel.run_ahead:
            return blocking.RunAhead(kernel.run_ahead)
        if height < self.full_height:
            streams = self._streams(height), self.target.most_streams
            return blocking.run_ahead_of_a_low_tile(instruction, self.encoding, *streams)
        return blocking.run_ahead_of_a_full_tile(instruction, self.encoding, bool(kernel.ahead), self.most_streams)

    def _sum_blocks(self, places: list[Cell], totals: Sums) -> None:
        """Emits the loop over blocks. The totals stay in registers if there is room, and otherwise in L1."""
        rescaler, block, height = self.rescaler, self.block, len(places) // len(self.columns)
        assert rescaler and block
        # In such a tile LLVM would copy each resident total, and spill some.
        is_tight = height == self.full_height and self.steps.is_written_out(height)
        has_room = self.instruction.holds_totals((height, self.layout.columns), self.encoding)
        is_resident = has_room and not (is_tight or self.kernel.denormals)
        if not (self.kernel.accumulates or is_resident):
            self._store(totals, places)
        carried = totals if is_resident else []
        together, steps = max(self.layout.group // block, 1), max(block // self.layout.group, 1)
        with self._main_loop(self.depth.ceildiv(block * together), 1, carried, steps, height) as trips:
            for number in range(together):  # blocks that share a stored step
                index, known = trips.index * together + number, dict[object, ir.Value]()
                sums = rescaler.starts(index, places) or [constant(self.sum_type, 0)] * len(places)
                sums = self._sum_block(trips.index * steps, number * block, sums)
                if self.steps.is_narrow:
                    sums = [widened(self.instruction, each) for each in sums]
                if is_tight:
                    sums = [pinned(each, number) for number, each in enumerate(sums)]
                    rescaler.prepare(index, places, sums, known)
                for position, (place, part) in enumerate(zip(places, sums, strict=True)):
                    if is_resident:
                        trips.carried[position] = rescaler.apply(index, place, part, trips.carried[position], known)
                    else:
                        total = load_vector(self.sums, place, self.instruction.lanes)
                        self._store([rescaler.apply(index, place, part, total, known)], [place])
        if is_resident:
            self._store(trips.carried, places)

    def _sum_block(self, step: Index, skipped: int, sums: Sums) -> Sums:
        """Adds the block that starts so much of K into a stored step."""
        block, height = self.block or 0, len(sums) // len(self.columns)
        if self.kernel.denormals:
            return DenormalBlock(self.kernel, self.instruction, self.steps.weights, height).emit(step, skipped, sums)
        if block < self.layout.group:
            swap = partial(swap_quadrants, self.instruction, width=len(self.columns))
            return swap(self.steps.emit(step, block, deque([swap(sums)]), height, skipped=skipped)[0])[: len(sums)]
        is_whole = self.depth.is_multiple_of(block)
        if self.steps.is_written_out(height) or (is_whole and self.instruction.unrolls(len(sums), block)):
            return self.steps.emit(step, block, deque([sums]), height)[0]
        return self._sum(step, Index(block) if is_whole else (self.depth - step * self.layout.group).min(block), sums)

    def _sum(self, first_step: Index, depth: Index, sums: Sums) -> Sums:
        """Adds `depth` of K."""
        height = len(sums) // len(self.columns)
        swap = partial(swap_quadrants, self.instruction, width=len(self.columns))
        summed = self._whole_steps(first_step, depth, swap(sums), height)
        return swap(summed if self.block else self._short_step(summed, height))[: len(sums)]

    def _whole_steps(self, first_step: Index, depth: Index, sums: Sums, height: int) -> Sums:
        instruction, count, stored = self.instruction, len(sums), self.layout.group
        chains = instruction.chains_for((height, self.layout.columns), self.encoding, bool(self.block))
        streams = self._streams(height)
        wanted = round_up(ceildiv(max(chains, self._unrolled(height)), streams), instruction.reach)
        unroll = ceildiv(wanted * instruction.group, stored)

        # The counter is the step itself. Given an offset to add, LLVM loads a whole trip's operands first, and spills.
        steps = depth // stored
        stretch, spare = (steps // streams).round_down(unroll), [constant(self.sum_type, 0)] * count * (chains - 1)
        if self.block:
            main_loop = loop(first_step, first_step + stretch, unroll, sums + spare)
        else:
            main_loop = self._main_loop(stretch, unroll, sums + spare, unroll * streams, height)
        with main_loop as main:
            parts = deque(main.carried[start : start + count] for start in range(0, len(main.carried), count))
            for stream in range(streams):
                self.steps.emit(main.index + stretch * stream, unroll * stored, parts, height)
            main.carried = [total for chain in parts for total in chain]
        sums = main.carried[:count]
        for position, total in enumerate(main.carried[count:]):
            sums[position % count] = add(sums[position % count], total)

        if not depth.is_multiple_of(stored * unroll * streams) and unroll * streams > 1:
            with loop(first_step + stretch * streams, first_step + steps, carried=sums) as rest:
                [rest.carried] = self.steps.emit(rest.index, stored, deque([rest.carried]), height)
            sums = rest.carried
        return sums

    def _unrolled(self, height: int) -> int:
        """Returns the steps in a trip. Given conversions, LLVM starts them early, and a full tile would spill."""
        if height == self.full_height:
            if self.steps.come_in_pairs(height):
                return 2
            return self.instruction.unroll if self.encoding.codes.type == self.instruction.operand else 1
        fitting = _LOW_TRIP // (height * len(self.columns))
        return 1 if self.steps.is_narrow or fitting < 2 else 2 if fitting < 4 else 4

    def _streams(self, height: int) -> int:
        """Counts the streams: one if decoding is slow, or if the weights are in a cache or are prefetched."""
        is_slow = self.instruction.decode_steps(self.encoding) > 1
        if is_slow or self.kernel.cached or self.kernel.run_ahead or height == self.full_height:
            return 1
        size = (self.depth.upper_bound or 0) * self.layout.columns * self.encoding.bits // 8
        return blocking.streams(self.instruction, height, bool(self.block), size, self.most_streams)

    def _short_step(self, sums: Sums, height: int) -> Sums:
        """Adds the part of a group at the end of K. The weights have zeros there; the activations must not be read."""
        group = self.layout.group
        if self.layout.fields or self.depth.is_multiple_of(group):
            return sums
        left = self.depth % group
        last = partial(self.steps.emit, self.depth // group, group, deque([sums]), height, left)
        return when(Index(1).at_most(left), lambda: last()[0], sums)
