"""How the GPU and the instances are written in the IR.

module attributes {gemmc.gpu = {name = "gfx942", emulated = 0}} {
  gemmc.gemm {instances = [{most = 8, name = "f16_rc_16x64x128_..."}, {name = "..."}]}
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from ...core.errors import Error
from ...ir.attributes import read_attribute, to_attribute
from ...ir.mlir import ir, refuse
from ...machine.target import GPU_ATTRIBUTE
from ..machine.instances import Instance
from ..machine.machines import GPUS, Gpu

_INSTANCES = "instances"


def gpu_of(module: ir.Module) -> Gpu:
    match read_attribute(module.operation, GPU_ATTRIBUTE):
        case {"name": str(name)} as fields if name in GPUS:
            gpu = GPUS[name].without_warpgroups() if fields.get("warpgroups") == 0 else GPUS[name]
            shared = fields.get("shared")
            return replace(gpu, shared_bytes=min(shared, gpu.shared_bytes)) if isinstance(shared, int) else gpu
    raise Error(f"this pass needs a GPU: run set-target with one of {', '.join(GPUS)} first")


def is_emulated(module: ir.Module) -> bool:
    gpu_of(module)
    return bool(read_attribute(module.operation, GPU_ATTRIBUTE).get("emulated"))


def set_gpu(module: ir.Module, gpu: Gpu, emulated: bool) -> None:
    """Writes the GPU on the module, with its limits only if the device has less than its target."""
    limit = {"shared": gpu.shared_bytes, "warpgroups": gpu.has_warpgroups} if gpu != GPUS[gpu.name] else {}
    module.operation.attributes[GPU_ATTRIBUTE] = to_attribute({"name": gpu.name, "emulated": emulated, **limit})


class RowClass(NamedTuple):
    most: int | None  # rows; None for the last class
    instance: Instance


def set_classes(op: ir.OpView, classes: Sequence[RowClass]) -> None:
    entries = [{"name": str(instance)} | ({"most": most} if most else {}) for most, instance in classes]
    op.attributes[_INSTANCES] = to_attribute(entries)


def classes_of(op: ir.OpView) -> list[RowClass]:
    match read_attribute(op, _INSTANCES):
        case ({}, *_) as entries if all(isinstance(each, dict) for each in entries):
            return [RowClass(each.get("most"), Instance.named(each.get("name"))) for each in entries]
    raise refuse(op, "has no instance yet; run select-instances first")


def instance_of(op: ir.OpView) -> Instance:
    first, *others = classes_of(op)
    if others:
        raise refuse(op, "has an instance for each class of M; run branch-on-rows first")
    return first.instance
