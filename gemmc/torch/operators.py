"""A converted layer as an operator, which is how autograd, tracers and `torch.compile` see it."""

import secrets
from typing import Any, Protocol
from weakref import WeakValueDictionary

import torch

from ..passes.support.errors import Error
from .packed import Packed


class Owner(Protocol):
    def _current(self) -> Packed: ...


_owners: WeakValueDictionary[int, Owner] = WeakValueDictionary()


def new_key(owner: Owner) -> torch.Tensor:
    """A tensor, so that a graph takes it as an input and serves any layer. Random, so that a saved one finds none."""
    _owners[number := secrets.randbits(63)] = owner
    with torch.inference_mode(False):
        return torch.tensor(number, device="cpu")


def packed_for(key: torch.Tensor) -> Packed:
    if (owner := _owners.get(key.item())) is None:
        raise Error("this graph was traced from a converted model that is gone; save the model, not its trace")
    return owner._current()


def _linear(x: torch.Tensor, key: torch.Tensor, bias: torch.Tensor | None, n: int) -> torch.Tensor:
    packed = packed_for(key)
    if (packed.n, packed.has_bias) != (n, bias is not None):
        raise Error("a converted layer has changed its shape since this graph was traced; trace it again")
    return packed(x, bias)


def _refuse(gradient: torch.Tensor, shape: list[int]) -> torch.Tensor:
    """An operator, so that it raises when a backward pass is run, and not when one is traced."""
    raise Error(
        "a layer that gemmc has converted has no gradients; train the original model, and convert it afterwards"
    )


def _remember_shapes(ctx: Any, inputs: tuple[Any, ...], output: torch.Tensor) -> None:
    ctx.shapes = [each.shape if isinstance(each, torch.Tensor) else None for each in inputs]


def _backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
    wanted = zip(ctx.shapes, ctx.needs_input_grad, strict=True)
    return tuple(_refuse_gradient(gradient, shape) if is_wanted else None for shape, is_wanted in wanted)


linear = torch.library.custom_op("gemmc::linear", _linear, mutates_args=())
_refuse_gradient = torch.library.custom_op("gemmc::refuse_gradient", _refuse, mutates_args=())
linear.register_fake(lambda x, key, bias, n: x.new_empty((*x.shape[:-1], n)))
linear.register_autograd(_backward, setup_context=_remember_shapes)
_refuse_gradient.register_fake(lambda gradient, shape: gradient.new_empty(shape))
