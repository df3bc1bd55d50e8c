"""Calling a layer, and asking it about itself."""

import contextlib
import gc
import os
import sys
import threading
import time
import tracemalloc
import weakref
from pathlib import Path

import numpy as np
import pytest
from helpers import DTYPES, assert_close, linear_graph, random, run_python
from machines import compile_for
from matrix import sampled

import gemmc
from gemmc import Blocking, ops

W = np.ones((4, 8), np.float32)
X, R = np.ones((3, 8), np.float32), np.ones((3, 4), np.float32)


@pytest.fixture(scope="module")
def layer():
    graph = gemmc.Graph()
    graph.output(ops.linear(graph.input("x", ("M", 8)), W) + graph.input("r", ("M", 4)))
    return gemmc.compile(graph)


def test_inputs_go_by_position_or_name(layer):
    for result in layer(X, R), layer(X, r=R), layer(r=R, x=X), layer(X.astype(">f4"), R):
        assert type(result) is np.ndarray and (result == 9).all()


BAD_CALLS = {
    r"takes 2 inputs \(x, r\), but got 1 by position": lambda layer: layer(X),
    "but got 3 by position": lambda layer: layer(X, R, R),
    "and y by name": lambda layer: layer(X, y=R),
    "'x' must be a NumPy array or a tensor with DLPack, not list": lambda layer: layer(X.tolist(), R),
    "'x' has dtype float64; expected f32": lambda layer: layer(X.astype(float), R),
    "'x' has dtype StringDType": lambda layer: layer(X.astype(np.dtypes.StringDType()), R),
    "'x' has dtype int32": lambda layer: layer(X.view(np.int32), R),
    r"'x' has shape \[8\]; expected \[M, 8\]": lambda layer: layer(X[0], R),
    r"'x' has shape \[3, 7\]": lambda layer: layer(X[:, :7].copy(), R),
    r"'r' has shape \[2, 4\]; expected \[M, 4\] with M = 3": lambda layer: layer(X, R[:2]),
    r"out has shape \[2, 4\]": lambda layer: layer(X, R, out=R[:2].copy()),
    "out has dtype float16": lambda layer: layer(X, R, out=R.astype(np.float16)),
    "out must be a NumPy array": lambda layer: layer(X, R, out=5),
    "but it holds 2": lambda layer: layer(X, R, out=(R.copy(), R.copy())),
    "M = 4294967296 is past the limit": lambda layer: layer(
        *(np.broadcast_to(a[0], (2**32, a.shape[1])) for a in (X, R))
    ),
}


@pytest.mark.parametrize("message", BAD_CALLS)
def test_a_bad_call_is_refused(layer, message):
    with pytest.raises(gemmc.Error, match=message):
        BAD_CALLS[message](layer)


def test_an_output_that_cannot_be_allocated_is_refused():
    graph = gemmc.Graph()
    graph.output(graph.input("a", ("A", 1)) + graph.input("b", ("B",)))
    layer = gemmc.compile(graph)
    with pytest.raises(gemmc.Error, match="past the limit"):
        layer(np.zeros((2**21, 1), np.float32), np.zeros(2**21, np.float32))
    script = """
import resource, numpy as np, gemmc
graph = gemmc.Graph()
graph.output(graph.input("a", ("A", 1)) + graph.input("b", ("B",)))
layer = gemmc.compile(graph)
resource.setrlimit(resource.RLIMIT_AS, (2**36, 2**36))
try:
    layer(np.zeros((2**19, 1), np.float32), np.zeros(2**19, np.float32))
except gemmc.Error as error:
    print(error)
"""
    assert "not enough memory" in run_python(script)


def test_several_outputs_take_a_tuple_that_must_not_overlap():
    graph = gemmc.Graph()
    y = ops.linear(graph.input("x", ("M", 8)), W)
    graph.output(y, -y)
    layer, out = gemmc.compile(graph), (R.copy(), np.asfortranarray(R))
    assert layer(X, out=out) is out and (out[0] == 8).all() and (out[1] == -8).all()
    with pytest.raises(gemmc.Error, match="overlap each other"):
        layer(X, out=(out[0], out[0]))


