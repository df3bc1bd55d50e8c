"""Mixtures of experts: each row is multiplied by the few matrices of a stack that it chooses."""

from collections.abc import Callable
from typing import Any

from ..arrays.dtypes import FLOATS
from ..graph.values import Value, constant_array
from ..passes.core.errors import Error
from ..passes.core.sizes import product, spell
from ..weights.quantized import QuantizedWeight
from .elementwise import cast, silu
from .indexing import as_indices, take
from .operands import as_real, as_value, weight
from .products import matmul, on_the_fly
from .views import reshape


def chosen_linear(x: Any, w: Any, choices: Any, bias: Any = None, *, activations: str | None = None) -> Value:
    """Returns `x @ w[choice].T + bias[choice]` for each of a row's choices, as `[..., C, N]`.

    w is a stack, `[E, N, K]`, the choices are `[..., C]` and the bias is `[E, N]`. x is `[..., K]` or, with a row for
    each choice, `[..., C, K]`. A choice below 0 or from E on is refused.
    """
    x, choices = as_real(x, "chosen_linear's x"), as_indices(choices, "chosen_linear's choices")
    w = weight(w) if isinstance(w, QuantizedWeight) else as_value(w, "chosen_linear's w")
    if len(w.shape) != 3 or w.dtype not in FLOATS or not all(isinstance(size, int) for size in w.shape):
        raise Error(f"chosen_linear's w must be floats or codes of a static [E, N, K], not {w.dtype}{spell(w.shape)}")
    count, n, k = w.shape
    if (
        not choices.shape
        or not isinstance(choices.shape[-1], int)
        or x.shape not in ((*choices.shape[:-1], k), (*choices.shape, k))
    ):
        raise Error(
            f"chosen_linear takes choices of [..., C] with a static C, and x of [..., {k}] or [..., C, {k}], "
            f"not {spell(choices.shape)} and {spell(x.shape)}"
        )
    if choices._op == "constant":
        for outside in (known := constant_array(choices))[(known < 0) | (known >= count)][:1]:
            raise Error(f"the choice {outside} is outside the stack of {count}")
    rows = x if activations is None else on_the_fly(x, w, activations)
    y = Value((*choices.shape, n), x.dtype, "experts", (rows, w, choices))
    if bias is None:
        return y
    if (bias := as_real(bias, "chosen_linear's bias")).shape != (count, n):
        raise Error(f"chosen_linear's bias has shape {spell(bias.shape)}; expected [{count}, {n}]")
    return Value(y.shape, y.dtype, "bias", (y, take(bias, choices)))


def weighted_sum(y: Value, shares: Any) -> Value:
    """Adds up each row's results, `[..., C, N]`, each times its share, `[..., C]`."""
    if (shares := as_real(shares, "experts' shares")).shape != y.shape[:-1]:
        raise Error(f"experts' shares have shape {spell(shares.shape)}; expected the choices', {spell(y.shape[:-1])}")
    *leading, count, n = y.shape
    total = matmul(reshape(shares, (product(leading), 1, count)), reshape(y, (product(leading), count, n)))
    return reshape(total if total.dtype == y.dtype else cast(total, y.dtype), (*leading, n))


def experts(
    x: Any,
    choices: Any,
    shares: Any,
    up: Any,
    down: Any,
    gate: Any = None,
    *,
    activation: Callable[[Value], Value] = silu,
    activations: str | None = None,
) -> Value:
    """Returns the sum, over a row's choices, of its share times `down(activation(gate(x)) * up(x))`.

    x is `[..., K]`, and the choices and their shares are `[..., C]`. `up` and `gate` are stacks of `[E, H, K]`, and
    `down` is one of `[E, N, H]`. With no gate it is `down(activation(up(x)))`. `activations` is as in `linear`.
    """
    x, choices = as_real(x, "experts' x"), as_indices(choices, "experts' choices")
    if not callable(activation):
        raise Error(f"experts' activation must be a function, such as ops.gelu, not {activation!r:.60}")
    hidden = activation(chosen_linear(x, up if gate is None else gate, choices, activations=activations))
    if gate is not None:
        hidden *= chosen_linear(x, up, choices, activations=activations)
    return weighted_sum(chosen_linear(hidden, down, choices, activations=activations), shares)
