"""Tells whether a subclass of `nn.Linear` still computes `x @ weight.T + bias`, by tracing its `forward`."""

import functools
import inspect
import operator
from typing import Any

import torch
from torch import fx, nn

_PRODUCT = "matmul", "x", ("t", "weight")
_NAMES = {
    **dict.fromkeys([operator.matmul, torch.matmul], "matmul"),
    **dict.fromkeys([operator.add, operator.iadd, torch.add], "add"),
    torch.t: "t",
    nn.functional.linear: "linear",
}


def computes_a_plain_linear(kind: Any) -> bool:
    """Whether `forward` is `x @ weight.T + bias`, and neither reads another attribute nor inspects its input."""
    return _is_plain(kind, kind.forward)


@functools.cache
def _is_plain(kind: Any, forward: Any) -> bool:
    if len(inspect.signature(forward).parameters) != 2:
        return False
    with_bias, without = (_traced(kind, has_bias) for has_bias in (True, False))
    return without == _PRODUCT and with_bias in (("add", _PRODUCT, "bias"), ("add", "bias", _PRODUCT))


def _traced(kind: Any, has_bias: bool) -> object:
    """Returns what `forward` computes, as nested tuples, or None if it does anything else."""
    tracer, layer = fx.proxy.GraphAppendingTracer(graph := fx.Graph()), object.__new__(kind)
    x, weight, bias = (fx.Proxy(graph.placeholder(name), tracer) for name in ("x", "weight", "bias"))
    vars(layer).update(weight=weight, bias=bias if has_bias else None)
    try:
        result = layer.forward(x).node
    except Exception:  # it is other people's code, on operands that it may not expect
        return None
    is_pure = all(node.users or node is result or node.op == "placeholder" for node in graph.nodes)
    return _expression(result) if is_pure and len(vars(layer)) == 2 else None


def _expression(node: Any) -> object:
    if not isinstance(node, fx.Node) or node.kwargs:
        return node
    name = node.target if isinstance(node.target, str) else _NAMES.get(node.target, node.target)
    match name, *map(_expression, node.args):
        case (name,):
            return name
        case (function, matrix, "T" | "mT") if function is getattr:
            return "t", matrix
        case ("transpose", matrix, 0, 1) | ("transpose", matrix, 1, 0) | ("transpose", matrix, -1 | -2, -2 | -1) if (
            node.args[1] != node.args[2]
        ):
            return "t", matrix
        case ("linear", x, weight) | ("linear", x, weight, None):
            return "matmul", x, ("t", weight)
        case ("linear", x, weight, bias):
            return "add", ("matmul", x, ("t", weight)), bias
        case expression:
            return expression
