"""What the tuner needs to know of a GPU: a graph's workloads, and the instances that are worth timing."""

from ..graph.source import Source
from ..passes.core.errors import Error
from ..passes.gpu.machine.costs import ranked
from ..passes.gpu.machine.instances import Instance
from ..passes.gpu.machine.objections import objection
from ..passes.machine.choices import Choice, Schedule
from ..tuning.problem import RowRange, Site
from ..tuning.records import Subject
from .opening import open_device
from .options import GpuOptions
from .problem import GpuProblem
from .timing import GpuBench


class GpuSpace:
    def __init__(self, options: GpuOptions) -> None:
        self.options, self.key = options, (options,)

    @property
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

    def sites(self, graph: Source) -> list[Site[GpuProblem]]:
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

    def candidates(self, problem: GpuProblem) -> "_GpuCandidates":
        return _GpuCandidates(problem, self.options)

    def bench(self, problem: GpuProblem, probe: str) -> GpuBench:
        return GpuBench(problem, self.options)


class _GpuCandidates:
    def __init__(self, problem: GpuProblem, options: GpuOptions) -> None:
        self.ranked = {rows: ranked(options.gpu, problem.workload, rows.samples[0]) for rows in problem.classes}

    def kernels(self) -> list[Schedule]:
        """Returns no candidates for all classes of M at once, since every instance reads the same packed weights."""
        return []

    def for_class(self, best: Schedule, rows: RowRange) -> list[list[Choice]]:
        """Returns three lists: the cost model's best instance for each other tile, loop and split."""
        default, *others = self.ranked[rows]
        aspects = ("block", "is_streamed"), ("pipeline", "scheduler", "epilogue"), ("split",)
        found = []
        for fields in aspects:
            firsts = {tuple(getattr(each, name) for name in fields): each for each in reversed([default, *others])}
            found.append([Choice(instance=str(each)) for each in others if each in firsts.values()])
        return found
