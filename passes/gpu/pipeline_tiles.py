"""Overlaps the phases of the loop over K, by giving each a tile that is further ahead. For CompV4:

    for t:                          fetch 0, commit 0, fetch 1
      fetch t, commit t             for all but the last t:
      barrier                ->       barrier
      read t, multiply t              read t, commit t + 1, fetch t + 2, multiply t
      barrier                       barrier, read and multiply the last

A pipeline is only such a table. The hot loop is unrolled until no value has to move between registers, since moving
one would wait for its load. The tail takes the last round, whole or not, so any number of tiles works. A load that
would pass the last tile reads that tile again, and nothing uses it.
"""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from ..ir.attributes import is_marked, mark
from ..ir.base import Pass
from ..ir.index import Index, remembering_constants, values, when
from ..ir.lookups import is_below
from ..ir.mlir import arith, before, clone, find_all, ir, replace, scf, terminator, users
from .ir.attributes import RowClass, gpu_of, instance_of, set_classes
from .ir.launches import (
    HOT,
    TILES,
    barrier,
    commit_copies,
    phase_of,
    pin_loads,
    show_to_warpgroups,
    wait_for_copies,
    wait_for_products,
)
from .machine.instances import Instance
from .machine.machines import Gpu


class _Issue(NamedTuple):
    names: str  # of phases, which keep their order; or `barrier`, or the `fence` that `wgmma` needs before one
    ahead: int = 0  # in tiles


_BARRIER, _FENCE = _Issue("barrier"), _Issue("fence")
_FEW_FETCHES = 4  # loads of a thread for one tile, as codes and their scales take; several tiles of those fit
_ON_SHARED_MEMORY = {"copy", "commit", "read"}


def _schedule(instance: Instance, gpu: Gpu, fetches: int) -> list[_Issue]:
    stages = instance.stages
    if instance.divides_k:
        return [
            _Issue("fetch", 1),
            _Issue("read multiply"),
            _Issue("stream", stages if instance.pipeline != "compv3" else 1),
        ]
    if instance.by_warpgroups:  # the tile before is still being multiplied, so its buffer is not free yet
        work = _Issue("read multiply"), _Issue("copy", stages - 2), _Issue("commit", 1)
        if fetches <= _FEW_FETCHES:  # a fence waits for loads, and only a barrier keeps `ptxas` from delaying them
            return [_FENCE, _Issue("fetch", 2 + (stages > 4)), _BARRIER, *work]
        return [_FENCE, _BARRIER, *work, _Issue("fetch", 2)]
    if instance.reads_ahead(gpu):
        arriving = _Issue("commit", 1), _Issue("fetch", 2)
        return [_BARRIER, *arriving, _Issue("multiply"), _Issue("stream", 1), _BARRIER, _Issue("read", 1)]
    if instance.buffers(gpu) == 1:
        ahead = 1 if instance.pipeline == "compv3" else stages
        arriving = _Issue("fetch", ahead), _Issue("stream", ahead)
        return [_Issue("commit"), _BARRIER, arriving[0], _Issue("read multiply"), arriving[1], _BARRIER]
    if gpu.family == "amd" and instance.scheduler == "intrawave":  # its scheduler moves no write past a read
        loading = _Issue("commit", 1), _Issue("fetch", 2)
        return [_BARRIER, _Issue("read"), *loading, _Issue("multiply"), _Issue("stream", 2)]
    arriving = _Issue("commit", 1), _Issue("fetch", 2)
    return [_BARRIER, _Issue("copy", stages - 1), *arriving, _Issue("read multiply"), _Issue("stream", stages)]


class PipelineTiles(Pass):
    """Software-pipeline each GEMM's loop over K, as its instance says."""

    def run(self, module: ir.Module) -> None:
        gpu = gpu_of(module)
        for loop in [op for op in find_all(module, scf.ForOp) if is_marked(op, TILES)]:
            with before(loop), remembering_constants():
                replace(loop, _Pipeline(loop, gpu).emit())


