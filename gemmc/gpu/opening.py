"""Opens the device for a GPU target, and imports only that device's driver."""

from collections.abc import Callable
from dataclasses import replace

from ..passes.core.errors import Error
from ..passes.gpu.machine.machines import Gpu
from ..process.forks import no_fork
from .devices import Device


def open_device(gpu: Gpu, is_emulated: bool) -> Device:
    """Returns the device that runs the target's code, or raises an `Error` that says why there is none."""
    opener = _opener(gpu, is_emulated)
    with no_fork:  # a driver that is starting holds locks of its own
        return opener(gpu)


def _opener(gpu: Gpu, is_emulated: bool) -> Callable[[Gpu], Device]:
    if is_emulated:
        from . import emulated

        return emulated.open_device
    if gpu.family == "amd":
        from . import hip

        return hip.open_device
    if gpu.family == "nvidia":
        from . import cuda

        return cuda.open_device
    from . import opencl

    return opencl.open_device


def as_present(gpu: Gpu) -> Gpu:
    """Returns the target with no more than the device here has, or unchanged if there is no device."""
    try:
        present = open_device(gpu, False)
    except Error:  # which the layer reports, when it is called
        return gpu
    gpu = gpu if present.has_warpgroups else gpu.without_warpgroups()
    return replace(gpu, shared_bytes=min(gpu.shared_bytes, present.shared_bytes or gpu.shared_bytes))
