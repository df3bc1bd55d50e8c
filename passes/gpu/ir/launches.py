"""The ops of a kernel's frame: its launch, its threads' numbers, its shared memory and its barriers.

Ops of the GPU dialects are made by name. Their Python classes take longer to import than a small kernel to compile.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from ...ir.attributes import read_attribute, to_attribute
from ...ir.buffers import descriptor_fields
from ...ir.index import Index, values
from ...ir.lookups import all_of
from ...ir.mlir import DYNAMIC, body_of, func, ir, llvm, name_of, scf
from ...ir.scalars import constant, integer_type
from ..machine.frames import Frame

KERNELS = "kernels"  # the module that `outline-kernels` makes
FRAME = "gemmc.frame"  # on a launch, and then on its function: its threads and its bytes of shared memory

TILES = "gemmc.tiles"  # on the loop over the tiles of K
HOT = "gemmc.hot"  # on what `pipeline-tiles` leaves of it
PHASE = "gemmc.phase"  # on the parts of the loop over K, which `pipeline-tiles` reorders
WORKGROUP = "#gpu.address_space<workgroup>"


def create(name: str, results: Sequence[ir.Type] = (), operands: Sequence[ir.Value] = (), **attributes: Any) -> Any:
    """Emits an op by its name. A `str` among the attributes is parsed."""
    parsed = {key: ir.Attribute.parse(each) if isinstance(each, str) else each for key, each in attributes.items()}
    return ir.Operation.create(name, list(results), list(operands), parsed).opview


def kernels_of(module: ir.Module) -> ir.OpView | None:
    return next((op for op in module.body.operations if name_of(op) == "builtin.module"), None)


@contextmanager
def launch(blocks: Index, threads: int, shared_bytes: int = 0) -> Iterator[tuple[ir.OpView, Index, Index]]:
    """Emits a launch, and gives the op, the block's number and the thread's."""
    operands = [*values([blocks, 1, 1, threads, 1, 1]), constant(integer_type(32), shared_bytes)]
    segments = ir.DenseI32ArrayAttr.get([0, 1, 1, 1, 1, 1, 1, 0, 0, 0, 1, 0])
    attributes = {"operandSegmentSizes": segments, FRAME: to_attribute({"threads": threads, "shared": shared_bytes})}
    op = ir.Operation.create("gpu.launch", [], operands, attributes, regions=1).opview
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
    """Waits for all of this thread's groups of copies `but` the newest so many."""
    create("nvvm.cp.async.wait.group", n=f"{but} : i32")


def pin_loads() -> None:
    """Keeps LLVM from moving the loads before it to their uses, which would undo a pipeline."""
    llvm.InlineAsmOp(None, [], "", "~{memory}", has_side_effects=True)


def open_products() -> None:
    """Orders the `wgmma` that follow after any other use of their sums' registers."""
    create("nvvm.wgmma.fence.aligned")


def commit_products() -> None:
    """Closes a group of this warpgroup's `wgmma`."""
    create("nvvm.wgmma.commit.group.sync.aligned")


def wait_for_products(but: int = 0) -> None:
    """Waits for all of this warpgroup's groups of `wgmma` `but` the newest so many."""
    create("nvvm.wgmma.wait.group.sync.aligned", group=f"{but} : i64")


def show_to_warpgroups() -> None:
    """Has `wgmma` see what this thread wrote to shared memory, once they have passed a barrier."""
    create("nvvm.fence.proxy", kind="#nvvm.proxy_kind<async.shared>", space="#nvvm.shared_space<cta>")


def phase(name: str, emit: Callable[[], Sequence[ir.Value] | None]) -> list[ir.Value]:
    """Wraps what `emit` writes in one op."""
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


def frame_of(kernel: func.FuncOp) -> Frame:
    addresses = []
    for type in kernel.type.inputs:
        is_buffer = isinstance(type, ir.MemRefType)
        addresses += [is_buffer, *[False] * (descriptor_fields(type).count(DYNAMIC) if is_buffer else 0)]
    sizes = read_attribute(kernel, FRAME)
    return Frame(kernel.sym_name.value, sizes["threads"], sizes["shared"], tuple(addresses))
