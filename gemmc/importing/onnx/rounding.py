"""Applies `from_onnx`'s options to the float weights of a node."""

from collections.abc import Callable
from typing import Any

from ...arrays.dtypes import FLOATS
from ...graph.values import Value, constant_array
from ...ops.operands import as_value
from ...passes.core.errors import Error
from ...weights.precision import Precision, UnfitWeights, is_skipped_by

# Takes `[N, K]` weights. Gives those to use, and the way to quantize the activations.
Round = Callable[[Value], tuple[Value, str | None]]


class Rounding:
    def __init__(self, precision: Precision, patterns: list[str]) -> None:
        self._precision, self._patterns, self._used = precision, patterns, set[str]()
        self._rounded: dict[object, Value] = {}  # so that nodes that share weights still do

    def of(self, node: Any, w: Value) -> tuple[Value, str | None]:
        names = [each.replace("/", ".") for each in (node.name, *node.input[1:2])]
        matching = [pattern for pattern in self._patterns if any(is_skipped_by(pattern, name) for name in names)]
        self._used.update(matching)
        source, precision = w, self._precision
        while source._op in ("transpose", "reshape"):
            [source] = source._operands
        if source._op in ("weight", "dequantize") and source._operands[0]._op in ("codes", "constant"):
            return w, None if matching or source._operands[0].dtype == "fp8" else precision.activations
        if matching or not precision.weights or source._op != "constant" or w.dtype not in FLOATS:
            return w, None
        if (key := (id(constant_array(source)), w.shape, w._op)) not in self._rounded:
            try:
                self._rounded[key] = as_value(precision.apply(_array_of(w))[0], "its weights")
            except UnfitWeights as error:
                raise Error(f"its weights cannot be {precision.weights}: {error}; name it in skip") from None
        return self._rounded[key], precision.with_activations(precision.activations).activations

    def unused_patterns(self) -> list[str]:
        return [pattern for pattern in self._patterns if pattern not in self._used]


def _array_of(w: Value) -> Any:
    if w._op == "constant":
        return constant_array(w)
    inner = _array_of(w._operands[0])
    return inner.transpose(*w._parameters) if w._op == "transpose" else inner.reshape(w.shape)
