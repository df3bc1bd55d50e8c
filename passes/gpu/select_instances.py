"""Gives each GEMM its instance or, if M is dynamic, one for each class of M.

    gemmc.gemm     ->     gemmc.gemm {instances = [{most = 8, name = ...

It is the one that was asked for, or else the tuned one, or else the first by the cost model. Every instance takes A
row-major, so one that is not is transposed first.
"""

import dataclasses

from ..dialect.base import K
from ..dialect.gemm import Gemm
from ..ir.annotations import schedule_of
from ..ir.base import Pass, remark
from ..ir.index import Index
from ..ir.mlir import before, functions, ir, linalg, refuse, source_name
from ..ir.ordering import constant_values, operations_of
from ..ir.shapes import Shapes
from ..machine.choices import Schedule
from .ir.attributes import RowClass, gpu_of, set_classes
from .ir.workloads import workload_of
from .machine.costs import ROW_CLASSES, ranked
from .machine.instances import Instance, Workload
from .machine.machines import KIB, Gpu
from .machine.objections import objection
from .warps.warp_tiles import warp_tile


class SelectInstances(Pass):
    """Choose the instance that describes each GEMM's kernel."""

    instance: str | None = dataclasses.field(default=None, metadata={"help": "its name, for every GEMM"})

    def __post_init__(self) -> None:
        if self.instance is not None:
            Instance.named(self.instance)

    def run(self, module: ir.Module) -> None:
        gpu = gpu_of(module)
        for function in functions(module):
            shapes = Shapes(function)
            for gemm in Gemm.all_in(function):
                workload = workload_of(gemm, shapes)
                chosen = self._choose(gemm, gpu, workload, schedule_of(module, gemm.id))
                for each, _ in chosen:
                    if reason := objection(each.instance, gpu, workload):
                        raise refuse(gemm.op, f"({workload}) cannot take {each.instance}, for its {reason}")
                set_classes(gemm.op, [each for each, _ in chosen])
                _explain(gemm, gpu, workload, chosen)
                if gemm.loops.lhs[-1] != K:
                    _turn_activations(Gemm.of(gemm.op), shapes)
            constants = constant_values(function)
            for op in operations_of(function):
                if isinstance(op, linalg.GenericOp) and op.results[0] not in constants:
                    remark(None, "unfused", source_name(op))

    def _choose(self, gemm: Gemm, gpu: Gpu, workload: Workload, tuned: Schedule) -> list[tuple[RowClass, str]]:
        """Returns an instance for each class of M, with the reason."""
        if workload.dtype_on(gpu) is None:
            can = f"{gpu.name} multiplies f16 by f16, bf16 by bf16, or either by one quantized matrix of weights"
            advice = "cast the operands, or choose the target opencl"
            raise refuse(gemm.op, f"multiplies {workload.activations} by {workload.weights}, and {can}; {advice}")
        if self.instance:
            return [(RowClass(None, Instance.named(self.instance)), "as asked")]
        chosen: list[tuple[RowClass, str]] = []
        m = workload.sizes[0]
        least = m or 1
        for most, rows in [(None, m)] if m else ROW_CLASSES:
            name = tuned.choice_at(least).instance
            if not (fitting := [Instance.named(name)] if name else ranked(gpu, workload, rows)):
                room = f"{gpu.shared_bytes / KIB:g} KiB of shared memory"
                raise refuse(gemm.op, f"({workload}) has no instance that fits {gpu.name} with {room}")
            instance = fitting[0]
            if chosen and chosen[-1][0].instance == instance:
                chosen.pop()
            chosen.append((RowClass(most, instance), "as tuned" if name else "by the cost model"))
            least = (most or 0) + 1
        return chosen


def _turn_activations(gemm: Gemm, shapes: Shapes) -> None:
    axes, shape = gemm.loops.lhs, dict(zip(gemm.loops.lhs, shapes.of(gemm.lhs), strict=True))
    with before(gemm.op), ir.Location.name("transpose the activations", gemm.op.location):
        rows = shapes.copy(gemm.lhs, list(map(sorted(axes).index, axes)), tuple(shape[axis] for axis in sorted(axes)))
    for result, output in zip(
        gemm.rewrite(lhs=rows, loops=gemm.loops._replace(lhs=tuple(sorted(axes)))).op.results, gemm.outputs, strict=True
    ):
        shapes.record(result, shapes.of(output))


def _explain(gemm: Gemm, gpu: Gpu, workload: Workload, chosen: list[tuple[RowClass, str]]) -> None:
    remark(gemm.id, "shape", gemm.spell(workload.sizes))
    for (most, instance), why in chosen:
        rows = f"up to {most} rows, " if most else "more rows, " * (len(chosen) > 1)
        frame = f"{instance.threads(gpu)} threads and {instance.shared_bytes(gpu) / KIB:g} KiB of shared memory"
        remark(gemm.id, "instance", f"{instance}\n  {rows}{why}; {frame}")
        instruction = warp_tile(gpu, instance, Index(0)).instruction
        flushes = "; it takes subnormal numbers for zero" * gpu.flushes_subnormals
        remark(gemm.id, "instruction", f"{instruction}, on {instance.dtype} with f32 sums{flushes}")
