"""llama.cpp's Q4_0 matrix product as a peer, through ctypes.

Set GGML_LIB to a libggml-cpu.so that was built with GGML_NATIVE=ON. The weights go into its
repacking buffer and its threads persist, as they do in llama.cpp itself.
"""

import ctypes
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from ctypes import c_size_t, c_void_p
from typing import Any

import numpy as np

from gemmc import QuantizedWeight
from gemmc.arrays.conversion import Array
from gemmc.commands.timed_linear import TimedCall, TimedLinear
from gemmc.passes.machine.formats import FORMATS
from gemmc.weights import subbytes

_F32, _Q4_0 = 0, 2  # from ggml.h
_BLOCK = np.dtype([("scale", "<f2"), ("codes", "u1", 16)])


class _Context(ctypes.Structure):
    _fields_ = (("bytes", c_size_t), ("memory", c_void_p), ("leaves_data_to_backend", ctypes.c_bool))


class _Ggml:
    """`ggml.name(...)` calls `ggml_name`. Integers and pointers both travel as 64-bit words."""

    def __init__(self, path: str) -> None:
        self._library = ctypes.CDLL(path)

    def __getattr__(self, name: str) -> Any:
        function = self._library[f"ggml_{name}"]
        function.restype = c_void_p
        return lambda *words: function(*(c_void_p(word) if isinstance(word, int) else word for word in words))


@contextmanager
def llama_peers(problem: TimedLinear, threads: int) -> Iterator[dict[str, TimedCall]]:
    w = problem.w
    is_q4_0 = isinstance(w, QuantizedWeight) and (w.bits, w.group_size, w.shape[1] % 32, w.shape[0] % 8) == (
        4,
        32,
        0,
        0,
    )
    with ExitStack() as cleanup:
        is_peer = is_q4_0 and problem.activations and "GGML_LIB" in os.environ
        yield {"llama.cpp": _product(_Ggml(os.environ["GGML_LIB"]), problem, threads, cleanup)} if is_peer else {}


def _product(ggml: _Ggml, problem: TimedLinear, threads: int, cleanup: ExitStack) -> TimedCall:
    assert isinstance(problem.w, QuantizedWeight) and problem.bias is None
    (m, k), n = problem.x.shape, problem.w.shape[0]
    backend, settings = ggml.backend_cpu_init(), ctypes.create_string_buffer(1 << 12)
    ggml.threadpool_params_init(settings, threads)
    pool = ggml.threadpool_new(settings)
    cleanup.callback(ggml.threadpool_free, pool)
    cleanup.callback(ggml.backend_free, backend)
    ggml.backend_cpu_set_threadpool(backend, pool)
    ggml.backend_cpu_set_n_threads(backend, threads)

    constants, variables = (ggml.init(_Context(1 << 20, None, True)) for _ in range(2))
    w, x = ggml.new_tensor_2d(constants, _Q4_0, k, n), ggml.new_tensor_2d(variables, _F32, k, m)
    y, graph = ggml.mul_mat(variables, w, x), ggml.new_graph(variables)
    ggml.build_forward_expand(graph, y)
    for context, kind in (constants, _repacking_buffers(ggml)), (variables, ggml.backend_cpu_buffer_type()):
        cleanup.callback(ggml.free, context)
        cleanup.callback(ggml.backend_buffer_free, ggml.backend_alloc_ctx_tensors_from_buft(context, kind))
    for tensor, array in (w, _blocks(problem.w)), (x, problem.real_x()):
        ggml.backend_tensor_set(tensor, array.ctypes.data, 0, array.nbytes)
    result = np.ctypeslib.as_array(ctypes.cast(ggml.get_data(y), ctypes.POINTER(ctypes.c_float)), (m, n))
    compute = ggml.backend_graph_compute

    def run() -> Array:
        compute(backend, graph)
        return result

    return run


def _blocks(w: QuantizedWeight) -> Array:
    """A byte holds a code from each half of its block."""
    blocks = np.empty(w.scale.shape, _BLOCK)
    halves = (w.codes + 8).reshape(*blocks.shape, 2, 16)
    blocks["scale"], blocks["codes"] = w.scale, subbytes.pack(halves.swapaxes(-1, -2), FORMATS["u4"])[..., 0]
    return blocks


def _repacking_buffers(ggml: _Ggml) -> int:
    registry = ggml.backend_cpu_reg()
    address = ggml.backend_reg_get_proc_address(registry, b"ggml_backend_dev_get_extra_bufts")
    kinds = ctypes.CFUNCTYPE(ctypes.POINTER(c_void_p), c_void_p)(address)(ggml.backend_reg_dev_get(registry, 0))
    for kind in iter(iter(kinds).__next__, None):
        if ctypes.string_at(ggml.backend_buft_name(kind)) == b"CPU_REPACK":
            return int(kind)
    raise SystemExit("the library that GGML_LIB names was built without GGML_CPU_REPACK")
