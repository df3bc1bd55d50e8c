"""The options of `compile` for a GPU, checked."""

from dataclasses import dataclass, replace
from typing import Any, Self

from ..machine.options import require_flag
from ..passes.core.errors import Error
from ..passes.gpu.machine.instances import Instance
from ..passes.gpu.machine.machines import GPUS, Gpu
from ..storage.stored import State
from .opening import as_present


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
        return cls(GPUS[target] if require_flag("emulate", emulate) else as_present(GPUS[target]), instance, emulate)

    @classmethod
    def for_this_device(cls, state: State) -> Self:
        """Restores pickled options, but drops an instance that needs more than this device has."""
        options = cls.checked(state["target"], state["instance"], state["emulate"])
        gpu, instance = options.gpu, options.instance and Instance.named(options.instance)
        if instance and (instance.shared_bytes(gpu) > gpu.shared_bytes or instance.warp_tile not in gpu.warp_tiles):
            return replace(options, instance=None)
        return options

    def to_state(self) -> State:
        return {"target": self.gpu.name, "instance": self.instance, "emulate": self.emulate}
