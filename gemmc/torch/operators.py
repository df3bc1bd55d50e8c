"""A converted layer as an operator, which is how autograd, tracers and `torch.compile` see it."""

import weakref
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling

from ..passes.core.errors import Error
from .keys import resolve
from .parameter import PackedWeight
from .stamps import stamp_of
from .store import Store

CHANGED = "a converted layer has changed its shape since this graph was traced; trace it again"
# Spelled out, since `torch.jit.trace` fails on the lists of symbolic ints that annotations would give.
_CONV = (
    "(Tensor x, Tensor weight, Tensor? bias, Tensor layer, Tensor? trained, int n, "
    "bool transposed, int[] steps, int[] growth, int[] more) -> Tensor"
)
with torch.inference_mode(False):
    _ANY_TRAINED = torch.empty(0, device="cpu", requires_grad=True)


class _StandIn(torch.autograd.Function):
    """An empty tensor that depends on the weights. The operator's own backward pass raises before this one is due."""

    @staticmethod
    def forward(ctx: Any, *weights: Tensor) -> Tensor:
        return torch.empty(0, device="cpu")


def operand(weight: Tensor) -> Tensor:
    """Returns what an operator takes for a weight: a packed weight's key, or else the weight itself."""
    return weight.key if isinstance(weight, PackedWeight) else weight


def trained(*weights: Tensor) -> Tensor | None:
    """Returns a tensor that needs a gradient if any weight does, so that a backward pass cannot skip the weights."""
    if not torch.is_grad_enabled() or not any(each.requires_grad for each in weights):
        return None
    return _ANY_TRAINED if is_compiling() or torch.jit.is_tracing() else _StandIn.apply(*weights)


def kernels_for(layer: Tensor, *weights: Tensor) -> Any:
    """Returns the kernels for the layer and the weights that an operator's operands stand for."""
    return resolve(layer)._current([resolve(each) for each in weights])


def stamp_of_operand(tensor: Tensor) -> object:
    """Returns a stamp, as `stamp_of` does, for an operator's layer or weight."""
    if isinstance(thing := resolve(tensor), Store):
        return weakref.ref(thing.matrix if thing.is_settled else thing.for_call())  # which a stamp must not keep
    return stamp_of(thing) if thing is tensor else (thing._scheme, thing._settings())


def announces_changes(tensor: Tensor) -> bool:
    """Whether a linear's matrix and scheme cannot change through this operand within an epoch (see `changes.py`)."""
    thing = resolve(tensor)
    return thing.is_settled if isinstance(thing, Store) else thing is not tensor


def _linear(x: Tensor, weight: Tensor, bias: Tensor | None, layer: Tensor, trained: Tensor | None, n: int) -> Tensor:
    kernels = kernels_for(layer, weight)
    if (kernels.n, kernels.has_bias) != (n, bias is not None):
        raise Error(CHANGED)
    return kernels(x, bias)


def convolved_sizes(
    sizes: Sequence[int], is_transposed: bool, strides: Sequence[int], growth: Sequence[int]
) -> list[int]:
    """Returns a convolution's output sizes. `growth` is what the kernel and the padding add along each axis."""
    axes = zip(sizes, strides, growth, strict=True)
    return [(size - 1) * stride + more if is_transposed else (size + more) // stride + 1 for size, stride, more in axes]


def _conv(x: Tensor, weight: Tensor, bias: Tensor | None, layer: Tensor, _: Any, n: int, *geometry: Any) -> Tensor:
    kernels, (*sizing, output_padding) = kernels_for(layer, weight), geometry
    shape = len(x), n, *convolved_sizes(x.shape[2:], *sizing)
    if kernels.has_bias != (bias is not None) or (y := kernels(x, bias, output_padding)).shape != shape:
        raise Error(CHANGED)
    return y


def _like_conv(x: Tensor, weight: Tensor, bias: Any, layer: Tensor, _: Any, n: int, *geometry: Any) -> Tensor:
    return x.new_empty((x.shape[0], *convolved_sizes(x.shape[2:], *geometry[:-1]), n)).movedim(-1, 1)


def _embedding(
    indices: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    layer: Tensor,
    trained: Tensor | None,
    n: int,
    dtype: torch.dtype,
) -> Tensor:
    kernels = kernels_for(layer, weight)
    if (kernels.n, kernels.matrix.layout.dtype) != (n, dtype):
        raise Error(CHANGED)
    return kernels(indices)


def _experts(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    layer: Tensor,
    trained: Tensor | None,
    n: int,
    choices: Tensor,
    shares: Tensor | None,
) -> Tensor:
    if (kernels := kernels_for(layer, weight)).n != n:
        raise Error(CHANGED)
    return kernels(x, bias, choices, shares)


def _like_experts(
    x: Tensor, weight: Tensor, bias: Any, layer: Tensor, _: Any, n: int, choices: Tensor, shares: Any
) -> Tensor:
    return x.new_empty((*(choices.shape if shares is None else choices.shape[:-1]), n))


def _lstm(
    x: Tensor,
    h: Tensor,
    c: Tensor,
    weights: list[Tensor],
    biases: list[Tensor],
    layer: Tensor,
    trained: Tensor | None,
    number: int,
) -> tuple[Tensor, Tensor, Tensor]:
    y, h, c = kernels_for(layer, *weights)(number, x, h, c, biases)
    return y, h, c


def _refuse(gradient: Tensor, shape: list[int]) -> Tensor:
    """Refuses to give gradients. As an operator, it raises when a backward pass is run, and not when one is traced."""
    raise Error(
        "a layer that gemmc has converted has no gradients; train the original model, and convert it afterwards"
    )


def _remember_shapes(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
    ctx.shapes = list(map(_shapes_in, inputs))


def _shapes_in(operand: Any) -> Any:
    if isinstance(operand, list) and all(isinstance(each, Tensor) for each in operand):
        return [each.shape for each in operand]
    return operand.shape if isinstance(operand, Tensor) else None


def _backward(ctx: Any, gradient: Tensor, *_: Any) -> tuple[Any, ...]:
    def refused(shape: Any, is_wanted: Any) -> Any:
        if isinstance(shape, list):
            return list(map(refused, shape, is_wanted))
        return _refuse_gradient(gradient, shape) if is_wanted else None

    return tuple(map(refused, ctx.shapes, ctx.needs_input_grad))


linear = torch.library.custom_op("gemmc::linear", _linear, mutates_args=())
conv = torch.library.custom_op("gemmc::conv", _conv, mutates_args=(), schema=_CONV)
lstm = torch.library.custom_op("gemmc::lstm", _lstm, mutates_args=())
embedding = torch.library.custom_op("gemmc::embedding", _embedding, mutates_args=())
experts = torch.library.custom_op("gemmc::experts", _experts, mutates_args=())
_refuse_gradient = torch.library.custom_op("gemmc::refuse_gradient", _refuse, mutates_args=())
linear.register_fake(lambda x, weight, bias, layer, trained, n: x.new_empty((*x.shape[:-1], n)))
conv.register_fake(_like_conv)
embedding.register_fake(lambda indices, *rest: indices.new_empty((*indices.shape, rest[-2]), dtype=rest[-1]))
experts.register_fake(_like_experts)
lstm.register_fake(
    lambda x, h, c, *_: (x.new_empty((x.shape[0], *h.shape)), x.new_empty(h.shape), x.new_empty(h.shape))
)
for _operator in linear, conv, lstm, embedding, experts:
    _operator.register_autograd(_backward, setup_context=_remember_shapes)
_refuse_gradient.register_fake(lambda gradient, shape: gradient.new_empty(shape))
