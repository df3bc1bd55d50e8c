"""`torch.compile(model, backend="gemmc")`.

AOTAutograd gives a graph of ATen ops with no mutation. `steps.py` says what each op is in gemmc, `regions.py` gathers
them round the products, and each region becomes one call of `calls.py`. PyTorch runs the rest, and any backward pass.
"""

import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from functorch.compile import make_boxed_func
from torch._dynamo.backends.common import aot_autograd
from torch.fx import Graph, GraphModule, Node, map_arg
from torch.fx.passes.tools_common import stable_topological_sort

from .calls import RegionCall
from .regions import Region, regions_of


def backend(module: GraphModule, example_inputs: Sequence[Any]) -> Callable[..., Any]:
    compiler = aot_autograd(fw_compiler=_forward, bw_compiler=lambda graph, _: make_boxed_func(graph.forward))
    return compiler(module, example_inputs)


def _forward(module: GraphModule, _: Sequence[Any]) -> Callable[..., Any]:
    inputs = module.graph.find_nodes(op="placeholder")
    parameters = {inputs[position] for position in torch._guards.TracingContext.get().fw_metadata.static_input_indices}
    # A copy is rewritten, since the regions go on reading the original.
    graph, copies, replacements = Graph(), dict[Node, Node](), dict[Node, Node]()
    graph.output(graph.graph_copy(module.graph, copies))
    for region in regions_of(module.graph, parameters | set(module.graph.find_nodes(op="get_attr"))):
        with graph.inserting_before(copies[region.first]):
            replacements |= _call(region, graph, copies)
    for old, new in replacements.items():
        old.replace_all_uses_with(new)
    rewritten = stable_topological_sort(GraphModule(module, graph))
    rewritten.graph.eliminate_dead_code()
    rewritten.recompile()
    return make_boxed_func(rewritten.forward)


def _call(region: Region, graph: Graph, copies: dict[Node, Node]) -> dict[Node, Node]:
    """What stands for each of the region's outputs."""
    call, replacements = RegionCall(region), {}

    def gemmc_region(*tensors: torch.Tensor) -> list[torch.Tensor]:
        return call(tensors)

    results = graph.call_function(gemmc_region, tuple(map(copies.__getitem__, call.arguments)))
    for position, output in enumerate(region.outputs):
        result = graph.call_function(operator.getitem, (results, position))
        if (sizes := region.sizes[output]) is not None:
            result = graph.call_method("view", (result, map_arg(sizes, copies.__getitem__)))
        replacements[copies[output]] = result
    return replacements
