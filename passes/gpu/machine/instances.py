"""An instance is all that describes one GEMM kernel. Its name spells every field:

f16_rc_256x256x32_2x2x1_32x32x16_padmn_v8x8x8_compv3_intrawave_shuffle_split1

Names are kept in pickles and tuning results, so they are part of those formats.
"""

import math
import re
from dataclasses import dataclass
from typing import Self

from ...core.errors import Error
from ...machine.formats import FORMATS
from .machines import WARPGROUP_TILES, Gpu, Sizes

VECTOR_BYTES = 16  # the widest access, to any memory

_SIZES = r"([1-9]\d{0,3}x[1-9]\d{0,3}x[1-9]\d{0,3})"
_NAME = re.compile(
    rf"(f16|bf16|f32)_(rc|rr)_{_SIZES}_{_SIZES}_{_SIZES}_(?:nopad|pad(?=[mnk])(m?n?k?))_v{_SIZES}"
    r"_(compv3|compv4|mem[2-8])(?:_(intrawave|interwave))?(_streamed)?_(direct|shuffle)_split([1-9]\d?)",
    re.ASCII,
)


def spell(sizes: Sizes) -> str:
    return "x".join(map(str, sizes))


@dataclass(frozen=True)
class Instance:
    dtype: str  # in which the operands are multiplied; sums are f32
    layout: str  # A is row-major. B is column-major (rc: N x K, as a linear layer's weights) or row-major (rr)
    block: Sizes
    warps: Sizes
    warp_tile: Sizes
    padded: str  # those of m, n and k that need not be whole blocks
    vectors: Sizes  # elements in one access to A, B and the epilogue's tensors
    pipeline: str  # compv3, compv4, or mem and its number of stages
    scheduler: str  # on AMD
    is_streamed: bool  # whether B goes straight to the registers of the one warp that needs it
    epilogue: str
    split: int

    def __str__(self) -> str:
        shapes = map(spell, (self.block, self.warps, self.warp_tile))
        access = f"pad{self.padded}" if self.padded else "nopad", f"v{spell(self.vectors)}"
        loop = self.pipeline, self.scheduler, "streamed" * self.is_streamed
        parts = self.dtype, self.layout, *shapes, *access, *loop, self.epilogue, f"split{self.split}"
        return "_".join(filter(None, parts))

    @classmethod
    def named(cls, name: object) -> Self:
        if not isinstance(name, str) or not (found := _NAME.fullmatch(name)):
            raise Error(f"{name!r:.120} is not the name of an instance; `gemmc instances` lists them")
        dtype, layout, block, warps, tile, padded, vectors, *running = found.groups("")
        pipeline, scheduler, streamed, epilogue, split = running
        shapes = _sizes(block), _sizes(warps), _sizes(tile)
        loads = padded, _sizes(vectors)
        return cls(dtype, layout, *shapes, *loads, pipeline, scheduler, bool(streamed), epilogue, int(split))

    @property
    def itemsize(self) -> int:
        return FORMATS[self.dtype].bits // 8

    @property
    def chunk(self) -> int:
        """Elements in the widest access to a tile in shared memory."""
        return VECTOR_BYTES // self.itemsize

    @property
    def stages(self) -> int:
        """How many tiles of K are on their way or in use."""
        return int(self.pipeline[3:]) if self.pipeline.startswith("mem") else 2

    @property
    def repeats(self) -> Sizes:
        """How many warp tiles each warp has."""
        m, n, k = (b // (w * t) for b, w, t in zip(self.block, self.warps, self.warp_tile, strict=True))
        return m, n, k

    @property
    def tile_bytes(self) -> int:
        """The shared memory that one tile of K takes."""
        m, n, k = self.block
        return 0 if self.divides_k else (m + n * (not self.is_streamed)) * k * self.itemsize

    @property
    def divides_k(self) -> bool:
        """Whether the warps share K among them. Then they share no operand, and A too skips shared memory."""
        return self.warps[2] > 1

    @property
    def by_warpgroups(self) -> bool:
        """Whether four warps multiply together, straight from shared memory, while they go on to other work."""
        return self.warp_tile in WARPGROUP_TILES

    def threads(self, gpu: Gpu) -> int:
        return math.prod(self.warps) * gpu.lanes

    def is_asynchronous(self, gpu: Gpu) -> bool:
        """Whether tiles that need no decoding go to shared memory without passing through registers."""
        return gpu.copies_asynchronously and self.pipeline != "compv3" and not self.divides_k

    def operand_registers(self, gpu: Gpu, depth: int) -> int:
        """Counts the registers that a lane needs for so much of K."""
        rows = sum(size // count for size, count in zip(self.block[:2], self.warps, strict=False))
        return 0 if self.by_warpgroups else rows * depth * self.itemsize // 4 // gpu.lanes

    def reads_ahead(self, gpu: Gpu) -> bool:
        """Whether a warp holds its operands for a whole tile of K, so that the next may be written meanwhile."""
        has_room = self.operand_registers(gpu, self.block[2]) <= gpu.registers // 8
        return has_room and not self.divides_k and (self.pipeline, self.scheduler) == ("compv3", "intrawave")

    def buffers(self, gpu: Gpu) -> int:
        return self.stages if self.pipeline == "compv4" or self.is_asynchronous(gpu) else 1

    def shared_bytes(self, gpu: Gpu) -> int:
        """Counts the shared memory of a block. The epilogue's rows of sums take the place of the tiles."""
        band = 4 * self.warps[0] * self.warp_tile[0] * self.block[1] * self.warps[2]
        return max(self.buffers(gpu) * self.tile_bytes, band * (self.epilogue == "shuffle"))


def _sizes(text: str) -> Sizes:
    m, n, k = map(int, text.split("x"))
    return m, n, k


def alignment(*multiples: int) -> int:
    """Returns the alignment, in elements and up to a vector's, of rows that are multiples of those."""
    return math.gcd(VECTOR_BYTES, *multiples)


@dataclass(frozen=True)
class Workload:
    """What there is to know of a GEMM, to choose its instance."""

    batch: int | None  # None stands for any dynamic size
    sizes: tuple[int | None, int | None, int | None]
    multiples: Sizes  # what each size is known to be a multiple of
    activations: str  # the formats as they are stored
    weights: str
    is_decoded: bool  # whether the weights are packed codes
    layout: str
    alignments: Sizes  # in elements, of the rows of A, of B and of the epilogue's tensors

    def dtype_on(self, gpu: Gpu) -> str | None:
        """Returns the type that `gpu` would multiply: f32 if it can, or else that of the activations."""
        if "f32" in gpu.dtypes:
            return "f32"
        is_one_type = self.is_decoded or self.weights == self.activations
        return self.activations if is_one_type and self.activations in gpu.dtypes else None

    def __str__(self) -> str:
        """Spells the workload. Tuning results are found by this text, so it is part of their format."""
        sizes = zip("MNK", self.sizes, self.multiples, strict=True)
        shape = "x".join(str(size or (name if by == 1 else f"({by}*{name})")) for name, size, by in sizes)
        batch = f"{self.batch or 'B'} of " * (self.batch != 1)
        operands = f"{self.activations} by {self.weights}{' codes' * self.is_decoded}"
        return f"{batch}{shape}, {operands}, {self.layout}, aligned to {spell(self.alignments)}"
