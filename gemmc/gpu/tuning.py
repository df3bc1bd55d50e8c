"""What the tuner needs to know of a GPU: a graph's workloads, the instances worth timing, and how to time them."""

import itertools
import math
import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from .. import ops
from ..accuracy import TOLERANCES, relative_error
from ..arrays import Array
from ..dtypes import numpy_dtype
from ..graph import Graph
from ..passes.gpu.support.catalogue import objection
from ..passes.gpu.support.costs import ROW_CLASSES, TYPICAL_BATCH, TYPICAL_SIZE, ranked
from ..passes.gpu.support.instances import Instance, Workload
from ..passes.support.choices import Choice, Schedule
from ..passes.support.errors import Error
from ..passes.support.formats import FORMATS
from ..runtime.arguments import concrete_shape, size_of
from ..tuning.lookup import Tuning
from ..tuning.problem import RowClass, Site
from ..tuning.records import Subject
from ..tuning.space import Sample
from ..weights import QuantizedWeight
from .executable import GpuExecutable, open_device
from .options import GpuOptions
from .plans import Address

_BURST_SECONDS, _MOST_IN_BURST = 2e-3, 64
_ROTATING_BYTES, _MOST_COPIES = 512 << 20, 64  # twice the largest cache, where a few copies come to that
_GROUP = 128  # of the codes that are timed


@dataclass(frozen=True)
class GpuProblem:
    workload: Workload

    @property
    def m(self) -> int | None:
        return self.workload.sizes[0]

    @property
    def classes(self) -> tuple[RowClass, ...]:
        if self.m:
            return (RowClass(self.m, self.m, (self.m,)),)
        step, starts = self.workload.multiples[0], (1, *(most + 1 for most, _ in ROW_CLASSES if most))
        bounds = zip(starts, ROW_CLASSES, strict=True)
        return tuple(RowClass(least, most, (math.ceil(rows / step) * step,)) for least, (most, rows) in bounds)

    @property
    def weights(self) -> int:
        return math.prod(size or TYPICAL_SIZE for size in self.workload.sizes[1:])

    @property
    def has_constant_weights(self) -> bool:
        return self.workload.batch == 1 and self.workload.layout == "rc"

    def __str__(self) -> str:
        return str(self.workload)


class GpuSpace:
    def __init__(self, options: GpuOptions) -> None:
        self.options, self.key = options, (options,)

    @cached_property
    def refusal(self) -> str | None:
        if self.options.emulate:
            return "emulated code's speed means nothing"
        if self.options.instance:
            return "the instance is given, which leaves nothing to choose"
        try:
            self._device = open_device(self.options.gpu, False)
        except Error as error:
            return str(error)
        return None

    def sites(self, graph: Graph | str) -> list[Site[GpuProblem]]:
        from .lowering import workloads_of

        found = workloads_of(graph, self.options).items()
        is_fixed = {gemm: None not in (each.batch, *each.sizes[1:]) for gemm, each in found}
        return [Site((gemm,), GpuProblem(each) if is_fixed[gemm] else None, "") for gemm, each in found]

    def subject(self, problem: GpuProblem) -> Subject:
        return Subject(str(problem), self._device.name, [self.options.gpu.name], 1, {})

    def is_legal(self, problem: GpuProblem, schedule: Schedule) -> bool:
        try:
            named = [Instance.named(choice.instance) for _, choice in schedule.classes if choice.instance]
        except Error:
            return False
        return not any(objection(each, self.options.gpu, problem.workload) for each in named)

    def candidates(self, problem: GpuProblem) -> "_Candidates":
        return _Candidates(problem, self.options)

    def bench(self, problem: GpuProblem, probe: str) -> "_Bench":
        return _Bench(problem, self.options)


class _Candidates:
    def __init__(self, problem: GpuProblem, options: GpuOptions) -> None:
        self.ranked = {rows: ranked(options.gpu, problem.workload, rows.samples[0]) for rows in problem.classes}

    def kernels(self) -> list[Schedule]:
        """Every instance reads the same packed weights, so the classes have nothing to agree on."""
        return []

    def for_class(self, best: Schedule, rows: RowClass) -> list[list[Choice]]:
        """By the model, the best of each other tile, of each other loop, and of each other split."""
        default, *others = self.ranked[rows]
        aspects = ("block", "is_streamed"), ("pipeline", "scheduler", "epilogue"), ("split",)
        found = []
        for fields in aspects:
            firsts = {tuple(getattr(each, name) for name in fields): each for each in reversed([default, *others])}
            found.append([Choice(instance=str(each)) for each in others if each in firsts.values()])
        return found


