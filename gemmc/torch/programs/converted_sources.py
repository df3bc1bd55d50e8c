"""The operands of a converted layer's operator, as a graph takes them."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from ..operators import kernels_for
from .nodes import Source

CONVERTED = "gemmc.linear", "gemmc.conv", "gemmc.embedding", "gemmc.experts"
WEIGHT, LAYER, TRAINED = 1, 3, 4  # positions among the arguments of each


def sources_of_layer(layer: int, weight: int) -> dict[int, Source]:
    """Takes the positions, among a program's inputs, of the tensors that stand for a layer and its weight."""
    return {
        WEIGHT: Source((layer, weight), _weights),
        LAYER: Source((layer, weight), _kernels),
        TRAINED: Source((), nothing),
    }


def nothing() -> Callable[[], None]:
    return lambda: None


def _weights(layer: Tensor, weight: Tensor) -> Callable[[], Any]:
    return kernels_for(layer, weight).matrix.held().value


def _kernels(layer: Tensor, weight: Tensor) -> Callable[[], Any]:
    kernels = kernels_for(layer, weight)
    return lambda: kernels