@pytest.mark.parametrize("blocking", [None, Blocking(threads=(1, 2, 2), cache=(12, 64, 16))])
@sampled
def test_a_residual_accumulates_in_place_with_no_copy(native_target, dtype, blocking, rng):
    graph = gemmc.Graph()
    product = ops.linear(graph.input("x", ("B", "S", 70), dtype), random(rng, (131, 70), dtype))
    graph.output(0.5 * product + 2 * graph.input("c", ("B", "S", 131), dtype))
    layer = compile_for(graph, native_target, blocking=blocking)
    x, c = random(rng, (4, 100, 70), dtype), random(rng, (4, 100, 131), dtype)
    expected = gemmc.reference(graph, x, c)
    tracemalloc.start()
    assert layer(x, c, out=c) is c
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < c.nbytes / 10
    assert_close(c, expected)


class OnlyDLPack:
    def __init__(self, array):
        self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__


def test_anything_with_dlpack(layer):
    out = np.zeros_like(R)
    wrapped = OnlyDLPack(out)
    assert layer(OnlyDLPack(X[::-1]), OnlyDLPack(R), out=wrapped) is wrapped and (out == 9).all()


def test_pytorch_tensors(dtype):
    torch = pytest.importorskip("torch")
    element = {"f32": torch.float32, "bf16": torch.bfloat16, "f16": torch.float16}[dtype]
    module = torch.nn.Linear(8, 4, dtype=element)
    layer = gemmc.compile(linear_graph(module.weight, module.bias, dtype))
    x, out = torch.randn(8, 3, dtype=element).T, torch.empty(3, 4, dtype=element)
    assert layer(x).dtype == DTYPES[dtype] and layer(x, out=out) is out and x.dtype == element
    exact = torch.nn.functional.linear(x.double(), module.weight.double(), module.bias.double())
    torch.testing.assert_close(out, exact.to(element))
    with pytest.raises(gemmc.Error, match=r"DLPack.*gradient"):
        layer(x.clone().requires_grad_())
    with pytest.raises(gemmc.Error, match="resolve_neg"):
        layer(torch.randn(3, 8, dtype=torch.complex64).conj().imag)


def test_calls_leak_no_references(layer):
    out = R.copy()
    watched = X, out, X.dtype
    before = [sys.getrefcount(each) for each in watched]
    for _ in range(100):
        layer(X, R), layer(X, R, out=out), layer(X[::-1], R)
    assert [sys.getrefcount(each) for each in watched] == before


def test_a_layer_keeps_one_copy_of_its_weights():
    gemmc.compile(linear_graph(W))
    tracemalloc.start()
    layer = gemmc.compile(linear_graph(np.ones((2048, 2048), np.float32)))
    gc.collect()
    [packed] = map(weakref.ref, layer._executable.constants)
    held = tracemalloc.get_traced_memory()[0] + packed().nbytes  # which lies in a mapping of its own
    tracemalloc.stop()
    del layer
    gc.collect()
    assert 16 << 20 <= held < 18 << 20 and packed() is None


def test_the_gil_is_released_during_a_call():
    layer, x = (
        gemmc.compile(linear_graph(np.ones((1024, 1024), np.float32)), threads=1),
        np.ones((4096, 1024), np.float32),
    )
    out = np.zeros((4096, 1024), np.float32)
    caller = threading.Thread(target=lambda: [out.fill(0) or layer(x, out=out) for _ in range(5)])
    caller.start()
    saw_it_half_done = False
    while caller.is_alive():
        saw_it_half_done |= out[0, 0] == 1024 and out[-1, -1] == 0
    assert saw_it_half_done


