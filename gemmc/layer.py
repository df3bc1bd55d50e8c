"""A compiled layer: what `gemmc.compile` returns."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from .arrays import Array
from .explain import explain
from .passes.support.errors import Error
from .program import Program
from .runtime.arguments import call_with_any_arrays, in_order

if TYPE_CHECKING:
    from .passes.support.base import Remark


class Layer:
    """Call it with the graph's inputs, by position or by name. Any number of threads may call it at once."""

    def __init__(self, source: str, program: Program, remarks: list[Remark], constants: Sequence[Array]) -> None:
        from .runtime.executable import Executable

        self._source, self._program, self._remarks = source, program, remarks
        self._executable = Executable(program, constants)
        self._enter = self._executable.enter
        self._input_names = [argument.name for argument in program.layer.with_role("input")]

    def __call__(self, /, *inputs: Any, out: Any = None, **named: Any) -> Any:
        """Returns new NumPy arrays or, given `out` (a tuple, for several outputs), writes into it and returns it."""
        try:
            if named:
                inputs = in_order(self._input_names, inputs, named)
            if (result := self._enter(out, *inputs)) is not None:
                return result
            return call_with_any_arrays(self._enter, self._program.layer, inputs, out)
        except MemoryError as error:
            raise Error(
                f"there is not enough memory for this call: {str(error) or 'its outputs and workspace do not fit'}"
            ) from None

    def explain(self) -> str:
        """The instruction, the blockings and why, what was fused, and the memory used."""
        return explain(self._program, self._remarks, self._executable)

    def ir(self, after: str | None = None) -> str:
        """The MLIR that the pipeline starts from or, given the name of a pass, as that pass left it."""
        from . import lowering

        return lowering.print_after(self._source, after)

    def asm(self) -> str:
        """The assembly of the code that a call runs."""
        from . import jit

        return jit.assembly(self._program.llvm_ir, self._program.target.features)

    def __reduce__(self) -> Any:
        raise Error("a compiled layer cannot be pickled or copied; compile its graph again where it is needed")

    def __repr__(self) -> str:
        inputs, outputs = (", ".join(map(str, self._program.layer.with_role(role))) for role in ("input", "output"))
        return f"<gemmc.Layer ({inputs}) -> ({outputs})>"
