"""The model that ranks instances. Its constants were fitted on an H100, and the other GPUs' rates are their makers'."""

from ...core.integers import ceildiv
from ...machine.formats import FORMATS
from .catalogue import contenders
from .instances import Instance, Workload
from .machines import WARPGROUP, Gpu
from .objections import registers

# A dynamic M is divided into classes. These are the most rows of each, and the number that it is ranked at.
ROW_CLASSES = (8, 1), (128, 64), (1024, 512), (None, 4096)
TYPICAL_SIZE, TYPICAL_BATCH = 1024, 8  # for any other that is dynamic

# In cycles.
_LATENCY, _LAUNCH, _BARRIER = 700, 4000, 40
_EACH_DECODE = 5.5  # that a thread takes for a weight
_FENCED = 650  # for a tile of codes, whose loads a fence waits for
# What one unit does in a cycle.
_SHARED_BYTES, _CACHE_BYTES, _DECODES = 128, 64, 40
_INTERWAVE = 1.05  # how much slower that scheduling is on a tall block
_MMA_ON_HOPPER = 0.63  # about the share of `wgmma`'s rate that `mma.sync` has
_MOST_BLOCKS = 8  # at once on a unit
_UNHIDDEN = 0.25  # the share of the lesser costs of a tile that the greatest does not cover
# Past this share of a thread's registers, the compilers begin to shuffle them in the hot loop, or to spill.
_ROOMY, _CROWDED = {"amd": 0.6, "nvidia": 0.97, "opencl": 1}, 2


def ranked(gpu: Gpu, workload: Workload, rows: int) -> list[Instance]:
    """Lists the instances for that M, best first. The last class never splits K: its workspace has no bound."""
    is_unbounded = workload.sizes[0] is None and rows >= ROW_CLASSES[-1][1]
    usable = (each for each in contenders(gpu, workload) if each.split == 1 or not is_unbounded)
    return sorted(usable, key=lambda each: cycles(each, gpu, workload, rows))


def cycles(instance: Instance, gpu: Gpu, workload: Workload, rows: int) -> float:
    batch, (n, k) = workload.batch or TYPICAL_BATCH, (size or TYPICAL_SIZE for size in workload.sizes[1:])
    height, width, depth = instance.block
    blocks = batch * ceildiv(rows, height) * ceildiv(n, width) * instance.split
    each_unit, tiles = ceildiv(blocks, gpu.units), ceildiv(ceildiv(k, depth), instance.split)
    together = min(each_unit, _resident(instance, gpu, workload))

    # Other blocks on the unit fill a block's waits for memory and at barriers.
    busy, waits = _tile_cycles(instance, gpu, workload, rows), _waiting_cycles(instance, gpu)
    step = _overlapped(together * busy + waits / together, _loading_cycles(instance, gpu, workload))
    storing = _epilogue_cycles(instance, gpu, min(rows, height))
    working = each_unit / together * (_LATENCY + tiles * step + together * storing)

    operand_bytes = k * (rows * FORMATS[workload.activations].bits + n * FORMATS[workload.weights].bits) / 8
    moving = batch * (operand_bytes + rows * n * instance.itemsize) / gpu.memory_bytes
    combining = _LAUNCH + 2 * 4 * instance.split * batch * rows * n / gpu.memory_bytes if instance.split > 1 else 0
    is_crowded = registers(instance, gpu, workload) > _ROOMY[gpu.family] * gpu.registers
    return _LAUNCH + _overlapped(working, moving) * (_CROWDED if is_crowded else 1) + combining


def _overlapped(*costs: float) -> float:
    return max(costs) + _UNHIDDEN * (sum(costs) - max(costs))


def _resident(instance: Instance, gpu: Gpu, workload: Workload) -> int:
    by_registers = gpu.unit_registers // (registers(instance, gpu, workload) * instance.threads(gpu))
    return max(min(by_registers, gpu.shared_bytes // instance.shared_bytes(gpu), _MOST_BLOCKS), 1)


def _tile_cycles(instance: Instance, gpu: Gpu, workload: Workload, rows: int) -> float:
    """Estimates one block's time on one tile of K."""
    m, n, k = instance.block
    sides = zip((min(m, rows), n), (workload.activations, workload.weights), instance.vectors, strict=False)
    # Narrow loads share cache lines.
    loaded = (count * FORMATS[format].bits / 8 * (instance.chunk / vector) ** 0.5 for count, format, vector in sides)
    moving = _through_shared(instance) * k * instance.itemsize / _SHARED_BYTES, sum(loaded) * k / _CACHE_BYTES
    macs = gpu.unit_macs * (_MMA_ON_HOPPER if gpu.has_warpgroups and not instance.by_warpgroups else 1)
    cycles = _overlapped(m * n * k / macs, *moving, n * k / _DECODES * workload.is_decoded)
    return cycles * (_INTERWAVE if instance.scheduler == "interwave" and m > 32 else 1)


def _through_shared(instance: Instance) -> int:
    """Counts the rows of A and of B that are written to shared memory for a tile of K, and those that are read.

    Where the warps divide K, A comes through the same unit as L1.
    """
    (m, n, _), (warps_m, warps_n, _) = instance.block, instance.warps
    if instance.by_warpgroups:  # which reads B once for its four warps
        return m * (1 + instance.repeats[1]) + n * (1 + m // (WARPGROUP * instance.warp_tile[0]))
    return m if instance.divides_k else m * (1 + warps_n) + n * (1 + warps_m) * (not instance.is_streamed)


def _loading_cycles(instance: Instance, gpu: Gpu, workload: Workload) -> float:
    """Estimates the least time for a tile of K that a thread's own waiting and decoding allow."""
    in_use = instance.is_asynchronous(gpu) + instance.by_warpgroups
    ahead = instance.stages - in_use if instance.pipeline.startswith("mem") else 1
    decoding = instance.block[1] * instance.block[2] / instance.threads(gpu) * _EACH_DECODE * workload.is_decoded
    return decoding + (_FENCED if instance.by_warpgroups and workload.is_decoded else _LATENCY / ahead)


def _waiting_cycles(instance: Instance, gpu: Gpu) -> float:
    """Estimates a tile's idle time. With one buffer and no operands in hand, that includes writing the next."""
    if instance.divides_k:
        return 0
    if instance.buffers(gpu) > 1:
        return _BARRIER
    return 2 * _BARRIER + (0 if instance.reads_ahead(gpu) else instance.tile_bytes / _SHARED_BYTES)


def _epilogue_cycles(instance: Instance, gpu: Gpu, rows: int) -> float:
    """Estimates the stores. Direct ones of 16 bits write half sectors; the shuffle pays for barriers."""
    count = rows * instance.block[1]
    if instance.epilogue == "direct":
        return count * 4 / _CACHE_BYTES
    return count * (instance.itemsize / _CACHE_BYTES + 8 / _SHARED_BYTES / 4) + 2 * _BARRIER * instance.repeats[0]
