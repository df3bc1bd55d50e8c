"""A converted layer as an operator, which is how autograd, tracers and `torch.compile` see it."""

import secrets
from collections.abc import Sequence
from typing import Any, Protocol
from weakref import WeakValueDictionary

import torch
from torch import Tensor

from ..passes.support.errors import Error


class Owner(Protocol):
    def _current(self) -> Any: ...


_CHANGED = "a converted layer has changed its shape since this graph was traced; trace it again"
# Spelled out, since `torch.jit.trace` fails on the lists of symbolic ints that annotations would give.
_CONV = "(Tensor x, Tensor key, Tensor? bias, int n, bool transposed, int[] steps, int[] growth, int[] more) -> Tensor"

_owners: WeakValueDictionary[int, Owner] = WeakValueDictionary()


def new_key(owner: Owner) -> Tensor:
    """A tensor, so that a graph takes it as an input and serves any layer. Random, so that a saved one finds none."""
    _owners[number := secrets.randbits(63)] = owner
    with torch.inference_mode(False):
        return torch.tensor(number, device="cpu")


def packed_for(key: Tensor) -> Any:
    if (owner := _owners.get(key.item())) is None:
        raise Error("this graph was traced from a converted model that is gone; save the model, not its trace")
    return owner._current()


def _linear(x: Tensor, key: Tensor, bias: Tensor | None, n: int) -> Tensor:
    packed = packed_for(key)
    if (packed.n, packed.has_bias) != (n, bias is not None):
        raise Error(_CHANGED)
    return packed(x, bias)


def convolved_sizes(
    sizes: Sequence[int], is_transposed: bool, strides: Sequence[int], growth: Sequence[int]
) -> list[int]:
    """`growth` is what the kernel and the padding together add along each axis."""
    axes = zip(sizes, strides, growth, strict=True)
    return [(size - 1) * stride + more if is_transposed else (size + more) // stride + 1 for size, stride, more in axes]


def _conv(x: Tensor, key: Tensor, bias: Tensor | None, filters: int, *geometry: Any) -> Tensor:
    packed, (*sizing, output_padding) = packed_for(key), geometry
    shape = len(x), filters, *convolved_sizes(x.shape[2:], *sizing)
    if packed.has_bias != (bias is not None) or (y := packed(x, bias, output_padding)).shape != shape:
        raise Error(_CHANGED)
    return y


def _like_conv(x: Tensor, key: Tensor, bias: Tensor | None, filters: int, *geometry: Any) -> Tensor:
    return x.new_empty((x.shape[0], *convolved_sizes(x.shape[2:], *geometry[:-1]), filters)).movedim(-1, 1)


def _lstm(
    x: Tensor, key: Tensor, h: Tensor, c: Tensor, bias_ih: Tensor | None, bias_hh: Tensor | None, number: int
) -> tuple[Tensor, Tensor, Tensor]:
    y, h, c = packed_for(key)(number, x, h, c, [] if bias_ih is None else [bias_ih, bias_hh])
    return y, h, c


def _refuse(gradient: Tensor, shape: list[int]) -> Tensor:
    """An operator, so that it raises when a backward pass is run, and not when one is traced."""
    raise Error(
        "a layer that gemmc has converted has no gradients; train the original model, and convert it afterwards"
    )


def _remember_shapes(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
    ctx.shapes = [each.shape if isinstance(each, Tensor) else None for each in inputs]


def _backward(ctx: Any, gradient: Tensor, *_: Any) -> tuple[Tensor | None, ...]:
    wanted = zip(ctx.shapes, ctx.needs_input_grad, strict=True)
    return tuple(_refuse_gradient(gradient, shape) if is_wanted else None for shape, is_wanted in wanted)


linear = torch.library.custom_op("gemmc::linear", _linear, mutates_args=())
conv = torch.library.custom_op("gemmc::conv", _conv, mutates_args=(), schema=_CONV)
lstm = torch.library.custom_op("gemmc::lstm", _lstm, mutates_args=())
_refuse_gradient = torch.library.custom_op("gemmc::refuse_gradient", _refuse, mutates_args=())
linear.register_fake(lambda x, key, bias, n: x.new_empty((*x.shape[:-1], n)))
conv.register_fake(_like_conv)
lstm.register_fake(
    lambda x, key, h, c, *_: (x.new_empty((x.shape[0], *h.shape)), x.new_empty(h.shape), x.new_empty(h.shape))
)
for _operator in linear, conv, lstm:
    _operator.register_autograd(_backward, setup_context=_remember_shapes)
_refuse_gradient.register_fake(lambda gradient, shape: gradient.new_empty(shape))
