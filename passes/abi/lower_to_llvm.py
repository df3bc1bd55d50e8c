"""Converts everything to the LLVM dialect, in a form that llvmlite's older LLVM can read.

Upstream's conversions do the work. Four things are mended after them:

- The syntax of float literals changed after LLVM 22, so each becomes the integer of its bits.
- 16-bit floats are loaded, shuffled and stored as integers. Where the CPU lacks bf16, LLVM would
  carry each through f32, and call a library to round it back.
- Quotients are hidden from LLVM's analysis of loops, which makes worse code when it sees them.
- An op that did not convert is refused here, since translating it would crash the process.
"""

from functools import cache

from ..ir.base import Pass, run_upstream
from ..ir.mlir import arith, before, func, ir, llvm, name_of, opaque, refuse, replace, walk
from ..ir.scalars import integer_type

_MOVE_BITS = {
    f"llvm.{name}"
    for name in (
        *("load", "store", "intr.masked.load", "intr.masked.store", "intr.masked.gather", "br", "cond_br", "switch"),
        *("insertelement", "extractelement", "shufflevector", "select", "bitcast", "mlir.poison", "mlir.undef"),
    )
}
_ADDRESSING = {f"llvm.{name}" for name in ("add", "mul", "getelementptr", "insertvalue")}  # half of all the ops
_TOO_HIGH = "linalg.", "tensor.", "gemmc.", "scf.forall"

# Memory accesses go first, while loops are still loops, so that their address arithmetic is hoisted.
_ACCESSES = "convert-vector-to-llvm{enable-x86}", "finalize-memref-to-llvm", "cse", "loop-invariant-code-motion"
_THE_REST = "convert-scf-to-cf", "convert-to-llvm", "reconcile-unrealized-casts"
_WITH_NO_INSTRUCTION = "arith-expand", "convert-math-to-funcs", "convert-math-to-libm"


class LowerToLLVM(Pass):
    """Lower to the LLVM dialect."""

    def run(self, module: ir.Module) -> None:
        for op in walk(module):
            if op.name.startswith(_TOO_HIGH) and not op.name.endswith(("yield", "in_parallel", "index")):
                raise refuse(op, "has no lowering to LLVM; a pass that removes it has not run")
        run_upstream(module, "expand-strided-metadata", "lower-affine", "canonicalize", *_ACCESSES, *_THE_REST)
        *ops, _ = walk(module)
        if not all(op.name.startswith("llvm.") for op in ops):
            run_upstream(module, *_WITH_NO_INSTRUCTION, *_THE_REST)
            ops = llvm_ops(module, "has no lowering to LLVM")
        _hide_quotients(ops)
        _carry_narrow_floats_as_integers(ops)
        spell_floats_as_bits(ops)


def llvm_ops(module: ir.Module, refusal: str, dialects: tuple[str, ...] = ("llvm.",)) -> list[ir.Operation]:
    """Lists the module's ops, and refuses any that is not in those dialects."""
    *ops, _ = walk(module)
    for op in (*(each.operation for each in module.body.operations), *ops):
        if not op.name.startswith(dialects):
            raise refuse(op, refusal)
    return ops


def _hide_quotients(ops: list[ir.Operation]) -> None:
    """Makes quotients opaque. LLVM leaves an address from one unreduced, or divides in the inner loop."""
    for op in (op.opview for op in ops if op.name in ("llvm.udiv", "llvm.urem")):
        if op.rhs.type == integer_type(64) and not isinstance(op.rhs.owner, llvm.ConstantOp):
            with ir.InsertionPoint.after(op):
                hidden = opaque(op.result)
            op.result.replace_all_uses_except(hidden, hidden.owner.operation)


def _integers_like(type: ir.Type) -> ir.Type:
    if isinstance(type, ir.VectorType):
        return ir.VectorType.get(type.shape, _integers_like(type.element_type))
    if isinstance(type, ir.RankedTensorType):
        return ir.RankedTensorType.get(type.shape, _integers_like(type.element_type))
    if isinstance(type, llvm.ArrayType):
        return llvm.ArrayType.get(_integers_like(type.element_type), type.num_elements)
    return integer_type(type.width)


def _carry_narrow_floats_as_integers(ops: list[ir.Operation]) -> None:
    """Retypes the 16-bit floats that are only moved. An op that computes keeps its floats, behind casts."""
    blocks = [block for op in ops if op.name == "llvm.func" for block in list(op.regions[0].blocks)[1:]]
    values = [value for block in blocks for value in block.arguments]
    values += [result for op in ops if op.name not in _ADDRESSING for result in op.results]
    is_narrow = cache(lambda type: isinstance(getattr(type, "element_type", type), ir.BF16Type | ir.F16Type))
    for value in [each for each in values if is_narrow(each.type) and not isinstance(each.type, llvm.ArrayType)]:
        for user, position in [(use.owner, use.operand_number) for use in value.uses]:
            if name_of(user) not in _MOVE_BITS:
                with before(user):
                    user.operands[position] = llvm.bitcast(value.type, value)
        bits = value
        if not isinstance(value.owner, ir.Block) and name_of(value.owner) not in _MOVE_BITS:
            with ir.InsertionPoint.after(value.owner):
                bits = llvm.bitcast(value.type, value)
            value.replace_all_uses_except(bits, bits.owner.operation)
        bits.set_type(_integers_like(bits.type))


def spell_floats_as_bits(ops: list[ir.Operation]) -> None:
    literals = (op for op in ops if op.name in ("llvm.mlir.constant", "llvm.mlir.global") and "value" in op.attributes)
    floats = ir.FloatAttr | ir.DenseFPElementsAttr
    holders = [op.opview for op in literals if isinstance(op.attributes["value"], floats)]
    for op, bits in zip(holders, holders and bits_of([op.value for op in holders]), strict=True):
        if isinstance(op, llvm.GlobalOp):
            op.attributes["value"] = bits
            op.attributes["global_type"] = ir.TypeAttr.get(_integers_like(op.global_type.value))
            continue
        with before(op):
            # The freeze keeps the translation from folding the cast back into a literal.
            frozen = llvm.freeze(llvm.ConstantOp(bits.type, bits).result)
            replace(op, [llvm.bitcast(op.result.type, frozen)])


def bits_of(floats: list[ir.Attribute]) -> list[ir.Attribute]:
    """Lets upstream fold `arith.bitcast`, which knows every float format."""
    scratch = ir.Module.create()
    with ir.InsertionPoint(scratch.body):
        function = func.FuncOp("bits", ([], [_integers_like(value.type) for value in floats]))
    with ir.InsertionPoint(function.add_entry_block()):
        end = func.ReturnOp([arith.bitcast(_integers_like(v.type), arith.ConstantOp(v.type, v).result) for v in floats])
    run_upstream(scratch, "canonicalize")
    return [value.owner.value for value in end.operands]