class _Bench:
    """On a graph that is the bare product. Operands stay on the device, and all candidates share them."""

    def __init__(self, problem: GpuProblem, options: GpuOptions) -> None:
        self.problem, self.options, self.rng = problem, options, np.random.default_rng(0)
        self.graph = self._graph(problem.workload)
        self._contenders: dict[Schedule, Any] = {}
        self._operands: dict[int, tuple[list[Any], Any]] = {}
        self.default = self.contender(Schedule())
        self.device, self._copies, self._turns = self.default._executable.device, list[list[Any]](), itertools.count()

    def _random(self, shape: Sequence[int], dtype: str, scale: float = 1) -> Array:
        pattern = self.rng.standard_normal(100_003) * (40 if FORMATS[dtype].is_integer else scale)
        return np.resize(pattern.astype(numpy_dtype(dtype)), shape)

    def _graph(self, workload: Workload) -> Graph:
        (m, n, k), graph = workload.sizes, Graph()
        assert n and k
        batch = () if workload.batch == 1 else (workload.batch or TYPICAL_BATCH,)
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

    def contender(self, schedule: Schedule) -> Any:
        from .compiler import layer_with

        if schedule not in self._contenders:
            name = next((choice.instance for _, choice in schedule.classes), None)
            self._contenders[schedule] = layer_with(self.graph, replace(self.options, instance=name), Tuning())
        return self._contenders[schedule]

    def keep_weights_of(self, contenders: Sequence[Any]) -> None:
        kept = (self.default, *contenders)
        self._contenders = {schedule: each for schedule, each in self._contenders.items() if each in kept}

    def _sizes(self, m: int) -> dict[str, int]:
        return {"M": m // self.problem.workload.multiples[0]}

    def _inputs(self, m: int) -> list[Array]:
        arguments = self.default._program.layer.with_role("input")
        return [self._random(concrete_shape(each.shape, self._sizes(m)), each.dtype, 0.25) for each in arguments]

    def error_of(self, contender: Any, m: int) -> float:
        inputs = self._inputs(m)
        error = relative_error(contender(*inputs), self.default(*inputs))
        return 0 if error <= TOLERANCES[self.default._program.layer.arguments[-1].dtype] else error

    def seconds(self, contender: Any, sample: Sample) -> float:
        """For each call of a burst, whose launches overlap the work of those before."""
        executable: GpuExecutable = contender._executable
        with self.device.queue() as queue:
            if sample.m not in self._operands:
                size = size_of(contender._program.layer.arguments[-1], self._sizes(sample.m))
                inputs = [queue.upload(each, keep=True) for each in self._inputs(sample.m)]
                self._operands[sample.m] = inputs, queue.allocate(size, keep=True)
            inputs, output = self._operands[sample.m]
            copies = self._rotating(queue) if sample.from_memory else [self.default._executable.held]

            def burst(count: int) -> float:
                queue.finish()
                start = time.perf_counter()
                for turn in itertools.islice(self._turns, count):
                    executable.run(queue, inputs, [output], self._sizes(sample.m), copies[turn % len(copies)])
                queue.finish()
                return (time.perf_counter() - start) / count

            count = min(int(_BURST_SECONDS / (first := burst(1))), _MOST_IN_BURST)
            return burst(count) if count else first

    def _rotating(self, queue: Any) -> list[list[Any]]:
        held, arguments = self.default._executable.held, self.default._program.layer.with_role("constant")
        sizes = [size_of(each, {}) for each in arguments]
        while len(self._copies) < min(math.ceil(_ROTATING_BYTES / sum(sizes)), _MOST_COPIES):
            self._copies.append([queue.allocate(size, keep=True) for size in sizes])
            for copy, original, size in zip(self._copies[-1], held, sizes, strict=True):
                queue.copy(Address(copy, 0), Address(original, 0), size)
        return self._copies
