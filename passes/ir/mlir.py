"""The one module that imports MLIR's bindings, and the few idioms that they lack."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import repeat
from typing import Any

from ..core.errors import Diagnostic, Refusal
from .collector import collector_paused
from .loading import load_apart_from_other_llvms

with collector_paused():
    load_apart_from_other_llvms()
    from torch_mlir import ir
    from torch_mlir.dialects import arith, builtin, func, index, linalg, llvm, math, memref, scf, tensor, vector, x86
    from torch_mlir.passmanager import PassManager

__all__ = [
    "PassManager",
    "arith",
    "builtin",
    "func",
    "index",
    "ir",
    "linalg",
    "llvm",
    "math",
    "memref",
    "scf",
    "tensor",
    "vector",
    "x86",
]

DYNAMIC: int = ir.ShapedType.get_dynamic_size()


@contextmanager
def context() -> Iterator[ir.Context]:
    """A fresh context, made current. It starts no threads, so the process can fork."""
    with collector_paused(), ir.Context() as fresh, ir.Location.unknown():
        fresh.enable_multithreading(False)
        yield fresh


def run_upstream(module: ir.Module, *passes: str) -> None:
    manager = PassManager.parse(f"builtin.module({','.join(passes)})")
    manager.enable_verifier(False)  # `run_passes` verifies once, after the pass that called this
    manager.run(module.operation)


def erase_dead_ops(module: ir.Module) -> None:
    # Not CSE: on tensors it would merge the `tensor.empty` ops that stand for distinct buffers.
    run_upstream(module, "trivial-dce")


def find_all(root: Any, kind: type | None = None) -> list[Any]:
    """The ops of class `kind` under `root`, inner before outer and otherwise in program order."""
    # The callback runs no Python code, in which MLIR would turn a Ctrl-C into a RuntimeError.
    found: dict[Any, Any] = defaultdict(repeat(ir.WalkResult.ADVANCE).__next__)
    root.operation.walk(found.__getitem__, op_class=kind)
    return [op.opview for op in found]


def find_each(root: Any, kinds: tuple[type, ...]) -> list[Any]:
    """In one walk. On unrolled code a walk takes as long as a small pass, so the late passes make few."""
    return [op for op in find_all(root) if isinstance(op, kinds)]


def functions(module: ir.Module) -> list[func.FuncOp]:
    return [op for op in module.body.operations if isinstance(op, func.FuncOp) and not op.is_external]


def private_function(name: str, arguments: Sequence[ir.Type], results: Sequence[ir.Type] = ()) -> func.FuncOp:
    """One that the object file does not export."""
    function = func.FuncOp(name, (list(arguments), list(results)), visibility="private")
    function.attributes["llvm.linkage"] = ir.Attribute.parse("#llvm.linkage<internal>")
    return function


def body_of(op: ir.OpView) -> ir.Block:
    return op.regions[0].blocks[0]


def terminator(op: ir.OpView) -> ir.OpView:
    operations = body_of(op).operations
    return operations[len(operations) - 1]


def ancestors(op: ir.OpView) -> Iterator[ir.OpView]:
    parent = op.operation.parent
    while parent is not None:
        yield parent.opview
        parent = parent.parent


def users(value: ir.Value) -> list[ir.OpView]:
    return [use.owner.opview for use in value.uses]


def name_of(op: ir.OpView) -> str:
    return str(op.operation.name)


def integers(attribute: ir.Attribute) -> list[int]:
    return [item if isinstance(item, int) else item.value for item in attribute]


def captured_values(op: ir.OpView) -> list[ir.Value]:
    """The values from outside `op` that its regions use."""
    *inner, _ = find_all(op)
    defined = {result for nested in inner for result in nested.results}
    for holder in (op, *(nested for nested in inner if len(nested.regions))):
        defined.update(value for region in holder.regions for block in region.blocks for value in block.arguments)
    return list(dict.fromkeys(value for nested in inner for value in nested.operands if value not in defined))


@contextmanager
def before(op: ir.OpView) -> Iterator[None]:
    """New ops go ahead of `op` and take its location."""
    with ir.InsertionPoint(op), op.location:
        yield


def replace(op: ir.OpView, values: Iterable[ir.Value]) -> None:
    for old, new in zip(op.results, values, strict=True):
        old.replace_all_uses_with(new)
    op.erase()


def clone(op: ir.OpView, mapping: dict[ir.Value, ir.Value]) -> ir.OpView:
    """A copy of `op` that reads its operands through `mapping`, to which its results are added."""
    copy = op.operation.clone().opview
    for nested in find_all(copy) if len(op.regions) else [copy]:
        for position, operand in enumerate(nested.operands):
            if operand in mapping:
                nested.operands[position] = mapping[operand]
    mapping.update(zip(op.results, copy.results, strict=True))
    return copy


def move_here(ops: Iterable[ir.OpView]) -> None:
    for op in ops:
        ir.InsertionPoint.current.insert(op.operation.detach_from_parent())


def redirect(function: func.FuncOp, mapping: dict[ir.Value, ir.Value]) -> None:
    """Has the ops that were moved into `function` read their operands through `mapping`."""
    inside = set(find_all(function))
    # All are found first, since an op's hash changes with its operands.
    uses = [(use.owner, use.operand_number, old) for old in mapping for use in old.uses if use.owner in inside]
    for user, position, old in uses:
        user.operands[position] = mapping[old]


def cast(value: ir.Value, type: ir.Type) -> ir.Value:
    """A change of type that the conversion to LLVM will cancel."""
    return builtin.UnrealizedConversionCastOp([type], [value]).result


def call_intrinsic(name: str, result: ir.Type, *operands: ir.Value) -> ir.Value:
    return llvm.CallIntrinsicOp(result, name, list(operands), [], []).results[0]


def opaque(word: ir.Value) -> ir.Value:
    """The same i64, of which LLVM knows nothing."""
    return llvm.InlineAsmOp(word.type, [word], "", "=r,0").results[0]


def constant(type: ir.Type, value: float) -> ir.Value:
    """A scalar, or a vector of copies of it."""
    element = type.element_type if isinstance(type, ir.VectorType) else type
    kind = ir.FloatAttr if isinstance(element, ir.FloatType) else ir.IntegerAttr
    scalar = kind.get(element, float(value) if kind is ir.FloatAttr else value)
    return arith.ConstantOp(type, scalar if element == type else ir.DenseElementsAttr.get_splat(type, scalar)).result


def integer_type(bits: int) -> ir.Type:
    return ir.IntegerType.get_signless(bits)


def bytes_of(element: ir.Type) -> int:
    return 8 if isinstance(element, ir.IndexType) else -(-int(element.width) // 8)


def mark(op: ir.OpView, tag: str) -> ir.OpView:
    op.attributes[tag] = ir.UnitAttr.get()
    return op


def is_marked(op: object, tag: str) -> bool:
    return isinstance(op, ir.OpView) and tag in op.attributes


def to_attribute(value: Any) -> ir.Attribute:
    """Plain Python data as an attribute; `from_attribute` is its inverse."""
    if isinstance(value, str):
        return ir.StringAttr.get(value)
    if isinstance(value, int):
        return ir.IntegerAttr.get(integer_type(64), value)
    if isinstance(value, dict):
        return ir.DictAttr.get({key: to_attribute(item) for key, item in value.items()})
    if isinstance(value, Sequence):
        return ir.ArrayAttr.get([to_attribute(item) for item in value])
    return value


def from_attribute(attribute: ir.Attribute) -> Any:
    if isinstance(attribute, ir.StringAttr):
        return attribute.value_bytes.decode(errors="replace")
    if isinstance(attribute, ir.IntegerAttr):
        return attribute.value
    if isinstance(attribute, ir.DictAttr):
        return {entry.name: from_attribute(entry.attr) for entry in attribute}
    if isinstance(attribute, ir.ArrayAttr):
        return tuple(from_attribute(item) for item in attribute)
    return attribute


def read_attribute(op: ir.OpView, name: str, default: Any = None) -> Any:
    return from_attribute(op.attributes[name]) if name in op.attributes else default


def diagnostic_at(location: ir.Location, severity: str, reason: str) -> Diagnostic:
    location = ir.Location.from_attr(location.attr)  # gives it its own class
    while True:
        if isinstance(location, ir.FileLineColLoc):
            file = "" if location.filename == "-" else location.filename  # the parser's name for a string
            return Diagnostic(severity, reason, file, location.start_line, location.start_col)
        if isinstance(location, ir.NameLoc):
            location = location.child_loc
        elif isinstance(location, ir.FusedLoc) and location.locations:
            location = location.locations[0]
        elif isinstance(location, ir.CallSiteLoc):
            location = location.callee
        else:
            return Diagnostic(severity, reason)


def source_name(op: ir.OpView) -> str:
    """What the user called `op`: `check-input` keeps that in its location."""
    return str(op.location.name_str) if isinstance(op.location, ir.NameLoc) else name_of(op)


def refuse(op: ir.OpView, reason: str) -> Refusal:
    return Refusal(diagnostic_at(op.location, "error", f"'{source_name(op)}' {reason}"))
