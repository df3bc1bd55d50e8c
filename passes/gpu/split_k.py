"""Has each slice of K summed apart, by blocks of its own. A second kernel adds the slices and applies the epilogue.

    contraction outs(%sums : 8x64)            contraction outs(%sums : 4x8x64)           into (slice(k), m, n)
    epilogue ins(%sums)                ->     epilogue ins(%sums) outs(%partial)         which only stores them
                                              linalg.generic ins(%partial[0], ..., %partial[3]) { add, old epilogue }

The slices are added in f32 and in order, with no atomics, so a result is the same in every run. They are whole tiles
of K, and differ by at most one.
"""

import math
from dataclasses import dataclass
from functools import reduce

from ..core.integers import ceildiv
from ..dialect.gemm import EPILOGUE, K, M
from ..ir.base import Pass
from ..ir.index import Index, Span, dims
from ..ir.mlir import arith, before, erase_dead_ops, ir, linalg, mark, refuse
from ..ir.structured import generic, indexing_maps, maps_attribute
from .ir.accesses import allocate, as_matrix, subview
from .ir.attributes import classes_of, instance_of
from .ir.bodies import inline_body
from .ir.buffered import BufferedGemm


@dataclass(frozen=True)
class SplitK(Pass):
    """Split K as each GEMM's instance says."""

    def run(self, module: ir.Module) -> None:
        for gemm in BufferedGemm.all_in(module):
            if instance_of(gemm.contraction).split > 1 and not gemm.is_split:
                with before(gemm.epilogue):
                    _split(gemm)
        erase_dead_ops(module)


def _split(gemm: BufferedGemm) -> None:
    [(most, instance)], epilogue, f32 = classes_of(gemm.contraction), gemm.epilogue, ir.F32Type.get()
    if (depth := gemm.extent(K).static) is None:
        raise refuse(gemm.contraction, "has a dynamic K, which cannot be split")
    sizes, row_axes = dims(gemm.sums), gemm.sums_axes.index(M) + 1
    if most:  # which keeps the workspace from growing with an M that another class takes
        sizes[row_axes - 1] = sizes[row_axes - 1].min(most)
    rows, columns = (math.prod(each, start=Index(1)) for each in (sizes[:row_axes], sizes[row_axes:]))
    sums, partial = allocate([instance.split, *sizes], f32), allocate([rows * instance.split, columns], f32)

    *maps, sums_map = indexing_maps(gemm.contraction)
    tile = ir.AffineExpr.get_floor_div(ir.AffineDimExpr.get(sums_map.n_dims - 1), instance.block[2])
    slice = ir.AffineExpr.get_floor_div(tile * instance.split, ceildiv(depth, instance.block[2]))
    maps.append(ir.AffineMap.get(sums_map.n_dims, 0, [slice, *sums_map.results]))
    gemm.contraction.attributes["indexing_maps"] = maps_attribute(maps)
    gemm.contraction.operands[2] = sums
    linalg.fill(gemm.fill.inputs[0], outs=[sums])
    gemm.fill.erase()
    gemm.contraction.move_before(epilogue)
    identity = ir.AffineMap.get_identity(2)
    mark(generic([as_matrix(sums, row_axes + 1)], [partial], [identity] * 2, lambda total, _: [total]), EPILOGUE)

    def body(*scalars: ir.Value) -> list[ir.Value]:
        position = [Index(linalg.IndexOp(loop).result) for loop in range(2)]
        total = reduce(arith.addf, scalars[: instance.split])
        return inline_body(epilogue, [total, *scalars[instance.split :]], position)

    slices = [subview(partial, [Span(rows * each, rows), Span.whole(columns)]) for each in range(instance.split)]
    maps = [*[identity] * instance.split, *indexing_maps(epilogue)[1:]]
    with ir.Location.name("add the slices of K", epilogue.location):
        generic([*slices, *list(epilogue.inputs)[1:]], list(epilogue.outputs), maps, body)
    epilogue.erase()
