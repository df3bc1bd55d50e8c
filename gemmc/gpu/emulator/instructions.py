"""The ops that reach beyond a thread's registers: to memory, or to the other threads."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ...arrays.conversion import Array
from ...arrays.dtypes import numpy_dtype
from ...passes.gpu.machine.machines import Gpu
from ...passes.ir.attributes import integers, read_attribute
from ...passes.ir.mlir import DYNAMIC, ir, name_of
from ...passes.ir.scalars import bytes_of
from . import matrix_units
from .arithmetic import dtype_of, length_of, uniform
from .memory import MemRef, SharedMemory
from .threads import Threads

_ROW_OF_A_MATRIX = 8  # elements, for `ldmatrix`


@dataclass
class Machine:
    threads: Threads
    shared: SharedMemory


Action = Callable[..., Sequence[Any] | None]  # takes the machine and the operands, and gives any results


def filled_in(static: Sequence[int], dynamic: list[Any]) -> list[Array]:
    """Replaces each dynamic entry of `static` with a value that it pops from the front of `dynamic`."""
    return [dynamic.pop(0) if each == DYNAMIC else uniform(each) for each in static]


def instruction_of(op: ir.OpView, gpu: Gpu) -> Action | None:
    alignment = read_attribute(op, "alignment", 1)
    match name_of(op):
        case "gpu.thread_id":
            return lambda machine: [machine.threads.thread]
        case "gpu.block_id":
            return lambda machine: [machine.threads.block]
        case "gpu.dynamic_shared_memory":
            return lambda machine: [machine.shared]
        case "gpu.barrier":
            return lambda machine: machine.shared.barrier()
        case "memref.view":
            return _view(op.result.type)
        case "memref.subview":
            return _subview(op)
        case "memref.cast":
            return lambda _, view: [view]
        case "memref.dim":
            return lambda _, view, axis: [view.sizes[axis.item()]]
        case "memref.load" | "vector.load":
            length = length_of(op.result.type)
            return lambda machine, view, *at: [view.load(at, length, alignment, machine.threads)]
        case "memref.store" | "vector.store":
            return lambda machine, value, view, *at: view.store(value, at, alignment, machine.threads)
        case "amdgpu.mfma" | "nvgpu.mma.sync" as name:
            shape = (read_attribute(op, "m"), read_attribute(op, "k"))
            layouts = matrix_units.mfma(*shape) if name == "amdgpu.mfma" else matrix_units.mma()
            return _multiply(layouts, matrix_units.flushed if gpu.flushes_subnormals else np.asarray)
        case "nvgpu.ldmatrix":
            return _ldmatrix(read_attribute(op, "numTiles"), bool(op.attributes["transpose"].value))
        case "nvgpu.device_async_copy":
            return _copy(op)
        case "nvvm.cp.async.commit.group":
            return lambda machine: machine.shared.close_group()
        case "nvvm.cp.async.wait.group":
            but = read_attribute(op, "n")
            return lambda machine: machine.shared.wait(but)
        case "memref.extract_aligned_pointer_as_index":  # of shared memory, for a descriptor
            return lambda *_: [uniform(0)]
        case "nvvm.fence.proxy":
            return lambda machine: machine.shared.show_to_warpgroups()
        case "nvvm.wgmma.mma_async":
            return _wgmma(op)
        case "nvvm.wgmma.commit.group.sync.aligned":
            return lambda machine: machine.shared.close_products()
        case "nvvm.wgmma.wait.group.sync.aligned":
            but = read_attribute(op, "group")
            return lambda machine: machine.shared.wait_for_products(but)
        case "llvm.inline_asm" if not read_attribute(op, "asm_string"):
            return lambda _, *values: list(values)
        case "nvvm.wgmma.fence.aligned" | "rocdl.sched.barrier" | "rocdl.sched.group.barrier" | "rocdl.s.setprio":
            return lambda _: None  # they are about time alone
    return None


def _view(type: ir.MemRefType) -> Action:
    dtype, size = dtype_of(type), int(np.prod(type.shape)) * bytes_of(type.element_type)
    sizes, strides = (list(map(uniform, each)) for each in (type.shape, type.get_strides_and_offset()[0]))

    def view(machine: Machine, shared: SharedMemory, start: Array) -> list[MemRef]:
        machine.threads.require(start + size <= shared.size, "takes a view out of bounds of shared memory")
        block = machine.threads.block - machine.threads.block.min()
        return [
            MemRef(shared.bytes.view(dtype), (block * shared.size + start) // dtype.itemsize, sizes, strides, shared)
        ]

    return view


def _subview(op: ir.OpView) -> Action:
    offsets, sizes = integers(op.static_offsets), integers(op.static_sizes)
    # The axes that it drops have size 1. The rest are those that match the result's sizes and strides.
    whole, part = (each.type.get_strides_and_offset()[0] for each in (op.source, op.result))
    wanted, kept = list(zip(op.result.type.shape, part, strict=True)), list[int]()
    for axis in reversed(range(len(sizes))):
        if wanted and (sizes[axis] != 1 or wanted[-1] == (1, whole[axis])):
            kept.insert(0, axis)
            wanted.pop()

    def subview(machine: Machine, view: MemRef, *operands: Array) -> list[MemRef]:
        dynamic = list(operands)
        return [view.part(filled_in(offsets, dynamic), filled_in(sizes, dynamic), kept, machine.threads)]

    return subview


def _multiply(layouts: matrix_units.LaneLayouts, seen: Callable[[Array], Array]) -> Action:
    def multiply(machine: Machine, a: Array, b: Array, sums: Array) -> list[Array]:
        return [seen(matrix_units.multiply(layouts, seen(a), seen(b), seen(sums), machine.threads))]

    return multiply


def _wgmma(op: ir.OpView) -> Action:
    dtype = numpy_dtype("bf16" if "bf16" in str(op.attributes["typeA"]) else "f16")
    is_transposed = "row" in str(op.attributes["layoutB"])

    def wgmma(machine: Machine, sums: Array, of_a: Array, of_b: Array) -> list[Array]:
        threads, width = machine.threads, 2 * sums.shape[-1]
        groups = threads.together(matrix_units.WARPGROUP_THREADS, "a matrix instruction")
        a, b = (
            machine.shared.multiplied(matrix_units.described(descriptor, size, turned, threads), groups)
            .view(dtype)
            .astype(np.float32)
            for descriptor, size, turned in ((of_a, 64, False), (of_b, width, is_transposed))
        )
        return [sums + (a @ b.mT)[:, :, *matrix_units.wgmma_sums(width)].reshape(*threads.shape, -1)]

    return wgmma


def _ldmatrix(count: int, transpose: bool) -> Action:
    def ldmatrix(machine: Machine, view: MemRef, *at: Array) -> list[Array]:
        rows = view.load(at, _ROW_OF_A_MATRIX, 16, machine.threads)
        return [matrix_units.ldmatrix(rows, count, transpose, machine.threads)]

    return ldmatrix


def _copy(op: ir.OpView) -> Action:
    """Emulates an asynchronous copy. The bytes land at once, but reading them before a wait is reported as a fault."""
    length, rank = read_attribute(op, "dstElements"), op.operands[0].type.rank

    def copy(machine: Machine, tile: MemRef, *operands: Any) -> list[None]:
        place, source, size = operands[:rank], operands[rank], length * tile.elements.itemsize
        at, present = operands[rank + 1 :][: len(source.sizes)], operands[rank + 1 + len(source.sizes) :]
        value = source.load(at, length, size, machine.threads)
        if present:
            value = np.where(np.arange(length) < present[0], value, np.zeros((), value.dtype))
        tile.store(value, place, size, machine.threads, "copies to")
        return [None]

    return copy
