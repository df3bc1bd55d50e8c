"""From a module in the LLVM dialect to LLVM IR, and to the facts that are needed to call it."""

from ..passes.abi.lower_to_llvm import llvm_ops
from ..passes.core.signature import KERNEL, LAYER, PREPARE, WORKSPACE_SUFFIX
from ..passes.ir.annotations import set_target, signature_of, target_of
from ..passes.ir.attributes import is_marked, read_attribute
from ..passes.ir.mlir import before, find_all, ir, llvm, refuse
from ..passes.machine.instructions import INSTRUCTIONS
from ..runtime.program import Part, Program
from .llvm_ir import llvm_ir_of

_TILE_INTRINSICS = {
    f"llvm.x86.{name}.internal"
    for name in ("tilezero", "tileloadd64", "tilestored64", "tdpbf16ps", "tdpbssd", "tdpbsud", "tdpbusd", "tdpbuud")
}


def translate(module: ir.Module, is_lowered: bool = False) -> str:
    """Translates a module to LLVM IR. It checks the ops first, unless `lower-to-llvm` has just done so.

    Upstream crashes on an op that it cannot translate, and LLVM on an instruction that the target lacks.
    """
    if not is_lowered:
        llvm_ops(module, "is not in the LLVM dialect; run lower-to-llvm, or the whole --gemmc-pipeline, first")
    features = set((target := target_of(module)).features)
    present = (target.as_run(each) for each in INSTRUCTIONS.values() if features.issuperset(each.features))
    usable = {name for each in present for name in each.intrinsics}
    usable |= _TILE_INTRINSICS if "amx-tile" in features else set()
    for op in find_all(module, llvm.CallIntrinsicOp):
        if op.intrin.value not in usable:
            raise refuse(op, f"calls {op.intrin.value}, which the target does not have")
    return llvm_ir_of(module)


def translate_apart(module: ir.Module) -> list[str]:
    """Takes `module` apart, and translates the pieces that `compile` makes: the entry functions, then each kernel."""
    pieces, every = [], list(module.body.operations)
    kernels = {op.sym_name.value: ir.Module.create() for op in every if is_marked(op, KERNEL) and len(op.body.blocks)}
    for op in every:
        name = read_attribute(op, "sym_name", "")
        if (kernel := "_".join(name.split("_")[:2])) in kernels:
            if name in (kernel, kernel + WORKSPACE_SUFFIX):
                with before(op):
                    llvm.LLVMFuncOp(name, op.function_type)
            kernels[kernel].body.append(op)
    declared = {
        read_attribute(op, "sym_name", ""): op
        for op in every
        if isinstance(op, llvm.LLVMFuncOp) and not len(op.body.blocks)
    }
    for piece in kernels.values():
        for name in dict.fromkeys(call.callee.value for call in find_all(piece, llvm.CallOp) if call.callee):
            if name in declared and declared[name].operation.parent == module.operation:
                declared[name].operation.clone(ip=ir.InsertionPoint(piece.body))
    for piece in (module, *kernels.values()):
        set_target(piece, target_of(module))
        pieces.append(translate(piece))
    return pieces


def program_of(module: ir.Module, entry: str = LAYER) -> Program:
    defined = {op.sym_name.value: op for op in module.body.operations if isinstance(op, llvm.LLVMFuncOp)}
    prepare = signature_of(defined[PREPARE]) if PREPARE in defined.keys() - {entry} else None
    inputs, outputs = (tuple(range(len(prepare.with_role(role)) if prepare else 0)) for role in ("input", "output"))
    parts = (Part(PREPARE, inputs, outputs),) if prepare else ()
    return Program((translate(module),), target_of(module), signature_of(defined[entry]), prepare, parts)
