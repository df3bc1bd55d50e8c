"""Places every temporary in the caller's workspace, so that a kernel allocates nothing.

    scf.forall (%thread) in (2) {               scf.forall (%thread) in (2) {
      %sums = memref.alloc(%rows)         ->      %sums = memref.view %workspace[%offset + %thread * %bytes]

                                                func.func @layer_workspace(%M: index) -> index

A buffer in a loop gets room for its largest iteration, once for each thread, with a gap between threads. Buffers whose
lifetimes do not meet share room. The kernels that a function calls take turns with the room after its own. The new
function gives the total for a call's dynamic sizes.
"""

from dataclasses import dataclass, field

from ..core.signature import KERNEL, WORKSPACE_SUFFIX
from ..ir import mlir
from ..ir.annotations import Notes, argument_notes, parameters
from ..ir.attributes import is_marked
from ..ir.base import Pass
from ..ir.buffers import memref_at, offset_pointer
from ..ir.index import Index, remembering_constants
from ..ir.mlir import DYNAMIC, ancestors, arith, builtin, find_all, func, index, ir, llvm, memref, refuse, scf
from ..ir.scalars import bytes_of, integer_type

_ALIGNMENT = 128  # two cache lines, which the hardware fetches as a pair
# Prefetches run past a buffer's end, and would keep taking the next thread's sums from it.
_BETWEEN_THREADS = 16 << 10
_TO_AN_ADDRESS = memref.ExtractAlignedPointerAsIndexOp, builtin.UnrealizedConversionCastOp, llvm.IntToPtrOp
_DIVISIONS = arith.DivUIOp, arith.RemUIOp, index.CeilDivUOp
_RISING = {
    index.MinUOp: Index.min,
    index.MaxUOp: Index.max,
    arith.AddIOp: Index.__add__,
    arith.MulIOp: Index.__mul__,
}  # with both operands


class PlanWorkspace(Pass):
    """Replace allocations by views of the workspace, and add a function that gives its size."""

    def run(self, module: ir.Module) -> None:
        every = [op for op in module.body.operations if isinstance(op, func.FuncOp)]
        kernels = {each.sym_name.value: argument_notes(each) for each in every if is_marked(each, KERNEL)}
        for function in (each for each in every if is_marked(each, KERNEL) or not mlir.is_private(each)):
            count = sum(notes.get("parameter") == "size" for notes in argument_notes(function))
            with ir.InsertionPoint(function):
                types = [ir.IndexType.get()] * count, [ir.IndexType.get()]
                visibility = "private" * mlir.is_private(function)
                sizer = func.FuncOp(function.sym_name.value + WORKSPACE_SUFFIX, types, visibility=visibility or None)
            if not function.is_external:
                _plan(function, sizer, kernels)


@dataclass
class _Slot:
    busy_until: int
    buffers: list[memref.AllocOp] = field(default_factory=list)


def _plan(function: func.FuncOp, sizer: func.FuncOp, kernels: dict[str, list[Notes]]) -> None:
    sizes, [workspace] = parameters(function, "size"), parameters(function, "workspace")
    slots, calls = _assign_slots(function), [op for op in find_all(function, func.CallOp) if op.callee.value in kernels]

    with ir.InsertionPoint(sizer.add_entry_block()), remembering_constants():
        layout, most = _Offsets(slots, dict(zip(sizes, sizer.arguments, strict=True))), Index(0)
        needs = {}
        for call in calls:
            noted = zip(call.operands, kernels[call.callee.value], strict=True)
            needs[call.callee.value, *(each for each, notes in noted if notes.get("parameter") == "size")] = call
        for (name, *own), call in needs.items():
            need = func.call([ir.IndexType.get()], name + WORKSPACE_SUFFIX, [layout.exact(call, each) for each in own])
            most = Index(need) if most.static == 0 else most.max(need)
        func.ReturnOp([(layout.total + most).value])

    with ir.InsertionPoint.at_block_begin(function.entry_block):
        layout = _Offsets(slots, {size: size for size in sizes})
        memory = memref_at(workspace, [layout.total], ir.MemRefType.get([DYNAMIC], integer_type(8)))
        rest = offset_pointer(workspace, layout.total)
    for call in calls:
        call.operands[len(call.operands) - 2] = rest
    for op, (offset, size) in layout.places.items():
        with mlir.before(op):
            parallel = _forall_around(op)
            start = offset + size * parallel.induction_variables[0] if parallel else offset
            mlir.replace(op, [memref.view(op.result.type, memory, start.value, list(op.dynamicSizes))])