class _Pipeline:
    """Emits the prologue, the hot loop and the tail. Tiles are numbered from `self.base`."""

    def __init__(self, loop: scf.ForOp, gpu: Gpu) -> None:
        self.loop, self.instance, self.tiles = loop, instance_of(loop), Index(loop.upperBound)
        self.phases = {op: name for op in loop.body.operations if (name := phase_of(op))}
        fetches = sum(len(op.results) for op, name in self.phases.items() if name == "fetch")
        self.buffers, self.schedule = self.instance.buffers(gpu), _schedule(self.instance, gpu, fetches)
        self.buffer = next((op.result for op in loop.body.operations if isinstance(op, arith.RemUIOp)), None)
        self.has_copies, self.pins_loads = "copy" in self.phases.values(), gpu.family == "nvidia"

        self.ahead = ahead = {name: step.ahead for step in self.schedule for name in step.names.split()}
        # The values that outlive an iteration, each for the tiles that have been made and not yet used.
        self.carried = [
            (tile, result)
            for op, name in self.phases.items()
            for result in op.results
            for tile in range(min(ahead[each] for each in self._readers(result) or [name]), ahead[name])
        ]
        self.round = max([1, *(sum(each == result for _, each in self.carried) for _, result in self.carried)])

        self.base, self.sums = Index(0), list(loop.initArgs)
        self.values: dict[int, dict[ir.Value, ir.Value]] = defaultdict(dict)
        self.owes_barrier = False

    def _readers(self, result: ir.Value) -> list[str]:
        found = (op.operation.parent.opview for op in users(result))
        return [self.phases[op] for op in found if op in self.phases]

    def emit(self) -> list[ir.Value]:
        if self.tiles.static is not None or self.instance.split > 1:
            return self._emit()
        start = self.sums
        return when(is_below(0, self.tiles), self._emit, start)

    def _emit(self) -> list[ir.Value]:
        self._prologue()
        stop = (self.tiles - 1) // self.round * self.round
        if stop.static != 0:
            self._hot_loop(stop)
        self.base = stop
        self._tail(0, (self.tiles - stop).static)
        if self.has_copies:  # any of a tile past the last must land before the memory has another use
            wait_for_copies()
        if self.instance.by_warpgroups:
            wait_for_products()
        return self.sums

    def _prologue(self) -> None:
        for first in range(-max(step.ahead for step in self.schedule), 0):
            for step in (step for step in self.schedule if step not in (_BARRIER, _FENCE) and first + step.ahead >= 0):
                self.owes_barrier = step.names == "read"
                self._step(step, first)

    def _hot_loop(self, stop: Index) -> None:
        def state(first: int) -> list[ir.Value]:
            return [*self.sums, *(self.values[first + tile][old] for tile, old in self.carried)]

        def restore(state: Sequence[ir.Value]) -> None:
            self.sums, self.values = list(state)[: len(self.sums)], defaultdict(dict)
            for (tile, old), value in zip(self.carried, list(state)[len(self.sums) :], strict=True):
                self.values[tile][old] = value

        hot = mark(scf.ForOp(*values([0, stop, self.round]), state(0)), HOT)
        set_classes(hot, [RowClass(None, self.instance)])
        with ir.InsertionPoint(hot.body):
            self.base = Index(hot.induction_variable)
            restore(hot.inner_iter_args)
            for first in range(self.round):
                for step in self.schedule:
                    self._step(step, first)
            self._pay_barrier()
            scf.YieldOp(state(self.round))
        restore(hot.results)

    def _tail(self, first: int, left: int | None) -> None:
        """Emits the last round, of which `left` tiles remain if that is known."""
        for step in self.schedule:
            if first + step.ahead < (left or self.round):
                self._step(step, first)
            elif step.names == "copy" and self.has_copies:
                commit_copies()  # an empty group keeps the count that the waits go by
        if first + 1 == (left or self.round):
            return
        if left:
            self._tail(first + 1, left)
            return

        def more() -> list[ir.Value]:
            self._tail(first + 1, left)
            return self.sums

        self.sums = when(is_below(self.base + (first + 1), self.tiles), more, self.sums)

    def _step(self, step: _Issue, first: int) -> None:
        if step == _BARRIER:
            self.owes_barrier = True
            return
        if step == _FENCE:
            self._wait_for_copies()
            show_to_warpgroups()
            return
        tile, names = first + step.ahead, step.names.split()
        phases = [op for op, name in self.phases.items() if name in names]
        if phases and (_ON_SHARED_MEMORY.intersection(names) or "fetch" in names):
            self._pay_barrier()
        mapping, number = self.values[tile], self.base + tile
        mapping[self.loop.induction_variable] = (number.min(self.tiles - 1) if step.ahead else number).value
        if self.buffer is not None:
            mapping[self.buffer] = (number % self.buffers).value
        mapping.update(zip(self.loop.inner_iter_args, self.sums, strict=True))
        for op in phases:
            clone(op, mapping)
        if "multiply" in names:
            self.sums = [mapping[value] for value in terminator(self.loop).operands]
        if phases and self.pins_loads and {"fetch", "stream"}.intersection(names):
            pin_loads()
        if "copy" in names and self.has_copies:
            commit_copies()

    def _pay_barrier(self) -> None:
        """Emits a barrier that was put off until it had something to guard."""
        if self.owes_barrier:
            if self.instance.by_warpgroups:
                wait_for_products(but=1)
            else:
                self._wait_for_copies()
            barrier()
        self.owes_barrier = False

    def _wait_for_copies(self) -> None:
        if self.has_copies:
            wait_for_copies(but=self.ahead["copy"] - 1)
