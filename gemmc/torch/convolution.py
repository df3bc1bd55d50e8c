"""A converted `nn.Conv1d`, `2d`, `3d` or `nn.ConvTranspose1d`, `2d`, `3d`."""

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import nn

from .. import ops
from ..graph.graph import Graph
from ..graph.values import Value
from ..ops.convolutions import convolution, slides_of
from ..passes.core.errors import Error
from ..passes.core.geometry import Slide
from ..passes.core.sizes import spell
from . import operators
from .calls import is_traced, needs_pytorch
from .converted import Converted, autocast
from .layouts import row_major, with_channels_first, with_channels_last
from .matrix import WeightMatrix, has_channels_last
from .parameter import PackedWeight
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

    def operands(
        self, x: Value, matrix: Value, bias: Value | None, output_padding: Sequence[int]
    ) -> tuple[str, Value, Value, Value | None, list[Slide]]:
        """Returns the arguments of `convolution`."""
        w = ops.reshape(matrix, (self.groups, -1, *self.taps, self.channels // self.groups))
        return (
            self.op,
            x,
            w,
            bias,
            slides_of(self.op, self.taps, self.stride, self.padding, self.dilation, output_padding),
        )


class PackedConv:
    def __init__(self, matrix: WeightMatrix, geometry: Geometry, output_padding: Sequence[int], has_bias: bool) -> None:
        self.matrix, self.geometry, self.has_bias = matrix, geometry, has_bias
        self._calls, self._usual = dict[tuple[int, ...], TensorLayer](), output_padding
        slides_of(geometry.op, *geometry[3:], output_padding)  # which checks them

    def layer(self, output_padding: Sequence[int] | None = None) -> TensorLayer:
        """Returns the kernel. It is compiled at its first call, since a fused module does not call it."""
        if (key := tuple(self._usual if output_padding is None else output_padding)) not in self._calls:
            self._calls[key] = self._compile(key)
        return self._calls[key]

    def _compile(self, output_padding: Sequence[int]) -> TensorLayer:
        graph, geometry, weights, dtype = (
            Graph(),
            self.geometry,
            self.matrix.held().value(),
            NAMES[self.matrix.layout.dtype],
        )
        x = graph.input("input", ("N", *"DHW"[-len(geometry.taps) :], geometry.channels), dtype)
        bias = graph.input("bias", (weights.shape[0],), dtype) if self.has_bias else None
        graph.output(convolution(*geometry.operands(x, weights, bias, output_padding)))
        return TensorLayer(graph)

    def __call__(self, x: torch.Tensor, bias: torch.Tensor | None, output_padding: Sequence[int]) -> torch.Tensor:
        """Convolves x. The shapes have the channels first, and the result's memory has them last."""
        return self.layer(output_padding)(with_channels_last(x), *[] if bias is None else [bias])[0].movedim(-1, 1)


class Conv(Converted[PackedConv]):
    """What a convolution, perhaps transposed, also is once `gemmc.torch.optimize` has converted it."""

    __module__ = "gemmc.torch"  # as pickles of format 1 name it

    @staticmethod
    def converts(base: type) -> bool:
        return base in (nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d)

    def forward(self, input: torch.Tensor, output_size: Sequence[int] | None = None) -> torch.Tensor:
        is_odd = self.padding_mode != "zeros" if self.transposed else output_size is not None  # PyTorch refuses those
        if is_odd or needs_pytorch(input) or not self._is_usual() or "_conv_forward" in self.__dict__:
            return self._by_pytorch(input, *[] if output_size is None else [output_size])
        weight, bias = self._parameters["weight"], self._parameters["bias"]
        if torch.is_autocast_enabled("cpu"):
            return autocast(partial(self.forward, output_size=output_size), weight.dtype, input)
        (filters, channels), count = self._channels(weight.shape), len(weight.shape) - 2
        if input.ndim == count + 1:
            return self.forward(input.unsqueeze(0), output_size).squeeze(0).contiguous()
        if input.ndim != count + 2 or input.shape[1] != channels:
            expected = spell(("N", channels, *"DHW"[-count:]))
            raise Error(f"a converted convolution's input has shape {spell(input.shape)}; expected {expected}")
        is_last = weight.store.layout.has_channels_last if type(weight) is PackedWeight else has_channels_last(weight)
        stays_last = is_last or _is_channels_last(input)
        if self.padding_mode != "zeros":
            input = nn.functional.pad(input, self._reversed_padding_repeated_twice, self.padding_mode)
        taps, stride = weight.shape[2:], _for_each_axis(self.stride, count)
        extra = self._extra(count) if output_size is None else self._extra_for(input.shape[2:], taps, output_size)
        if is_traced():
            operands = operators.operand(weight), bias, self._key, operators.trained(weight)
            geometry = filters, self.transposed, stride, self._growth(taps, extra), extra
            result = operators.conv(input, *operands, *geometry)
            return result if stays_last else row_major(result)
        result = self._current()(input, bias, extra)
        return result if stays_last else with_channels_first(result)

    def _channels(self, shape: Sequence[int]) -> tuple[int, int]:
        """Returns the numbers of output and input channels, for a weight of that shape."""
        return (shape[1] * self.groups, shape[0]) if self.transposed else (shape[0], shape[1] * self.groups)

    def _padding(self, count: int) -> Sequence[int] | str:
        """Returns the zero padding for each axis, or "same". Any other mode has padded the input beforehand."""
        padding = self.padding if self.padding_mode == "zeros" and self.padding != "valid" else 0
        return padding if isinstance(padding, str) else _for_each_axis(padding, count)

    def _extra(self, count: int) -> list[int]:
        return _for_each_axis(self.output_padding if self.transposed else 0, count)

    def _growth(self, taps: Sequence[int], extra: Sequence[int]) -> list[int]:
        """Returns what the kernel and the padding add along each axis, for `operators.convolved_sizes`."""
        growth, padding, dilation = [], self._padding(len(taps)), _for_each_axis(self.dilation, len(taps))
        for axis, count in enumerate(taps):
            span = (count - 1) * dilation[axis] + 1
            margins = span - 1 if isinstance(padding, str) else 2 * padding[axis]
            growth.append(span - margins + extra[axis] if self.transposed else margins - span)
        return growth

    def _extra_for(self, sizes: Sequence[int], taps: Sequence[int], output_size: Sequence[int]) -> list[int]:
        stride = _for_each_axis(self.stride, len(sizes))
        least = operators.convolved_sizes(sizes, self.transposed, stride, self._growth(taps, [0] * len(sizes)))
        extra = [size - each for size, each in zip(output_size[-len(sizes) :], least, strict=False)]
        if len(extra) != len(sizes) or not all(0 <= a < b for a, b in zip(extra, stride, strict=True)):
            raise Error(f"output_size is {spell(output_size)}, but must be less than a stride past {spell(least)}")
        return extra

    @staticmethod
    def transposed_groups(module: Any) -> int:
        return module.groups * module.transposed

    def _settings(self) -> object:
        """Returns the convolution's settings. Lists are copied, since they can be changed in place."""
        settings = self.stride, self.padding, self.dilation, self.groups, self.padding_mode
        copies = [tuple(each) if type(each) is list else each for each in settings]
        return copies, self._parameters.get("bias") is None

    def _compile(self, matrices: list[WeightMatrix]) -> PackedConv:
        _, _, *taps = shape = matrices[0].layout.shape
        (filters, channels), count = self._channels(shape), len(taps)
        if count != len(self.kernel_size) or filters % self.groups:
            raise Error(f"a weight of shape {spell(shape)} does not fit this convolution, with groups={self.groups}")
        stride, dilation = (_for_each_axis(each, count) for each in (self.stride, self.dilation))
        op = "conv_transpose" if self.transposed else "conv"
        geometry = Geometry(op, channels, self.groups, taps, stride, self._padding(count), dilation)
        return PackedConv(matrices[0], geometry, self._extra(count), self._parameters.get("bias") is not None)


def _for_each_axis(setting: int | Sequence[int], count: int) -> list[int]:
    numbers = [setting] if isinstance(setting, int) else list(setting)
    return numbers * count if len(numbers) == 1 else numbers


def _is_channels_last(tensor: torch.Tensor) -> bool:
    """Whether the channels are last in memory, which PyTorch knows only for two and three spatial axes."""
    return tensor.ndim > 3 and not tensor.is_contiguous() and tensor.movedim(1, -1).is_contiguous()
