"""The one module that imports MLIR's bindings, and the few idioms that they lack."""
# ruff: noqa: E402

import ctypes
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial, wraps
from typing import Any, TypeVar

from ..core.errors import Diagnostic, Error, Refusal
from .loading import load_apart_from_other_llvms, load_linalg

load_apart_from_other_llvms()

from torch_mlir import ir as ir
from torch_mlir import rewrite
from torch_mlir._mlir_libs._mlir import register_operation as register_operation
from torch_mlir.dialects import arith, builtin, func, index, llvm, math, memref, scf, tensor, vector, x86
from torch_mlir.passmanager import PassManager as PassManager

linalg = load_linalg()

__all__ = ["arith", "builtin", "func", "index", "llvm", "math", "memref", "scf", "tensor", "vector", "x86"]

T = TypeVar("T")
_answers: ContextVar[dict[Hashable, Any]] = ContextVar("answers")
_NONE: Any = {}

DYNAMIC: int = ir.ShapedType.get_dynamic_size()

# It returns 0, for "advance". In a callback that ran Python code, MLIR would turn a Ctrl-C into a RuntimeError.
_append = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.py_object, ctypes.py_object)(("PyList_Append", ctypes.pythonapi))


@contextmanager
def context() -> Iterator[ir.Context]:
    """Makes a fresh context current. It starts no threads, so the process can fork."""
    with ir.Context() as fresh, ir.Location.unknown():
        fresh.enable_multithreading(False)
        fresh.allow_unregistered_dialects = True  # as gemmc's own is; see `dialect/base.py`
        token = _answers.set({})
        try:
            yield fresh
        finally:
            _answers.reset(token)


def once(key: Hashable, compute: Callable[[], T]) -> T:
    """Remembers an answer for as long as the context lasts. A cache that lasted longer would keep that alive."""
    answers = _answers.get({})
    return answers[key] if key in answers else answers.setdefault(key, compute())


def remembered(function: Callable[..., T]) -> Callable[..., T]:
    """Does as `once` for a function of attributes, maps or types, which a model's layers repeat many times."""

    @wraps(function)
    def look_up(*arguments: Hashable) -> T:
        answers, key = _answers.get(_NONE), (function, *arguments)
        if (found := answers.get(key, _NONE)) is _NONE:
            found = function(*arguments)
            if answers is not _NONE:
                answers[key] = found
        return found

    return look_up


def walk(root: Any) -> list[ir.Operation]:
    """Lists `root` and the ops in it, inner before outer and otherwise in program order. They have no class yet."""
    found: list[ir.Operation] = []
    root.operation.walk(partial(_append, found))
    return found


def find_all(root: Any, *kinds: Any) -> list[Any]:
    """Lists, in that order, the ops of those classes or names, or all of them."""
    if not kinds:
        return [op.opview for op in walk(root)]
    names, patterns, found = _finder(*kinds)
    found.clear()
    rewrite.walk_and_apply_patterns(operation := root.operation, patterns)
    ops = [*found, operation.opview] if operation.name in names else list(found)
    found.clear()  # which would keep their module alive
    return ops


@remembered
def _finder(*kinds: Any) -> tuple[set[str], Any, dict[ir.OpView, object]]:
    """Makes patterns that only note their ops. They match in C++, ten times as fast as `walk`, which wraps every op."""
    names, patterns, found = (
        {getattr(kind, "OPERATION_NAME", kind) for kind in kinds},
        rewrite.RewritePatternSet(),
        dict[ir.OpView, object](),
    )
    for name in names:
        patterns.add(name, found.__setitem__)
    return names, patterns.freeze(), found


def functions(module: ir.Module) -> list[func.FuncOp]:
    return [op for op in module.body.operations if isinstance(op, func.FuncOp) and not op.is_external]


def is_private(function: func.FuncOp) -> bool:
    return "sym_visibility" in function.attributes and function.sym_visibility.value == "private"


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


def defined_in(ops: Sequence[ir.Operation]) -> set[ir.Value]:
    """Collects the results of those ops and the arguments of their blocks."""
    blocks = (block for op in ops for region in op.regions for block in region.blocks)
    return {result for op in ops for result in op.results}.union(*(block.arguments for block in blocks))


