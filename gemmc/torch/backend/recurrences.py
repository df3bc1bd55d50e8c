"""Has Dynamo trace `nn.LSTM`, and keeps AOTAutograd from unrolling it over time."""

from typing import Any

import torch
from torch import Tensor
from torch._dynamo.eval_frame import innermost_backend
from torch._dynamo.symbolic_convert import tls
from torch.fx import GraphModule, Node

from ..recurrent import PackedLSTM, run_stack
from ..scheme import Weights
from ..stamps import stamp_of
from ..tensors import FLOAT_DTYPES, to_array
from .packings import Packings

_KINDS = {getattr(torch, name): name for name in ("lstm", "gru", "rnn_tanh", "rnn_relu")}

_stacks = Packings[PackedLSTM]()


class _InInferenceForGemmc(int):
    """Dynamo has one switch for all backends and all recurrent modules. This is on only where they are taken here."""

    def __bool__(self) -> bool:
        tracer = getattr(tls, "current_tx", None)
        backend = tracer and innermost_backend(tracer.output.compiler_fn)
        backend = getattr(backend, "compiler_fn", backend)
        return getattr(backend, "__module__", None) == __package__ and not torch.is_grad_enabled()


def allow_tracing() -> None:
    torch._dynamo.config.allow_rnn = torch._dynamo.config.allow_rnn or _InInferenceForGemmc()


def keep_whole(module: GraphModule) -> None:
    """In the graph that Dynamo gives."""
    for node in (node for node in module.graph.nodes if node.op == "call_function" and node.target in _KINDS):
        is_packed = len(node.args) != 9 or not isinstance(node.args[3], bool)
        if not is_packed and not node.meta["example_value"][0].requires_grad:
            x, states, parameters, has_biases, _, dropout, is_training, *layout = node.args
            states = [states] if isinstance(states, Node) else list(states)
            settings = has_biases, dropout if is_training else 0.0, *layout
            node.args = _KINDS[node.target], x, states, list(parameters), *settings
            node.target = torch.ops.gemmc.recurrent.default
    module.recompile()


def _recurrent(
    kind: str,
    x: Tensor,
    states: list[Tensor],
    parameters: list[Tensor],
    has_biases: bool,
    dropout: float,
    is_bidirectional: bool,
    batch_first: bool,
) -> list[Tensor]:
    """PyTorch runs the other kinds, and an LSTM with a projection. With `batch_first`, y's memory has time first."""
    x, directions, each = x.transpose(0, 1) if batch_first else x, 1 + is_bidirectional, 4 if has_biases else 2
    if kind == "lstm" and x.is_cpu and x.dtype in FLOAT_DTYPES and len(parameters) == each * len(states[0]):
        weights = [tensor for position, tensor in enumerate(parameters) if position % each < 2]

        def compile() -> PackedLSTM:
            matrices: dict[str, Weights] = {str(position): to_array(tensor) for position, tensor in enumerate(weights)}
            return PackedLSTM(matrices, directions, x.dtype, has_biases)

        def cell(number: int, x: Tensor, h: Tensor, c: Tensor) -> list[Tensor]:
            return packed(number, x, h, c, parameters[number * each + 2 : (number + 1) * each])

        packed = _stacks.get(weights, [directions, x.dtype, has_biases, *map(stamp_of, weights)], compile)
        y, *last = run_stack(cell, x, states[0], states[1], directions, dropout)
    else:
        settings = has_biases, len(states[0]) // directions, dropout, dropout > 0, is_bidirectional, False
        results = getattr(torch, kind)(x, states if kind == "lstm" else states[0], parameters, *settings)
        y, *last = map(Tensor.contiguous, results)
    return [y.transpose(0, 1) if batch_first else y, *last]


def _shapes(kind: str, x: Tensor, states: list[Tensor], *settings: Any) -> list[Tensor]:
    *_, is_bidirectional, batch_first = settings
    y = x.new_empty((x.shape[batch_first], states[0].shape[1], states[0].shape[2] * (1 + is_bidirectional)))
    return [y.transpose(0, 1) if batch_first else y, *(each.new_empty(each.shape) for each in states)]


torch.library.custom_op("gemmc::recurrent", _recurrent, mutates_args=()).register_fake(_shapes)
