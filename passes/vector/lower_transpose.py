"""Lowers a lone transpose, or the decoding of activations that are stored K x M, to transposes in registers.

linalg.generic ins(%x : memref<KxMxf16>) outs(%rows : memref<MxKxf32>) { extf }

scf.for m, by 16 { scf.for k, by 16 { 16 loads, a 16x16 transpose, 16 extf, 16 stores } }
scalar loops over what is left of M and of K
"""

from ..ir.annotations import target_of
from ..ir.base import Pass
from ..ir.buffers import interleave, load_vector, reinterpret, require_buffers
from ..ir.index import Index, dims, loop, loops, values
from ..ir.mlir import body_of, clone, find_all, instead_of, ir, linalg, memref, terminator, vector
from ..ir.scalars import element_of, integer_type, like
from ..ir.structured import indexing_maps, indices_at, swaps_last_axes


class LowerTranspose(Pass, needs_target=True):
    """Lower ops that convert a matrix and swap its axes to vector loads, shuffles and stores."""

    def run(self, module: ir.Module) -> None:
        for op in filter(swaps_last_axes, find_all(module, linalg.GenericOp)):
            require_buffers(op)
            with instead_of(op):
                _emit(op, target_of(module).lanes)


def _emit(op: linalg.GenericOp, lanes: int) -> None:
    (source, result), source_map = op.operands, indexing_maps(op)[0]
    *outer, m, k = dims(result)
    m_whole, k_whole, bits = m.round_down(lanes), k.round_down(lanes), integer_type(element_of(source).width)
    with loops(*outer) as batch:
        with loop(0, m_whole, lanes) as row, loop(0, k_whole, lanes) as depth:
            origins = (indices_at(source_map, [*batch, row.index, depth.index + i]) for i in range(lanes))
            columns = [reinterpret(load_vector(source, origin, lanes), bits) for origin in origins]
            for i, turned in enumerate(interleave(columns)):
                converted = _apply(op, reinterpret(turned, element_of(source)))
                vector.store(converted, result, values([*batch, row.index + i, depth.index]))
        for rows, depths in ((Index(0), m_whole), (k_whole, k)), ((m_whole, m), (Index(0), k)):
            with loop(*rows) as row, loop(*depths) as depth:
                place = [*batch, row.index, depth.index]
                item = memref.load(source, values(indices_at(source_map, place)))
                memref.store(_apply(op, item), result, values(place))


def _apply(op: linalg.GenericOp, items: ir.Value) -> ir.Value:
    """Emits the op's body, on a scalar or a vector."""
    mapping = {body_of(op).arguments[0]: items}
    for inner in list(body_of(op).operations)[:-1]:
        clone(inner, mapping).result.set_type(like(items, inner.result.type))
    return mapping[terminator(op).operands[0]]
