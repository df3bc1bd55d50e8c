"""Attributes as plain Python data."""

from collections.abc import Sequence
from typing import Any

from .mlir import ir


def mark(op: ir.OpView, tag: str) -> ir.OpView:
    op.attributes[tag] = ir.UnitAttr.get()
    return op


def is_marked(op: object, tag: str) -> bool:
    return isinstance(op, ir.OpView) and tag in op.attributes


def integers(attribute: ir.Attribute) -> list[int]:
    return [item if isinstance(item, int) else item.value for item in attribute]


def to_attribute(value: Any) -> ir.Attribute:
    """Converts plain Python data to an attribute. `from_attribute` is its inverse."""
    if isinstance(value, str):
        return ir.StringAttr.get(value)
    if isinstance(value, int):
        return ir.IntegerAttr.get(ir.IntegerType.get_signless(64), value)
    if isinstance(value, float):
        return ir.FloatAttr.get_f32(value)
    if isinstance(value, dict):
        return ir.DictAttr.get({key: to_attribute(item) for key, item in value.items()})
    if isinstance(value, Sequence):
        return ir.ArrayAttr.get([to_attribute(item) for item in value])
    return value


def from_attribute(attribute: ir.Attribute) -> Any:
    if isinstance(attribute, ir.StringAttr):
        return attribute.value_bytes.decode(errors="replace")
    if isinstance(attribute, ir.IntegerAttr | ir.FloatAttr):
        return attribute.value
    if isinstance(attribute, ir.DictAttr):
        return {entry.name: from_attribute(entry.attr) for entry in attribute}
    if isinstance(attribute, ir.ArrayAttr):
        return tuple(from_attribute(item) for item in attribute)
    return attribute


def read_attribute(op: ir.OpView, name: str, default: Any = None) -> Any:
    return from_attribute(op.attributes[name]) if name in op.attributes else default
