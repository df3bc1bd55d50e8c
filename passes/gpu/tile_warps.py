"""Turns each block of a GEMM into the program of one of its threads.

    scf.forall (%block) in (%count) {           gpu.launch blocks(%count) threads(256) {
      gemmc.gemm                                  scf.for %tile iter_args(%sums) {
    }                                    ->         fetch      global memory to registers
                                                    commit     those, decoded, to shared memory
                                                    gpu.barrier
                                                    read       shared memory to a warp's operands
                                                    multiply   the matrix instruction
                                                    gpu.barrier
                                                  }
                                                  the epilogue, on the sums in registers

Each phase is an `scf.execute_region`, and waits for the one before: `pipeline-tiles` overlaps them. On NVIDIA `copy`
does the work of the first two, by `cp.async`. For few rows `stream` fetches each weight to the lane that multiplies it,
and if the warps divide K among them, `fetch` does so for the activations, and the loop needs no shared memory.
"""

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial

from ..dialect.base import K
from ..dialect.gemm import Gemm
from ..ir.attributes import mark
from ..ir.base import Pass, erase_dead_ops
from ..ir.buffers import allocate
from ..ir.index import Index, Span, remembering_constants, trips_of, values
from ..ir.mlir import instead_of, ir, move_here, refuse, scf
from ..ir.scalars import type_of
from ..ir.structured import extract
from .ir import launches
from .ir.accesses import joined
from .ir.attributes import RowClass, gpu_of, instance_of, set_classes
from .ir.launches import TILES, barrier, launch, phase, shared_memory
from .machine.machines import Gpu
from .warps.epilogues import store_directly, store_shuffled
from .warps.shared_tiles import SharedTile
from .warps.sources import Decoded, Matrix, Source
from .warps.staging import Staging, TurnedStaging
from .warps.warp_tiles import Registers, Strip, warp_tile


class TileWarps(Pass):
    """Divide each block of a GEMM among warps and their lanes, through shared memory."""

    def run(self, module: ir.Module) -> None:
        gpu = gpu_of(module)
        for gemm in Gemm.on_buffers(module):
            blocks = gemm.op.operation.parent.opview
            if not isinstance(blocks, scf.ForallOp):
                raise refuse(gemm.op, "is not one block of a GEMM; run tile-blocks first")
            instance = instance_of(gemm.op)
            frame = trips_of(blocks), instance.threads(gpu), instance.shared_bytes(gpu)
            with instead_of(blocks), remembering_constants(), launch(*frame) as (_, block, thread):
                blocks.induction_variables[0].replace_all_uses_with(block.value)
                move_here([op for op in list(blocks.body.operations)[:-1] if op != gemm.op])
                _Thread(gemm, gpu, thread).emit()
        erase_dead_ops(module)


def _grouped(name: str, emit: Callable[[], Iterable[Registers]]) -> list[Registers]:
    """Emits a phase that gives lists of values."""
    lengths: list[int] = []

    def flattened() -> Registers:
        groups = list(emit())
        lengths.extend(map(len, groups))
        return [value for group in groups for value in group]

    results = iter(phase(name, flattened))
    return [list(itertools.islice(results, length)) for length in lengths]


