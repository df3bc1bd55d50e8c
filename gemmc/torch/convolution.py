"""The module that a converted `nn.Conv1d`, `2d`, `3d` or `nn.ConvTranspose1d`, `2d`, `3d` becomes."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Self

import torch
from torch import nn

from .. import ops
from ..graph import Graph, Value
from ..ops.convolutions import convolution, slides_of
from ..passes.support.errors import Error
from ..passes.support.sizes import spell
from . import operators
from .converted import Converted, is_traced
from .layouts import row_major, with_channels_first, with_channels_last
from .packed import Packed
from .scheme import Scheme, Weights
from .tensor_layer import TensorLayer
from .tensors import NAMES


class Geometry(NamedTuple):
    op: str
    channels: int
    groups: int
    taps: Sequence[int]
    stride: Sequence[int]
    padding: Sequence[int] | str
    dilation: Sequence[int]

    def apply(self, x: Value, matrix: Weights, bias: Value | None, output_padding: Sequence[int]) -> Value:
        """To an image with its channels last."""
        w = ops.reshape(matrix, (self.groups, -1, *self.taps, self.channels // self.groups))
        slides = slides_of(self.op, self.taps, self.stride, self.padding, self.dilation, output_padding)
        return convolution(self.op, x, w, bias, slides)


class PackedConv(Packed):
    def __init__(
        self, matrix: Weights, geometry: Geometry, output_padding: Sequence[int], dtype: torch.dtype, has_bias: bool
    ) -> None:
        graph, self.geometry, self.filters = Graph(), geometry, matrix.shape[0]
        x = graph.input("input", ("N", *"DHW"[-len(geometry.taps) :], geometry.channels), NAMES[dtype])
        bias = graph.input("bias", (self.filters,), NAMES[dtype]) if has_bias else None
        graph.output(geometry.apply(x, matrix, bias, output_padding))
        self._calls = {tuple(output_padding): (call := TensorLayer(graph))}
        super().__init__({"weight": matrix}, [call.layer], dtype, has_bias)

    def __call__(self, x: torch.Tensor, bias: torch.Tensor | None, output_padding: Sequence[int]) -> torch.Tensor:
        """The shapes have the channels first, and the result's memory has them last."""
        if (key := tuple(output_padding)) not in self._calls:
            self._calls |= PackedConv(self.weights()["weight"], self.geometry, key, self.dtype, self.has_bias)._calls
        return self._calls[key](with_channels_last(x), *[] if bias is None else [bias])[0].movedim(-1, 1)


class Conv(Converted[PackedConv]):
    """A convolution, perhaps transposed, with packed weights, for inference. `gemmc.torch.optimize` makes them."""

    __module__ = "gemmc.torch"  # which is all that a pickle names

    _has_channels_last: bool  # whether its weight would, which PyTorch passes on to the result

    def forward(self, input: torch.Tensor, output_size: Sequence[int] | None = None) -> torch.Tensor:
        count = len(self.kernel_size)
        if input.ndim == count + 1:
            return self.forward(input.unsqueeze(0), output_size).squeeze(0).contiguous()
        if input.ndim != count + 2 or input.shape[1] != self.in_channels:
            expected = spell(("N", self.in_channels, *"DHW"[-count:]))
            raise Error(f"a converted convolution's input has shape {spell(input.shape)}; expected {expected}")
        stays_last = self._has_channels_last or _is_channels_last(input)
        if torch.is_autocast_enabled("cpu"):
            input = input.to(self._dtype)
        if self.padding_mode != "zeros":
            input = nn.functional.pad(input, self._reversed_padding_repeated_twice, self.padding_mode)
        extra = self.output_padding if output_size is None else self._output_padding(input.shape[2:], output_size)
        if is_traced(input):
            geometry = self.out_channels, self.transposed, self.stride, self._growth(extra)
            result = operators.conv(input, self._key, self.bias, *geometry, extra)
            return result if stays_last else row_major(result)
        result = self._current()(input, self._parameters.get("bias"), extra)
        return result if stays_last else with_channels_first(result)

    def _growth(self, output_padding: Sequence[int]) -> list[int]:
        """As `operators.convolved_sizes` takes it."""
        growth = []
        for axis, taps in enumerate(self.kernel_size):
            span = (taps - 1) * self.dilation[axis] + 1
            margins = sum(self._reversed_padding_repeated_twice[::-1][2 * axis : 2 * axis + 2])
            margins = margins if self.padding_mode == "zeros" else 0
            growth.append(span - margins + output_padding[axis] if self.transposed else margins - span)
        return growth

    def _output_padding(self, sizes: Sequence[int], output_size: Sequence[int]) -> list[int]:
        least = operators.convolved_sizes(sizes, self.transposed, self.stride, self._growth([0] * len(sizes)))
        extra = [size - each for size, each in zip(output_size[-len(sizes) :], least, strict=False)]
        if (
            not self.transposed
            or len(extra) != len(sizes)
            or not all(0 <= a < b for a, b in zip(extra, self.stride, strict=True))
        ):
            raise Error(f"output_size is {spell(output_size)}, but must be less than a stride past {spell(least)}")
        return extra

    @property
    def weight(self) -> torch.Tensor:
        return self._weight("weight")

    def _adopt(self, module: Any) -> bool:
        self._has_channels_last = _is_channels_last(module.weight)
        return module.transposed

    def _weight_shapes(self) -> dict[str, tuple[int, ...]]:
        first, second = (self.out_channels, self.in_channels)[:: -1 if self._is_transposed else 1]
        return {"weight": (first, second // self.groups, *self.kernel_size)}

    def _matrix_of(self, floats: torch.Tensor) -> torch.Tensor:
        """A row for each filter, with its taps side by side."""
        in_groups = floats.unflatten(0, (self.groups, -1))
        return in_groups.movedim(1 if self._is_transposed else 2, -1).reshape(self.out_channels, -1)

    def _floats_of(self, matrix: torch.Tensor) -> torch.Tensor:
        in_groups = matrix.view(self.groups, self.out_channels // self.groups, *self.kernel_size, -1)
        return in_groups.movedim(-1, 1 if self._is_transposed else 2).flatten(0, 1)

    def _compile(self, matrices: dict[str, Weights], scheme: Scheme) -> PackedConv:
        op, padding = (
            "conv_transpose" if self.transposed else "conv",
            self.padding if self.padding_mode == "zeros" else [0],
        )
        geometry = Geometry(op, self.in_channels, self.groups, self.kernel_size, self.stride, padding, self.dilation)
        return PackedConv(matrices["weight"], geometry, self.output_padding, self._dtype, self.bias is not None)

    def _apply(self, function: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> Self:
        """It follows `to(memory_format=...)` as a weight would."""
        super()._apply(function, recurse)
        probe = torch.empty((2,) * (len(self.kernel_size) + 2), dtype=self._dtype, device="cpu")
        self._has_channels_last = _is_channels_last(
            function(probe.movedim(-1, 1) if self._has_channels_last else probe)
        )
        return self

    def extra_repr(self) -> str:
        names = "kernel_size", "stride", "padding", "dilation", "groups", "transposed"
        settings = "".join(f"{name}={getattr(self, name)!r}, " for name in names)
        settings += f"bias={self.bias is not None}, gemmc={self._description()!r}"
        return f"{self.in_channels}, {self.out_channels}, {settings}"


def _is_channels_last(tensor: torch.Tensor) -> bool:
    """As PyTorch has it, for two and three spatial axes only."""
    return tensor.ndim > 3 and not tensor.is_contiguous() and tensor.movedim(1, -1).is_contiguous()
