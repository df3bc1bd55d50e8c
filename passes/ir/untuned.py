"""Ops that run as plain loops, and what `explain()` says of them."""

from .attributes import mark
from .base import remark
from .mlir import diagnostic_at, ir, source_name
from .structured import UNTUNED


def leave_untuned(op: ir.OpView, reason: str) -> None:
    explain_loops(mark(op, UNTUNED), "upstream's generic lowering, in scalar loops", reason)


def explain_loops(op: ir.OpView, how: str, reason: str) -> None:
    line = diagnostic_at(op.location, "remark", reason).line
    remark(None, "generic", f"{source_name(op)}{f' at line {line}' * bool(line)}: by {how}, since {reason}")
