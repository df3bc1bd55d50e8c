"""How a model's layers are to hold their weights."""

from typing import Any, NamedTuple, Self

import torch

from ..arrays.conversion import Array
from ..passes.core.errors import Error, require_count
from ..passes.core.limits import MAX_DIMENSION
from ..weights.quantized import QuantizedWeight
from ..weights.rounding import quantize_with_error
from .tensors import DTYPES, NAMES, glance_at, to_array

Weights = Array | QuantizedWeight

_BITS: dict[str, int | str] = {"int8": 8, "int4": 4, "fp8": "fp8"}
_INT4_GROUP, _LEAST_GROUP = 32, 16


class UnfitWeights(Error):
    """A scheme cannot hold them."""


class Scheme(NamedTuple):
    weights: str | None = None
    activations: str | None = None
    group_size: int | None = None

    @classmethod
    def checked(cls, weights: Any, activations: Any, group_size: Any, has_codes: bool = False) -> Self:
        """`has_codes` if some weights will come quantized, whatever `weights` is."""
        if not isinstance(weights, str | None) or weights not in (None, "bf16", "f16", *_BITS):
            raise Error(f"weights must be None, 'bf16', 'f16', 'int8', 'int4' or 'fp8', not {weights!r:.60}")
        if not isinstance(activations, str | None) or activations not in (None, "int8", "int8-block"):
            raise Error(f"activations must be None, 'int8' or 'int8-block', not {activations!r:.60}")
        if activations and weights not in ("int8", "int4") and not has_codes:
            raise Error(f"activations={activations!r} needs weights='int8' or 'int4', not {weights!r}")
        if group_size is None:
            return cls(weights, activations, _INT4_GROUP if weights == "int4" else None)
        if weights not in _BITS:
            raise Error(f"group_size needs weights='int8', 'int4' or 'fp8', not {weights!r}")
        if require_count("group_size", group_size, MAX_DIMENSION) < _LEAST_GROUP:
            raise Error(f"group_size must be {_LEAST_GROUP} or more, not {group_size}")
        return cls(weights, activations, int(group_size))

    @classmethod
    def of_codes(cls, codes: QuantizedWeight) -> Self:
        """For weights that came quantized, from a file or a state dict."""
        group_size = codes.group_size if codes.group_size < codes.shape[1] else None
        return cls(f"int{codes.bits}" if codes._format.is_integer else "fp8", None, group_size)

    @property
    def is_quantized(self) -> bool:
        return self.weights in _BITS

    def with_activations(self, activations: str | None) -> Self:
        """Only integer weights can take quantized activations."""
        return self._replace(activations=activations if self.weights in ("int8", "int4") else None)

    def apply(self, floats: torch.Tensor, is_symmetric: bool = True) -> tuple[Weights, float]:
        """The weights as a layer holds them, and their relative distance from the `[N, K]` floats."""
        if self.weights in _BITS:
            try:
                return quantize_with_error(glance_at(floats), _BITS[self.weights], self.group_size, is_symmetric)
            except Error as error:
                raise UnfitWeights(str(error)) from None
        if self.weights is None or DTYPES[self.weights] == floats.dtype:
            return to_array(floats), 0.0
        exact, rounded = floats.detach().float(), floats.detach().to(DTYPES[self.weights])
        if (rounded.isinf() & exact.isfinite()).any():
            raise UnfitWeights(f"its weights are past the range of {self.weights}")
        return to_array(rounded), float(((rounded - exact).norm() / exact.norm()).nan_to_num())

    def describe(self, dtype: torch.dtype) -> str:
        """For a layer of that dtype."""
        groups = f" in groups of {self.group_size}" * bool(self.group_size)
        activations = f", {self.activations} activations" * bool(self.activations)
        return f"{self.weights or NAMES.get(dtype, dtype)}{groups}{activations}"
