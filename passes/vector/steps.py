"""The straight code inside a micro-kernel's loops: a few steps of K, each a product for every row and vector.

A short block of 16-bit products is summed in 16 bits, and widened once by the caller. In a longer one, each run of a
few steps is widened here.
"""

import itertools
from collections import deque
from collections.abc import Iterable, Iterator
from functools import cache, partial
from typing import NamedTuple

from ..dialect.micro_kernel import MicroKernel
from ..ir.buffers import merge_inner_axes
from ..ir.index import Index, values
from ..ir.mlir import ir, opaque, pinned, vector
from ..ir.scalars import add, constant
from ..machine.instruction import Instruction
from .decoding import decode_step
from .products import Activations, Sums, multiply_accumulate, narrow_type, split_weights, widened

_Weights = Iterable[Iterable[ir.Value]]  # for each step, the vectors of a row of the tile


class _Run(NamedTuple):
    """How many steps are summed in 16 bits before they join sums of 32, and for how many rows at once."""

    steps: int
    rows: int


class Steps:
    def __init__(self, kernel: MicroKernel, instruction: Instruction) -> None:
        assert kernel.encoding.layout is not None
        self.kernel, self.instruction, self.columns = kernel, instruction, kernel.columns
        self.encoding, self.layout = kernel.encoding, kernel.encoding.layout
        self.is_narrow = instruction.sums_narrow(self.encoding, kernel.block)  # whether the sums given have 16 bits
        self.weights = merge_inner_axes(kernel.panel)
        self.wide = kernel.wide and merge_inner_axes(kernel.wide)

    def is_written_out(self, height: int) -> bool:
        tile, is_whole = (height, self.layout.columns), self.kernel.depth.is_multiple_of(self.kernel.block or 1)
        return is_whole and self.instruction.writes_out(tile, self.kernel.block)

    def come_in_pairs(self, height: int) -> bool:
        return self._narrow_run(height, 2 * self.instruction.group).steps == 2

    def emit(
        self,
        first: Index,
        length: int,
        chains: deque[Sums],
        height: int,
        present: Index | None = None,
        skipped: int = 0,
    ) -> deque[Sums]:
        """Adds `length` of K, from so much into the stored step `first`. The chains take turns."""
        instruction, stored = self.instruction, self.layout.group
        activations = Activations(self.kernel.lhs, instruction, height, first * stored + skipped, length, present)
        decode = partial(
            decode_step, encoding=self.encoding, instruction=instruction, part=slice(skipped, skipped + length)
        )
        decoded = (each for at in range(0, length, stored) for each in decode(self.weights, first + at // stored))
        if self.kernel.only_columns:
            decoded = (itertools.islice(each, len(self.columns)) for each in decoded)
        if self.wide:
            first_step = first * (stored // instruction.group) + skipped // instruction.group
            decoded = (self._kept(each, first_step + number) for number, each in enumerate(decoded))
        run = self._narrow_run(height, length)
        if run.steps == 1 and self.is_written_out(height):
            chains.append(self._in_order(activations, range(height), 0, decoded, chains.popleft(), pins=True))
            return chains
        for start in range(0, length, run.steps * instruction.group):
            if run.steps == 1:
                chains.append(self._step(activations, range(height), start, next(decoded), chains.popleft()))
            else:
                chains.append(
                    self._run(activations, run, start, itertools.islice(decoded, run.steps), chains.popleft())
                )
        return chains

    def _kept(self, weights: Iterator[ir.Value], step: Index) -> Iterator[ir.Value]:
        """Passes a step's weights on, and stores each in the decoded panel."""
        for column, each in zip(self.columns, weights, strict=True):
            vector.store(each, self.wide, values([0, step, column * self.instruction.group]))
            yield each

    def _narrow_run(self, height: int, length: int) -> _Run:
        """Plans the runs of `length` of K. Without registers for two sets of sums, the rows take turns at two steps."""
        instruction, columns = self.instruction, self.layout.columns
        most = 1 if self.is_narrow else instruction.narrow_depth(self.encoding) // instruction.group
        has_room = instruction.holds_totals((2 * height, columns), self.encoding)
        if not has_room:
            most = min(most, 1 + instruction.holds_two_steps((height, columns), self.encoding))
        fitting = (count for count in range(2, most + 1) if length % (count * instruction.group) == 0)
        return _Run(max(fitting, default=1), height if has_room else 1)

    def _run(self, activations: Activations, run: _Run, start: int, steps: _Weights, sums: Sums) -> Sums:
        """Sums a few steps in 16 bits, and adds those sums to the ones of 32."""
        instruction, totals, is_ordered = self.instruction, Sums(), self.is_written_out(activations.height)
        steps = list(map(list, steps)) if run.rows < activations.height else steps
        for top in range(0, activations.height, run.rows):
            narrow = [constant(narrow_type(instruction), 0)] * run.rows * len(self.columns)
            rows = range(top, top + run.rows)
            if is_ordered:
                narrow = self._in_order(activations, rows, start, steps, narrow, pins=False)
            else:
                for k, weights in zip(itertools.count(start, instruction.group), steps):
                    narrow = self._step(activations, rows, k, weights, narrow)
            for each in narrow:
                total = add(sums[len(totals)], widened(instruction, each))
                totals.append(pinned(total, len(totals)) if is_ordered else total)
        return totals

    def _in_order(
        self, activations: Activations, rows: range, start: int, steps: _Weights, sums: Sums, pins: bool
    ) -> Sums:
        """Emits steps in an order that LLVM must keep, since it would regroup a block's adds and spill.

        Zen fills its pipes better if a row's adds come after its products or, given registers, after the next row's.
        It `pins` each of the tile's own sums to a register.
        """
        instruction, width, sums = self.instruction, len(self.columns), list(sums)
        multiply = partial(multiply_accumulate, instruction, (self.kernel.activations, self.encoding.numbers))
        has_room = len(sums) + 3 * width <= instruction.registers and instruction.decode_steps(self.encoding) <= 1
        waiting, zero = deque[tuple[int, ir.Value]](), constant(sums[0].type, 0)

        def add_up(leaving: int) -> None:
            while len(waiting) > leaving:
                number, product = waiting.popleft()
                total = add(sums[number], product)
                sums[number] = pinned(total, number) if pins else opaque(total, is_ordered=True)

        for k, weights in zip(itertools.count(start, instruction.group), map(list, steps)):
            for row in rows:
                operand = activations.operand(row, k)
                for number, each in enumerate(weights, (row - rows.start) * width):
                    waiting.append((number, opaque(multiply(operand, each, zero), is_ordered=True)))
                add_up(leaving=width * (pins and has_room))
        add_up(leaving=0)
        return sums

    def _step(self, activations: Activations, rows: range, k: int, weights: Iterable[ir.Value], sums: Sums) -> Sums:
        """Emits one step. LLVM keeps close to this order, so it decides which operands stay in registers."""
        instruction, width, sums = self.instruction, len(self.columns), list(sums)
        rows, operand = rows[:: instruction.rows], cache(partial(activations.operand, k=k))
        formats = self.kernel.activations, self.encoding.numbers
        if instruction.reach == 1:
            vectors = list(enumerate(weights))
            order = ((row, column, each) for row in rows for column, each in vectors)
        else:
            list(map(operand, rows))
            order = ((row, column, each) for column, each in enumerate(weights) for row in rows)
        for row, column, each in order:
            for side, b in enumerate(split_weights(instruction, each)):
                position = (row - rows.start + side) * width + column
                sums[position] = multiply_accumulate(instruction, formats, operand(row), b, sums[position])
        return sums
