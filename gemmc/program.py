"""What is left of a module once it is lowered: code, and the facts needed to call it and to explain it."""

from dataclasses import dataclass

from .passes.support.remarks import Remark
from .passes.support.signature import Signature
from .passes.support.target import Target
from .unpacking import Unpacking


@dataclass(frozen=True)
class Program:
    llvm_ir: str
    target: Target
    layer: Signature
    prepare: Signature | None


@dataclass(frozen=True)
class Kernel:
    """All that a compile gives, whatever the values of the constants. This is what the cache holds."""

    source: str  # the pipeline's input
    program: Program
    code: bytes  # an object file
    remarks: list[Remark]
    unpackings: dict[int, Unpacking]  # for those of the user's constants that can be read back
