"""Why an instance does not fit a workload, or a GPU."""

import math
from collections.abc import Iterator
from typing import NamedTuple

from ...core.integers import ceildiv
from ...machine.encodings import WORD_BITS
from ...machine.formats import FORMATS
from .instances import Instance, Workload, spell
from .machines import KIB, WARPGROUP, Gpu

SPLITS = 1, 2, 4, 8, 16, 32
_MOST_THREADS = 256  # what any OpenCL GPU allows, and on AMD the most that leave each thread all its registers
_FOR_ADDRESSES = 32  # registers
_WARPGROUP_DEPTH = 64  # a row of the widest swizzle


class Objection(NamedTuple):
    kind: str
    reason: str

    def __str__(self) -> str:
        return f"{self.kind}: {self.reason}"


def objection(instance: Instance, gpu: Gpu, workload: Workload) -> Objection | None:
    """Returns the first reason that the instance does not fit, if there is any."""
    for kind, check in _CHECKS.items():
        if reason := next(check(instance, gpu, workload), None):
            return Objection(kind, reason)
    return None


def registers(instance: Instance, gpu: Gpu, workload: Workload) -> int:
    """Estimates a thread's registers: its sums, its operands, and the tiles on their way."""
    (m, n, k), threads, size = instance.block, instance.threads(gpu), instance.itemsize
    depth = k if instance.reads_ahead(gpu) else instance.warp_tile[2] * (1 if gpu.family == "opencl" else 2)
    operands = instance.operand_registers(gpu, min(depth, k))
    in_flight = instance.stages if instance.pipeline.startswith("mem") else 1
    weight_bytes = FORMATS[workload.weights].bits / 8 + 0.5 * workload.is_decoded  # the half is for scales
    stages = 1 if instance.is_asynchronous(gpu) and not instance.is_streamed else in_flight
    fetched = 0.0
    for rows, width, vector, is_plain, ahead in (
        (m, size, instance.vectors[0], True, 1 if instance.divides_k else stages),
        (n, weight_bytes, instance.vectors[1], not (workload.is_decoded or instance.is_streamed), stages),
    ):
        elements = rows * k / threads
        is_copied = instance.is_asynchronous(gpu) and is_plain and vector * size >= 4
        held = 0 if is_copied else elements * max(width / 4, 1 / vector if vector < instance.chunk else 0)
        fetched += held * ahead + elements / vector  # and addresses
    return math.ceil(m * n * instance.warps[2] / threads + operands + fetched + _FOR_ADDRESSES)


def _dtype(instance: Instance, gpu: Gpu, workload: Workload) -> Iterator[str]:
    if (needed := workload.dtype_on(gpu)) is None:
        operands = workload.activations, workload.weights
        yield f"{gpu.name} multiplies two of {' or two of '.join(gpu.dtypes)}, not {' by '.join(operands)}"
    if instance.dtype != needed:
        yield f"it multiplies {instance.dtype}, not {needed}"


def _layout(instance: Instance, gpu: Gpu, workload: Workload) -> Iterator[str]:
    if instance.layout != workload.layout:
        yield f"it takes B {'column' if instance.layout == 'rc' else 'row'}-major"
    if instance.is_streamed and instance.layout != "rc":
        yield "only a column-major B can be streamed"


def _warp_fit(instance: Instance, gpu: Gpu, workload: Workload) -> Iterator[str]:
    (m, n, k), threads = instance.block, instance.threads(gpu)
    if instance.warp_tile not in gpu.warp_tiles:
        yield f"{gpu.name} has the warp tiles {' and '.join(map(spell, gpu.warp_tiles))}"
    if instance.scheduler not in gpu.schedulers:
        yield f"{gpu.name} takes {' or '.join(gpu.schedulers) or 'no'} scheduling"
    if any(size & (size - 1) for size in (*instance.block, *instance.warps)):
        yield "the block tile and the warps must be powers of two"
    if threads > _MOST_THREADS:
        yield f"a block has at most {_MOST_THREADS} threads"
    if instance.divides_k and not (instance.is_streamed and instance.epilogue == "shuffle"):
        yield "several warps along K need a streamed B, and the shuffle to add their sums"
    if instance.by_warpgroups and (instance.warps[0] % WARPGROUP or instance.warps[1] != 1):
        yield f"{spell(instance.warp_tile)} needs one column of warps, in groups of {WARPGROUP}"
    if instance.by_warpgroups and (k < _WARPGROUP_DEPTH or instance.stages < 3):
        yield f"{spell(instance.warp_tile)} needs mem3 or a longer pipeline, and tiles at least {_WARPGROUP_DEPTH} deep"
    if 0 in instance.repeats:
        yield f"{spell(instance.warps)} warps of {spell(instance.warp_tile)} do not fit in {spell(instance.block)}"
    least_of_b = max(instance.chunk, WORD_BITS // FORMATS[workload.weights].bits * workload.is_decoded)
    if m * k < threads * instance.chunk or n * k < threads * least_of_b or k // instance.warps[2] < least_of_b:
        yield f"a tile of {spell(instance.block)} is too small to give each of {threads} threads a load"
    if instance.is_streamed and (instance.warps[0] != 1 or instance.warp_tile != gpu.warp_tiles[-1]):
        yield f"a streamed B needs one row of warps, of {spell(gpu.warp_tiles[-1])}"


def _divisibility(instance: Instance, gpu: Gpu, workload: Workload) -> Iterator[str]:
    for name, size, multiple, block in zip("mnk", workload.sizes, workload.multiples, instance.block, strict=True):
        if name not in instance.padded and multiple % block:
            known = f"= {size} is not" if size else "is dynamic, so it need not be"
            yield f"{name.upper()} {known} a multiple of {block}, and it is not padded"
    if instance.split not in SPLITS:
        yield f"K is split by a power of two, up to {SPLITS[-1]}"
    if instance.split > 1 and workload.sizes[2] is None:
        yield "a dynamic K cannot be split"
    if instance.split > (tiles := ceildiv(workload.sizes[2] or 1, instance.block[2])):
        yield f"K has too few tiles ({tiles}) for {instance.split} slices"


def _alignment(instance: Instance, gpu: Gpu, workload: Workload) -> Iterator[str]:
    for name, vector, alignment in zip(("A", "B", "the result"), instance.vectors, workload.alignments, strict=True):
        if instance.chunk % vector:
            yield f"a vector has a power of two of elements, up to {instance.chunk}"
        if alignment % vector:
            yield f"the rows of {name} are not multiples of {vector} elements"


def _shared_memory(instance: Instance, gpu: Gpu, workload: Workload) -> Iterator[str]:
    if (needed := instance.shared_bytes(gpu)) > gpu.shared_bytes:
        yield f"it needs {needed // KIB} KiB, and a block has {gpu.shared_bytes // KIB}"


def _registers(instance: Instance, gpu: Gpu, workload: Workload) -> Iterator[str]:
    if (needed := registers(instance, gpu, workload)) > gpu.registers:
        yield f"it needs about {needed}, and a thread has {gpu.registers}"


_CHECKS = {
    "dtype": _dtype,
    "layout": _layout,
    "warp fit": _warp_fit,
    "divisibility": _divisibility,
    "vector alignment": _alignment,
    "shared memory": _shared_memory,
    "registers": _registers,
}
