"""Which instances there are."""

import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

from ...machine.formats import FORMATS
from .instances import VECTOR_BYTES, Instance, Workload
from .machines import WARPGROUP_TILES, Family, Gpu, Sizes
from .objections import SPLITS, objection

_PIPELINES = "compv3", "compv4", "mem3", "mem4"
_WARPGROUP_PIPELINES = "mem4", "mem6", "mem8"  # two of the stages are still being multiplied
_PADDINGS = tuple("".join(each) for count in range(4) for each in itertools.combinations("mnk", count))


class Tiling(NamedTuple):
    block: Sizes
    warps: Sizes
    warp_tile: Sizes
    is_streamed: bool = False


_TILINGS: dict[Family, list[Tiling]] = {
    "amd": [
        *(Tiling((side, side, k), (2, 2, 1), (32, 32, 16)) for side in (256, 128) for k in (32, 64)),
        Tiling((256, 128, 32), (2, 2, 1), (32, 32, 16)),
        Tiling((64, 64, 64), (2, 2, 1), (32, 32, 16)),
        Tiling((32, 128, 64), (1, 4, 1), (32, 32, 16)),
        Tiling((16, 64, 128), (1, 4, 1), (16, 16, 32)),
        *(Tiling((16, n, 128), (1, 4, 1), (16, 16, 32), True) for n in (64, 128)),
    ],
    "nvidia": [
        # The sums of 256x256 would be all of a multiprocessor's registers.
        Tiling((128, 256, 64), (8, 1, 1), (16, 256, 16)),
        *(Tiling((m, n, 64), (8, 1, 1), (16, n, 16)) for m in (256, 128) for n in (128, 64)),
        *(Tiling((64, n, k), (4, 1, 1), (16, n, 16)) for n in (128, 64) for k in (64, 128)),
        *(Tiling((128, 256, k), (2, 4, 1), (16, 16, 16)) for k in (32, 64)),
        *(Tiling((m, 128, k), (2, 2, 1), (16, 16, 16)) for m in (128, 64) for k in (32, 64)),
        *(Tiling((64, 64, k), (2, 2, 1), (16, 16, 16)) for k in (32, 64)),
        Tiling((16, 64, 64), (1, 4, 1), (16, 16, 16)),
        *(Tiling((m, 64, 128), (1, 4, 1), (8, 16, 32), True) for m in (8, 16)),
        *(
            Tiling((m, n, k * count), (1, 1, count), (8, 16, 32), True)
            for m, n, k, count in itertools.product((8, 16, 32), (16, 32), (64, 128), (4, 8))
            if m * k <= 2048  # more activations would not fit the registers
        ),
    ],
    "opencl": [
        Tiling((128, 64, 16), (4, 4, 1), (16, 16, 4)),
        Tiling((64, 64, 16), (2, 4, 1), (16, 16, 4)),
        Tiling((32, 32, 16), (2, 2, 1), (16, 16, 4)),
        Tiling((4, 32, 32), (1, 2, 1), (4, 16, 4)),
        Tiling((4, 32, 32), (1, 2, 1), (4, 16, 4), True),
    ],
}


def catalogue(gpu: Gpu, workload: Workload) -> Iterator[Instance]:
    """Yields every instance, fitting or not, with the widest vectors and with those that the rows allow."""
    for dtype, layout, tiling, padded in itertools.product(gpu.dtypes, ("rc", "rr"), _tilings(gpu), _PADDINGS):
        for vectors in dict.fromkeys([_vectors(dtype, (0, 0, 0)), _vectors(dtype, workload.alignments)]):
            yield from _variants(gpu, dtype, layout, tiling, padded, vectors)


def contenders(gpu: Gpu, workload: Workload) -> list[Instance]:
    """Lists the instances that fit, less any that pad more, or load less at once, than they have to."""
    dtype = workload.dtype_on(gpu) or gpu.dtypes[0]
    listed: list[Instance] = []
    for tiling in _tilings(gpu):
        ragged = (name for name, by, size in zip("mnk", workload.multiples, tiling.block, strict=True) if by % size)
        listed += _variants(gpu, dtype, workload.layout, tiling, "".join(ragged), _vectors(dtype, workload.alignments))
    return [each for each in listed if not objection(each, gpu, workload)]


def _tilings(gpu: Gpu) -> list[Tiling]:
    return [each for each in _TILINGS[gpu.family] if each.warp_tile in gpu.warp_tiles]


def _vectors(dtype: str, alignments: Sizes) -> Sizes:
    a, b, c = (math.gcd(8 * VECTOR_BYTES // FORMATS[dtype].bits, each) for each in alignments)
    return a, b, c


def _variants(gpu: Gpu, dtype: str, layout: str, tiling: Tiling, padded: str, vectors: Sizes) -> Iterator[Instance]:
    block, warps, warp_tile, is_streamed = tiling
    pipelines = _WARPGROUP_PIPELINES if warp_tile in WARPGROUP_TILES else _PIPELINES
    choices = itertools.product(pipelines, gpu.schedulers, ("shuffle", "direct"), SPLITS)
    for pipeline, scheduler, epilogue, split in choices:
        loop = pipeline, scheduler, is_streamed
        yield Instance(dtype, layout, block, warps, warp_tile, padded, vectors, *loop, epilogue, split)
