"""Makes a module at any stage runnable, by lowering what is left of it with upstream's generic passes."""

from typing import Any

from ..lowering.stages import is_for_gpu
from ..lowering.translating import program_of
from ..passes.abi.c_signature import CSignature
from ..passes.abi.lower_to_llvm import LowerToLLVM
from ..passes.abi.return_faults import ReturnFaults
from ..passes.amx.emulate_amx import EmulateAmx
from ..passes.core.errors import Error
from ..passes.core.signature import LAYER, PREPARE, WORKSPACE_SUFFIX
from ..passes.dialect.decompose import Decompose
from ..passes.ir.annotations import TENSORS, Notes, argument_notes, result_notes, retype
from ..passes.ir.attributes import is_marked, mark
from ..passes.ir.base import Pass
from ..passes.ir.mlir import DYNAMIC, before, find_all, func, functions, ir, llvm, memref, name_of, replace
from ..passes.ir.scalars import integer_type
from ..passes.ir.structured import copy
from ..passes.normalize.generalize import Generalize
from ..passes.normalize.infer_signature import InferSignature
from ..passes.normalize.resolve_symbols import ResolveSymbols
from ..passes.normalize.widen_storage import WidenStorage
from ..passes.pipeline import Upstream, run_passes
from ..passes.plan.bufferize import Bufferize
from ..passes.vector.expand_fp8 import ExpandFp8
from ..runtime.program import Program
from .pass_flags import SetTarget

Description = tuple[list[Notes], list[Notes]]  # of a function's arguments and results

_SCALAR_MATH = (
    "math-extend-to-supported-types",
    "arith-emulate-unsupported-floats{source-types=bf16,f16 target-type=f32}",
    "convert-math-to-libm",
    "arith-expand{include-bf16=true}",
    "convert-vector-to-scf",
)


def runnable_copy(module: ir.Module) -> ir.Module:
    other = ir.Module.parse(module.operation.get_asm(enable_debug_info=True))
    for op in list(other.body.operations):
        if name_of(op).startswith("transform.") or "transform.with_named_sequence" in op.attributes:
            op.erase()
    return other


def infer_description(module: ir.Module) -> Description | None:
    """Runs `infer-signature`, unless that has been done."""
    if _is_described(module):
        return None
    run_passes(module, [ResolveSymbols(), Decompose(), Generalize(), InferSignature()])
    [function] = functions(module)
    return argument_notes(function), result_notes(function)


def apply_description(module: ir.Module, description: Description) -> None:
    """For a module that passes have changed too far for its signature to be inferred."""
    if _is_described(module):
        return
    run_passes(module, [ResolveSymbols()])
    if len(functions(module)) != 1:
        raise Error("--run cannot tell which function to call; run infer-signature before the other passes")
    run_passes(module, [Decompose(), Generalize()])
    [function], (arguments, results) = functions(module), description
    function.attributes["sym_name"] = ir.StringAttr.get(LAYER)
    if len(function.arguments) == len(arguments) + len(results):
        retype(function, arguments + [notes | {"role": "output"} for notes in results])
    elif (len(function.arguments), len(function.type.results)) == (len(arguments), len(results)):
        retype(function, arguments, results)


def lower_generically(module: ir.Module) -> Program:
    run_passes(module, [SetTarget("host" if is_for_gpu(module) else None), Decompose()])
    layer = _layer(module)
    if isinstance(layer, func.FuncOp):
        ending: list[Pass] = [] if is_marked(layer, TENSORS) else [CSignature()]
        _adopt_upstream_bufferization(module)
        if any(isinstance(type, ir.RankedTensorType) for type in (*layer.type.inputs, *layer.type.results)):
            run_passes(module, [WidenStorage(), Bufferize()])
        run_passes(module, [Upstream("convert-linalg-to-loops"), Upstream("scf-forall-to-for")])
        _free_temporaries(module)
        run_passes(
            module, [*ending, ReturnFaults(), EmulateAmx(), ExpandFp8(), *map(Upstream, _SCALAR_MATH), LowerToLLVM()]
        )
    _ask_for_no_workspace(module)
    return program_of(module)


def _layer(module: ir.Module) -> Any:
    candidates = (op for op in module.body.operations if isinstance(op, func.FuncOp | llvm.LLVMFuncOp))
    return next((op for op in candidates if op.sym_name.value == LAYER and len(op.body.blocks)), None)


def _is_described(module: ir.Module) -> bool:
    """A graph's IR names its inputs, but not yet its results' shapes."""
    layer = _layer(module)
    if layer is None:
        return False
    if is_marked(layer, TENSORS) or any(notes.get("role") == "output" for notes in argument_notes(layer)):
        return True
    if isinstance(layer, llvm.LLVMFuncOp) or not any(argument_notes(layer)):
        return False
    results = zip(layer.type.results, result_notes(layer), strict=True)
    return all(isinstance(t, ir.ShapedType) and ("shape" in notes or DYNAMIC not in t.shape) for t, notes in results)


def _adopt_upstream_bufferization(module: ir.Module) -> None:
    """`--one-shot-bufferize` leaves either casts to tensors, or strided arguments and returned memrefs."""
    for op in find_all(module):
        if name_of(op) == "bufferization.to_tensor":
            mark(op, "restrict")
    for function in functions(module):
        if not any(isinstance(type, ir.MemRefType) for type in function.type.results):
            continue
        notes, block = argument_notes(function), function.entry_block
        for argument in function.arguments:
            strided = argument.type
            argument.set_type(_row_major(strided))
            with ir.InsertionPoint.at_block_begin(block):
                view = memref.cast(strided, argument)
            argument.replace_all_uses_except(view, view.owner.operation)
        outputs = [value for value, note in zip(function.arguments, notes, strict=True) if note.get("role") == "output"]
        if not outputs:
            outputs = [block.add_argument(_row_major(type), function.location) for type in function.type.results]
            notes += [note | {"role": "output"} for note in result_notes(function)]
        for end in find_all(function, func.ReturnOp):
            with before(end):
                for result, output in zip(end.operands, outputs, strict=True):
                    copy(result, output)
                func.ReturnOp([])
            replace(end, [])
        retype(function, notes)


def _row_major(type: ir.MemRefType) -> ir.MemRefType:
    return ir.MemRefType.get(type.shape, type.element_type)


def _free_temporaries(module: ir.Module) -> None:
    """Upstream's deallocation passes give up on a function that calls an intrinsic."""
    for op in [] if find_all(module, memref.DeallocOp) else find_all(module, memref.AllocOp):
        *_, end = op.operation.block.operations
        if not len(end.successors) and not any(isinstance(value.type, ir.MemRefType) for value in end.operands):
            with before(end):
                memref.dealloc(op.result)


def _ask_for_no_workspace(module: ir.Module) -> None:
    """Where `plan-workspace` has not run, temporaries come from malloc."""
    defined, i64 = {op.sym_name.value for op in find_all(module, llvm.LLVMFuncOp)}, integer_type(64)
    for name in (LAYER, PREPARE):
        if name in defined and name + WORKSPACE_SUFFIX not in defined:
            with ir.InsertionPoint(module.body):
                sizer = llvm.LLVMFuncOp(name + WORKSPACE_SUFFIX, ir.TypeAttr.get(llvm.FunctionType.get(i64, [])))
            with ir.InsertionPoint(sizer.body.blocks.append()):
                llvm.ReturnOp(arg=llvm.mlir_zero(i64))
