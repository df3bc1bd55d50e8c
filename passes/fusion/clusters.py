"""Decides which elementwise ops `fuse` computes together. It changes no IR."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass, field

from ..core.sizes import Shape, product
from ..dialect.gemm import Gemm
from ..ir.attributes import is_marked
from ..ir.mlir import body_of, captured_values, ir, refuse, tensor, users
from ..ir.ordering import inputs_of
from ..ir.reductions import reduced_loops
from ..ir.reshapes import behind_reshapes, is_reshape
from ..ir.scalars import element_of
from ..ir.shapes import Shapes
from ..ir.structured import axes_of, indexing_maps, is_blockwise, is_copy, is_elementwise
from ..ir.windows import WINDOWS

_LEAST_TO_TURN = 8  # elements on each side of a transpose; a thinner one is as quickly gathered


@dataclass(frozen=True)
class Use:
    """An operand that an op's body uses."""

    scalar: ir.Value  # the block argument that stands for it
    source: ir.Value
    axes: list[int | None]  # for each of its axes, the axis of the op's result that indexes it
    in_order: bool  # element i of the result reads element i of the source


@dataclass(eq=False)
class Node:
    op: ir.OpView
    shape: Shape
    reads: list[Use]
    cluster: Cluster | None = None
    newest_gemm: int = -1  # the last contraction that it depends on


@dataclass(eq=False)
class Cluster:
    """Ops whose results all have the same number of elements, and that pass them on in order."""

    gemm: Gemm | None
    members: list[Node] = field(default_factory=list)
    outputs: list[ir.Value] = field(default_factory=list)  # results that are needed outside


def clusters_in(block: ir.Block, shapes: Shapes) -> list[Cluster]:
    nodes: dict[ir.Value, Node] = {}
    order: list[Node] = []
    readers: dict[ir.Value, list[tuple[Node | None, bool]]] = defaultdict(list)
    gemm_clusters: list[Cluster] = []
    gemms = {gemm.op: gemm for gemm in Gemm.all_in(block.owner)}

    # Forwards: an op joins the last GEMM that it depends on, if it reads that GEMM's cluster only in order.
    for op in block.operations:
        if is_reshape(op) or isinstance(op, tensor.DimOp):
            continue
        is_apart = op not in gemms and not is_fusable(op)
        needed = inputs_of(op) if is_apart else captured_values(op)
        stored = [behind_reshapes(value) for value in needed if isinstance(value.type, ir.ShapedType)]
        for root in stored:
            readers[root].append((None, False))
        latest = max((nodes[root].newest_gemm for root in map(behind_reshapes, needed) if root in nodes), default=-1)
        if is_apart:  # it joins no cluster, but what reads it still comes after the GEMMs that it reads
            nodes.update(dict.fromkeys(op.results, Node(op, (), [], newest_gemm=latest)))
            continue
        reads = [Use(None, each, [], False) for each in _factors(gemms[op])] if op in gemms else _reads(op, shapes)
        node = Node(op, shapes.of(op.results[0]), reads)
        producers = [(nodes[root], read) for read in node.reads if (root := behind_reshapes(read.source)) in nodes]
        node.newest_gemm = max([latest, *(producer.newest_gemm for producer, _ in producers)])
        if op in gemms:
            node.newest_gemm, node.cluster = len(gemm_clusters), Cluster(gemms[op])
            gemm_clusters.append(node.cluster)
        elif node.newest_gemm > latest and not _is_a_term(op):
            cluster = gemm_clusters[node.newest_gemm]
            newest = [(producer, read) for producer, read in producers if producer.newest_gemm == node.newest_gemm]
            if all(producer.cluster is cluster and read.in_order for producer, read in newest):
                node.cluster = cluster
        for read in node.reads:
            readers[behind_reshapes(read.source)].append((node, read.in_order))
        nodes.update(dict.fromkeys(op.results, node))
        order.append(node)

    # Backwards: any other op joins its readers, if they are one cluster and read it in order.
    computing = set(gemm_clusters)  # which do more than convert, and so would have to gather a transpose
    for node in reversed(order):
        if node.cluster is None:
            uses = [use for result in node.op.results for use in readers[result]]
            homes = {reader.cluster if reader and in_order else None for reader, in_order in uses}
            home = homes.pop() if len(homes) == 1 else None
            node.cluster = home if home and not (home in computing and _is_wide_swap(node, shapes)) else Cluster(None)
            computing.update([node.cluster] * (not converts(node)))

    clusters: dict[Cluster, None] = {}
    for node in order:
        assert node.cluster is not None
        clusters[node.cluster] = None
        node.cluster.members.append(node)
        for result in node.op.results:
            if not all(reader and in_order and reader.cluster is node.cluster for reader, in_order in readers[result]):
                node.cluster.outputs.append(result)
    return [cluster for cluster in clusters if cluster.outputs]


