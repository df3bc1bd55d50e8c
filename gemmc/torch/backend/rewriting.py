"""Puts calls of gemmc's kernels in place of the ops that they compute, in a graph of ATen ops."""

import operator
from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node, map_arg
from torch.fx.passes.tools_common import stable_topological_sort

from ...passes.core.errors import Error
from ..layouts import row_major, with_channels_first
from .accounts import Account
from .calls import RegionCall
from .chains import FusedConvolution, chains_of
from .images import ChainCall
from .labels import label_of
from .leftovers import leftovers_of
from .nodes import inverse, name_of, order_of_image, short_name, tensor_of
from .recurrences import LSTMCall, require_lstm
from .regions import Region, regions_of

Nodes = dict[Node, Node]
Rewrite = Callable[[Graph, Collection[Node], Graph, Nodes, Account], Nodes]

_METHODS = {
    *(f"aten.{name}.default" for name in ("view", "unsqueeze", "neg", "rsqrt")),
    *("aten.transpose.int", "aten.mean.dim", "aten.add.Tensor", "aten.mul.Tensor"),
}
_FUNCTIONS = {
    f"aten.{name}.default": getattr(torch, name)
    for name in ("native_layer_norm", "embedding", "_scaled_dot_product_flash_attention_for_cpu")
}
_IS_RESULT = "gemmc_is_result"  # in the meta of a region's result


def with_kernels(module: GraphModule, account: Account) -> GraphModule:
    for rewrite in _call_chains, _call_regions, _call_lstms:
        module = _rewritten(module, rewrite, account)
    parameters = _parameters_of(module.graph)
    for node, reason in leftovers_of(module.graph, parameters):
        account.leave(label_of(node), reason)
    _keep_account(module, parameters, account)
    return _with_methods(module)


def _parameters_of(graph: Graph) -> list[Node]:
    """Returns the model's tensors, less those that the graph writes to, which would be packed again in every call."""
    inputs, known = graph.find_nodes(op="placeholder"), torch._guards.TracingContext.get().fw_metadata
    positions = set(known.static_input_indices)
    if len(known.input_info) == len(inputs):  # otherwise tensor subclasses have been taken apart since
        positions -= {position for position, each in enumerate(known.input_info) if each.mutates_data}
    return [*(each for position, each in enumerate(inputs) if position in positions), *graph.find_nodes(op="get_attr")]


def _keep_account(module: GraphModule, parameters: Sequence[Node], account: Account) -> None:
    """Makes the graph hold its account, and tell it of each model that it serves unless a kernel does."""
    module.meta["gemmc"] = account
    tensors = [
        each for each in parameters if each.op == "placeholder" and isinstance(each.meta.get("val"), torch.Tensor)
    ]
    if tensors and not account.packs_weights:

        def gemmc_runs_on(parameter: torch.Tensor) -> None:
            account.runs_on(parameter)

        with module.graph.inserting_before(module.graph.output_node()):
            module.graph.call_function(gemmc_runs_on, (tensors[0],))


def _with_methods(module: GraphModule) -> GraphModule:
    """Turns small ops into calls of tensor methods, which start sooner than `torch.ops`. A token takes a thousand."""
    for node in module.graph.nodes:
        if name_of(node) in _METHODS and isinstance(node.args[0], Node) and tensor_of(node.args[0]) is not None:
            node.op, node.target = "call_method", short_name(node)
        elif name_of(node) in _FUNCTIONS and tensor_of(node.args[0]) is not None:
            node.target = _FUNCTIONS[name_of(node)]
    _skip_views_between(module.graph)
    module.recompile()
    return module


def _skip_views_between(graph: Graph) -> None:
    """Merges two views in a row of a region's result. That is contiguous, so any shape is one view away from it."""
    views = dict.fromkeys(node for node in graph.nodes if (node.op, node.target) == ("call_method", "view"))
    for view in views:
        if (source := view.args[0]) in views and _IS_RESULT in source.args[0].meta:
            view.update_arg(0, source.args[0])
            if not source.users:
                graph.erase_node(source)


