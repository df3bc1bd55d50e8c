"""Turns each block of a GEMM into the program of one of its threads.

    scf.forall (%block) in (%count) {           gpu.launch blocks(%count) threads(256) {
      linalg.fill outs(%sums)                     scf.for %tile iter_args(%sums) {
      linalg.generic ins(%a, %b)         ->         fetch      global memory to registers
      linalg.generic {gemmc.epilogue}               commit     those, decoded, to shared memory
    }                                               gpu.barrier
                                                    read       shared memory to a warp's operands
                                                    multiply   the matrix instruction
                                                    gpu.barrier
                                                  }
                                                  the epilogue, on the sums in registers

Each phase is an `scf.execute_region`, and waits for the one before: `pipeline-tiles` overlaps them. On NVIDIA `copy`
does the work of the first two, by `cp.async`. For few rows `stream` fetches each weight to the lane that multiplies it.
"""

import itertools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial

from ..dialect.gemm import K, formats_of
from ..ir.base import Pass, remark
from ..ir.index import Index, remembering_constants, values
from ..ir.mlir import before, erase_dead_ops, ir, mark, memref, move_here, refuse, scf, to_attribute
from ..ir.scalars import type_of
from .ir.accesses import joined, offset_of
from .ir.attributes import RowClass, gpu_of, instance_of, set_classes
from .ir.buffered import BufferedGemm
from .ir.launches import GEMM, TILES, barrier, commit_copies, launch, phase, shared_memory, wait_for_copies
from .machine.machines import Gpu
from .warps.epilogues import store_directly, store_shuffled
from .warps.shared_tiles import SharedTile
from .warps.sources import Decoded, Matrix, Source
from .warps.staging import Staging, TurnedStaging
from .warps.warp_tiles import Registers, Run, warp_tile


@dataclass(frozen=True)
class TileWarps(Pass):
    """Divide each block of a GEMM among warps and their lanes, through shared memory."""

    def run(self, module: ir.Module) -> None:
        gpu = gpu_of(module)
        for gemm in BufferedGemm.all_in(module):
            blocks = gemm.contraction.operation.parent.opview
            if not isinstance(blocks, scf.ForallOp):
                raise refuse(gemm.contraction, "is not one block of a GEMM; run tile-blocks first")
            [count], instance = list(blocks.dynamicUpperBound) or blocks.staticUpperBound, instance_of(gemm.contraction)
            frame = Index(count), instance.threads(gpu), instance.shared_bytes(gpu)
            with before(blocks), remembering_constants(), launch(*frame) as (kernel, block, thread):
                blocks.induction_variables[0].replace_all_uses_with(block.value)
                move_here([op for op in list(blocks.body.operations)[:-1] if op not in gemm.ops])
                _Thread(gemm, gpu, thread).emit()
            kernel.attributes[GEMM] = to_attribute(gemm.id)
            blocks.erase()
        erase_dead_ops(module)


def _grouped(name: str, emit: Callable[[], Iterable[Registers]]) -> list[Registers]:
    """A phase that gives lists of values."""
    lengths: list[int] = []

    def flattened() -> Registers:
        groups = list(emit())
        lengths.extend(map(len, groups))
        return [value for group in groups for value in group]

    results = iter(phase(name, flattened))
    return [list(itertools.islice(results, length)) for length in lengths]


