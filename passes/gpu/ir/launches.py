"""The ops of a kernel's frame: its launch, its threads' numbers, its shared memory and its barriers.

Ops of the GPU dialects are made by name. Their Python classes take longer to import than a small kernel to compile.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from ...ir.index import Index, values
from ...ir.lookups import all_of
from ...ir.mlir import (
    DYNAMIC,
    body_of,
    constant,
    find_all,
    func,
    integer_type,
    ir,
    name_of,
    read_attribute,
    scf,
    to_attribute,
)
from ..machine.frames import Frame

KERNELS = "kernels"  # the module that `outline-kernels` makes
KERNEL = "gemmc.kernel"  # on a launch, and then on its function: its threads and its bytes of shared memory
GEMM = "gemmc.gemm"  # on a launch: the number of its GEMM
TILES = "gemmc.tiles"  # on the loop over the tiles of K
HOT = "gemmc.hot"  # on what `pipeline-tiles` leaves of it
PHASE = "gemmc.phase"  # on the parts of the loop over K, which `pipeline-tiles` reorders
WORKGROUP = "#gpu.address_space<workgroup>"


def create(name: str, results: Sequence[ir.Type] = (), operands: Sequence[ir.Value] = (), **attributes: Any) -> Any:
    """A `str` among the attributes is parsed."""
    parsed = {key: ir.Attribute.parse(each) if isinstance(each, str) else each for key, each in attributes.items()}
    return ir.Operation.create(name, list(results), list(operands), parsed).opview


def named(root: Any, *names: str) -> list[ir.OpView]:
    return [op for op in find_all(root) if name_of(op) in names]


def kernels_of(module: ir.Module) -> ir.OpView | None:
    return next((op for op in module.body.operations if name_of(op) == "builtin.module"), None)


@contextmanager
def launch(blocks: Index, threads: int, shared_bytes: int = 0) -> Iterator[tuple[ir.OpView, Index, Index]]:
    """It gives the op, the block's number and the thread's."""
    op = ir.Operation.create(
        "gpu.launch",
        operands=[*values([blocks, 1, 1, threads, 1, 1]), constant(integer_type(32), shared_bytes)],
        attributes={
            "operandSegmentSizes": ir.DenseI32ArrayAttr.get([0, 1, 1, 1, 1, 1, 1, 0, 0, 0, 1, 0]),
            KERNEL: to_attribute({"threads": threads, "shared": shared_bytes}),
        },
        regions=1,
    ).opview
    index = ir.IndexType.get()
    with ir.InsertionPoint(op.regions[0].blocks.append(*[index] * 12)):
        numbers = (create(f"gpu.{name}_id", [index], dimension="#gpu<dim x>").result for name in ("block", "thread"))
        yield op, *map(Index, numbers)  # type: ignore[misc]
        create("gpu.terminator")


def shared_memory() -> ir.Value:
    return create("gpu.dynamic_shared_memory", [ir.Type.parse(f"memref<?xi8, {WORKGROUP}>")]).result


def barrier() -> None:
    create("gpu.barrier")


def commit_copies() -> None:
    """Closes a group of this thread's asynchronous copies."""
    create("nvvm.cp.async.commit.group")


def wait_for_copies(but: int = 0) -> None:
    """For all of this thread's groups `but` the newest so many."""
    create("nvvm.cp.async.wait.group", n=f"{but} : i32")


def phase(name: str, emit: Callable[[], Sequence[ir.Value] | None]) -> list[ir.Value]:
    """What `emit` writes, as one op."""
    draft = scf.ExecuteRegionOp([])
    with ir.InsertionPoint(draft.region.blocks.append()):
        results = list(emit() or ())
        scf.YieldOp(results)
    op = scf.ExecuteRegionOp([value.type for value in results])
    body_of(draft).append_to(op.region)
    draft.erase()
    op.attributes[PHASE] = to_attribute(name)
    return list(op.results)


def phase_of(op: ir.OpView) -> str | None:
    return read_attribute(op, PHASE)


@contextmanager
def only_if(conditions: Sequence[ir.Value]) -> Iterator[None]:
    if not conditions:
        yield
        return
    with ir.InsertionPoint(scf.IfOp(all_of(conditions)).then_block):
        yield
        scf.YieldOp([])


def descriptor_fields(type: ir.MemRefType) -> list[int]:
    """The offset, the sizes and the strides."""
    strides, offset = type.get_strides_and_offset()
    return [offset, *type.shape, *strides]


def frame_of(kernel: func.FuncOp) -> Frame:
    addresses = []
    for type in kernel.type.inputs:
        is_buffer = isinstance(type, ir.MemRefType)
        addresses += [is_buffer, *[False] * (descriptor_fields(type).count(DYNAMIC) if is_buffer else 0)]
    sizes = read_attribute(kernel, KERNEL)
    return Frame(kernel.sym_name.value, sizes["threads"], sizes["shared"], tuple(addresses))
