"""Constants whose values are a `dense_resource`."""

import math

from ..core.literals import UNNAMED, data_in, decoded, spell_dense
from .mlir import arith, find_all, ir, refuse, users

_ELIDED = "__elided__"


def resource_of(op: arith.ConstantOp) -> str | None:
    """Returns the name of the resource that holds the constant's values, if one does."""
    if not isinstance(op.result.type, ir.ShapedType) or isinstance(op.value, ir.DenseElementsAttr):
        return None
    spelled = str(op.value)  # without the blob
    if not spelled.startswith("dense_resource<"):
        return None
    return spelled.removeprefix("dense_resource<").removesuffix(f"> : {op.result.type}").strip('"')


def require_bytes(op: arith.ConstantOp, name: str, given: int) -> None:
    """Refuses a blob whose size is not that of the constant's type. Upstream does not check it."""
    type = op.result.type
    is_index = isinstance(type.element_type, ir.IndexType)
    if not type.has_static_shape or not (is_index or isinstance(type.element_type, ir.IntegerType | ir.FloatType)):
        raise refuse(op, f"has the type {type}; expected a static shape of integers or floats")
    if given != (needed := math.prod(type.shape) * (8 if is_index else -(-type.element_type.width // 8))):
        where = "its literal" if name.startswith(UNNAMED) else f"the resource {name!r:.80}"
        raise refuse(op, f"needs {needed} bytes for {type}, but {where} has {given}")


def embed_resources(module: ir.Module) -> None:
    """Gives each such constant its values as `dense<...>`, or erases it if nothing uses it."""
    named = [(op, name) for op in find_all(module, arith.ConstantOp) if (name := resource_of(op)) is not None]
    if not named:
        return
    text = module.operation.get_asm(binary=True, assume_verified=True)
    blobs = {each.key: each for each in data_in(text, more_than=-1) if each.group}
    for op, name in named:
        if not users(op.result):
            op.erase()
            continue
        if name == _ELIDED:
            raise refuse(op, f"has no values: dense_resource<{_ELIDED}> marks where they were left out in printing")
        if name not in blobs:
            raise refuse(op, f"has no values: the resource {name!r:.80} is not among the text's dialect_resources")
        require_bytes(op, name, len(data := decoded(text, blobs[name])))
        op.attributes["value"] = ir.Attribute.parse(f"{spell_dense(data)} : {op.result.type}")
