"""Keeps AOTAutograd from unrolling a recurrent op over time, and compiles those that are plain LSTMs."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import unset_fake_temporarily
from torch.fx import GraphModule, Node
from torch.utils._python_dispatch import _disable_current_modes, is_traceable_wrapper_subclass

from ...ops.held_weights import HeldWeights
from ...passes.core.errors import Error
from ..recurrent import PackedLSTM, run_stack
from ..stamps import stamp_of
from ..tensors import to_array
from .nodes import require_floats
from .packings import Compiled, Packings, took

_KINDS = {getattr(torch, name): name for name in ("lstm", "gru", "rnn_tanh", "rnn_relu")}


def keep_whole(module: GraphModule) -> None:
    """Replaces each recurrent op in Dynamo's graph, so that tracing does not unroll it.

    The operator that stands for it has no derivatives, in either mode.
    """
    if any(getattr(node.target, "__name__", None) == "_enter_dual_level" for node in module.graph.nodes):
        return
    for node in (node for node in module.graph.nodes if node.op == "call_function" and node.target in _KINDS):
        if len(node.args) == 9 and isinstance(node.args[3], bool):  # not a packed sequence
            node.args, node.target = (_KINDS[node.target], *node.args), _whole_if_plain
    module.recompile()


def _whole_if_plain(kind: str, x: Tensor, state: Any, parameters: Sequence[Tensor], *settings: Any) -> Any:
    """Calls gemmc's recurrent operator, or PyTorch's op if gradients or transforms need that.

    AOTAutograd traces this, under the autocast and the transforms that the op is under.
    """
    states = [state] if isinstance(state, Tensor) else list(state)
    tensors = x, *states, *parameters
    needs_gradients = torch.is_grad_enabled() and any(each.requires_grad for each in tensors)
    is_wrapped = torch._C._are_functorch_transforms_active() or any(map(is_traceable_wrapper_subclass, tensors))
    if needs_gradients or is_wrapped:
        return getattr(torch, kind)(x, state, parameters, *settings)
    has_biases, _, dropout, is_training, *layout = settings
    device = x.device.type
    is_autocast = torch.amp.is_autocast_available(device) and torch.is_autocast_enabled(device)
    autocast = torch.get_autocast_dtype(device) if is_autocast else None
    dropout = dropout if is_training else 0.0
    return torch.ops.gemmc.recurrent(kind, x, states, list(parameters), has_biases, dropout, *layout, autocast)


def require_lstm(node: Node) -> None:
    """Raises an error that says why, unless gemmc takes this call of `gemmc.recurrent`."""
    kind, x, states, parameters, has_biases, *_, autocast = node.args
    if kind != "lstm":
        raise Error("of the recurrent ops, gemmc has a kernel only for LSTMs")
    if len(parameters) != (4 if has_biases else 2) * states[0].meta["val"].shape[0]:
        raise Error("it has a projection")
    if autocast:
        raise Error("it is under autocast")
    require_floats(x, *states, *parameters)
    if any(each.op == "call_function" for each in _matrices(parameters, has_biases)):
        raise Error("its weights are computed in each call")


class LSTMCall:
    """The call that replaces `gemmc.recurrent` for an LSTM, and takes the same arguments."""

    def __init__(self, stacks: Packings[PackedLSTM]) -> None:
        self._stacks = stacks

    def __call__(self, kind: str, x: Tensor, states: list[Tensor], parameters: list[Tensor], *settings: Any) -> Any:
        has_biases, dropout, is_bidirectional, batch_first, _ = settings
        weights, directions, each = _matrices(parameters, has_biases), 1 + is_bidirectional, 4 if has_biases else 2

        def compile() -> Compiled[PackedLSTM]:
            matrices = [HeldWeights(to_array(tensor)).value() for tensor in weights]
            packed = PackedLSTM(matrices, directions, x.dtype, has_biases)
            return Compiled(packed, packed.layers, [took([self._stacks.subject], [], packed.layers)])

        if (packed := self._stacks.get(weights, list(map(stamp_of, weights)), compile)) is not None:

            def cell(number: int, x: Tensor, h: Tensor, c: Tensor) -> list[Tensor]:
                return packed(number, x, h, c, parameters[number * each + 2 : (number + 1) * each])

            try:
                y, *last = run_stack(cell, _swapped(x, batch_first), states[0], states[1], directions, dropout)
                return [_swapped(y, batch_first), *last]
            except Error as error:
                self._stacks.note_refused_call(weights, error)
        return _by_pytorch(kind, x, states, parameters, *settings)


def _matrices(parameters: Sequence[Any], has_biases: bool) -> list[Any]:
    return [each for position, each in enumerate(parameters) if position % 4 < 2 or not has_biases]


def _swapped(x: Tensor, batch_first: bool) -> Tensor:
    return x.transpose(0, 1) if batch_first else x


def _by_pytorch(
    kind: str,
    x: Tensor,
    states: list[Tensor],
    parameters: list[Tensor],
    has_biases: bool,
    dropout: float,
    is_bidirectional: bool,
    batch_first: bool,
    autocast: torch.dtype | None,
) -> list[Tensor]:
    """Runs a recurrent op with PyTorch's own kernel.

    With `batch_first`, y's memory has time first. A compiled graph runs with autocast off, so it is put back.
    """
    settings = has_biases, len(states[0]) // (1 + is_bidirectional), dropout, dropout > 0, is_bidirectional, False
    with torch.autocast(x.device.type if autocast else "cpu", autocast, autocast is not None, cache_enabled=False):
        results = getattr(torch, kind)(
            _swapped(x, batch_first), states if kind == "lstm" else states[0], parameters, *settings
        )
    y, *last = map(Tensor.contiguous, results)
    return [_swapped(y, batch_first), *last]


def _shapes(kind: str, x: Tensor, states: list[Tensor], parameters: list[Tensor], *settings: Any) -> list[Tensor]:
    *_, is_bidirectional, batch_first, autocast = settings
    y = x.shape[batch_first], states[0].shape[1], states[0].shape[2] * (1 + is_bidirectional)
    shapes = y, *(each.shape for each in states)
    dtypes = _under_autocast(kind, x, states, parameters, *settings) if autocast else [x.dtype] * len(shapes)
    first, *last = (x.new_empty(shape, dtype=dtype) for shape, dtype in zip(shapes, dtypes, strict=True))
    return [_swapped(first, batch_first), *last]


def _under_autocast(kind: str, x: Tensor, states: list[Tensor], parameters: list[Tensor], *settings: Any) -> list[Any]:
    """Returns the dtypes of the results. They depend on the kernel that PyTorch picks, so one step is run on zeros."""
    has_biases, _, *rest = settings

    def zeros(like: Tensor, *ones: int) -> Tensor:
        shape = [1 if axis in ones else int(size) for axis, size in enumerate(like.shape)]
        return torch.zeros(shape, dtype=like.dtype, device=like.device)

    with unset_fake_temporarily(), _disable_current_modes(), torch._dispatch.python.no_python_dispatcher():
        given = zeros(x, 0, 1), [zeros(each, 1) for each in states], list(map(zeros, parameters))
        return [each.dtype for each in _by_pytorch(kind, *given, has_biases, 0.0, *rest)]


torch.library.custom_op("gemmc::recurrent", _by_pytorch, mutates_args=()).register_fake(_shapes)
