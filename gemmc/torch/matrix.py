"""The values of a layer's weight, as the `[N, K]` matrix that its kernels take."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple, Self

import torch
from torch import Tensor

from .. import ops
from ..driver.building import packing_for
from ..graph.graph import Graph
from ..ops.held_weights import HeldWeights
from ..passes.core.errors import Error
from ..passes.core.sizes import spell
from ..storage.stored import FORMAT, State, reading
from ..weights.precision import Precision, Weights
from ..weights.quantized import QuantizedWeight
from .hosting import torch_options
from .state import codes_of, parts_of
from .tensors import DTYPES, FLOAT_DTYPES, NAMES, glance_at, ordinary_tensors, sharing


class TensorForm(NamedTuple):
    """How PyTorch has a weight. The matrix has a row for each output, with the channels of each tap together."""

    shape: torch.Size
    dtype: torch.dtype
    has_channels_last: bool = False
    transposed_groups: int = 0  # 0 if the outputs are the first axis; otherwise the inputs are, in so many groups
    is_stack: bool = False  # whether an axis of experts comes before all that

    @classmethod
    def of(cls, weight: Tensor, transposed_groups: int, is_stack: bool = False) -> Self:
        if weight.dtype not in FLOAT_DTYPES or weight.layout != torch.strided or weight.device.type != "cpu":
            found = f"{weight.dtype if weight.layout == torch.strided else weight.layout} on {weight.device}"
            raise Error(f"a converted layer's weight must be float32, bfloat16 or float16 on the CPU, not {found}")
        if (
            weight.ndim < 2
            or 0 in weight.shape
            or weight.shape[0] % (transposed_groups or 1)
            or (is_stack and weight.ndim != 3)
        ):
            raise Error(f"a converted layer's weight cannot have shape {spell(tuple(weight.shape))}")
        return cls(weight.shape, weight.dtype, has_channels_last(weight), transposed_groups, is_stack)

    @property
    def arrangement(self) -> tuple[int, bool]:
        """What the kind of layer decides, and the tensor does not show."""
        return self.transposed_groups, self.is_stack

    @property
    def matrix_shape(self) -> tuple[int, ...]:
        if self.is_stack:
            return self.shape[0], *self.shape[1:][:: -1 if self.transposed_groups else 1]
        outputs = self.shape[1] * self.transposed_groups or self.shape[0]
        return outputs, self.shape.numel() // outputs

    def empty(self, device: str = "cpu") -> Tensor:
        formats = {4: torch.channels_last, 5: torch.channels_last_3d}
        format = formats[len(self.shape)] if self.has_channels_last else torch.contiguous_format
        return torch.empty(self.shape, dtype=self.dtype, device=device, memory_format=format)

    def by_rows(self, floats: Tensor) -> Tensor:
        """Returns a view of a weight with the matrix's order of elements."""
        if self.is_stack:
            return floats.mT if self.transposed_groups else floats
        if not self.transposed_groups:
            return floats.movedim(1, -1)
        return floats.unflatten(0, (self.transposed_groups, -1)).movedim(1, -1)


def has_channels_last(tensor: Tensor) -> bool:
    """Whether the channels are last, as PyTorch judges it when it chooses a result's memory format."""
    return torch._prims_common.suggest_memory_format(tensor) is not torch.contiguous_format


