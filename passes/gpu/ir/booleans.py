"""To SPIR-V a boolean is no integer. LLVM's back end aborts on some arithmetic with one, and gets some of it wrong.

This leaves booleans only to be made by comparisons, combined by logic, and tested for a scalar or a branch.
"""

from ...ir.mlir import before, clone, find_all, ir, llvm, name_of, replace
from ...ir.scalars import integer_type

_LOGIC = {f"llvm.{name}" for name in ("and", "or", "xor", "fcmp", "cond_br", "br", "mlir.constant", "mlir.poison")}
_CONVERSIONS = {"llvm.zext": 1, "llvm.uitofp": 1, "llvm.sext": -1, "llvm.sitofp": -1}  # what each makes of true


def _is_boolean(value: ir.Value) -> bool:
    return bool(value.type == integer_type(1))


def _literal(type: ir.Type, number: int) -> ir.Value:
    value = ir.FloatAttr.get(type, number) if isinstance(type, ir.FloatType) else ir.IntegerAttr.get(type, number)
    return llvm.ConstantOp(type, value).result


def _as_number(boolean: ir.Value, type: ir.Type, true: int) -> ir.Value:
    return llvm.select(boolean, _literal(type, true), _literal(type, 0))


def _select_each(condition: ir.Value, if_true: ir.Value, if_false: ir.Value) -> ir.Value:
    """Selects lane by lane. Before SPIR-V 1.4, one boolean cannot choose between vectors."""
    result = if_true
    for position in (_literal(integer_type(32), at) for at in range(if_true.type.shape[0])):
        chosen = llvm.select(condition, *(llvm.extractelement(each, position) for each in (if_true, if_false)))
        result = llvm.insertelement(result, chosen, position)
    return result


def legalize_booleans(kernel: ir.OpView) -> None:
    i32 = integer_type(32)
    for op in [op for op in find_all(kernel, llvm.SelectOp) if isinstance(op.result.type, ir.VectorType)]:
        if _is_boolean(op.operands[0]):
            with before(op):
                replace(op, [_select_each(*op.operands)])
    for op in find_all(kernel):
        name = name_of(op)
        numbers = [at for at, each in enumerate(op.operands) if _is_boolean(each) and (name, at) != ("llvm.select", 0)]
        gives_one = name != "llvm.icmp" and any(map(_is_boolean, op.results))
        if name in _LOGIC or not (numbers or gives_one):
            continue
        with before(op):
            if name in _CONVERSIONS:
                replace(op, [_as_number(op.operands[0], op.result.type, _CONVERSIONS[name])])
                continue
            # All ones for true keeps the order of booleans, whether they are read with a sign or without.
            for at in numbers:
                op.operands[at] = _as_number(op.operands[at], i32, -1)
            if gives_one:
                is_cut = name == "llvm.trunc"
                wide = op.operands[0] if is_cut else clone(op, {}).results[0]
                wide.set_type(wide.type if is_cut else i32)
                lowest = llvm.and_(wide, _literal(wide.type, 1))
                replace(op, [llvm.icmp(llvm.ICmpPredicate.ne, lowest, _literal(wide.type, 0))])
