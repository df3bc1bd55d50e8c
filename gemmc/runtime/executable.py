"""A program loaded into this process, with its constants prepared."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from ..arrays.conversion import Array
from ..machine import jit
from ..machine.targets import why_not_runnable
from ..passes.core.errors import Error
from ..passes.core.signature import WORKSPACE_SUFFIX
from .entry import make_entry
from .explain import describe_target
from .native import native_symbols
from .preparation import Constant, call, load, prepare, read, table_of
from .program import Program
from .unpacking import Unpacking


class Embedding(NamedTuple):
    """A framework that calls layers on its own tensors and threads."""

    parallel_for: int  # its address
    share: Callable[[Array], Array]  # gives an equal constant that it holds already, or the one that it was given


class Executable:
    enter: Callable[..., Any]  # see `entry.py`

    def __init__(
        self,
        program: Program,
        code: tuple[bytes, ...],
        constants: Sequence[Constant],
        embedding: Embedding | None = None,
        unpackings: Mapping[int, Unpacking] = {},
    ) -> None:
        self.code_bytes, self._program = sum(map(len, code)), program
        self.refusal = why_not_runnable(program.target)
        self.knows_workspace = not self.refusal  # the function that gives it is part of the code
        if self.refusal:
            self.enter = self._refuse
            return
        self._library = load(program, code)
        threads = embedding.parallel_for if embedding else native_symbols()["gemmc_parallel_for"]
        if program.prepare:
            held = prepare(
                self._library, program, constants, threads, unpackings, *[embedding.share] if embedding else []
            )
        else:
            held = list(map(read, constants))
        self.constants, name = held, program.layer.name
        symbols = {symbol: self._library[symbol] for symbol in (name, name + WORKSPACE_SUFFIX)}
        table = table_of(array.ctypes.data for array in held)
        symbols |= native_symbols() | {"constants": table.ctypes.data, "gemmc_parallel_for": threads}
        self.symbols, self.signature, self.threads = symbols, program.layer, program.target.threads
        self.enter = make_entry(program.layer, symbols, (self._library, held, table), by_address=bool(embedding))

    def workspace_bytes(self, sizes: Sequence[int]) -> int:
        return call(self._library[self._program.layer.name + WORKSPACE_SUFFIX], sizes)

    def constant(self, position: int) -> Array:
        return self.constants[position]

    def assembly(self) -> str:
        return "".join(jit.assembly(each, self._program.target.features) for each in self._program.llvm_ir)

    def describe_target(self) -> list[str]:
        return describe_target(self._program.target)

    def _refuse(self, *_: Any) -> None:
        raise Error(f"{self.refusal}; choose the target host, or compile it with emulation to check its numbers")
