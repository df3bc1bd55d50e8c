"""The LSTM layer."""

from collections.abc import Sequence
from typing import Any

from ..graph.values import Value
from ..passes.core.errors import Error
from ..passes.core.sizes import spell
from .elementwise import sigmoid, tanh
from .operands import as_flag, as_real, as_stored, gather
from .products import linear, with_bias
from .views import rows_of


def lstm(
    x: Any, h0: Any, c0: Any, w_ih: Any, w_hh: Any, bias: Any = None, *, reverse: bool = False
) -> tuple[Value, Value, Value]:
    """Runs one LSTM layer in one direction. Returns y, which is `[T, B, H]`, and the last h and c, all in x's dtype.

    x is `[T, B, I]`, h0 and c0 are `[B, H]`, w_ih is `[4 H, I]`, w_hh is `[4 H, H]`, and the bias is the sum of
    PyTorch's two. The gates are input, forget, cell and output. With `reverse`, time runs from the end of x.
    """
    given = {"x": x, "h0": h0, "c0": c0, "w_ih": w_ih, "w_hh": w_hh}
    x, h0, c0, w_ih, w_hh = (as_real(value, f"lstm's {name}") for name, value in given.items())
    as_flag(reverse, "lstm's reverse")
    if len(x.shape) != 3:
        raise Error(f"lstm's x must be [T, B, I], not {spell(x.shape)}")
    if len(w_hh.shape) != 2 or not isinstance(width := w_hh.shape[1], int) or w_hh.shape[0] != 4 * width:
        raise Error(f"lstm's w_hh must be [4 H, H], with a static H, not {spell(w_hh.shape)}")
    steps, batch, features = x.shape
    for name, value, shape in (
        ("w_ih", w_ih, (4 * width, features)),
        ("h0", h0, (batch, width)),
        ("c0", c0, (batch, width)),
    ):
        if value.shape != shape:
            raise Error(
                f"lstm's {name} has shape {spell(value.shape)}; "
                f"expected {spell(shape)} for x of {spell(x.shape)} and H = {width}"
            )
    projected = with_bias("lstm", linear(x, w_ih), bias, is_vector=True)
    w_hh, order = as_stored(w_hh)
    weights = *(rows_of(w_hh, gate * width, width) for gate in range(4)), *([] if order is None else [order])
    y = Value((steps, batch, width), x.dtype, "lstm", (projected, h0, c0, *weights), (bool(reverse),))
    return y, Value(h0.shape, x.dtype, "last_h", (y,)), Value(h0.shape, x.dtype, "last_c", (y,))


def step(projected: Sequence[Value], h: Value, c: Value, weights: Sequence[Value]) -> tuple[Value, Value]:
    """Returns the next h and c.

    Each gate has its own product, whose epilogue takes what the one before it gave, so they run as one kernel. After
    the four gates' `weights` may come the order of their columns.
    """
    h = gather(h, weights[4]) if weights[4:] else h

    def gate(number: int) -> Value:
        return linear(h, weights[number]) + projected[number]

    entering = sigmoid(gate(0)) * tanh(gate(2))
    c = sigmoid(gate(1)) * c + entering
    return sigmoid(gate(3)) * tanh(c), c
