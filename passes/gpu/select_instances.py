"""Gives each GEMM its instance or, if M is dynamic, one for each class of M.

    linalg.generic {gemmc.id = 0}     ->     linalg.generic {gemmc.id = 0, gemmc.instances = [{most = 8, name = ...

It is the one that was asked for, or else the tuned one, or else the first by the cost model. Every instance takes A
row-major, so one that is not is transposed first. The ops of each GEMM also close up, since they become one kernel.
"""

import dataclasses
from dataclasses import dataclass

from ..dialect.gemm import Gemm, K
from ..ir.annotations import schedule_of
from ..ir.base import Pass, remark
from ..ir.mlir import before, functions, ir, mark, refuse
from ..ir.ordering import STAYS, constant_values
from ..ir.reshapes import is_reshape
from ..ir.shapes import Shapes
from ..machine.choices import Schedule
from .ir.attributes import RowClass, gpu_of, set_classes
from .ir.workloads import workload_of
from .machine.costs import ROW_CLASSES, ranked
from .machine.instances import Instance, Workload
from .machine.machines import KIB, Gpu
from .machine.objections import objection


@dataclass(frozen=True)
class SelectInstances(Pass):
    """Choose the instance that describes each GEMM's kernel."""

    instance: str | None = dataclasses.field(default=None, metadata={"help": "its name, for every GEMM"})

    def __post_init__(self) -> None:
        if self.instance is not None:
            Instance.named(self.instance)

    def run(self, module: ir.Module) -> None:
        gpu = gpu_of(module)
        for function in functions(module):
            shapes, constants = Shapes(function), constant_values(function)
            for gemm in Gemm.all_in(function):
                workload = workload_of(gemm, shapes)
                chosen = self._choose(gemm, gpu, workload, schedule_of(module, gemm.id))
                for each, _ in chosen:
                    if reason := objection(each.instance, gpu, workload):
                        raise refuse(gemm.contraction, f"({workload}) cannot take {each.instance}, for its {reason}")
                set_classes(gemm.contraction, [each for each, _ in chosen])
                _explain(gemm, gpu, workload, chosen)
                _close_up(gemm)
                if gemm.contraction.result in constants and gemm.last.results[0] not in constants:
                    mark(gemm.contraction, STAYS)
                if gemm.lhs_axes[-1] != K:
                    _turn_activations(gemm, shapes)

    def _choose(self, gemm: Gemm, gpu: Gpu, workload: Workload, tuned: Schedule) -> list[tuple[RowClass, str]]:
        """Each with why."""
        if workload.dtype_on(gpu) is None:
            raise refuse(
                gemm.contraction,
                f"multiplies {workload.activations} by {workload.weights}, and {gpu.name} multiplies f16 by f16, bf16 "
                "by bf16, or either by one quantized matrix of weights; cast the operands, or choose the target opencl",
            )
        if self.instance:
            return [(RowClass(None, Instance.named(self.instance)), "as asked")]
        chosen: list[tuple[RowClass, str]] = []
        m = workload.sizes[0]
        least = m or 1
        for most, rows in [(None, m)] if m else ROW_CLASSES:
            name = tuned.choice_at(least).instance
            if not (fitting := [Instance.named(name)] if name else ranked(gpu, workload, rows)):
                room = f"{gpu.shared_bytes / KIB:g} KiB of shared memory"
                raise refuse(gemm.contraction, f"({workload}) has no instance that fits {gpu.name} with {room}")
            instance = fitting[0]
            if chosen and chosen[-1][0].instance == instance:
                chosen.pop()
            chosen.append((RowClass(most, instance), "as tuned" if name else "by the cost model"))
            least = (most or 0) + 1
        return chosen


def _close_up(gemm: Gemm) -> None:
    """Otherwise bufferization might let an op between them overwrite an operand."""
    assert gemm.epilogue is not None
    chain = [gemm.epilogue.inputs[0].owner]
    while is_reshape(chain[0]):
        chain.insert(0, chain[0].operands[0].owner)
    for op in (gemm.init.owner, *chain):
        op.move_before(gemm.epilogue)


def _turn_activations(gemm: Gemm, shapes: Shapes) -> None:
    order = sorted(range(len(gemm.lhs_axes)), key=lambda axis: gemm.lhs_axes[axis] or 0)
    with before(gemm.contraction), ir.Location.name("transpose the activations", gemm.contraction.location):
        shapes.turn_operand(gemm.contraction, 0, order)


def _explain(gemm: Gemm, gpu: Gpu, workload: Workload, chosen: list[tuple[RowClass, str]]) -> None:
    remark(gemm.id, "shape", gemm.spell(workload.sizes))
    for (most, instance), why in chosen:
        rows = f"up to {most} rows, " if most else "more rows, " * (len(chosen) > 1)
        frame = f"{instance.threads(gpu)} threads and {instance.shared_bytes(gpu) / KIB:g} KiB of shared memory"
        remark(gemm.id, "instance", f"{instance}\n  {rows}{why}; {frame}")
