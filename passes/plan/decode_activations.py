"""Converts activations to the instruction's type ahead of the contraction.

    linalg.generic ins(%x : tensor<?x768xf16>, %w) { extf a, extf b, mulf, addf }

    %wide = linalg.generic {gemmc.decode} ins(%x) { extf }
    linalg.generic ins(%wide : tensor<?x768xf32>, %w) { extf b, mulf, addf }

The micro-kernel broadcasts activations one by one, so converting them there would cost an
instruction each time. The tiling passes sink this op to one block of rows. Weights are loaded as
whole vectors and stay narrow in memory, so the micro-kernel converts those itself.

Activations that are stored K x M are turned into rows by the same op. It also copies those whose rows
lie a multiple of 4096 bytes apart, since a block's buffer is padded, and theirs would share cache sets.
A convolution's windows are copied in any case, so they are converted as they are gathered.
"""

from dataclasses import dataclass

from ..core.geometry import describe
from ..dialect.gemm import Gemm, K, N, formats_of
from ..dialect.groups import Group
from ..ir.annotations import target_of
from ..ir.base import Pass, remark
from ..ir.index import dim
from ..ir.mlir import before, erase_dead_ops, ir, mark, replace
from ..ir.scalars import type_of, widen
from ..ir.structured import DECODE, axes_of, empty, generic, indexing_maps, projection
from ..machine import blocking
from ..machine.formats import Format


@dataclass(frozen=True)
class DecodeActivations(Pass):
    """Widen, transpose or pad activations that the chosen instruction cannot multiply well as they are stored."""

    needs_target = True

    def run(self, module: ir.Module) -> None:
        for group in Group.all_in(module):
            decoded: dict[object, ir.Value] = {}
            collides = _collides(group, target_of(module).threads)
            for gemm in group.members:
                with before(gemm.contraction):
                    _read_decoded(gemm, decoded, collides)
        erase_dead_ops(module)


def _collides(group: Group, threads: int) -> bool:
    (m, _, k), stored = group.leader.shape, formats_of(group.leader.contraction)[0]
    n = sum(gemm.shape[N] or 0 for gemm in group.members)
    return blocking.pads_rows(m, n, (k or 0) * stored.bits // 8, threads)


def _read_decoded(gemm: Gemm, decoded: dict[object, ir.Value], collides: bool) -> None:
    stored, weights = formats_of(gemm.contraction)
    wanted = gemm.require_plan().instruction.decoded(stored)
    if windows := gemm.windows:
        kind = (
            f"{describe(windows.slides)}, of {windows.channels} channels"
            + f" in each of {windows.groups} groups" * (windows.groups > 1)
        )
        remark(gemm.id, "windows", f"{kind}; gathered a block of rows at a time")
    if wanted == stored and (windows or (gemm.lhs_axes[-1] == K and not collides)):
        return
    (activations, *others), (lhs_map, *other_maps) = gemm.contraction.operands, indexing_maps(gemm.contraction)
    # The result has the axes of the batch first, then M and K.
    walked = [axis for axis in axes_of(lhs_map) if axis is not None]
    loops = sorted(walked)
    key = activations, stored, wanted
    if key not in decoded:
        buffer = empty([dim(activations, walked.index(loop)) for loop in loops], type_of(wanted))
        decoded[key] = windows.gather(buffer) if windows else _widened(activations, stored, buffer, walked)
    maps = [projection(lhs_map.n_dims, loops), *other_maps]
    replace(gemm.contraction, gemm.rebuild([decoded[key], *others], maps, (wanted, weights)).results)


def _widened(activations: ir.Value, stored: Format, buffer: ir.Value, walked: list[int]) -> ir.Value:
    maps = [projection(len(walked), list(map(sorted(walked).index, walked))), ir.AffineMap.get_identity(len(walked))]
    decode = generic([activations], [buffer], maps, lambda item, wide: [widen(item, stored, wide.type)])
    return mark(decode, DECODE).result
