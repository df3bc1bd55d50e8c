"""The matrix products of llama.cpp and ik_llama.cpp as peers, through ctypes.

Set GGML_LIB to llama.cpp's libggml-cpu.so, built with GGML_NATIVE=ON. The weights go into its repacking buffer and its
threads persist, as they do in llama.cpp itself.
"""

import ctypes
import os
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from ctypes import c_size_t, c_void_p
from typing import Any

import numpy as np

from gemmc import QuantizedWeight
from gemmc.arrays.conversion import Array
from gemmc.commands.measure import Measurement
from gemmc.commands.modes import Mode, problem_for, run
from gemmc.commands.timed_linear import TimedCall, TimedLinear
from gemmc.passes.machine.formats import FORMATS
from gemmc.weights import subbytes

_F32, _Q4_0 = 0, 2  # from ggml.h
_EXTRA = 320  # the offset of a tensor's `extra`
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
        if not (is_peer and isinstance(w, QuantizedWeight)):
            yield {}
            return
        operands = [_blocks(w)], [problem.real_x()]
        yield {"llama.cpp": llama_products(os.environ["GGML_LIB"], _Q4_0, *operands, threads, True, cleanup)}


def llama_products(
    path: str,
    kind: int,
    blocks: Sequence[Array],
    inputs: Sequence[Array],
    threads: int,
    repacks: bool,
    cleanup: ExitStack,
) -> TimedCall:
    """Returns a call that multiplies each input by its blocks of that type, and gives the last result."""
    ggml, settings = _Ggml(path), ctypes.create_string_buffer(1 << 12)
    backend = ggml.backend_cpu_init()
    ggml.threadpool_params_init(settings, threads)
    pool = ggml.threadpool_new(settings)
    cleanup.callback(ggml.threadpool_free, pool)
    cleanup.callback(ggml.backend_free, backend)
    ggml.backend_cpu_set_threadpool(backend, pool)
    ggml.backend_cpu_set_n_threads(backend, threads)
    return _products(ggml, backend, kind, blocks, inputs, _repacking_buffers(ggml) if repacks else None, cleanup)[0]


def ik_products(
    path: str,
    kind: int,
    blocks: Sequence[Array],
    inputs: Sequence[Array],
    threads: int,
    repacks: bool,
    cleanup: ExitStack,
) -> TimedCall:
    """Does as `llama_products`, with ik_llama.cpp's libggml.so."""
    ggml = _Ggml(path)
    cleanup.callback(ggml.backend_free, backend := ggml.backend_cpu_init())
    ggml.backend_cpu_set_n_threads(backend, threads)
    run, weights = _products(ggml, backend, kind, blocks, inputs, None, cleanup)
    for tensor in weights * repacks:
        ctypes.CDLL(path).iqk_repack_tensor(c_void_p(tensor))
    return run


def _products(
    ggml: _Ggml,
    backend: int,
    kind: int,
    blocks: Sequence[Array],
    inputs: Sequence[Array],
    buffers: int | None,
    cleanup: ExitStack,
) -> tuple[TimedCall, list[int]]:
    constants, variables = (ggml.init(_Context(1 << 21, None, True)) for _ in range(2))
    ws = [ggml.new_tensor_2d(constants, int(kind), x.shape[1], len(w)) for w, x in zip(blocks, inputs, strict=True)]
    xs, graph = [ggml.new_tensor_2d(variables, _F32, *x.shape[::-1]) for x in inputs], ggml.new_graph(variables)
    for w, x in zip(ws, xs, strict=True):
        ggml.build_forward_expand(graph, y := ggml.mul_mat(variables, w, x))
    for context, own in (constants, buffers), (variables, None):
        cleanup.callback(ggml.free, context)
        memory = ggml.backend_alloc_ctx_tensors_from_buft(context, own or ggml.backend_cpu_buffer_type())
        cleanup.callback(ggml.backend_buffer_free, memory)
    if buffers and not c_void_p.from_address(ws[0] + _EXTRA).value:  # it repacks only some types
        return _products(ggml, backend, kind, blocks, inputs, None, cleanup)
    for tensor, array in zip((*ws, *xs), (*blocks, *inputs), strict=True):
        ggml.backend_tensor_set(tensor, array.ctypes.data, 0, array.nbytes)
    shape, compute = (len(inputs[-1]), len(blocks[-1])), ggml.backend_graph_compute
    result = np.ctypeslib.as_array(ctypes.cast(ggml.get_data(y), ctypes.POINTER(ctypes.c_float)), shape)

    def run() -> Array:
        compute(backend, graph)
        return result

    return run, ws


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


def run_beside_llama(mode: Mode, shape: str, threads: int, rounds: int) -> Measurement:
    with llama_peers(problem_for(mode, shape), threads) as more:
        return run(mode, shape, threads, rounds, more)