def _rewritten(module: GraphModule, rewrite: Rewrite, account: Account) -> GraphModule:
    """Returns a rewritten copy of the module. The original stays, since the calls go on reading it."""
    graph, copies = Graph(), dict[Node, Node]()
    graph.output(graph.graph_copy(module.graph, copies))
    for old, new in rewrite(module.graph, set(_parameters_of(module.graph)), graph, copies, account).items():
        old.replace_all_uses_with(new)
    rewritten = stable_topological_sort(GraphModule(module, graph))
    rewritten.graph.eliminate_dead_code()
    rewritten.recompile()
    return rewritten


def _call_chains(original: Graph, parameters: Collection[Node], graph: Graph, copies: Nodes, account: Account) -> Nodes:
    """Inserts a call for each fused convolution, and returns the nodes that replace their results.

    One chain takes another's result as it lies. PyTorch's ops get the strides that they were traced with.
    """
    images, replacements = dict[Node, Node](), {}
    for chain in sorted(chains_of(original, parameters), key=lambda chain: chain.last):
        with graph.inserting_before(copies[chain.last]):
            images[chain.last] = _call_chain(chain, graph, copies | images, account)
            restored = graph.call_function(_in_order, (images[chain.last], order_of_image(tensor_of(chain.last))))
            restored = _as_no_view(restored, chain.last)
        restored.meta["val"] = tensor_of(chain.last)
        replacements[copies[chain.last]] = restored
    return replacements


def _call_chain(chain: FusedConvolution, graph: Graph, copies: Nodes, account: Account) -> Node:
    call = ChainCall(chain, account)

    def gemmc_convolution(*tensors: torch.Tensor) -> torch.Tensor:
        return call(tensors)

    return graph.call_function(gemmc_convolution, tuple(map(copies.__getitem__, call.arguments)))


def _in_order(tensor: torch.Tensor, order: Sequence[int]) -> torch.Tensor:
    if list(order) == sorted(order):
        return with_channels_first(tensor)
    return row_major(tensor.permute(order)).permute(inverse(order))


def _as_no_view(view: Node, traced: Node) -> Node:
    """Hides that a returned tensor is a view. The traced one was not, and autograd would forbid writing into it."""
    is_returned = any(user.op == "output" for user in traced.users)
    return view.graph.call_function(getattr, (view, "data")) if is_returned else view


def _call_regions(
    original: Graph, parameters: Collection[Node], graph: Graph, copies: Nodes, account: Account
) -> Nodes:
    replacements: Nodes = {}
    for region in regions_of(original, parameters):
        with graph.inserting_before(copies[region.first]):
            replacements |= _call_region(region, graph, copies, account)
    return replacements


def _call_region(region: Region, graph: Graph, copies: Nodes, account: Account) -> Nodes:
    """Inserts a call of the region, and returns the node that replaces each of its outputs."""
    call, replacements = RegionCall(region, account), {}

    def gemmc_region(*tensors: torch.Tensor) -> list[torch.Tensor]:
        return call(tensors)

    results = graph.call_function(gemmc_region, tuple(map(copies.__getitem__, call.arguments)))
    for position, output in enumerate(region.outputs):
        result = graph.call_function(operator.getitem, (results, position))
        result.meta[_IS_RESULT] = True
        if (sizes := region.sizes[output]) is not None:
            result = graph.call_method("view", (result, map_arg(sizes, copies.__getitem__)))
            result = _as_no_view(result, output)
        result.meta["val"] = tensor_of(output)
        replacements[copies[output]] = result
    return replacements


def _call_lstms(original: Graph, parameters: Collection[Node], graph: Graph, copies: Nodes, account: Account) -> Nodes:
    replacements = {}
    for node in original.find_nodes(op="call_function", target=torch.ops.gemmc.recurrent.default):
        try:
            require_lstm(node, parameters)
        except Error:  # `leftovers.py` asks again, to tell the user why
            continue
        with graph.inserting_before(copies[node]):
            replacements[copies[node]] = _call_lstm(node, graph, copies, account)
    return replacements


def _call_lstm(node: Node, graph: Graph, copies: Nodes, account: Account) -> Node:
    call = LSTMCall(account.take([label_of(node)], [], packs_weights=True))

    def gemmc_lstm(*arguments: Any) -> list[torch.Tensor]:
        return call(*arguments)

    return graph.call_function(gemmc_lstm, copies[node].args)
