"""Tells AMD's instruction scheduler how to lay out the hot loop. It changes no result.

Intrawave: one wave hides its own memory instructions, by issuing a few after each matrix instruction.

    commit, fetch, multiply, read    ->    the same, then:   sched.group.barrier ds_write, mfma, vmem_read, mfma, ...

Interwave: a wave issues its matrix instructions in one run at a high priority, while another does its reading.

    multiply                         ->    s.setprio 1, multiply, s.setprio 0
"""

from collections import Counter

from ..core.integers import ceildiv
from ..ir.attributes import is_marked
from ..ir.base import Pass
from ..ir.mlir import before, find_all, ir, name_of, refuse, scf, terminator
from .ir.attributes import gpu_of, instance_of
from .ir.launches import HOT, TILES, create, phase_of
from .machine.instances import Instance
from .machine.machines import Gpu

_READS_FOR_EACH_MFMA = 2  # what can issue while one runs


class ScheduleWaves(Pass):
    """Add AMD's intrawave or interwave scheduling to each hot loop."""

    def run(self, module: ir.Module) -> None:
        gpu = gpu_of(module)
        for loop in find_all(module, scf.ForOp):
            if is_marked(loop, TILES):
                raise refuse(loop, "is not pipelined; run pipeline-tiles first")
            instance = instance_of(loop) if is_marked(loop, HOT) else None
            if instance and instance.scheduler == "interwave":
                _take_turns(loop)
            # Mem waits for memory whatever the order, and so does a streamed B.
            elif instance and instance.scheduler and instance.pipeline.startswith("comp") and not instance.is_streamed:
                with before(terminator(loop)):
                    _interleave(loop, instance, gpu)


def _mask(name: str) -> str:
    return f"#rocdl<sched_group_mask {name}>"


def _take_turns(loop: scf.ForOp) -> None:
    for op in [op for op in loop.body.operations if phase_of(op) and find_all(op, "amdgpu.mfma")]:
        for place, priority in (ir.InsertionPoint(op), 1), (ir.InsertionPoint.after(op), 0):
            with place, op.location:
                create("rocdl.sched.barrier", mask=_mask("none"))
                create("rocdl.s.setprio", priority=f"{priority} : i16")
                create("rocdl.sched.barrier", mask=_mask("none"))


def _interleave(loop: scf.ForOp, instance: Instance, gpu: Gpu) -> None:
    def group(kind: str, size: int) -> None:
        if size > 0:
            create("rocdl.sched.group.barrier", mask=_mask(kind), size=f"{size} : i32", groupId="0 : i32")

    def read(count: int) -> None:
        for _ in range(count):
            group("ds_read", _READS_FOR_EACH_MFMA)
            group("mfma_wmma", 1)

    inside = ((op, inner) for op in loop.body.operations for inner in find_all(op))
    counts = Counter((phase_of(op), name_of(inner).partition(".")[2]) for op, inner in inside)
    reads_last = instance.reads_ahead(gpu)
    # Otherwise a barrier parts the writes from the matrix instructions.
    writes = counts["commit", "store"] if reads_last or instance.buffers(gpu) > 1 else 0
    loads = counts["fetch", "load"]
    turns_of_reads = ceildiv(counts["read", "load"], _READS_FOR_EACH_MFMA)
    if not reads_last:  # the first matrix instruction needs some of them
        ahead = turns_of_reads // instance.repeats[2]
        group("ds_read", _READS_FOR_EACH_MFMA * ahead)
        read(turns_of_reads := turns_of_reads - ahead)
    spare = max(counts["multiply", "mfma"] - turns_of_reads, 0)
    for turn in range(turns := min(loads, writes or loads, spare // 2)):
        writing, loading, multiplying = ((turn + 1) * n // turns - turn * n // turns for n in (writes, loads, spare))
        group("ds_write", writing)
        group("mfma_wmma", 1)
        group("vmem_read", loading)
        group("mfma_wmma", multiplying - 1)
    if reads_last:
        read(turns_of_reads)
