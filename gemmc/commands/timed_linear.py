"""One linear layer to be timed, as gemmc and every peer are given it."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from .. import Graph, QuantizedWeight, ops
from ..arrays.conversion import Array, aligned_empty

TimedCall = Callable[[], Any]

# Of u8 activations, which stand for normal values out to about four deviations.
STATIC_SCALE, STATIC_ZERO_POINT = 1 / 32, 121


class TimedLinear(NamedTuple):
    x: Array
    w: Array | QuantizedWeight
    bias: Array | None
    activations: str | None = None

    @property
    def is_static(self) -> bool:
        return bool(self.x.dtype == np.uint8)

    def real_x(self) -> Array:
        x = self.x.astype(np.float32)
        return (x - STATIC_ZERO_POINT) * np.float32(STATIC_SCALE) if self.is_static else x

    def real_w(self) -> Array:
        return self.w.dequantize() if isinstance(self.w, QuantizedWeight) else self.w

    def exact(self) -> Array:
        y = self.real_x().astype(np.float64) @ self.real_w().astype(np.float64).T
        return y if self.bias is None else y + self.bias.astype(np.float64)

    def graph(self, rows: int | str = "M") -> Graph:
        """Builds the layer's graph. By default M stays dynamic, as a server would have it."""
        graph = Graph()
        x = graph.input("x", (rows, self.x.shape[1]), self.x.dtype)
        x = ops.dequantize(x, STATIC_SCALE, STATIC_ZERO_POINT) if self.is_static else x
        graph.output(ops.linear(x, self.w, self.bias, activations=self.activations))
        return graph


def as_signed(w: QuantizedWeight) -> tuple[Array, Array]:
    """Returns the codes as signed numbers, and the `[N, groups]` zero points that go with them."""
    codes, zero_point = w.codes, np.zeros_like(w.scale) if w.zero_point is None else w.zero_point
    if codes.dtype != np.uint8:
        return codes, zero_point
    middle = 1 << w.bits - 1
    return (codes - np.uint8(middle)).view(np.int8), zero_point - middle


def random_array(shape: tuple[int, ...], dtype: np.dtype[np.generic], scale: float = 1, seed: int = 0) -> Array:
    array = aligned_empty(shape, dtype)
    normal = np.random.default_rng(seed).standard_normal(shape, np.float32) * np.float32(scale)
    array[...] = np.rint(normal / STATIC_SCALE + STATIC_ZERO_POINT).clip(0, 255) if dtype == np.uint8 else normal
    return array