@dataclass(eq=False)
class WeightMatrix:
    """A weight's values, which never change. Once a kernel has packed them, they are read back from there."""

    held: Callable[[], HeldWeights]  # which always gives the same
    layout: TensorForm
    scheme: Precision  # that any new values are rounded to; it has no activations
    error: float | None  # the relative distance from the floats, if it is known what they were

    @classmethod
    def of(cls, weights: Weights, layout: TensorForm, scheme: Precision, error: float | None) -> Self:
        if weights.shape != layout.matrix_shape:
            raise Error(f"its codes have shape {spell(weights.shape)}; expected {spell(layout.matrix_shape)}")
        held = HeldWeights(weights)
        return cls(lambda: held, layout, scheme._replace(activations=None), error)

    @classmethod
    def of_codes(cls, codes: QuantizedWeight, layout: TensorForm) -> Self:
        return cls.of(codes, layout, Precision.of_codes(codes), None)

    @classmethod
    def rounded(
        cls, floats: Tensor, layout: TensorForm, scheme: Precision, is_symmetric: bool = True, is_given_up: bool = False
    ) -> Self:
        """`is_given_up` says that nothing will write to the floats again, so that they need no copy."""
        with ordinary_tensors():
            floats = floats.detach() if scheme.weights else floats.detach().to(layout.dtype)
            rows = glance_at(layout.by_rows(floats).reshape(layout.matrix_shape))
            weights, error = (rows, 0.0) if is_given_up and not scheme.weights else scheme.apply(rows, is_symmetric)
        return cls.of(weights, layout, scheme, error)

    @property
    def is_rounded(self) -> bool:
        """Whether it may differ from the floats that it was made of."""
        return self.error != 0

    def is_in(self, scheme: Precision) -> bool:
        """Whether that scheme would hold it as it is held."""
        k = self.layout.matrix_shape[-1]
        ours, theirs = ((each.weights, min(each.group_size or k, k)) for each in (self.scheme, scheme))
        return ours == theirs

    @property
    def nbytes(self) -> int:
        return self.held().nbytes

    def leave_file(self, activations: str | None) -> None:
        """Moves any codes that lie in a mapped file straight to the panels of a layer with those activations."""
        if not (held := self.held()).is_mapped:
            return
        graph, (*stack, _, k) = Graph(), self.layout.matrix_shape
        x, mode = (
            graph.input("x", ("M", k), NAMES[self.layout.dtype]),
            self.scheme.with_activations(activations).activations,
        )
        choices = [graph.input("choices", ("M", 1), "s64") for _ in stack]
        graph.output((ops.chosen_linear if stack else ops.linear)(x, held.value(), *choices, activations=mode))
        held.leave_file(packing_for(graph, torch_options()))

    def read(self) -> Weights:
        return self.held().read()

    def codes(self) -> QuantizedWeight:
        """Returns the codes. The matrix must be quantized."""
        codes = self.read()
        assert isinstance(codes, QuantizedWeight)
        return codes

    def floats(self) -> Tensor:
        """Returns the values as a new tensor, in the weight's own shape, dtype and memory format."""
        return _floats(self.read(), self.layout)

    def revised(self, floats: Tensor, layout: TensorForm) -> "WeightMatrix":
        """Returns the matrix for new values, rounded as these were. The very same values keep their codes."""
        if layout == self.layout:
            weights = self.read()
            with ordinary_tensors():
                if torch.equal(_floats(weights, layout), floats.detach()):
                    return self
            if isinstance(weights, QuantizedWeight) and weights._with_sign(False)._parameters.keys() & {
                "zero_point",
                "offset",
            }:
                return WeightMatrix.rounded(floats, layout, self.scheme, is_symmetric=False)
        return WeightMatrix.rounded(floats, layout, self.scheme)

    def with_layout(self, layout: TensorForm) -> "WeightMatrix":
        """Returns the matrix for another dtype or memory format.

        Only weights that were never rounded follow the dtype.
        """
        if layout == self.layout:
            return self
        if self.scheme.weights is None and layout.dtype != self.layout.dtype:
            return WeightMatrix.rounded(self.floats(), layout, self.scheme)
        return WeightMatrix(self.held, layout, self.scheme, self.error)

    def to_state(self) -> State:
        """Returns the state to pickle. It holds tensors, which `torch.save` stores better than it does arrays."""
        weights, (shape, dtype, *rest) = self.read(), self.layout
        if isinstance(weights, QuantizedWeight):
            tensors = parts_of(weights)
        else:
            tensors = {"floats": _floats(weights, self.layout._replace(dtype=sharing(weights).dtype))}
        described = {"layout": (tuple(shape), NAMES[dtype], *rest), "scheme": tuple(self.scheme), "error": self.error}
        return {"format": FORMAT, "tensors": tensors, **described}

    @classmethod
    def from_state(cls, state: State) -> Self:
        """Rebuilds a pickled matrix.

        The tensors are read at first use, since a pickle may fill them only at its end.
        """
        with reading(state, "the pickled weight"):
            tensors, (shape, dtype, *rest) = dict(state["tensors"]), state["layout"]
            layout = TensorForm(torch.Size(shape), DTYPES[dtype], *rest)
            scheme = Precision(*state["scheme"])._replace(activations=None)

            @functools.cache
            def held() -> HeldWeights:
                if "floats" in tensors:
                    matrix = cls.rounded(tensors["floats"].cpu(), layout, scheme)
                else:
                    with ordinary_tensors():
                        matrix = cls.of_codes(codes_of(tensors), layout)
                tensors.clear()
                return matrix.held()

            return cls(held, layout, scheme, state["error"])

    def __deepcopy__(self, _: object) -> Self:
        return self


def _floats(weights: Weights, layout: TensorForm) -> Tensor:
    with ordinary_tensors():
        floats, matrix = layout.empty(), weights.dequantize() if isinstance(weights, QuantizedWeight) else weights
        rows = layout.by_rows(floats)
        rows.copy_(sharing(matrix).reshape(rows.shape))
        return floats
