"""A compiled layer: what `gemmc.compile` returns."""

from typing import Any, Self

from ..arrays.conversion import Array
from ..graph.graph import load_graph
from ..graph.outline import store_graph
from ..graph.source import Mlir
from ..graph.values import constant_array
from ..passes.core.errors import Error
from ..runtime.arguments import call_with_any_arrays, concrete_shape, in_order
from ..runtime.explain import explain
from ..storage.stored import FORMAT, State, load_array, reading, store_array
from ..tuning.records import Record
from .building import Build, rebuild


class Layer:
    """A compiled graph. Call it with the inputs, by position or by name, from any number of threads at once."""

    __module__ = "gemmc"  # which is all that a pickle names

    def __init__(self, build: Build) -> None:
        compiled, executable, outline, constants, options, tuning = build
        self._compiled, self._program = compiled, compiled.program
        self._outline, self._options, self._tuning = outline, options, tuning
        self._executable, self._enter = executable, executable.enter
        self._input_names = [argument.name for argument in compiled.program.layer.with_role("input")]
        readable = {} if executable.refusal else compiled.unpackings
        if isinstance(outline, str):  # packing keeps a few bits of each byte, and MLIR may use the others elsewhere
            readable = {i: each for i, each in readable.items() if not each.drops_bits}
        # For a pickle. What can be read back from its packed form is not kept a second time.
        self._originals = [None if i in readable else each for i, each in enumerate(constants)]

    def __call__(self, /, *inputs: Any, out: Any = None, **named: Any) -> Any:
        """Returns new arrays or, given `out` (a tuple, for several outputs), writes into it and returns it."""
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
        """Describes the instruction, the blockings and their reasons, what was fused and tuned, and the memory used."""
        return explain(self._program.layer, [*self._compiled.remarks, *self._tuning.remarks()], self._executable)

    def ir(self, after: str | None = None) -> str:
        """Returns the MLIR that the pipeline starts from or, given the name of a pass, as that pass left it."""
        from ..lowering import stages as lowering

        return lowering.print_after(self._compiled.source, after)

    def asm(self) -> str:
        """Returns the assembly of the code that a call runs."""
        return self._executable.assembly()

    def __getstate__(self) -> State:
        """Returns the graph and the options, not machine code, so that any CPU or later release can compile it."""
        outline, constants = self._outline, map(self._original, range(len(self._originals)))
        if isinstance(outline, str):
            source: State = {"graph": outline, "weights": list(map(store_array, constants))}
        else:
            source = {"graph": store_graph(outline, constants)}
        tuned = [record.to_state() for record in self._tuning.records]
        return {"format": FORMAT, **source, "options": self._options.to_state(), "tuned": tuned}

    def __setstate__(self, state: State) -> None:
        with reading(state, "the pickled layer"):
            stored, weights = state["graph"], tuple(map(load_array, state.get("weights", ())))
            graph = Mlir(stored, weights) if isinstance(stored, str) else load_graph(stored)
            carried, stored_options = list(map(Record.from_state, state["tuned"])), state["options"]
        self.__dict__ = Layer(rebuild(graph, stored_options, carried)).__dict__

    def _original(self, position: int) -> Array:
        if (kept := self._originals[position]) is not None:
            return constant_array(kept)
        assert self._program.prepare is not None
        given, unpacking = self._program.prepare.arguments[position], self._compiled.unpackings[position]
        return unpacking.apply(
            self._executable.constant(unpacking.packed), concrete_shape(given.shape, {}), given.dtype
        )

    def __copy__(self, _: object = None) -> Self:
        """Returns the layer itself, since it never changes."""
        return self

    __deepcopy__ = __copy__

    def __repr__(self) -> str:
        inputs, outputs = (", ".join(map(str, self._program.layer.with_role(role))) for role in ("input", "output"))
        return f"<gemmc.Layer ({inputs}) -> ({outputs})>"
