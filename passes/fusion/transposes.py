"""A cluster of `fuse`'s that only swaps two runs of axes, and perhaps converts: a batch of transposes of matrices.

It keeps three loops and an indexing map, so that `lower-transpose` can turn it in registers. Any other is gathered.
"""

from typing import Self

from ..core.sizes import Shape
from ..ir.mlir import body_of, inline, ir, source_name
from ..ir.reshapes import behind_reshapes, cast_tensor
from ..ir.scalars import element_of
from ..ir.shapes import Shapes
from ..ir.structured import generic, projection
from .clusters import Cluster, converts, swap_of


class Transpose:
    def __init__(self, cluster: Cluster, shape: Shape, shapes: Shapes) -> None:
        self.cluster, [self.old], last = cluster, cluster.outputs, cluster.members[-1].op
        (batch, rows, columns), names = shape, dict.fromkeys(source_name(node.op) for node in cluster.members)
        with ir.InsertionPoint.after(last), ir.Location.name(", ".join(names), last.location):
            source = shapes.reshape(cluster.members[0].reads[0].source, (batch, columns, rows))
            maps = [projection(3, [0, 2, 1]), projection(3, [0, 1, 2])]
            op = generic([source], [shapes.empty(shape, element_of(self.old))], maps, self._body)
            self.new = cast_tensor(shapes.reshape(shapes.record(op.result, shape), shapes.of(self.old)), self.old.type)

    @classmethod
    def of(cls, cluster: Cluster, shapes: Shapes) -> Self | None:
        first, *others = cluster.members
        has_one_result = not cluster.gemm and cluster.outputs == list(cluster.members[-1].op.results)
        if not (has_one_result and all(map(converts, cluster.members))):
            return None
        sources = [behind_reshapes(node.reads[0].source) for node in others]
        if sources != [node.op.result for node in cluster.members[:-1]] or element_of(cluster.outputs[0]).width == 1:
            return None
        shape = swap_of(first, shapes)
        return None if shape is None else cls(cluster, shape, shapes)

    def take_over(self) -> None:
        self.old.replace_all_uses_with(self.new)

    def _body(self, item: ir.Value, _: ir.Value) -> list[ir.Value]:
        for node in self.cluster.members:
            [item] = inline(body_of(node.op), item, item)
        return [item]
