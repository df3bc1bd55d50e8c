"""Inputs that have broken other GEMM libraries. Each stands for a kind of fault."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from helpers import (
    DTYPES,
    against_guard_page,
    assert_close,
    assert_is_product,
    linear_graph,
    random,
    run_python,
)
from machines import BF16_DOTS, UNDER_QEMU, assert_instruction, compile_for
from matrix import IS_WHOLE_MATRIX, also_on

import gemmc
from gemmc import Blocking, ops


@also_on(*BF16_DOTS, "avx2")
def test_bf16_sums_are_not_kept_in_bf16(target):
    ones = np.ones((16, 1024), DTYPES["bf16"])
    layer = compile_for(linear_graph(ones, dtype="bf16"), target)
    assert_instruction(layer, target, "bf16")
    for m in 1, 8:
        assert (layer(ones[:m]) == 1024).all()


@also_on(*BF16_DOTS, dtype="bf16")
@also_on("avx2", dtype="f32")
def test_ragged_edges_overwrite_all_of_out(target, dtype):
    layer = compile_for(linear_graph(np.ones((19, 7), DTYPES[dtype]), dtype=dtype), target)
    assert_instruction(layer, target, dtype)
    assert (layer(np.ones((5, 7), DTYPES[dtype]), out=np.full((5, 19), np.nan, DTYPES[dtype])) == 7).all()


@also_on(*BF16_DOTS, dtype="bf16", n=19)
@also_on("x86-64", "avx2", "neon", dtype="f32", n=19)
@also_on("avx2", dtype="f16", n=67)
@pytest.mark.parametrize(("n", "k", "transposed"), [(19, 7, False), (67, 35, True), (33, 65, False)])
def test_nothing_is_touched_beyond_an_operand(target, dtype, n, k, transposed, rng):
    graph = gemmc.Graph()
    x, w = graph.input("x", ("M", k), dtype), graph.input("w", (k, n) if transposed else (n, k), dtype)
    y = ops.linear(x, ops.transpose(w) if transposed else w, graph.input("bias", (n,), dtype))
    graph.output(y + graph.input("residual", ("M", n), dtype) + ops.transpose(graph.input("t", (n, "M"), dtype)))
    layer = compile_for(graph, target, blocking=Blocking(threads=(1, 2, 2)) if n == 33 else None)
    for m, side in (1, "end"), (5, "end"), (13, "end"), (13, "start"):
        arrays = [random(rng, shape, dtype) for shape in [(m, k), w.shape, (n,), (m, n), (n, m)]]
        out = against_guard_page(np.zeros((m, n), DTYPES[dtype]), side)
        layer(*(against_guard_page(array, side) for array in arrays), out=out)
        assert_close(out, gemmc.reference(graph, *arrays))


@also_on(*BF16_DOTS, dtype="bf16")
def test_a_nan_spoils_only_its_own_row_when_k_is_odd(target, dtype):
    layer = compile_for(linear_graph(np.ones((19, 7), DTYPES[dtype]), dtype=dtype), target)
    x = np.ones((3, 7), DTYPES[dtype])
    x[1, 0] = np.nan
    y = layer(x).astype(np.float32)
    assert (y[[0, 2]] == 7).all() and np.isnan(y[1]).all()


@pytest.mark.slow
def test_an_output_of_more_than_two_to_the_31_elements(rng):
    m, n, k = 2**19 + 3, 4096, 2
    x, w = random(rng, (m, k), "f16"), random(rng, (n, k), "f16")
    y = gemmc.compile(linear_graph(w, dtype="f16"))(x)
    assert y.size > 2**31
    rows = [0, m // 2, m - 4, m - 1]
    assert_is_product(y[rows], x[rows], w, "f16")


def read_only(array):
    array = array.copy()
    array.flags.writeable = False
    return array


LAYOUTS = {
    "fortran": np.asfortranarray,
    "negative strides": lambda a: a[::-1, ::-1].copy()[::-1, ::-1],
    "every other": lambda a: np.repeat(a, 2, axis=0)[::2],
    "misaligned": lambda a: np.frombuffer(bytearray(b"\0" + a.tobytes()), a.dtype, offset=1).reshape(a.shape),
}


def test_layouts_give_the_bits_of_a_fresh_array(native_target, dtype, rng):
    x, w = random(rng, (9, 21), dtype), random(rng, (35, 21), dtype)
    layer = compile_for(linear_graph(w, dtype=dtype), native_target)
    expected = layer(x)
    assert_is_product(expected, x, w, dtype)
    for arrange in (*LAYOUTS.values(), read_only):
        assert layer(arrange(x)).tobytes() == expected.tobytes()
    for arrange in LAYOUTS.values():
        out = arrange(np.zeros_like(expected))
        assert layer(x, out=out) is out and out.tobytes() == expected.tobytes()
    assert layer(x[:0]).shape == layer(x[:0], out=expected[:0]).shape == (0, 35)
    with pytest.raises(gemmc.Error, match="read-only"):
        layer(x, out=read_only(expected))
    for row_stride in 0, expected.itemsize:
        with pytest.raises(gemmc.Error, match="elements share memory"):
            layer(x, out=np.lib.stride_tricks.as_strided(expected, strides=(row_stride, expected.itemsize)))


@pytest.mark.parametrize("shift", [0, 1, 100, -100])
def test_out_may_overlap_an_input(native_target, shift, rng):
    w = random(rng, (100, 100))
    graph = gemmc.Graph()
    x = graph.input("x", ("M", 100))
    graph.output(ops.linear(x, w) + x)
    memory = random(rng, 2200)
    a, out = memory[100:2100].reshape(20, 100), memory[100 + shift :][:2000].reshape(20, 100)
    expected = gemmc.reference(graph, a)
    assert_close(compile_for(graph, native_target)(a, out=out), expected)


def test_a_fused_value_can_also_be_an_output(target, dtype):
    graph = gemmc.Graph()
    y = ops.linear(graph.input("x", ("M", 3), dtype), -np.ones((5, 3), DTYPES[dtype]))
    graph.output(y, ops.relu(y))
    raw, rectified = compile_for(graph, target)(np.ones((2, 3), DTYPES[dtype]))
    assert (raw == -3).all() and (rectified == 0).all()


def test_linear_reshape_transpose_add(target, dtype, rng):
    w = random(rng, (24, 10), dtype)
    graph = gemmc.Graph()
    heads = ops.reshape(ops.linear(graph.input("x", ("B", "S", 10), dtype), w), ("B", "S", 4, 6))
    graph.output(ops.transpose(heads, (0, 2, 1, 3)) + graph.input("r", ("B", 4, "S", 6), dtype))
    x, r = random(rng, (2, 5, 10), dtype), random(rng, (2, 4, 5, 6), dtype)
    product = x.astype(np.float64) @ w.astype(np.float64).T
    expected = product.reshape(2, 5, 4, 6).transpose(0, 2, 1, 3) + r.astype(np.float64)
    assert_close(compile_for(graph, target)(x, r), expected.astype(DTYPES[dtype]))


@pytest.mark.parametrize("n", [16, 200])
def test_every_thread_count(target, n):
    """M rises far enough for all the threads to be worth using."""
    graph = linear_graph(np.ones((n, 256), np.float32))
    for threads in range(1, 65) if IS_WHOLE_MATRIX else (1, 2, 3, 7, 16, 63, 64):
        # One row at a time compiles several times sooner, and divides the same columns.
        layer = compile_for(
            graph, target, threads, blocking=None if threads in (2, 7, 64) else Blocking(register=(1, 16))
        )
        for m in 1, 7, 100, 300 if target in UNDER_QEMU else 5000:
            assert (layer(np.ones((m, 256), np.float32), out=np.full((m, n), np.nan, np.float32)) == 256).all()


@pytest.mark.parametrize("grid", [(64, 1, 1), (1, 64, 1), (1, 1, 64), (3, 5, 4)])
def test_a_forced_grid_with_more_threads_than_tiles(target, grid):
    layer = compile_for(linear_graph(np.ones((200, 50), np.float32)), target, blocking=Blocking(threads=grid))
    for m in 1, 7, 100:
        assert (layer(np.ones((m, 50), np.float32), out=np.full((m, 200), np.nan, np.float32)) == 50).all()


def test_eight_python_threads_share_one_layer(native_target, rng):
    w = random(rng, (300, 512), "f16")
    layer = compile_for(linear_graph(w, dtype="f16"), native_target, threads=3)
    inputs = [random(rng, (1 + 9 * number, 512), "f16") for number in range(8)]
    with ThreadPoolExecutor(8) as pool:
        results = list(pool.map(lambda x: {layer(x).tobytes() for _ in range(200)}, inputs))
    for x, seen in zip(inputs, results, strict=True):
        assert seen == {layer(x).tobytes()}
        assert_is_product(layer(x), x, w, "f16")


FORK = """
import os, sys, threading
import numpy as np, gemmc
graph = gemmc.Graph()
graph.output(gemmc.ops.linear(graph.input("x", ("M", 256)), np.ones((512, 256), np.float32)))
layer, x = gemmc.compile(graph, sys.argv[1], threads=4), np.ones((64, 256), np.float32)
assert (layer(x) == 256).all()

def keep_the_pool_busy():
    while not finished.is_set():
        layer(x)

finished = threading.Event()
busy = threading.Thread(target=keep_the_pool_busy)
busy.start()
for _ in range(10):
    if (child := os.fork()) == 0:
        is_right = all((layer(x) == 256).all() for _ in range(20))
        os._exit(0 if is_right and len(os.listdir("/proc/self/task")) == 4 else 1)
    assert (layer(x) == 256).all() and os.waitpid(child, 0)[1] == 0
finished.set()
print("both right")
"""


def test_parent_and_child_both_run_with_threads_after_a_fork(native_target):
    assert run_python(FORK, native_target) == "both right\n"
