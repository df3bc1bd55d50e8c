"""Gathers the ops of a graph into regions, each of which is compiled as one gemmc graph.

A region starts at a product. An elementwise op joins a region that it reads, and a product with constant weights joins
one that gives its activations or has the same ones. So all of a region's matrices have the same rows. Nothing joins
if it also needs something that PyTorch computes from the region's results.
"""

from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from typing import Any

from torch.fx import Graph, Node

from .nodes import behind_views, keeps_rows, short_name, viewed_sizes
from .steps import COLUMN, MATRIX, PROLOGUES, Step, StepInput, step_of

# A compile's time grows with a region, and blocks of a model share a kernel only if their regions are alike.
_MOST_PRODUCTS, _MOST_MEMBERS = 6, 100


@dataclass(eq=False)
class Region:
    bit: int  # that stands for it in a set of regions
    members: list[Node] = field(default_factory=list)
    steps: dict[Node, Step] = field(default_factory=dict)  # of the members, and of the prologues that it computes again
    sizes: dict[Node, Any] = field(default_factory=dict)  # what to view each member as; None to leave it as its product
    outputs: list[Node] = field(default_factory=list)
    needs: int = 0  # the regions that its inputs come from

    @property
    def first(self) -> Node:
        return self.members[0]

    @property
    def has_constant_weights(self) -> bool:
        return self.steps[self.first].weights is not None


def regions_of(graph: Graph, parameters: Collection[Node]) -> list[Region]:
    finder = _RegionFinder()
    for node in graph.nodes:
        finder.visit(node, step_of(node, parameters))
    return finder.finish(graph)


def _reads(step: Step) -> list[StepInput]:
    return [*(StepInput(factor, MATRIX) for factor in step.factors), *step.operands]


class _RegionFinder:
    def __init__(self) -> None:
        self.regions: list[Region] = []
        self.steps: dict[Node, Step] = {}
        self.home: dict[Node, Region] = {}
        self.reading: dict[Node, Region] = {}  # the last region to take each tensor as activations
        self.needs: dict[Node, int] = {}  # the regions that each node depends on, as far as was known when it was met
        self.inputs: set[Node] = set()

    def visit(self, node: Node, step: Step | None) -> None:
        self.needs[node] = 0
        for operand in node.all_input_nodes:
            self.needs[node] |= self.needs[operand]
        if step is None:
            return
        self.steps[node] = step
        region = next((each for each in self._candidates(node, step) if self._may_join(step, each)), None)
        if region is None and step.factors:
            self.regions.append(region := Region(1 << len(self.regions)))
        if region:
            self._join(node, step, region)

    def _candidates(self, node: Node, step: Step) -> Iterator[Region]:
        if step.weights:
            [source, *_] = self._sources(StepInput(step.factors[0], MATRIX), {})
            for region in self.home.get(source.node), self.reading.get(source.node):
                if region and region.has_constant_weights:
                    yield region
        elif not step.factors and short_name(node) != "dequantize_per_tensor":
            matrices = (behind_views(each.node) for each in step.operands if each.layout == MATRIX)
            yield from sorted({self.home[each] for each in matrices if each in self.home}, key=lambda each: -each.bit)

    def _sources(self, operand: StepInput, prologues: dict[Node, Step]) -> list[StepInput]:
        """Returns the inputs behind an operand's views and prologues, and adds those prologues to `prologues`."""
        node = behind_views(operand.node)
        if operand.layout != MATRIX or node in self.home or node not in self.steps or short_name(node) not in PROLOGUES:
            return [StepInput(node, operand.layout)]
        prologues[node] = self.steps[node]
        return [source for each in self.steps[node].operands for source in self._sources(each, prologues)]

    def _may_join(self, step: Step, region: Region) -> bool:
        products = sum(bool(each.factors) for each in region.steps.values()) + bool(step.factors)
        if products > _MOST_PRODUCTS or len(region.members) >= _MOST_MEMBERS:
            return False
        for source, layout in (each for operand in _reads(step) for each in self._sources(operand, {})):
            is_inside = self.home.get(source) is region and layout in (MATRIX, COLUMN)
            if not is_inside and self._closure(self.needs[source]) & region.bit:
                return False
        return True

    def _closure(self, needs: int) -> int:
        """Adds to a bit set of regions all that they need in turn, since each region runs as a whole."""
        before = None
        while needs != before:
            before = needs
            for region in reversed(self.regions):
                needs |= region.needs if needs & region.bit else 0
        return needs

    def _join(self, node: Node, step: Step, region: Region) -> None:
        is_packed = bool(step.weights) or not step.factors  # otherwise its factors are read as they lie
        reads = _reads(step) if is_packed else step.operands
        sources = [source.node for operand in reads for source in self._sources(operand, region.steps)]
        for source in (*sources, *(() if is_packed else step.factors)):
            if self.home.get(source) is not region:
                region.needs |= self.needs[source]
                self.inputs.add(source)
        if step.weights:
            self.reading[sources[0]] = region
        region.sizes[node] = None if step.factors else self._sizes(step, region)
        region.members.append(node)
        region.steps[node], self.home[node] = step, region
        self.needs[node] |= region.bit

    def _sizes(self, step: Step, region: Region) -> Any:
        """Returns the sizes of the step's operand that the region computes."""
        matrices = (each.node for each in step.operands if each.layout == MATRIX)
        node = next(each for each in matrices if self.home.get(behind_views(each)) is region)
        while keeps_rows(node) and viewed_sizes(node) is None:
            node = node.args[0]
        return viewed_sizes(node) if keeps_rows(node) else region.sizes[node]

    def finish(self, graph: Graph) -> list[Region]:
        """Returns the regions, with their outputs: the members that another region or PyTorch still uses."""
        needed = set(self.inputs)
        for sizes in (each for region in self.regions for each in region.sizes.values()):
            needed.update(size for size in sizes or () if isinstance(size, Node))
        for node in reversed(graph.nodes):
            if node not in self.home and (node in needed or node.is_impure()):
                needed.update(node.all_input_nodes)
        for region in self.regions:
            region.outputs = [member for member in region.members if member in needed]
        return [region for region in self.regions if region.outputs]
