"""Builds the graph of an ONNX model, node by node."""

import functools
import inspect
import re
from collections import ChainMap, Counter
from collections.abc import Callable, MutableMapping
from pathlib import Path
from typing import Any

import numpy as np
import onnx

from ...arrays.conversion import Array
from ...arrays.dtypes import dtype_name, numpy_dtype
from ...graph.graph import Graph
from ...graph.values import Value
from ...passes.core.errors import Error
from ...passes.core.sizes import Size
from ...weights.precision import Precision
from ..contents import contents, integers
from ..facts import Facts, until_settled
from ..movement import Empty
from . import attention, elementwise, layers, quantized, shapes  # noqa: F401  (they fill the table)
from .models import Model, nodes_in
from .remembering import Imported
from .rounding import Rounding
from .table import OPS, TAKE_ARRAYS, Tensor, dtype_of, name_of

_OF_THE_WALK = "If", "Constant"
_MOST_NAMED = 20  # refusals
_FROM_DAMAGE = Error, ValueError, TypeError, LookupError, AttributeError, ArithmeticError

Scope = MutableMapping[str, Tensor]


def imported(given: Any, path: Path | None, precision: Precision, skip: list[str]) -> Imported:
    model, facts, rounding = Model(given, path), Facts(), Rounding(precision, skip)
    with facts.in_use():
        while (graph := _Walk(model, facts, rounding).graph()) is None:
            facts.forget_values()
    graph._schedule()
    return Imported(graph, rounding.unused_patterns(), None if model.has_other_files else list(model.weights.values()))


