"""An AMD GPU, through the HIP runtime."""

import ctypes
import functools
import os
from collections.abc import Iterator
from contextlib import contextmanager
from ctypes import POINTER, c_char_p, c_int, c_size_t, c_uint, c_uint8, c_uint16, c_uint32, c_uint64, c_void_p
from typing import Any

from ..passes.core.errors import Error
from ..passes.gpu.machine.machines import Gpu
from . import captures
from .drivers import CAPTURING, Driver

_DL_ROCM = 10
_LIBRARY = "libamdhip64.so"
_VERSION_7 = 70_000_000

# By CUDA's name: HIP's own, what it gives through its first parameter, and its other parameters.
_FUNCTIONS: dict[str, tuple[str, Any, list[Any]]] = {
    "GetDevice": ("GetDevice", c_int, []),
    "SetDevice": ("SetDevice", None, [c_int]),
    "DeviceGetName": ("DeviceGetName", None, [c_char_p, c_int, c_int]),
    "ThreadExchangeStreamCaptureMode": ("ThreadExchangeStreamCaptureMode", None, [POINTER(c_int)]),
    "StreamSynchronize": ("StreamSynchronize", None, [c_void_p]),
    "StreamCreate": ("StreamCreateWithFlags", c_void_p, [c_uint]),
    "StreamDestroy": ("StreamDestroy", None, [c_void_p]),
    "StreamBeginCapture": ("StreamBeginCapture", None, [c_void_p, c_int]),
    "StreamEndCapture": ("StreamEndCapture", None, [c_void_p, POINTER(c_void_p)]),
    "GraphInstantiate": ("GraphInstantiateWithFlags", c_void_p, [c_void_p, c_uint64]),
    "GraphLaunch": ("GraphLaunch", None, [c_void_p, c_void_p]),
    "GraphDestroy": ("GraphDestroy", None, [c_void_p]),
    "GraphExecDestroy": ("GraphExecDestroy", None, [c_void_p]),
    "RuntimeGetVersion": ("RuntimeGetVersion", c_int, []),
    "StreamGetCaptureInfo": ("StreamGetCaptureInfo_v2", None, [c_void_p] * 6),
    "UserObjectCreate": ("UserObjectCreate", c_void_p, [c_void_p, c_void_p, c_uint, c_uint]),
    "UserObjectRelease": ("UserObjectRelease", None, [c_void_p, c_uint]),
    "GraphRetainUserObject": ("GraphRetainUserObject", None, [c_void_p, c_void_p, c_uint, c_uint]),
    "ModuleLoadData": ("ModuleLoadData", c_void_p, [c_char_p]),
    "ModuleUnload": ("ModuleUnload", None, [c_void_p]),
    "ModuleGetFunction": ("ModuleGetFunction", c_void_p, [c_void_p, c_char_p]),
    "LaunchKernel": ("ModuleLaunchKernel", None, [c_void_p, *[c_uint] * 7, c_void_p, c_void_p, c_void_p]),
    "MemAlloc": ("Malloc", c_void_p, [c_size_t]),
    "MemFree": ("Free", None, [c_void_p]),
    "MemAllocAsync": ("MallocAsync", c_void_p, [c_size_t, c_void_p]),
    "MemFreeAsync": ("FreeAsync", None, [c_void_p, c_void_p]),
    **{
        f"Memcpy{way}Async": (f"Memcpy{way}Async", None, [c_void_p, c_void_p, c_size_t, c_void_p])
        for way in ("HtoD", "DtoH", "DtoD")
    },
    **{
        f"MemsetD{bits}Async": (f"MemsetD{bits}Async", None, [c_void_p, value, c_size_t, c_void_p])
        for bits, value in {8: c_uint8, 16: c_uint16, 32: c_uint32}.items()
    },
}


def open_device(gpu: Gpu) -> "Hip":
    """Opens the device that is current in this thread. One of another architecture will refuse the code."""
    return _device(_call("GetDevice"))


@functools.cache
def _library() -> ctypes.CDLL:
    """Loads HIP's library, by its bare name first, which finds the copy that PyTorch has loaded."""
    rocm = os.path.join(os.environ.get("ROCM_PATH", "/opt/rocm"), "lib", _LIBRARY)
    try:
        library = ctypes.CDLL(_LIBRARY)
    except OSError:
        try:
            library = ctypes.CDLL(rocm)
        except OSError as error:
            raise Error(f"the HIP runtime cannot be loaded ({error}); install ROCm, or set ROCM_PATH") from None
    for name, result, parameters in _FUNCTIONS.values():
        if not hasattr(library, f"hip{name}"):
            raise Error(f"the HIP runtime is too old to have hip{name}")
        getattr(library, f"hip{name}").argtypes = [*([POINTER(result)] if result else []), *parameters]
    library.hipGetErrorName.restype = c_char_p
    return library


def _call(function: str, *arguments: Any) -> Any:
    name, result, _ = _FUNCTIONS[function]
    given, library = [result()] if result else [], _library()
    if os.getpid() != _first_process():
        raise Error("HIP cannot be used after a fork, since its threads are gone; start workers by spawn")
    if status := getattr(library, f"hip{name}")(*given, *arguments):
        raise Error(f"the HIP runtime fails in hip{name}, with {library.hipGetErrorName(status).decode()}")
    return given[0].value if given else None


class Hip(Driver):
    def __init__(self, number: int) -> None:
        name = ctypes.create_string_buffer(256)
        _call("DeviceGetName", name, len(name), number)
        self.name, self.dlpack, self._number = name.value.decode(), (_DL_ROCM, number), number

    def call(self, function: str, *arguments: Any) -> Any:
        return _call(function, *arguments)

    def exchange_capture_mode(self, mode: int) -> int:
        _call("ThreadExchangeStreamCaptureMode", exchanged := c_int(mode))
        return exchanged.value

    def end_capture(self, stream: int) -> int:
        _call("StreamEndCapture", stream, ctypes.byref(graph := c_void_p()))
        return graph.value or 0

    def capturing_graph(self, stream: int) -> int | None:
        status, graph = c_int(), c_void_p()
        _call("StreamGetCaptureInfo", stream, ctypes.byref(status), None, ctypes.byref(graph), None, None)
        return graph.value if status.value == CAPTURING else None

    def tie_to_graph(self, graph: int, things: object) -> None:
        if _call("RuntimeGetVersion") >= _VERSION_7:
            super().tie_to_graph(graph, things)
        else:  # not every earlier release hands a graph's objects on to the executable graph, which outlives it
            captures.keep(things)

    @contextmanager
    def current(self) -> Iterator[None]:
        former = _call("GetDevice")
        _call("SetDevice", self._number)
        try:
            yield
        finally:
            _call("SetDevice", former)


_device, _first_process = functools.cache(Hip), functools.cache(os.getpid)
