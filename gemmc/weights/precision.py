"""How a model's layers are to hold their weights."""

from collections.abc import Iterable
from fnmatch import fnmatchcase
from typing import Any, NamedTuple, Self

import numpy as np

from ..arrays.conversion import Array
from ..arrays.dtypes import numpy_dtype
from ..passes.core.errors import Error, require_count
from ..passes.core.limits import MAX_DIMENSION
from .kinds import bits_of, default_group_size, either, scheme_of, schemes, schemes_for_quantized_activations
from .quantized import QuantizedWeight
from .rounding import quantize_with_error

Weights = Array | QuantizedWeight

_LEAST_GROUP = 16


class UnfitWeights(Error):
    """Raised when weights cannot be held in the precision that was asked for."""


class Precision(NamedTuple):
    """The number formats of a layer's weights and activations, and the size of the weights' groups."""

    weights: str | None = None
    activations: str | None = None
    group_size: int | None = None
    may_mix: bool = False  # whether some of a model's layers may have more bits, as in the default int4
    importance: tuple[float, ...] | None = None  # of each column's squared error, for the search for scales

    @classmethod
    def checked(cls, weights: Any, activations: Any, group_size: Any, has_codes: bool = False) -> Self:
        """Checks a user's options. `has_codes` says that some weights will come quantized, whatever `weights` is."""
        known = None, "bf16", "f16", *schemes()
        if not isinstance(weights, str | None) or weights not in known:
            raise Error(f"weights must be {either(known)}, not {weights!r:.60}")
        if not isinstance(activations, str | None) or activations not in (None, "int8", "int8-block"):
            raise Error(f"activations must be None, 'int8' or 'int8-block', not {activations!r:.60}")
        if activations and weights not in (fitting := schemes_for_quantized_activations()) and not has_codes:
            raise Error(f"activations={activations!r} needs weights={' or '.join(map(repr, fitting))}, not {weights!r}")
        if group_size is None:
            return cls(weights, activations, default_group_size(weights), may_mix=weights == "int4")
        if weights not in schemes():
            raise Error(f"group_size needs weights={either(schemes())}, not {weights!r}")
        if require_count("group_size", group_size, MAX_DIMENSION) < _LEAST_GROUP:
            raise Error(f"group_size must be {_LEAST_GROUP} or more, not {group_size}")
        return cls(weights, activations, int(group_size))

    @classmethod
    def of_codes(cls, codes: QuantizedWeight) -> Self:
        """Returns the precision of weights that came quantized, from a file or a state dict."""
        group_size = codes.group_size if codes.group_size < codes.shape[-1] else None
        return cls(scheme_of(codes._encoding), None, group_size)

    @property
    def formats(self) -> Self:
        """The same, less what only guides the rounding."""
        return self._replace(may_mix=False, importance=None)

    @property
    def is_quantized(self) -> bool:
        return self.weights in schemes()

    def with_activations(self, activations: str | None) -> Self:
        """Returns a copy with those activations, or with none unless the weights have integer codes."""
        return self._replace(activations=activations if self.weights in schemes_for_quantized_activations() else None)

    def apply(self, floats: Array, is_symmetric: bool = True) -> tuple[Weights, float]:
        """Rounds `[N, K]` floats. Returns new weights as a layer holds them, and their relative error."""
        if encoding := schemes().get(self.weights or ""):
            # A layer may since have been given a weight of another width.
            importance = self.importance if len(self.importance or ()) == floats.shape[-1] else None
            try:
                return quantize_with_error(floats, bits_of(encoding), self.group_size, is_symmetric, importance)
            except Error as error:
                raise UnfitWeights(str(error)) from None
        if self.weights is None or numpy_dtype(self.weights) == floats.dtype:
            return np.array(floats, order="C"), 0.0
        with np.errstate(all="ignore"):
            exact = floats.astype(np.float32, copy=False)
            back = (rounded := exact.astype(numpy_dtype(self.weights), order="C")).astype(np.float32)
            if (np.isinf(back) & np.isfinite(exact)).any():
                raise UnfitWeights(f"its weights are past the range of {self.weights}")
            return rounded, float(np.nan_to_num(np.linalg.norm(back - exact) / np.linalg.norm(exact)))

    def describe(self, dtype: str) -> str:
        """Describes the precision in words, for a layer of that dtype."""
        groups = f" in groups of {self.group_size}" * bool(self.group_size)
        activations = f", {self.activations} activations" * bool(self.activations)
        return f"{self.weights or dtype}{groups}{activations}"


def checked_patterns(skip: Any) -> list[str]:
    patterns = [skip] if isinstance(skip, str) or not isinstance(skip, Iterable) else list(skip)
    if not all(isinstance(pattern, str) for pattern in patterns):
        raise Error(f"skip must be patterns of module names, such as ['lm_head', '*.mlp'], not {skip!r:.60}")
    return patterns


def is_skipped_by(pattern: str, name: str) -> bool:
    """Whether the pattern matches whole parts of a dotted name."""
    return fnmatchcase(f".{name}.", f"*.{pattern}.*")