def _factors(gemm: Gemm) -> list[ir.Value]:
    return [gemm.lhs, gemm.rhs, *(each.value for each in gemm.parameters), *[gemm.choices] * gemm.chooses]


def _reads(op: ir.OpView, shapes: Shapes) -> list[Use]:
    arguments = list(body_of(op).arguments)
    maps = indexing_maps(op)
    if reduced_loops(op) or any(map != maps[-1] for map in maps[len(op.inputs) :]):
        raise refuse(op, "must write all its results through one permutation of its loops; run mark-untuned first")
    result_axis = {loop: axis for axis, loop in enumerate(axes_of(maps[-1])) if loop is not None}
    shape = shapes.of(op.results[0])
    reads = []
    for scalar, source, map in zip(arguments, op.operands, maps, strict=True):
        if next(iter(scalar.uses), None) is not None:
            axes = [None if loop is None else result_axis[loop] for loop in axes_of(map)]
            walked = [axis for axis, size in zip(axes, shapes.of(source), strict=True) if size != 1]
            reads.append(Use(scalar, source, axes, walked == varying_axes(shape)))
    return reads


def varying_axes(shape: Shape) -> list[int]:
    return [axis for axis, size in enumerate(shape) if size != 1]


def converts(node: Node) -> bool:
    """Whether it does no more to each element of its one operand than convert it."""
    is_unary = len(node.reads) == len(node.op.results) == 1 and not captured_values(node.op)
    return is_unary and all(len(op.operands) == 1 for op in body_of(node.op).operations)


def swap_of(node: Node, shapes: Shapes) -> Shape | None:
    """If an op only swaps two runs of axes and converts, returns the batch, rows and columns of the result."""
    if not converts(node) or element_of(node.op.result).width == 1:
        return None
    [read], axes = node.reads, varying_axes(node.shape)
    walked = [axis for axis, size in zip(read.axes, shapes.of(read.source), strict=True) if size != 1]
    for start in range(len(axes)):
        for middle in range(start + 1, len(axes)):
            runs = axes[:start], axes[start:middle], axes[middle:]
            if walked == [*runs[0], *runs[2], *runs[1]]:
                return tuple(product(node.shape[axis] for axis in run) for run in runs)
    return None


def _is_wide_swap(node: Node, shapes: Shapes) -> bool:
    shape = swap_of(node, shapes) if is_copy(node.op) else None
    return shape is not None and not any(isinstance(side, int) and side < _LEAST_TO_TURN for side in shape[1:])


def is_fusable(op: ir.OpView) -> bool:
    return not (is_blockwise(op) or is_marked(op, WINDOWS)) and is_elementwise(op)


def _is_a_term(op: ir.OpView) -> bool:
    """Whether it only gives a reduction its terms, from a value that is stored anyway, as a norm's squares do."""

    def readers(value: ir.Value) -> set[ir.OpView]:
        return {each for user in users(value) for each in (readers(user.result) if is_reshape(user) else [user])}

    is_reduced = all(
        is_blockwise(each) and not is_elementwise(each) for result in op.results for each in readers(result)
    )
    return is_reduced and all(len(readers(behind_reshapes(each))) > 1 for each in op.inputs)