class _Thread:
    def __init__(self, gemm: Gemm, gpu: Gpu, thread: Index) -> None:
        self.gemm, self.gpu, self.thread, self.instance = gemm, gpu, thread, instance_of(gemm.op)
        instance, warp = self.instance, thread // gpu.lanes
        self.tile = warp_tile(gpu, instance, thread % gpu.lanes)
        self.summed = gemm.slice_of_k or Span.whole(gemm.extents[K])
        # The warps' tiles alternate, so that each row of them is one band of the block.
        (height, width, depth), (down, across, deep) = instance.warp_tile, instance.warps
        self.layer = warp // across % deep  # along K
        self.top = warp // across % down * height
        self.tops = [self.top + number * down * height for number in range(instance.repeats[0])]
        self.lefts = [warp % across * width + number * across * width for number in range(instance.repeats[1])]

        self.memory, self.activations, self.weights = shared_memory(), self._matrix(0), self._weights()
        self.stagings = [] if instance.divides_k else self._stagings()
        self.depth = self.span = depth // self.tile.groups  # of a lane's run of K, in one step and in one load
        self.columns = [left + each for left in self.lefts if instance.is_streamed for each in self.tile.columns]
        if instance.is_streamed:
            self.span = min(self.weights.span, instance.block[2] // deep // self.tile.groups)
        self.steps = self.span // self.depth  # for each load
        for column in self.columns:
            self.weights.before_loop(column)

    def _matrix(self, operand: int) -> Matrix:
        gemm, instance = self.gemm, self.instance
        whole, format = (gemm.rhs, gemm.encoding.codes) if operand else (gemm.lhs, gemm.activations)
        axes = gemm.loops[operand]
        view = extract(whole, [self.summed if axis == K else Span.whole(gemm.extents[axis]) for axis in axes])
        padded = ["mnk"[axis] in instance.padded for axis in axes]
        return Matrix(view, format, type_of(instance.dtype), axes.index(K), instance.vectors[operand], padded)

    def _weights(self) -> Source:
        padded = [axis in self.instance.padded for axis in "nk"]
        return Decoded(self.gemm, self.summed.offset, padded) if self.gemm.decode else self._matrix(1)

    def _stagings(self) -> list[Staging]:
        instance, (m, n, k) = self.instance, self.instance.block
        buffers, element = instance.buffers(self.gpu), type_of(instance.dtype)
        threads = self.thread, instance.threads(self.gpu)
        tile = partial(SharedTile, self.memory, element=element, in_panels=instance.by_warpgroups)
        of_a = Staging(self.activations, tile(0, (buffers, m, k)), *threads)
        if instance.is_streamed:
            return [of_a]
        shape = (buffers, k, n) if self.tile.reads_transposed else (buffers, n, k)
        kind = Staging if self.weights.k_axis or self.tile.reads_transposed else TurnedStaging
        return [of_a, kind(self.weights, tile(of_a.tile.end, shape), *threads)]

    def emit(self) -> None:
        instance, zeros = self.instance, self.tile.zeros()
        tiles = self.summed.size.ceildiv(instance.block[2])
        loop = mark(scf.ForOp(*values([0, tiles, 1]), zeros * len(self.tops) * len(self.lefts)), TILES)
        set_classes(loop, [RowClass(None, instance)])

        def by_tile(sums: Sequence[ir.Value]) -> list[Registers]:
            return [list(sums)[at : at + len(zeros)] for at in range(0, len(sums), len(zeros))]

        with ir.InsertionPoint(loop.body):
            sums = self._one_tile(Index(loop.induction_variable), by_tile(loop.inner_iter_args))
            scf.YieldOp([value for each in sums for value in each])
        totals = iter(by_tile(loop.results))

        def strips(left: Index) -> list[Strip]:
            return [Strip(self.top + row, left + column, run) for row, column, run in self.tile.runs(next(totals))]

        bands = [[strip for left in self.lefts for strip in strips(left)] for _ in self.tops]
        epilogue = self.gemm.finish(allocate(self.gemm.extents[:K], self.gemm.total))  # only to be read from
        if instance.epilogue == "direct":
            store_directly(epilogue, instance, bands)
        else:
            store_shuffled(epilogue, instance, bands, self.memory, self.layer, self.thread, instance.threads(self.gpu))
        epilogue.erase()

    def _one_tile(self, number: Index, sums: list[Registers]) -> list[Registers]:
        instance = self.instance
        buffer = number % instance.buffers(self.gpu)

        def k() -> Index:
            """Emits the tile's first K, in each phase anew, since they will be at different tiles."""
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
        own = _grouped("fetch", lambda: self._fetch_own_rows(k())) if instance.divides_k else []
        streamed = _grouped("stream", lambda: self._stream(k())) if instance.is_streamed else []
        if copied:
            launches.commit_copies()
            launches.wait_for_copies()
        with self._reading_shared_memory():
            for load in range(instance.repeats[2] // self.steps):
                fetched = streamed[load * len(self.columns) :][: len(self.columns)]
                decoded = _grouped("multiply", partial(self._decode, fetched, k, load)) if fetched else []
                for step in range(self.steps):
                    read = partial(self._finish_own_rows, own, k) if own else partial(self._read, buffer)
                    operands = _grouped("read", partial(read, load * self.steps + step))
                    in_registers = [each[step] for each in decoded]
                    sums = _grouped("multiply", partial(self._multiply, operands, in_registers, sums))
        return sums

    @contextmanager
    def _reading_shared_memory(self) -> Iterator[None]:
        if self.instance.by_warpgroups:
            launches.show_to_warpgroups()
            barrier()
            phase("multiply", launches.open_products)
            yield
            phase("multiply", launches.commit_products)
            launches.wait_for_products()
            barrier()
        elif self.stagings:
            barrier()
            yield
            barrier()
        else:
            yield

    def _start_of(self, load: int, step: int = 0) -> Index:
        """Returns where this lane's span starts within a tile of K, or a later step of it."""
        groups = self.tile.groups
        return (
            self.layer * groups + self.tile.group + load * groups * self.instance.warps[2]
        ) * self.span + step * self.depth

    def _stream(self, k: Index) -> Iterable[Registers]:
        loads = range(self.instance.repeats[2] // self.steps)
        places = ((column, k + self._start_of(load)) for load in loads for column in self.columns)
        return (self.weights.fetch(*place, self.span) for place in places)

    def _own_rows(self, k: Index, step: int) -> list[tuple[Index, Index]]:
        """Returns where this lane's activations for one step are."""
        start = k + self._start_of(*divmod(step, self.steps))
        return [(top + row, start) for top in self.tops for row in self.tile.rows]

    def _fetch_own_rows(self, k: Index) -> Iterable[Registers]:
        places = (place for step in range(self.instance.repeats[2]) for place in self._own_rows(k, step))
        return (self.activations.fetch(*place, self.depth) for place in places)

    def _finish_own_rows(self, fetched: list[Registers], k: Callable[[], Index], step: int) -> Iterable[Registers]:
        places, count = self._own_rows(k(), step), len(self.tile.rows)
        pairs = zip(fetched[step * len(places) :], places, strict=False)
        rows = [joined(self.activations.finish(registers, *place, self.depth)) for registers, place in pairs]
        return (rows[at : at + count] for at in range(0, len(rows), count))

    def _decode(self, fetched: list[Registers], k: Callable[[], Index], load: int) -> Iterable[Registers]:
        for registers, column in zip(fetched, self.columns, strict=True):
            scalars = self.weights.finish(registers, column, k() + self._start_of(load), self.span)
            yield [joined(scalars[at : at + self.depth]) for at in range(0, self.span, self.depth)]

    def _read(self, buffer: Index, step: int) -> Iterable[Registers]:
        k, (of_a, *of_b) = self._start_of(*divmod(step, self.steps)), self.stagings
        yield from (self.tile.read_a(of_a.tile, buffer, top, k, self.depth) for top in self.tops)
        yield from (self.tile.read_b(each.tile, buffer, left, k, self.depth) for each in of_b for left in self.lefts)

    def _multiply(self, read: list[Registers], streamed: Registers, sums: list[Registers]) -> Iterable[Registers]:
        rows, columns = read[: len(self.tops)], read[len(self.tops) :]
        if streamed:
            each = len(self.tile.columns)
            columns = [streamed[at : at + each] for at in range(0, len(streamed), each)]
        pairs = itertools.product(rows, columns)
        return (self.tile.multiply(a, b, old) for (a, b), old in zip(pairs, sums, strict=True))
