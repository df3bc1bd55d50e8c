"""The options of `compile` for a GPU, checked."""

from dataclasses import dataclass
from typing import Any, Self

from ..options import require_flag
from ..passes.gpu.support.instances import Instance
from ..passes.gpu.support.machines import GPUS, Gpu
from ..passes.support.errors import Error
from ..stored import State


@dataclass(frozen=True)
class GpuOptions:
    gpu: Gpu
    instance: str | None
    emulate: bool

    @classmethod
    def checked(cls, target: str, instance: Any, emulate: Any, **for_cpus: Any) -> Self:
        for name in (name for name, value in for_cpus.items() if value is not None):
            raise Error(f"{name} is for CPU targets; to choose {target}'s tiles, give an instance")
        instance = None if instance is None else str(Instance.named(instance))
        return cls(GPUS[target], instance, require_flag("emulate", emulate))

    def to_state(self) -> State:
        return {"target": self.gpu.name, "instance": self.instance, "emulate": self.emulate}