class _Thread:
    def __init__(self, gemm: BufferedGemm, gpu: Gpu, thread: Index) -> None:
        self.gemm, self.gpu, self.thread, self.instance = gemm, gpu, thread, instance_of(gemm.contraction)
        instance, warp = self.instance, thread // gpu.lanes
        self.tile = warp_tile(gpu, instance.warp_tile, thread % gpu.lanes, instance.layout)
        flushes = "; it takes subnormal numbers for zero" * gpu.flushes_subnormals
        remark(gemm.id, "instruction", f"{self.tile.instruction}, on {instance.dtype} with f32 sums{flushes}")

        # The warps' tiles alternate, so that each row of them is one band of the block.
        (height, width, depth), (down, across, _) = instance.warp_tile, instance.warps
        self.top = warp // across % down * height
        self.tops = [self.top + number * down * height for number in range(instance.repeats[0])]
        self.lefts = [warp % across * width + number * across * width for number in range(instance.repeats[1])]

        self.memory, self.weights = shared_memory(), self._weights()
        self.stagings = self._stagings()
        self.depth = self.span = depth // self.tile.groups  # of a lane's run of K, in one step and in one load
        self.columns = (
            [left + each for left in self.lefts for each in self.tile.columns] if instance.is_streamed else []
        )
        if instance.is_streamed:
            self.span = min(self.weights.span, instance.block[2] // self.tile.groups)
        for column in self.columns:
            self.weights.before_loop(column)

    def _matrix(self, operand: int, k_axis: int) -> Matrix:
        instance, contraction = self.instance, self.gemm.contraction
        axes = ["mn"[operand], "k"][:: 1 if k_axis else -1]
        view, format = contraction.operands[operand], formats_of(contraction)[operand]
        padded = [axis in instance.padded for axis in axes]
        return Matrix(view, format, type_of(instance.dtype), k_axis, instance.vectors[operand], padded)

    def _weights(self) -> Source:
        gemm = self.gemm
        if gemm.decode is None:
            return self._matrix(1, gemm.rhs_axes.index(K))
        first = offset_of(gemm.rhs, 1) if isinstance(gemm.rhs.owner, memref.SubViewOp) else Index(0)
        return Decoded(gemm.decode, first, [axis in self.instance.padded for axis in "nk"])

    def _stagings(self) -> list[Staging]:
        instance, (m, n, k) = self.instance, self.instance.block
        buffers, element = instance.buffers(self.gpu), type_of(instance.dtype)
        threads = self.thread, instance.threads(self.gpu)
        of_a = Staging(self._matrix(0, 1), SharedTile(self.memory, 0, (buffers, m, k), element), *threads)
        if instance.is_streamed:
            return [of_a]
        shape = (buffers, k, n) if self.tile.reads_transposed else (buffers, n, k)
        kind = Staging if self.weights.k_axis or self.tile.reads_transposed else TurnedStaging
        return [of_a, kind(self.weights, SharedTile(self.memory, of_a.tile.end, shape, element), *threads)]

    def emit(self) -> None:
        instance, zeros = self.instance, self.tile.zeros()
        tiles = self.gemm.extent(K).ceildiv(instance.block[2])
        loop = mark(scf.ForOp(*values([0, tiles, 1]), zeros * len(self.tops) * len(self.lefts)), TILES)
        set_classes(loop, [RowClass(None, instance)])

        def by_tile(sums: Sequence[ir.Value]) -> list[Registers]:
            return [list(sums)[at : at + len(zeros)] for at in range(0, len(sums), len(zeros))]

        with ir.InsertionPoint(loop.body):
            sums = self._one_tile(Index(loop.induction_variable), by_tile(loop.inner_iter_args))
            scf.YieldOp([value for each in sums for value in each])
        totals = iter(by_tile(loop.results))
        bands = [
            [
                Run(self.top + row, left + column, sums)
                for left in self.lefts
                for row, column, sums in self.tile.runs(next(totals))
            ]
            for _ in self.tops
        ]
        if instance.epilogue == "direct":
            store_directly(self.gemm.epilogue, instance, bands)
        else:
            store_shuffled(self.gemm.epilogue, instance, bands, self.memory, self.thread, instance.threads(self.gpu))

    def _one_tile(self, number: Index, sums: list[Registers]) -> list[Registers]:
        instance = self.instance
        buffer = number % instance.buffers(self.gpu)

        def k() -> Index:
            """Each phase works it out, since they will be at different tiles."""
            return number * instance.block[2]

        copied = [each for each in self.stagings if each.can_copy and instance.is_asynchronous(self.gpu)]

        def stage(staging: Staging) -> None:
            if staging in copied:
                phase("copy", lambda: staging.copy(k(), buffer))
                return
            fetched = _grouped("fetch", lambda: staging.fetch(k()))
            phase("commit", lambda: staging.commit(fetched, k(), buffer))

        for each in self.stagings:
            stage(each)
        streamed = _grouped("stream", lambda: self._stream(k())) if instance.is_streamed else []
        if copied:
            commit_copies()
            wait_for_copies()
        barrier()
        steps = self.span // self.depth
        for load in range(instance.repeats[2] // steps):
            fetched = streamed[load * len(self.columns) :][: len(self.columns)]
            decoded = _grouped("multiply", partial(self._decode, fetched, k, load)) if fetched else []
            for step in range(steps):
                operands = _grouped("read", partial(self._read, buffer, load, step))
                in_registers = [each[step] for each in decoded]
                sums = _grouped("multiply", partial(self._multiply, operands, in_registers, sums))
        barrier()
        return sums

    def _start_of(self, load: int) -> Index:
        """Within a tile of K, this lane's span."""
        return (self.tile.group + load * self.tile.groups) * self.span

    def _stream(self, k: Index) -> Iterable[Registers]:
        loads = range(self.instance.block[2] // (self.span * self.tile.groups))
        places = ((column, k + self._start_of(load)) for load in loads for column in self.columns)
        return (self.weights.fetch(*place, self.span) for place in places)

    def _decode(self, fetched: list[Registers], k: Callable[[], Index], load: int) -> Iterable[Registers]:
        for registers, column in zip(fetched, self.columns, strict=True):
            scalars = self.weights.finish(registers, column, k() + self._start_of(load), self.span)
            yield [joined(scalars[at : at + self.depth]) for at in range(0, self.span, self.depth)]

    def _read(self, buffer: Index, load: int, step: int) -> Iterable[Registers]:
        k, (of_a, *of_b) = self._start_of(load) + step * self.depth, self.stagings
        yield from (self.tile.read_a(of_a.tile, buffer, top, k, self.depth) for top in self.tops)
        yield from (self.tile.read_b(each.tile, buffer, left, k, self.depth) for each in of_b for left in self.lefts)

    def _multiply(self, read: list[Registers], streamed: Registers, sums: list[Registers]) -> Iterable[Registers]:
        rows, columns = read[: len(self.tops)], read[len(self.tops) :]
        if streamed:
            each = len(self.tile.columns)
            columns = [streamed[at : at + each] for at in range(0, len(streamed), each)]
        return (
            self.tile.multiply(a, b, old) for (a, b), old in zip(itertools.product(rows, columns), sums, strict=True)
        )
