"""What is left of a module once it is lowered: code, and the facts needed to call it and to explain it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Generic, NamedTuple, Protocol, TypeVar

from ..arrays.conversion import Array
from ..passes.core.remarks import Remark
from ..passes.core.signature import Signature
from ..passes.machine.target import Target
from ..weights.placed import Packing
from .unpacking import Unpacking


class Part(NamedTuple):
    """Some of the work of `@layer_prepare`: the positions of the user's constants, and of those that they give."""

    function: str | None  # None if the one is the other, or only a `packing` of it
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]
    packing: Packing | None = None


class KernelFacts(NamedTuple):
    """What a profile says of a kernel."""

    name: str
    instruction: str | None  # that does its multiply-accumulates
    threads: int


@dataclass(frozen=True)
class Program:
    llvm_ir: tuple[str, ...]  # the modules that were compiled apart: the layer's own, and one for each kernel
    target: Target
    layer: Signature
    prepare: Signature | None
    parts: tuple[Part, ...] = ()
    kernels: tuple[tuple[int, KernelFacts], ...] = ()  # each with its number in a profile's log


AnyProgram = TypeVar("AnyProgram")  # that, or a GPU's, which also has a `layer` and a `prepare`


@dataclass(frozen=True)
class Compiled(Generic[AnyProgram]):
    """All that a compile gives, whatever the values of the constants. This is what the cache holds."""

    source: str  # the pipeline's input
    program: AnyProgram
    code: Any  # an object file for each of a program's modules, or the bytes that a GPU's driver loads
    remarks: list[Remark]
    unpackings: dict[int, Unpacking]  # for those of the user's constants that can be read back


class Loaded(Protocol):
    """A compiled layer that is ready to be called, on this CPU or on a GPU."""

    refusal: str | None  # why it cannot be, if that is so
    code_bytes: int
    knows_workspace: bool

    @property
    def enter(self) -> Callable[..., Any]:
        """The layer's entry, which takes `out` and the inputs.

        It may return None for arguments that `arguments.py` has to mend or explain.
        """

    def constant(self, position: int) -> Array:
        """Returns the constant at that position, in its packed form."""

    def workspace_bytes(self, sizes: Sequence[int]) -> int: ...

    def assembly(self) -> str: ...

    def describe_target(self) -> list[str]: ...
