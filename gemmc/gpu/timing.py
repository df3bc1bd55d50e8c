"""Compiles instances for one problem, checks their numbers and times them on the device."""

import itertools
import math
import time
import timeit
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from .. import ops
from ..arrays.accuracy import TOLERANCES, relative_error
from ..arrays.conversion import Array
from ..arrays.dtypes import numpy_dtype
from ..graph.graph import Graph
from ..passes.gpu.machine.instances import Workload
from ..passes.machine.choices import Schedule
from ..passes.machine.formats import FORMATS
from ..runtime.arguments import concrete_shape, size_of
from ..tuning.lookup import Tuning
from ..tuning.space import Sample
from ..weights.quantized import QuantizedWeight
from .compiler import executable_for
from .devices import Queue
from .executable import GpuExecutable
from .launch_lists import Address
from .options import GpuOptions
from .problem import GpuProblem

_BURST_SECONDS, _MOST_IN_BURST = 4e-3, 128
_ROTATING_BYTES, _MOST_COPIES = 512 << 20, 64  # twice the largest cache, where a few copies come to that
_GROUP = 128  # of the codes that are timed


class GpuBench:
    """Times instances on a graph of the bare product. Operands stay on the device, and all candidates share them."""

    def __init__(self, problem: GpuProblem, options: GpuOptions) -> None:
        self.problem, self.options, self.rng = problem, options, np.random.default_rng(0)
        self.graph = self._graph(problem.workload)
        self._contenders: dict[Schedule, GpuExecutable] = {}
        self._operands: dict[int, tuple[list[Any], Any]] = {}
        self._bursts: dict[tuple[GpuExecutable, Sample], tuple[int, Callable[[], None]]] = {}
        self.default = self.contender(Schedule())
        self.signature = self.default.compiled.program.layer
        self.device, self._copies = self.default.device, list[list[Any]]()

    def _random(self, shape: Sequence[int], dtype: str, scale: float = 1) -> Array:
        pattern = self.rng.standard_normal(100_003) * (40 if FORMATS[dtype].is_integer else scale)
        return np.resize(pattern.astype(numpy_dtype(dtype)), shape)

    def _graph(self, workload: Workload) -> Graph:
        (m, n, k), graph = workload.sizes, Graph()
        assert n and k and workload.batch
        batch = () if workload.batch == 1 else (workload.batch,)
        dtype = workload.activations if workload.activations in TOLERANCES else "f32"
        x = graph.input("x", (*batch, m or f"{workload.multiples[0]}*M", k), dtype)
        if workload.is_decoded:
            bits, groups = FORMATS[workload.weights].bits, math.ceil(k / _GROUP)
            codes = self._random((n, k), "s8") >> 8 - bits
            scales = np.full((n, groups), 2.0**-bits / math.sqrt(k), np.float16)
            graph.output(ops.linear(x, QuantizedWeight(codes, scales, bits=bits, group_size=_GROUP)))
            return graph
        dtype = workload.weights if workload.weights in TOLERANCES else "f32"
        if self.problem.has_constant_weights:
            graph.output(ops.linear(x, self._random((n, k), dtype, k**-0.5)))
        elif workload.layout == "rr":
            graph.output(x @ graph.input("w", (*batch, k, n), dtype))
        else:
            turned = (*range(len(batch)), len(batch) + 1, len(batch))
            graph.output(x @ ops.transpose(graph.input("w", (*batch, n, k), dtype), turned))
        return graph

    def contender(self, schedule: Schedule) -> GpuExecutable:
        if schedule not in self._contenders:
            name = next((choice.instance for _, choice in schedule.classes), None)
            self._contenders[schedule] = executable_for(self.graph, replace(self.options, instance=name), Tuning())
        return self._contenders[schedule]

    def keep_weights_of(self, contenders: Sequence[Any]) -> None:
        kept = (self.default, *contenders)
        self._contenders = {schedule: each for schedule, each in self._contenders.items() if each in kept}
        self._bursts = {key: each for key, each in self._bursts.items() if key[0] in kept}

    def _sizes(self, m: int) -> dict[str, int]:
        return {"M": m // self.problem.workload.multiples[0]}

    def _inputs(self, m: int) -> list[Array]:
        arguments = self.signature.with_role("input")
        return [self._random(concrete_shape(each.shape, self._sizes(m)), each.dtype, 0.25) for each in arguments]

    def error_of(self, contender: GpuExecutable, m: int) -> float:
        inputs = self._inputs(m)
        error = relative_error(contender.enter(None, *inputs), self.default.enter(None, *inputs))
        return 0 if error <= TOLERANCES[self.signature.arguments[-1].dtype] else error

    def seconds(self, contender: GpuExecutable, sample: Sample) -> float:
        """Returns the mean time of a call in a burst."""
        if (contender, sample) not in self._bursts:
            first = timeit.timeit(self._burst(contender, sample, 1), number=1)
            count = min(math.ceil(_BURST_SECONDS / first), _MOST_IN_BURST)
            self._bursts[contender, sample] = count, self._burst(contender, sample, count)
        count, burst = self._bursts[contender, sample]
        return timeit.timeit(burst, number=1) / count

    def _burst(self, contender: GpuExecutable, sample: Sample, count: int) -> Callable[[], None]:
        """Returns a function that makes so many calls. It has run once, since a driver's first time is slow."""
        sizes = self._sizes(sample.m)
        with self.device.queue() as queue:
            if sample.m not in self._operands:
                inputs = [queue.upload(each, keep=True) for each in self._inputs(sample.m)]
                self._operands[sample.m] = (
                    inputs,
                    queue.allocate(size_of(self.signature.arguments[-1], sizes), keep=True),
                )
            copies = self._rotating(queue) if sample.from_memory else [self.default.held]
            queue.finish()
        inputs, output = self._operands[sample.m]

        def calls(queue: Queue) -> None:
            for held in itertools.islice(itertools.cycle(copies), count):
                contender.run(queue, inputs, [output], sizes, held)

        (burst := self.device.replay_of(calls))()
        return burst

    def copy_rate(self) -> float:
        """Measures the bytes a second that a copy on the device reads and writes."""
        with self.device.queue() as queue:
            ends, stamps = [Address(queue.allocate(_ROTATING_BYTES // 2), 0) for _ in range(2)], []
            for turn in range(5):
                queue.copy(ends[turn % 2], ends[1 - turn % 2], _ROTATING_BYTES // 2)
                queue.finish()
                stamps.append(time.perf_counter())
        return _ROTATING_BYTES / float(np.diff(stamps).min())

    def _rotating(self, queue: Queue) -> list[list[Any]]:
        held, arguments = self.default.held, self.signature.with_role("constant")
        sizes = [size_of(each, {}) for each in arguments]
        while len(self._copies) < min(math.ceil(_ROTATING_BYTES / sum(sizes)), _MOST_COPIES):
            self._copies.append([queue.allocate(size, keep=True) for size in sizes])
            for copy, original, size in zip(self._copies[-1], held, sizes, strict=True):
                queue.copy(Address(copy, 0), Address(original, 0), size)
        return self._copies
