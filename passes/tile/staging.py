"""Copies a block of a GEMM's operand to a buffer, in the form that the micro-kernel reads."""

from dataclasses import replace
from typing import Any

from ..dialect.base import K, M, N
from ..dialect.gemm import Gemm
from ..dialect.lazy_rows import computed
from ..dialect.micro_kernel import PanelDecode
from ..ir.index import Span, blocks
from ..ir.mlir import ir
from ..ir.packing import into_panels, packed_shape
from ..ir.scalars import type_of, widen
from ..ir.structured import generic, projection, scratch
from ..machine.encodings import Encoding
from .column_terms import stage_column_terms


def stage_activations(gemm: Gemm, copies: dict[Any, ir.Value]) -> Gemm:
    """Computes lazy activations, and copies them if the GEMM asks for that. GEMMs that do so alike share `copies`."""
    if gemm.lhs not in copies:
        copies[gemm.lhs] = computed(gemm.lhs, gemm.extents[M], gemm.extents[K])
    if (rows := copies[gemm.lhs]) is not None:
        is_ready = gemm.staged == gemm.activations and not gemm.require_plan().instruction.on_tiles
        gemm = replace(gemm, lhs=rows, staged=None if is_ready else gemm.staged)
    if gemm.staged is None:
        return gemm
    staging, windows = gemm.require_plan().instruction.staging, gemm.windows
    key = gemm.lhs, gemm.activations, gemm.staged, staging, windows and replace(windows, corner=())
    if key not in copies:
        (m, _, k), (rows, columns, padding) = gemm.extents, staging
        buffer = scratch([m, k], type_of(gemm.staged), [m.round_up(rows), k.at_its_bound().round_up(columns) + padding])
        maps = [projection(2, [int(axis == K) for axis in gemm.loops.lhs]), ir.AffineMap.get_identity(2)]
        if windows:
            windows.gather(buffer)
        else:
            generic([gemm.lhs], [buffer], maps, lambda item, wide: [widen(item, gemm.activations, wide.type)])
        copies[key] = buffer
    loops = gemm.loops._replace(lhs=(M, K))
    return replace(gemm, lhs=copies[key], loops=loops, activations=gemm.staged, staged=None, windows=None)


def pack_panels(gemm: Gemm) -> Gemm:
    """Returns a GEMM of a few panels with its weights packed."""
    panels, packed = gemm.rhs, gemm.packed
    if not gemm.encoding.layout:
        assert packed.layout is not None
        into_panels(panels, [int(axis == K) for axis in gemm.loops.rhs], packed.layout, panels := _buffer(gemm, packed))
    return replace(gemm, rhs=panels, encoding=packed)


def on_decoded_panels(gemm: Gemm) -> Gemm:
    """Returns a GEMM of a few packed panels as it reads them once decoded, from a buffer that is still to be filled."""
    assert gemm.panels is not None
    decoded = replace(gemm, rhs=_buffer(gemm, gemm.panels), encoding=gemm.panels, decode=None)
    return stage_column_terms(decoded) if gemm.rescale else decoded


def decode_panels(gemm: Gemm, decoded: Gemm) -> None:
    m, n, k = gemm.extents
    with blocks(n, gemm.granules[N]) as columns:
        stored, wide = (each.part(Span.whole(m), columns, Span.whole(k)) for each in (gemm, decoded))
        block, parameters = (gemm.block, stored.parameters) if gemm.decode else (None, ())
        PanelDecode(stored.rhs, wide.rhs, parameters, gemm.decode, gemm.require_plan(), gemm.encoding, block).emit()


def _buffer(gemm: Gemm, encoding: Encoding) -> ir.Value:
    assert encoding.layout is not None
    return scratch(packed_shape(encoding.layout, *gemm.extents[N:]), type_of(encoding.codes))
