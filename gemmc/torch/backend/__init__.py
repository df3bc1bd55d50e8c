"""`torch.compile(model, backend="gemmc")`.

AOTAutograd gives a graph of ATen ops with no mutation. `steps.py` says what each op is in gemmc. `chains.py` gathers
them behind the convolutions, and `regions.py` round the products. Each chain becomes one call of `images.py`, and each
region one of `calls.py`. PyTorch runs the rest, and any backward pass.
"""

import operator
from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch
from functorch.compile import make_boxed_func
from torch._dynamo.backends.common import aot_autograd
from torch.fx import Graph, GraphModule, Node, map_arg
from torch.fx.passes.tools_common import stable_topological_sort

from ..layouts import row_major, with_channels_first
from . import recurrences
from .calls import RegionCall
from .chains import Chain, chains_of
from .images import ChainCall
from .nodes import inverse, name_of, order_of_image, tensor_of
from .regions import Region, regions_of
from .steps import short_name

Nodes = dict[Node, Node]
Rewrite = Callable[[Graph, Collection[Node], Graph, Nodes], Nodes]

_METHODS = {
    *(f"aten.{name}.default" for name in ("view", "unsqueeze", "neg", "rsqrt")),
    *("aten.transpose.int", "aten.mean.dim", "aten.add.Tensor", "aten.mul.Tensor"),
}

recurrences.allow_tracing()


def backend(module: GraphModule, example_inputs: Sequence[Any]) -> Callable[..., Any]:
    recurrences.keep_whole(module)
    compiler = aot_autograd(fw_compiler=_forward, bw_compiler=lambda graph, _: make_boxed_func(graph.forward))
    return compiler(module, example_inputs)


def _forward(module: GraphModule, _: Sequence[Any]) -> Callable[..., Any]:
    return make_boxed_func(_with_methods(_rewritten(_rewritten(module, _call_chains), _call_regions)).forward)


def _with_methods(module: GraphModule) -> GraphModule:
    """A tensor's method starts an op sooner than `torch.ops` does, and a token takes a thousand small ones."""
    for node in module.graph.nodes:
        if name_of(node) in _METHODS and isinstance(node.args[0], Node) and tensor_of(node.args[0]) is not None:
            node.op, node.target = "call_method", short_name(node)
    module.recompile()
    return module


def _rewritten(module: GraphModule, rewrite: Rewrite) -> GraphModule:
    """A copy is rewritten, since the calls go on reading the original."""
    inputs = module.graph.find_nodes(op="placeholder")
    parameters = {inputs[position] for position in torch._guards.TracingContext.get().fw_metadata.static_input_indices}
    graph, copies = Graph(), dict[Node, Node]()
    graph.output(graph.graph_copy(module.graph, copies))
    for old, new in rewrite(
        module.graph, parameters | set(module.graph.find_nodes(op="get_attr")), graph, copies
    ).items():
        old.replace_all_uses_with(new)
    rewritten = stable_topological_sort(GraphModule(module, graph))
    rewritten.graph.eliminate_dead_code()
    rewritten.recompile()
    return rewritten


def _call_chains(original: Graph, parameters: Collection[Node], graph: Graph, copies: Nodes) -> Nodes:
    """One chain takes another's result as it lies. PyTorch's ops get the strides that they were traced with."""
    images, replacements = dict[Node, Node](), {}
    for chain in sorted(chains_of(original, parameters), key=lambda chain: chain.last):
        with graph.inserting_before(copies[chain.last]):
            images[chain.last] = _call_chain(chain, graph, copies | images)
            restored = graph.call_function(_in_order, (images[chain.last], order_of_image(tensor_of(chain.last))))
        restored.meta["val"] = tensor_of(chain.last)
        replacements[copies[chain.last]] = restored
    return replacements


def _call_chain(chain: Chain, graph: Graph, copies: Nodes) -> Node:
    call = ChainCall(chain)

    def gemmc_convolution(*tensors: torch.Tensor) -> torch.Tensor:
        return call(tensors)

    return graph.call_function(gemmc_convolution, tuple(map(copies.__getitem__, call.arguments)))


def _in_order(tensor: torch.Tensor, order: Sequence[int]) -> torch.Tensor:
    if list(order) == sorted(order):
        return with_channels_first(tensor)
    return row_major(tensor.permute(order)).permute(inverse(order))


def _call_regions(original: Graph, parameters: Collection[Node], graph: Graph, copies: Nodes) -> Nodes:
    replacements: Nodes = {}
    for region in regions_of(original, parameters):
        with graph.inserting_before(copies[region.first]):
            replacements |= _call_region(region, graph, copies)
    return replacements


def _call_region(region: Region, graph: Graph, copies: Nodes) -> Nodes:
    """What stands for each of the region's outputs."""
    call, replacements = RegionCall(region), {}

    def gemmc_region(*tensors: torch.Tensor) -> list[torch.Tensor]:
        return call(tensors)

    results = graph.call_function(gemmc_region, tuple(map(copies.__getitem__, call.arguments)))
    for position, output in enumerate(region.outputs):
        result = graph.call_function(operator.getitem, (results, position))
        if (sizes := region.sizes[output]) is not None:
            result = graph.call_method("view", (result, map_arg(sizes, copies.__getitem__)))
        result.meta["val"] = tensor_of(output)
        replacements[copies[output]] = result
    return replacements