def test_idle_workers_go_to_sleep():
    before = set(os.listdir("/proc/self/task"))
    layer = gemmc.compile(linear_graph(W), blocking=Blocking(threads=(70, 1, 1)))
    assert (layer(X) == 8).all()
    workers = set(os.listdir("/proc/self/task")) - before

    def are_asleep():
        with contextlib.suppress(OSError):  # one of the compile's threads has just ended
            alive = workers.intersection(os.listdir("/proc/self/task"))
            states = [Path(f"/proc/self/task/{each}/stat").read_text().rpartition(") ")[2][0] for each in alive]
            return set(states) == {"S"}

    assert workers and any(are_asleep() or time.sleep(0.05) for _ in range(400))


def test_explain_gives_the_instruction_blockings_fusion_and_memory():
    graph = gemmc.Graph()
    x = graph.input("x", ("M", 2048), "bf16")
    graph.output(ops.gelu(ops.linear(ops.relu(x), np.ones((64, 2048), DTYPES["bf16"]), np.ones(64, np.float32))))
    text = gemmc.compile(graph, "avx512-bf16", threads=2, blocking=Blocking(cache=(48, 60, 512))).explain()
    for expected in (
        "GEMM 0: M = dynamic, N = 64, K = 2048",
        "vdpbf16ps.512",
        "from M = 7, 2x1x1 (M x N x K): the cheapest",
        "48x64x512 (Mc x Nc x Kc): as asked",
        "6x64 in 29 of 32 registers",
        "fused        bias, gelu, cast to bf16",
        "kernels      relu, cast to bf16",
        "constants    256.2 KiB",
        "workspace",
    ):
        assert expected in text


def test_k_is_sliced_up_to_the_users_limit():
    graph = linear_graph(np.ones((64, 8192), np.float32), rows=1)
    assert "1x1x4 (M" in gemmc.compile(graph, "avx512", 4).explain()
    assert "1x1x2 (M" in gemmc.compile(graph, "avx512", 4, blocking=Blocking(max_k_slices=2)).explain()


def test_ir_after_a_pass(layer):
    assert "scf.for" not in layer.ir() and "scf.for" in layer.ir(after="tile-cache")
    with pytest.raises(gemmc.Error, match=r"no pass 'tile'.*tile-cache"):
        layer.ir(after="tile")


def test_code_links_when_free_pages_are_gigabytes_apart():
    """A linker that maps code and its constants separately cannot reach one from the other here."""
    script = """
import ctypes, numpy as np, gemmc
graph = gemmc.Graph()
graph.output(gemmc.ops.sigmoid(graph.input("x", (16,))))
gemmc.compile(graph)
libc = ctypes.CDLL(None)
libc.mmap.restype, libc.munmap.argtypes = ctypes.c_size_t, [ctypes.c_size_t] * 2
libc.mmap.argtypes = [ctypes.c_size_t] * 6
reserve = lambda size: libc.mmap(0, size, 0, 0x4022, 2**64 - 1, 0)  # private, anonymous, no access
start = reserve(2**38)
while reserve(4096) > start:
    pass
for hole in range(1, 64):
    libc.munmap(start + hole * 2**32, 4096)
print(gemmc.compile(graph)(np.zeros(16, np.float32)).sum())
"""
    assert run_python(script) == "8.0\n"


def test_two_outputs_of_one_epilogue_with_a_ragged_last_panel(rng):
    graph, x = gemmc.Graph(), random(rng, (9, 8))
    y = ops.linear(graph.input("x", ("M", 8)), random(rng, (33, 8)))
    graph.output(y, y * 2)
    for result, wanted in zip(gemmc.compile(graph)(x), gemmc.reference(graph, x), strict=True):
        assert_close(result, wanted)


@pytest.mark.parametrize("was_enabled", [True, False])
def test_the_cycle_collector_is_left_as_it_was(was_enabled):
    (gc.enable if was_enabled else gc.disable)()
    try:
        with pytest.raises(gemmc.Error):
            gemmc.compile("not MLIR")
        assert gc.isenabled() == was_enabled
    finally:
        gc.enable()