class _Walk:
    def __init__(self, model: Model, facts: Facts, rounding: Rounding) -> None:
        self.model, self.facts, self.rounding = model, facts, rounding
        self.refusals, self.sizes = dict[tuple[str, str], list[str]](), dict[object, str]()
        self.read = _names_read_in(model.graph) - {""}

    def graph(self) -> Graph | None:
        """Returns None if a node has shown that sizes are equal, since the nodes before it are then out of date."""
        graph, theirs, known = Graph(), self.model.graph, len(self.facts.values)
        scope: Scope = {name: _as_tensor(array) for name, array in self.model.weights.items()}
        for each in (each for each in theirs.input if each.name not in scope):
            try:
                scope[each.name] = self._input(graph, each)
            except _FROM_DAMAGE as error:
                self._refuse("an input", each.name, error)
        outputs = self._outputs_of(theirs, scope)
        if len(self.facts.values) > known:
            return None
        for each, output in zip(theirs.output, outputs, strict=True):
            if isinstance(output, np.ndarray):
                self._refuse("an output", each.name, f"it is {_describe(output)}")
        self._raise_refusals()
        graph.output(*outputs)
        return graph

    def _input(self, graph: Graph, given: Any) -> Value:
        if not given.type.HasField("tensor_type"):
            raise Error("it is not a tensor")
        kind = given.type.tensor_type
        shape = [self._size(each, given.name, axis) for axis, each in enumerate(kind.shape.dim)]
        return graph.input(given.name, shape, dtype_of(kind.elem_type))

    def _size(self, given: Any, input: str, axis: int) -> Size:
        if given.HasField("dim_value") and given.dim_value >= 0:
            return given.dim_value
        is_named = given.dim_param not in ("", "?", "None", "-1")
        if (key := given.dim_param if is_named else (input, axis)) not in self.sizes:
            name = re.sub(r"[^A-Za-z0-9_]+", "_", given.dim_param if is_named else f"{input}_{axis}")[:100]
            name = name if name.isidentifier() else f"_{name}"
            self.sizes[key] = name + f"_{len(self.sizes)}" * (name in self.sizes.values())
        return self.facts.new_size(self.sizes[key])

    def _outputs_of(self, graph: Any, scope: Scope) -> list[Any]:
        """Walks a graph's nodes. What follows from one that is refused is left out, and is None."""
        for node in graph.node:
            is_known = (name := name_of(node)) in OPS or name in _OF_THE_WALK
            if is_known and all(each in scope for each in node.input if each):
                try:
                    scope.update(until_settled(functools.partial(self._results, node, scope)))
                except _FROM_DAMAGE as error:
                    self._refuse(name, node.name or node.output[0], error)
        return [scope.get(each.name) for each in graph.output]

    def _results(self, node: Any, scope: Scope) -> dict[str, Tensor]:
        inputs = [self._current(scope[name]) if name else None for name in node.input]
        while inputs and inputs[-1] is None:
            inputs.pop()
        attributes = {each.name: self._attribute(each) for each in node.attribute}
        try:
            results = self._applied(node, inputs, attributes, scope)
        except Empty as empty:
            if name_of(node) != "Slice" or not all(isinstance(size, int) for size in empty.shape):
                raise
            results = np.empty(empty.shape, numpy_dtype(empty.dtype))
        results = results if isinstance(results, list | tuple) else [results]
        given = {name: result for name, result in zip(node.output, results, strict=False) if result is not None}
        for position, name in enumerate(node.output):
            if name in self.read and name not in given and name_of(node) != "If":
                raise Error(f"gemmc does not compute its output {position}")
        return {name: _folded(result) for name, result in given.items() if name}

    def _applied(self, node: Any, inputs: list[Any], attributes: dict[str, Any], scope: Scope) -> Any:
        if (name := name_of(node)) == "Constant":
            [(kind, value)] = attributes.items()
            return np.asarray(value, np.float32 if "float" in kind else None)
        if name == "If":
            branch = attributes["then_branch" if integers(inputs[0], "condition")[0] else "else_branch"]
            stored = {each.name: _as_tensor(self.model.array_of(each)) for each in branch.initializer}
            return self._outputs_of(branch, ChainMap(stored, scope))
        for each in (each for each in inputs if isinstance(each, np.ndarray) and name not in TAKE_ARRAYS):
            raise Error(f"an input is {_describe(each)}")
        most, keywords = _parameters_of(function := OPS[name])
        if unknown := sorted(attributes.keys() - keywords):
            raise Error(f"gemmc does not know its {' or '.join(unknown):.200}")
        if len(inputs) > most:
            raise Error(f"gemmc takes only its first {most} inputs")
        implicit = {"outputs": len(node.output), "rounding": functools.partial(self.rounding.of, node)}
        return function(*inputs, **attributes, **{key: implicit[key] for key in implicit.keys() & keywords})

    def _current(self, tensor: Any) -> Tensor:
        return self.facts.refreshed(tensor) if isinstance(tensor, Value) else tensor

    def _attribute(self, attribute: Any) -> Any:
        value = onnx.helper.get_attribute_value(attribute)
        if isinstance(value, onnx.TensorProto | onnx.SparseTensorProto):
            return self.model.array_of(value)
        return value.decode() if isinstance(value, bytes) else value

    def _refuse(self, what: str, name: str, reason: object) -> None:
        self.refusals.setdefault((what, " ".join(str(reason).split())[:300]), []).append(name)

    def _raise_refusals(self) -> None:
        counts = Counter(map(name_of, nodes_in(self.model.graph)))
        lacking = [f"{name:.100} ({count})" for name, count in counts.items() if name not in (*OPS, *_OF_THE_WALK)]
        lines = [f"ops that gemmc does not have: {', '.join(sorted(lacking))}"] * bool(lacking)
        for (what, reason), (first, *others) in list(self.refusals.items())[:_MOST_NAMED]:
            lines.append(f"{what}, {first!r:.100}" + f" and {len(others)} more" * bool(others) + f": {reason}")
        if lines:
            raise Error("\n  ".join([f"gemmc cannot take {self.model.path or 'this ONNX model'}:", *lines]))


def _names_read_in(graph: Any) -> set[str]:
    nodes = list(nodes_in(graph))
    graphs = graph, *(each.g for node in nodes if node.op_type == "If" for each in node.attribute)
    return {name for node in nodes for name in node.input} | {output.name for each in graphs for output in each.output}


@functools.cache
def _parameters_of(function: Callable[..., Any]) -> tuple[float, set[str]]:
    """Returns the most inputs that a function of the table takes, and its attributes."""
    spec = inspect.getfullargspec(function)
    return np.inf if spec.varargs else len(spec.args), set(spec.kwonlyargs)


def _as_tensor(array: Array) -> Tensor:
    try:
        return Value(
            array.shape, dtype_name(array.dtype), "constant", _parameters=(np.require(array, None, ["C", "A"]),)
        )
    except Error:
        return array


def _folded(result: Tensor) -> Tensor:
    """Makes a constant of a small result that follows from constants."""
    if not isinstance(result, Value):
        return _as_tensor(result)
    known = None if result._op == "constant" else contents(result)
    if known is None or not all(isinstance(each, int | float) for each in known.flat):
        return result
    return _as_tensor(np.array(known.tolist()).astype(numpy_dtype(result.dtype)))


def _describe(array: Array) -> str:
    return f"a constant of {array.dtype}" if array.size else "always empty"
