"""What there is to tune on a CPU. The parts that need MLIR are imported when they are needed."""

from ..graph.source import Source
from ..machine.options import Options
from ..machine.targets import why_not_runnable
from ..passes.machine.choices import Schedule
from .candidates import Candidates, is_legal
from .problem import Problem, Site
from .records import Subject
from .space import Timer


class CpuSpace:
    def __init__(self, options: Options) -> None:
        self.options, self.key = options, (options.target, options.settings)
        self.refusal = "emulated code's speed means nothing" if options.emulate else why_not_runnable(options.target)

    def sites(self, graph: Source) -> list[Site[Problem]]:
        from .extraction import sites_of

        return sites_of(graph, self.options)

    def subject(self, problem: Problem) -> Subject:
        return Subject.of(problem, self.options)

    def is_legal(self, problem: Problem, schedule: Schedule) -> bool:
        return is_legal(problem, self.options.target, schedule)

    def candidates(self, problem: Problem) -> Candidates:
        return Candidates(problem, self.options.target, self.options.blocking)

    def bench(self, problem: Problem, probe: str) -> Timer:
        from .timing import Bench

        return Bench(problem, probe, self.options)