def _assign_slots(function: func.FuncOp) -> list[_Slot]:
    """Puts buffers whose lifetimes do not meet in one slot. Time is counted in top-level ops."""
    times = {op: time for time, op in enumerate(function.entry_block.operations)}
    lifetimes = []
    for op in find_all(function, memref.AllocOp):
        nests = ([user, *ancestors(user)] for user in (op in times and _users_of_views(op.result)) or [op])
        touched = [times[nest[nest.index(function) - 1]] for nest in nests]
        lifetimes.append((min(touched), max(touched), op))
    slots: list[_Slot] = []
    for first, last, op in sorted(lifetimes, key=lambda lifetime: lifetime[0]):
        slot = next((slot for slot in slots if slot.busy_until < first), None)
        if slot is None:
            slots.append(slot := _Slot(last))
        slot.busy_until = last
        slot.buffers.append(op)
    return slots


def _users_of_views(buffer: ir.Value) -> list[ir.OpView]:
    found: dict[ir.OpView, None] = {}
    pending = [buffer]
    while pending:
        for user in mlir.users(pending.pop()):
            user = user.operation.parent.opview if isinstance(user, scf.YieldOp) else user
            if user not in found:
                found[user] = None
                gives_address = isinstance(user, _TO_AN_ADDRESS)
                pending += [each for each in user.results if gives_address or isinstance(each.type, ir.MemRefType)]
    return list(found)


def _forall_around(op: ir.OpView) -> scf.ForallOp | None:
    loops = [parent for parent in ancestors(op) if isinstance(parent, scf.ForallOp)]
    if len(loops) > 1 or (loops and loops[0].rank != 1):
        raise refuse(op, "is inside more than one parallel loop")
    return loops[0] if loops else None


class _Offsets:
    """Emits the offset and size of each buffer, in terms of the function's dynamic sizes."""

    def __init__(self, slots: list[_Slot], sizes: dict[ir.Value, ir.Value]) -> None:
        self._exact, self._inexact = sizes, set[ir.Value]()
        self.places: dict[memref.AllocOp, tuple[Index, Index]] = {}
        self.total = Index(0)
        for slot in slots:
            room, sizes_here = Index(0), dict[object, Index]()
            for op in slot.buffers:
                parallel = _forall_around(op)
                if (key := (op.result.type, parallel, *op.dynamicSizes)) not in sizes_here:
                    size = sizes_here[key] = self._bytes(op) + (_BETWEEN_THREADS if parallel else 0)
                    if parallel:
                        [count] = list(parallel.dynamicUpperBound) or list(parallel.staticUpperBound)
                        size *= count if isinstance(count, int) else self._require_bound(op, count)
                    room = size if room.static == 0 else room.max(size)
                self.places[op] = self.total, sizes_here[key]
            self.total += room

    def exact(self, user: ir.OpView, size: ir.Value) -> ir.Value:
        if (found := self._recompute(size)) is None:
            raise refuse(user, "has a size that does not follow from the function's dynamic sizes")
        return found

    def _bytes(self, op: memref.AllocOp) -> Index:
        size, dynamic = Index(bytes_of(op.result.type.element_type)), iter(op.dynamicSizes)
        for extent in op.result.type.shape:
            size *= self._require_bound(op, next(dynamic)) if extent == DYNAMIC else extent
        return size.round_up(_ALIGNMENT)

    def _require_bound(self, op: memref.AllocOp, size: ir.Value) -> Index:
        bound = self._bound(size)
        if bound is None:
            raise refuse(op, "has a size with no bound in terms of the function's dynamic sizes")
        return bound

    def _bound(self, size: ir.Value) -> Index | None:
        """Returns `size` if no loop counter goes into it, or else an upper bound."""
        if (exact := self._recompute(size)) is not None:
            return Index(exact)
        op = size.owner
        if isinstance(op, arith.SubIOp):
            return self._bound(op.lhs)
        if isinstance(op, arith.DivUIOp | index.CeilDivUOp):
            dividend, divisor = self._bound(op.lhs), self._recompute(op.rhs)
            return dividend if dividend is None or divisor is None else dividend.ceildiv(divisor)
        if type(op) not in _RISING:
            return None
        left, right = self._bound(op.lhs), self._bound(op.rhs)
        if left is None or right is None:
            return (left or right) if isinstance(op, index.MinUOp) else None
        return _RISING[type(op)](left, right)

    def _recompute(self, value: ir.Value) -> ir.Value | None:
        if value not in self._exact and value not in self._inexact:
            op = value.owner
            is_arithmetic = isinstance(op, ir.OpView) and mlir.name_of(op).startswith(("arith.", "index."))
            if is_arithmetic and all(self._recompute(operand) is not None for operand in op.operands):
                copy = mlir.clone(op, self._exact)
                if isinstance(copy, _DIVISIONS) and Index(copy.rhs).static is None:
                    with mlir.before(copy):  # it no longer stands behind the branch that kept 0 from it
                        copy.operands[1] = Index(copy.rhs).max(1).value
            else:
                self._inexact.add(value)
        return self._exact.get(value)
