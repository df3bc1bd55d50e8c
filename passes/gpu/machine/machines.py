"""The GPUs that gemmc compiles for."""

from dataclasses import dataclass, replace
from typing import Literal, Self

Sizes = tuple[int, int, int]  # along M, N and K
Family = Literal["amd", "nvidia", "opencl"]

KIB = 1024
WARPGROUP = 4  # warps that carry out one `wgmma`
WARPGROUP_TILES = tuple((16, n, 16) for n in (256, 128, 64))  # each warp's share of it


@dataclass(frozen=True)
class Gpu:
    name: str
    family: Family
    dtypes: tuple[str, ...]  # that it multiplies
    lanes: int  # of a warp
    warp_tiles: tuple[Sizes, ...]  # each has a class in `warp_tiles.py`
    shared_bytes: int  # that a block may have
    registers: int  # that a thread may have, of 32 bits
    # The rest is for the cost model alone. It describes the `example`, by its maker's figures.
    example: str
    units: int  # compute units, multiprocessors or Xe cores
    dies: int  # each with a cache of its own; blocks are dealt to them in turn
    unit_registers: int
    unit_macs: int  # in a cycle
    memory_bytes: int  # in a cycle

    @property
    def copies_asynchronously(self) -> bool:
        return self.family == "nvidia"

    @property
    def paired_dtypes(self) -> tuple[str, ...]:
        """Those of which its plain arithmetic takes two at once."""
        return {"nvidia": _HALVES, "amd": ("f16",), "opencl": ()}[self.family]

    @property
    def has_warpgroups(self) -> bool:
        return WARPGROUP_TILES[0] in self.warp_tiles

    def without_warpgroups(self) -> Self:
        """Returns the target for a GPU after Hopper, which alone has `wgmma`."""
        return replace(self, warp_tiles=tuple(each for each in self.warp_tiles if each not in WARPGROUP_TILES))

    @property
    def parameter_bytes(self) -> int:
        """The most that a kernel may take. For OpenCL it is what Intel's drivers allow."""
        return 2 * KIB if self.family == "opencl" else 4 * KIB

    @property
    def flushes_subnormals(self) -> bool:
        """Whether its matrix instruction does."""
        return self.name == "gfx90a"

    @property
    def schedulers(self) -> tuple[str, ...]:
        return ("intrawave", "interwave") if self.family == "amd" else ("",)


_HALVES = "f16", "bf16"
_MFMA, _MMA, _FMA = ((32, 32, 16), (16, 16, 32)), ((16, 16, 16), (8, 16, 32)), ((16, 16, 4), (4, 16, 4))
_HOPPER = *WARPGROUP_TILES, *_MMA

GPUS = {
    gpu.name: gpu
    for gpu in (
        Gpu("gfx90a", "amd", _HALVES, 64, _MFMA, 64 * KIB, 512, "one die of an MI250", 104, 1, 128 * KIB, 512, 960),
        Gpu("gfx942", "amd", _HALVES, 64, _MFMA, 64 * KIB, 512, "an MI300X", 304, 8, 128 * KIB, 1024, 2500),
        # An A100 would give 163 KiB, but the same PTX also serves sm_86 and sm_89.
        Gpu("sm_80", "nvidia", _HALVES, 32, _MMA, 99 * KIB, 255, "an A100", 108, 1, 64 * KIB, 1024, 1100),
        Gpu("sm_90", "nvidia", _HALVES, 32, _HOPPER, 227 * KIB, 255, "an H100", 132, 1, 64 * KIB, 2048, 1900),
        # Nothing here depends on a subgroup's size: a warp is only 16 threads that are laid out together.
        Gpu("opencl", "opencl", ("f32",), 16, _FMA, 32 * KIB, 128, "an Arc A770", 32, 1, 128 * KIB, 128, 260),
    )
}
