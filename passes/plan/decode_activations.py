"""Decides which GEMMs copy a block of their activations to a buffer before they multiply it, and in which type.

    gemmc.gemm(%x : tensor<?x768xf16>, %w)

    gemmc.gemm(%x : tensor<?x768xf16>, %w) {staged = "f32"}

The micro-kernel broadcasts activations one by one, so converting them there would cost an
instruction each time. `tile-cache` emits the copy, for one block of rows. Weights are loaded as
whole vectors and stay narrow in memory, so the micro-kernel converts those itself.

Activations that are stored K x M are turned into rows by the same copy. It also copies those whose rows
lie a multiple of 4096 bytes apart, since a block's buffer is padded, and theirs would share cache sets.
A convolution's GEMM takes in the op that gathers its windows, and converts them as it gathers a block.
"""

from ..core.geometry import describe
from ..dialect.base import K, N
from ..dialect.gemm import Gemm
from ..dialect.groups import in_groups
from ..ir.annotations import target_of
from ..ir.base import Pass, erase_dead_ops, remark
from ..ir.mlir import ir
from ..ir.windows import Windows
from ..machine import blocking


class DecodeActivations(Pass, needs_target=True):
    """Widen, transpose or pad activations that the chosen instruction cannot multiply well as they are stored."""

    def run(self, module: ir.Module) -> None:
        target = target_of(module)
        for members in in_groups(Gemm.all_in(module)):
            collides = target.pads_rows and _collides(members, target.threads)
            for gemm in members:
                _stage(Gemm.of(gemm.op), collides)
        erase_dead_ops(module)


def _collides(members: list[Gemm], threads: int) -> bool:
    (m, _, k), n = members[0].shape, sum(gemm.shape[N] or 0 for gemm in members)
    return blocking.pads_rows(m, n, (k or 0) * members[0].activations.bits // 8, threads)


def _stage(gemm: Gemm, collides: bool) -> None:
    wanted = gemm.require_plan().instruction.decoded(gemm.activations)
    if windows := Windows.of(gemm.lhs.owner):
        groups = f" in each of {windows.groups} groups" * (windows.groups > 1)
        kind = f"{describe(windows.slides)}, of {windows.channels} channels{groups}"
        how = "by Winograd's F(2x2, 3x3)" if windows.is_winograd else "gathered a block of rows at a time"
        remark(gemm.id, "windows", f"{kind}; {how}")
        gemm.rewrite(lhs=windows.image, windows=windows, staged=wanted)
    elif wanted != gemm.activations or gemm.loops.lhs[-1] != K or collides:
        gemm.update(staged=wanted)
