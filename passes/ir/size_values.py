"""What integer arithmetic outside any body comes to, in terms of a function's dynamic sizes.

Exporters guard against negative sizes and divide by products, all in i64. With names for the sizes, that folds away.
"""

from collections.abc import Sequence

from ..core.limits import MAX_ELEMENTS
from ..core.sizes import Size, derived, factors, is_never_negative, quotient
from .mlir import arith, ir, name_of

SIZE_OPS = {
    f"arith.{name}"
    for name in (
        *("addi", "subi", "muli", "divui", "divsi", "floordivsi", "ceildivsi", "ceildivui", "remui", "remsi"),
        *("index_cast", "index_castui", "extsi", "extui", "trunci"),
        *("cmpi", "select", "andi", "ori", "xori", "minsi", "minui", "maxsi", "maxui"),
    )
}


def size_from(op: ir.OpView, operands: Sequence[Size | None]) -> Size | None:
    """Returns the result of one of `SIZE_OPS`, or None if that is no size. A condition is 0 or 1."""
    name, width = name_of(op).removeprefix("arith."), getattr(op.result.type, "width", 64)
    if name == "select":
        condition, if_true, if_false = operands
        return if_true if condition == 1 or if_true == if_false else if_false if condition == 0 else None
    if width == 1 and (name, True) in (("ori", 1 in operands), ("andi", 0 in operands)):
        return int(name == "ori")
    left, right = operands[0], operands[-1]
    if left is None or right is None or max(abs(factors(each)[0]) for each in (left, right)) > MAX_ELEMENTS:
        return None
    if name == "cmpi":
        return _compared(arith.CmpIPredicate(op.predicate.value).name, left, right)
    if width == 1:
        is_logic = isinstance(left, int) and isinstance(right, int) and name in ("andi", "ori", "xori")
        return {"andi": left & right, "ori": left | right, "xori": left ^ right}[name] if is_logic else None  # type: ignore[operator]
    is_unsigned = name.endswith("ui")
    if width < 32 or ((is_unsigned or "div" in name or "rem" in name) and min(factors(left)[0], factors(right)[0]) < 0):
        return None
    if len(operands) == 1:
        return None if str(op.operands[0].type) == "i1" and not is_unsigned else left
    return _computed(name, left, right)


def _computed(name: str, left: Size, right: Size) -> Size | None:
    if name in ("addi", "subi"):
        return left + right if name == "addi" else left - right
    if name == "muli":
        is_negated = any(isinstance(each, int) and each < 0 for each in (left, right))
        return 0 - left * -1 * right if is_negated else left * right
    if name.startswith(("min", "max")):
        for low, high in (left, right), (right, left):
            if _compared("sle", low, high):
                return low if name.startswith("min") else high
        return None
    if name in ("andi", "ori", "xori"):
        return None
    if (whole := quotient(left, right)) is None and isinstance(right, int) and right > 0:
        whole = derived(left, (right - 1) * name.startswith("ceil"), right)
    return left - whole * right if whole is not None and name.startswith("rem") else whole


def surplus(predicate: str, left: Size, right: Size) -> Size:
    """Returns a size that is not negative just when an ordering, such as `slt`, holds."""
    greater, lesser = (left, right) if "g" in predicate else (right, left)
    return greater - lesser - predicate.endswith("t")


def _compared(predicate: str, left: Size, right: Size) -> int | None:
    if predicate in ("eq", "ne"):
        differ = 0 if left == right else 1 if _compared("slt", left, right) or _compared("sgt", left, right) else None
        return differ if differ is None or predicate == "ne" else 1 - differ
    if predicate.startswith("u") and not (is_never_negative(left) and is_never_negative(right)):
        return None
    if is_never_negative(spare := surplus(predicate, left, right)):
        return 1
    return 0 if is_never_negative(-1 - spare) else None
