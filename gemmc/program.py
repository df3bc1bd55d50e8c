"""What is left of a module once it is lowered: LLVM IR, and the facts needed to call it."""

from dataclasses import dataclass

from .passes.support.signature import Signature
from .passes.support.target import Target


@dataclass(frozen=True)
class Program:
    llvm_ir: str
    target: Target
    layer: Signature
    prepare: Signature | None
