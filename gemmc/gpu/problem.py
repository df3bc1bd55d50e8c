"""What is tuned on a GPU: one GEMM without its epilogue, for each class of M."""

import math
from dataclasses import dataclass

from ..passes.gpu.machine.costs import ROW_CLASSES
from ..passes.gpu.machine.instances import Workload
from ..tuning.problem import RowRange


@dataclass(frozen=True)
class GpuProblem:
    workload: Workload

    @property
    def m(self) -> int | None:
        return self.workload.sizes[0]

    @property
    def classes(self) -> tuple[RowRange, ...]:
        if self.m:
            return (RowRange(self.m, self.m, (self.m,)),)
        step, starts = self.workload.multiples[0], (1, *(most + 1 for most, _ in ROW_CLASSES if most))
        bounds = zip(starts, ROW_CLASSES, strict=True)
        return tuple(RowRange(least, most, (math.ceil(rows / step) * step,)) for least, (most, rows) in bounds)

    @property
    def weights(self) -> int:
        _, n, k = self.workload.sizes
        assert n and k
        return n * k

    @property
    def has_constant_weights(self) -> bool:
        return self.workload.batch == 1 and self.workload.layout == "rc"

    def __str__(self) -> str:
        return str(self.workload)
