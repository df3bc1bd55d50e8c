"""Compiles candidates for one problem, checks their numbers and times them, on operands that they all share."""

import ctypes
import math
import time
from collections.abc import Sequence

import numpy as np

from ..arrays.accuracy import TOLERANCES, relative_error, summation_error
from ..arrays.conversion import Array, aligned_empty
from ..arrays.dtypes import numpy_dtype
from ..machine import jit
from ..machine.host import host
from ..machine.options import Options
from ..passes.core.integers import ceildiv, round_up
from ..passes.core.signature import WORKSPACE_SUFFIX, Argument
from ..passes.machine.choices import Schedule
from ..passes.machine.formats import FORMATS
from ..runtime.arguments import concrete_shape
from ..runtime.native import native_symbols
from ..runtime.preparation import call, load, prepare, table_of
from .extraction import lower_probe
from .problem import Problem
from .space import Sample

_BURST_SECONDS = 1e-3
_LEAST_POOL, _MOST_POOL = 64 << 20, 512 << 20  # bytes of rotating weights: twice L3, within these
_PATTERN = 100_003  # elements before random operands repeat; a prime, so that no two rows agree
_LINES = 128


class Contender:
    def __init__(self, probe: str, options: Options, schedule: Schedule, gemms: int) -> None:
        self.program, self.layout = lower_probe(probe, options, schedule, gemms), (schedule.instruction, schedule.tile)
        self.library = load(
            self.program, tuple(jit.object_code(each, options.target.features) for each in self.program.llvm_ir)
        )
        signature = self.program.layer
        words = len(signature.sizes) + 4
        self.function = ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * words)(self.library[signature.name])


class _Pool:
    """Copies of one set of packed weights, together too large for the caches."""

    def __init__(self, packed: Sequence[Array]) -> None:
        rooms = [round_up(array.nbytes, _LINES) for array in packed]
        self.offsets, self.stride, self.turn = [sum(rooms[:count]) for count in range(len(rooms))], sum(rooms), 0
        wanted = min(max(2 * host().caches.get(3, 0), _LEAST_POOL), _MOST_POOL)
        self.copies = ceildiv(wanted, self.stride) if packed else 1
        self.memory = aligned_empty((self.copies, self.stride), np.dtype(np.uint8))
        for offset, array in zip(self.offsets, packed, strict=True):
            self.memory[:, offset : offset + array.nbytes] = array.reshape(-1).view(np.uint8)
        starts = self.memory.ctypes.data + self.stride * np.arange(self.copies, dtype=np.uint64)
        self.tables = starts[:, None] + table_of(self.offsets)
        self.first_table = self.tables.ctypes.data

    def table(self, rotating: bool) -> int:
        """Returns the address of the table of one copy's constants."""
        self.turn = (self.turn + rotating) % self.copies
        return self.first_table + self.turn * self.tables.strides[0]


class Bench:
    """The operands and compiled candidates for one problem.

    Candidates with one layout share their weights, since where a buffer lies can be worth a few percent.
    """

    def __init__(self, problem: Problem, probe: str, options: Options) -> None:
        self.problem, self.probe, self.options = problem, probe, options
        self._contenders: dict[Schedule, Contender] = {}
        self._pools: dict[object, _Pool] = {}
        self._workspace = aligned_empty((0,), np.dtype(np.uint8))
        self.default = self.contender(Schedule())

        program, rng = self.default.program, np.random.default_rng(0)
        most = {"M": max(problem.classes[-1].samples)}
        self._inputs = [_random(rng, each, most) for each in program.layer.with_role("input")]
        self._outputs = [_random(rng, each, most) for each in program.layer.with_role("output")]
        self._constants = [
            _random(rng, each, {}) for each in (program.prepare.with_role("input") if program.prepare else [])
        ]

    def contender(self, schedule: Schedule) -> Contender:
        if schedule not in self._contenders:
            self._contenders[schedule] = Contender(self.probe, self.options, schedule, len(self.problem.members))
        return self._contenders[schedule]

    def keep_weights_of(self, contenders: Sequence[Contender]) -> None:
        """Packs the weights that these contenders need, and frees any others."""
        self._pools = {each.layout: self._pools[each.layout] for each in contenders if each.layout in self._pools}
        for each in (each for each in contenders if each.layout not in self._pools):
            self._pools[each.layout] = _Pool(
                prepare(each.library, each.program, [array.view for array in self._constants])
            )

    def error_of(self, contender: Contender, m: int) -> float:
        """Returns the contender's relative error against the default, or 0 if the order of summation can explain it."""
        expected, tolerance = (
            self._sums(self.default, m),
            max(TOLERANCES["f32"], summation_error("f32", self.problem.k)),
        )
        for wanted, got in zip([each.copy() for each in expected], self._sums(contender, m), strict=True):
            if not (error := relative_error(got, wanted)) <= (tolerance if got.dtype == np.float32 else 0):
                return error
        return 0

    def _sums(self, contender: Contender, m: int) -> list[Array]:
        shapes = (concrete_shape(each.shape, {"M": m}) for each in contender.program.layer.with_role("output"))
        sums = [output[: math.prod(shape)] for output, shape in zip(self._outputs, shapes, strict=True)]
        for output in sums:
            output.view(np.uint8).fill(0xFF)  # NaN, which shows up whatever is not written
        self.seconds(contender, Sample(m, False), burst=0)
        return sums

    def seconds(self, contender: Contender, sample: Sample, burst: float = _BURST_SECONDS) -> float:
        """Returns the median time of a call in a short burst."""
        signature, pool = contender.program.layer, self._pools[contender.layout]
        sizes = [sample.m] * len(signature.sizes)
        if (needed := call(contender.library[signature.name + WORKSPACE_SUFFIX], sizes)) > len(self._workspace):
            self._workspace = aligned_empty((needed,), np.dtype(np.uint8))
        tensors = table_of(array.ctypes.data for array in (*self._inputs, *self._outputs))
        given, rest = tensors.ctypes.data, [*sizes, self._workspace.ctypes.data, native_symbols()["gemmc_parallel_for"]]
        times, end = [], time.perf_counter() + burst
        while True:
            words, start = [given, pool.table(sample.from_memory), *rest], time.perf_counter()
            contender.function(*words)
            times.append((now := time.perf_counter()) - start)
            if now >= end:
                return sorted(times)[(len(times) - 1) // 2]


def _random(rng: np.random.Generator, argument: Argument, sizes: dict[str, int]) -> Array:
    """Returns random values for an argument. The array is flat, so that its start serves for any smaller M."""
    array = aligned_empty((math.prod(concrete_shape(argument.shape, sizes)),), numpy_dtype(argument.dtype))
    count = min(_PATTERN, len(array))
    pattern = rng.integers(-128, 128, count) if FORMATS[argument.dtype].is_integer else rng.standard_normal(count)
    array[...] = np.resize(pattern.astype(array.dtype), len(array))
    return array
