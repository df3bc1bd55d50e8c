"""Divides nodes between PyTorch and native calls. Each stage is some of PyTorch's ops, and then one call.

A native op goes in the first stage that has its operands, so there are as few calls as PyTorch's ops allow. A view, or
what follows from sizes alone, costs nothing to repeat, so each side that reads it makes its own.
"""

from collections import Counter, defaultdict
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

from ..table import PRODUCTS
from ..table.layers import ATTENTIONS
from .nodes import INPUT, Node, needed_for

_LEAST_BLOCKS = 3


class Run(NamedTuple):
    """The nodes of one graph."""

    nodes: list[Node]
    outputs: list[Node]


class Stage(NamedTuple):
    by_pytorch: list[Node]
    runs: list[Run]  # of the call: one for each block of a stack, so that equal blocks are compiled once
    outputs: list[Node]

    @property
    def native(self) -> list[Node]:
        return [node for run in self.runs for node in run.nodes]


def stages_of(nodes: Sequence[Node], results: Sequence[Node]) -> list[Stage]:
    """`results` are the nodes that are needed at the end, or for their effects."""
    operands = {node: node.operands(node.why_not is None) for node in nodes}
    free, stage_of, ready = _timed(nodes, operands)
    live = needed_for(results, operands.__getitem__)
    computed = [node for node in nodes if node in live and node.why_not is None and node not in free]
    part_of = _parts_of(computed)
    place_of = {node: (stage_of[node], part_of[node]) for node in computed}
    left = [node for node in live if node.why_not is not None]
    for_pytorch = needed_for([*results, *left], lambda node: () if node in place_of else node.operands())
    members, readers = defaultdict[tuple[int, int], list[Node]](list), defaultdict[Node, set[tuple[int, int]]](set)
    for node, place in place_of.items():
        members[place].append(node)

    def read_in(place: tuple[int, int], node: Node) -> list[Node]:
        return operands[node] if node in free or place_of.get(node) == place else []

    for place, own in members.items():
        for node in needed_for(own, partial(read_in, place)):
            readers[node].add(place)
    stages, runs = (
        [Stage([], [], []) for _ in range(max(ready.values(), default=0) + 1)],
        {place: Run([], []) for place in members},
    )
    for node in nodes:
        if node not in place_of:
            stages[ready[node]].by_pytorch.extend([node] * (node in for_pytorch and node.name != INPUT))
            for place in readers[node] if node in free else ():
                runs[place].nodes.append(node)
            continue
        runs[place := place_of[node]].nodes.append(node)
        leaves_the_call = node in for_pytorch or any(stage != place[0] for stage, _ in readers[node])
        stages[place[0]].outputs.extend([node] * leaves_the_call)
        runs[place].outputs.extend([node] * (leaves_the_call or len(readers[node]) > 1))
    for place in sorted(runs):
        stages[place[0]].runs.append(runs[place])
    return stages


def _timed(
    nodes: Sequence[Node], operands: dict[Node, list[Node]]
) -> tuple[set[Node], dict[Node, int], dict[Node, int]]:
    """Returns the nodes that are repeated, and the first stage in which a graph can read each node, and PyTorch can."""
    free, sourceless, stage_of, ready, latest = set[Node](), set[Node](), dict[Node, int](), dict[Node, int](), 0
    for node in nodes:
        read, is_native = operands[node], node.why_not is None
        if is_native and not node.sources and sourceless.issuperset(read) and not _is_large(node):
            sourceless.add(node)
        if is_native and (node.is_view or node.is_early or node in sourceless):
            free.add(node)
            stage_of[node], ready[node] = (max(map(each.__getitem__, read), default=0) for each in (stage_of, ready))
        elif is_native:
            stage_of[node] = max(map(stage_of.__getitem__, read), default=0)
            ready[node] = stage_of[node] + 1
        else:
            stage_of[node] = ready[node] = max(map(ready.__getitem__, read), default=0)
            if node.why_not:  # it may draw random numbers or have effects, so these stay in order
                stage_of[node] = ready[node] = latest = max(latest, ready[node])
    return free, stage_of, ready


def _is_large(node: Node) -> bool:
    """Whether it computes something for each pair of places, as a mask does."""
    return bool(node.kind and node.operands() and not node.is_view and sum(size != 1 for size in node.kind.shape) > 1)


def _parts_of(computed: Sequence[Node]) -> dict[Node, int]:
    """Gives each block of a stack a number of its own, and another to each run of nodes between blocks."""
    counts = Counter(node.part for node in computed if node.name in PRODUCTS)
    blocks = {part for part, count in counts.items() if count > 1}
    has_images = any("conv" in node.name and node.part in blocks for node in computed)  # whose channels stay last
    parts, number = dict[Node, int](), 0
    for before, node in zip([*computed[:1], *computed], computed, strict=False):
        number += before.part != node.part and not blocks.isdisjoint((before.part, node.part))
        parts[node] = number if len(blocks) >= _LEAST_BLOCKS and not has_images else 0
    return parts


def keys_and_values(nodes: Sequence[Node]) -> set[Node]:
    """Returns the nodes that attention reads as its keys or values, however they are viewed or cast."""
    read = [each for node in nodes if node.name in ATTENTIONS and node.why_not is None for each in node.operands()[1:3]]
    softmaxes = [node for node in nodes if "softmax" in node.name]
    if softmaxes:  # attention that is spelled out
        read += [
            node.args[1] for node in nodes if node.name in ("matmul", "bmm") and not node.sources and node.args[1:]
        ]
    return needed_for(read, lambda node: node.operands()[:1] if node.is_view or node.name in ("clone", "to") else ())
