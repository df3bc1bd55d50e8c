"""An NVIDIA GPU, through its driver alone. The driver compiles the PTX."""

import functools
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from ..passes.core.errors import Error
from ..passes.gpu.machine.frames import Frame
from ..passes.gpu.machine.machines import Gpu
from .drivers import CAPTURING, Driver

_DL_CUDA = 2


def open_device(gpu: Gpu) -> "Cuda":
    """Opens the device that is current in this thread, or else the first."""
    _call("Init", 0)
    device = _device(int(_call("CtxGetDevice")) if int(_call("CtxGetCurrent")) else 0)
    if device.capability < int(gpu.name.removeprefix("sm_")):
        raise Error(f"the GPU, {device.name}, is only sm_{device.capability}")
    return device


@functools.cache
def _bindings() -> Any:
    try:
        from cuda.bindings import driver
    except ImportError:
        raise Error("cuda-bindings is not installed; it comes with gemmc's extra [cuda]") from None
    return driver


def _call(function: str, *arguments: Any) -> Any:
    return next(iter(_results(function, *arguments)), None)


def _results(function: str, *arguments: Any) -> list[Any]:
    try:
        status, *results = getattr(_bindings(), f"cu{function}")(*arguments)
    except RuntimeError as error:
        raise Error(f"NVIDIA's driver cannot be used: {str(error).splitlines()[0].rstrip('.'):.200}") from None
    if status:
        raise Error(f"NVIDIA's driver fails in cu{function}, with {status.name}")
    return results


class Cuda(Driver):
    def __init__(self, number: int) -> None:
        handle, attributes = _call("DeviceGet", number), _bindings().CUdevice_attribute
        self.name, self.dlpack = _call("DeviceGetName", 256, handle).partition(b"\0")[0].decode(), (_DL_CUDA, number)
        major, minor, self.shared_bytes = (
            _call("DeviceGetAttribute", getattr(attributes, f"CU_DEVICE_ATTRIBUTE_{name}"), handle)
            for name in ("COMPUTE_CAPABILITY_MAJOR", "COMPUTE_CAPABILITY_MINOR", "MAX_SHARED_MEMORY_PER_BLOCK_OPTIN")
        )
        self.capability = 10 * major + minor
        self.has_warpgroups = self.capability == 90
        self._context = _call("DevicePrimaryCtxRetain", handle)  # the one that PyTorch and CuPy use

    def call(self, function: str, *arguments: Any) -> Any:
        return _call(function, *arguments)

    @contextmanager
    def current(self) -> Iterator[None]:
        _call("CtxPushCurrent", self._context)
        try:
            yield
        finally:
            _call("CtxPopCurrent")

    def exchange_capture_mode(self, mode: int) -> int:
        return int(_call("ThreadExchangeStreamCaptureMode", _bindings().CUstreamCaptureMode(mode)))

    def begin_capture(self, stream: int, mode: int) -> None:
        _call("StreamBeginCapture", stream, _bindings().CUstreamCaptureMode(mode))

    def capturing_graph(self, stream: int) -> int | None:
        status, _, graph, *_ = _results("StreamGetCaptureInfo", stream)
        return int(graph) if status == CAPTURING else None

    def dynamic_shared_bytes(self, function: int, frame: Frame) -> int:
        limit = _bindings().CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
        _call("FuncSetAttribute", function, limit, frame.shared_bytes)
        return frame.shared_bytes


_device = functools.cache(Cuda)