def captured_values(op: ir.OpView) -> list[ir.Value]:
    """Lists the values from outside `op` that its regions use."""
    if not len(op.regions):
        return []
    inside = defined_in(ops := walk(op))
    return list(dict.fromkeys(value for nested in ops[:-1] for value in nested.operands if value not in inside))


@contextmanager
def before(op: ir.OpView) -> Iterator[None]:
    """Puts new ops ahead of `op`, with its location."""
    with ir.InsertionPoint(op), op.location:
        yield


@contextmanager
def instead_of(op: ir.OpView) -> Iterator[None]:
    """Does as `before`, and then erases `op`."""
    with before(op):
        yield
    op.erase()


def replace(op: ir.OpView, values: Iterable[ir.Value]) -> None:
    for old, new in zip(op.results, values, strict=True):
        old.replace_all_uses_with(new)
    op.erase()


def clone(op: ir.OpView, mapping: dict[ir.Value, ir.Value]) -> ir.OpView:
    """Emits a copy of `op` that reads its operands through `mapping`, to which its results are added."""
    copy = op.operation.clone().opview
    for nested in walk(copy) if len(op.regions) else [copy]:
        for position, operand in enumerate(nested.operands):
            if operand in mapping:
                nested.operands[position] = mapping[operand]
    mapping.update(zip(op.results, copy.results, strict=True))
    return copy


def inline(block: ir.Block, *arguments: ir.Value) -> list[ir.Value]:
    """Emits the ops of `block` on those arguments, and returns what it yields."""
    *ops, end = block.operations
    return repeat(ops, dict(zip(block.arguments, arguments, strict=True)), end.operands)


def repeat(ops: Iterable[ir.OpView], mapping: dict[ir.Value, ir.Value], wanted: Iterable[ir.Value]) -> list[ir.Value]:
    """Emits those ops on other operands, and returns what then stands for the `wanted` values."""
    for op in ops:
        clone(op, mapping)
    return [mapping.get(value, value) for value in wanted]


def move_here(ops: Iterable[ir.OpView]) -> None:
    for op in ops:
        ir.InsertionPoint.current.insert(op.operation.detach_from_parent())


def cast(value: ir.Value, type: ir.Type) -> ir.Value:
    """Emits a change of type that the conversion to LLVM will cancel."""
    return builtin.UnrealizedConversionCastOp([type], [value]).result


def call_intrinsic(name: str, result: ir.Type, *operands: ir.Value) -> ir.Value:
    return llvm.CallIntrinsicOp(result, name, list(operands), [], []).results[0]


def opaque(value: ir.Value, is_ordered: bool = False) -> ir.Value:
    """Passes an i64, or one of x86's vectors, through a register, so that LLVM knows nothing of it.

    The values that are ordered are computed in the order in which they were emitted.
    """
    register = "v" if isinstance(value.type, ir.VectorType) else "r"
    return llvm.InlineAsmOp(value.type, [value], "", f"={register},0", has_side_effects=is_ordered).results[0]


def pinned(value: ir.Value, number: int) -> ir.Value:
    """Passes one of x86's vectors, in order, through the register of that number.

    In a long block LLVM allocates the longest ranges first, and may then spill with registers to spare.
    """
    register = {128: "xmm", 256: "ymm", 512: "zmm"}[value.type.shape[0] * value.type.element_type.width]
    return llvm.InlineAsmOp(value.type, [value], "", f"={{{register}{number}}},0", has_side_effects=True).results[0]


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
    """Returns what the user called `op`, which `check-input` keeps in its location."""
    return str(op.location.name_str) if isinstance(op.location, ir.NameLoc) else name_of(op)


def refuse(op: ir.OpView, reason: str) -> Refusal:
    return Refusal(diagnostic_at(op.location, "error", f"'{source_name(op)}' {reason}"))


@contextmanager
def refusing(op: ir.OpView) -> Iterator[None]:
    """Makes an error that has no location a refusal of `op`."""
    try:
        yield
    except Refusal:
        raise
    except Error as error:
        raise refuse(op, f"cannot be compiled: {error}") from None


def assertion(condition: ir.Value, message: str) -> None:
    ir.Operation.create("cf.assert", [], [condition], {"msg": ir.StringAttr.get(message)})
