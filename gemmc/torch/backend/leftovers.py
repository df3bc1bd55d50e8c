"""The products and the like that PyTorch is left with, and why."""

import re
from collections.abc import Callable, Collection, Iterator

import torch
from torch.fx import Graph, Node

from ...passes.core.errors import Error
from .chains import CONVOLUTIONS, require_convolution
from .nodes import short_name
from .recurrences import require_lstm
from .steps import PRODUCTS, product_step

_CHECKS: dict[str, Callable[[Node, Collection[Node]], object]] = {
    **dict.fromkeys(PRODUCTS, product_step),
    **dict.fromkeys(CONVOLUTIONS, require_convolution),
    "gemmc.recurrent": require_lstm,
}
_OTHER_PRODUCTS = re.compile(
    r"(^|[_.])(mm|bmm|addmm|addbmm|mv|addmv|v?dot|matmul|(tri)?linear|attention|rnn|convolution|conv_tbc)($|_)"
    r"|_transformer_encoder_layer_fwd"
)


def leftovers_of(graph: Graph, parameters: Collection[Node]) -> Iterator[tuple[Node, str]]:
    """Yields the ops of a rewritten graph that gemmc might have run but left to PyTorch, each with the reason."""
    for node in graph.nodes:
        if isinstance(node.target, torch._ops.HigherOrderOperator):
            if any(each.op == "get_attr" for each in node.all_input_nodes):
                yield node, "gemmc does not look into the graphs inside it"
        elif (name := short_name(node)) in _CHECKS:
            try:
                _CHECKS[name](node, parameters)
            except Error as error:
                yield node, str(error)
            else:
                yield node, "an op of PyTorch's needs its result as it is"
        elif name == "gemmc.lstm":
            yield node, "it calls the converted layer's own kernel"
        elif _OTHER_PRODUCTS.search(name):
            yield node, "gemmc has no kernel for it"
