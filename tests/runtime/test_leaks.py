"""Layers that are dropped leave no memory behind. It is counted by glibc's allocator, which is exact."""

import ctypes
import gc
import pickle

import numpy as np
import pytest
from helpers import linear_graph

import gemmc
from gemmc import ops
from gemmc.gpu import backends
from gemmc.lowering import translating
from gemmc.lowering.llvm_ir import llvm_ir_of
from gemmc.machine import jit
from gemmc.passes.gpu.machine.machines import GPUS
from gemmc.passes.ir.mlir import context, ir
from gemmc.storage import cache

_libc = ctypes.CDLL(None)
pytestmark = pytest.mark.skipif(not hasattr(_libc, "mallinfo2"), reason="it needs glibc 2.33")

W = np.ones((16, 16), np.float32)
EMPTY = "define void @f() {\n  ret void\n}"


class _Usage(ctypes.Structure):
    _fields_ = (
        *(("others", ctypes.c_size_t * 4), ("mapped", ctypes.c_size_t), ("unused", ctypes.c_size_t * 2)),
        *(("on_the_heap", ctypes.c_size_t), ("rest", ctypes.c_size_t * 2)),
    )


def kib_in_use():
    gc.collect()
    usage = ctypes.CFUNCTYPE(_Usage)(("mallinfo2", _libc))()
    return (usage.mapped + usage.on_the_heap) / 1024


def kib_left_by_each(action, count):
    """The lesser of two rounds, since one may meet a table of the interpreter's as it grows."""
    action()
    totals = [kib_in_use()]
    for _ in range(2):
        for _ in range(count):
            action()
        totals.append(kib_in_use())
    return min(np.diff(totals)) / count


def test_cache_hits_and_pickles():
    stored = pickle.dumps(gemmc.compile(linear_graph(W, rows=1), threads=1))
    assert kib_left_by_each(lambda: pickle.loads(stored)(W[:1]), 64) < 2


def test_each_stage_of_a_cold_compile():
    """llvmlite itself leaves 1.4 KiB for each run of its passes."""
    assert kib_left_by_each(lambda: jit.object_code(EMPTY, ["sse2"]), 16) < 3
    assert kib_left_by_each(lambda: backends.assembly(EMPTY, GPUS["sm_80"]), 16) < 8
    with context():
        module = ir.Module.parse(f'llvm.mlir.global constant @text("{"x" * 100_000}")')
        assert translating.llvm_ir_of is llvm_ir_of and kib_left_by_each(lambda: llvm_ir_of(module), 4) < 3


def test_code_that_was_wanted_once_is_only_on_disk(empty_cache):
    for wanted in 0, 1:
        assert cache.cached(("key",), lambda: b"code") == b"code"
        assert len(cache._in_memory) == wanted


def test_the_workspace_goes_with_its_layer():
    graph, x = gemmc.Graph(), np.ones((1 << 18, 16), np.float32)
    graph.output(ops.linear(ops.relu(ops.linear(graph.input("x", x.shape), W)), W[:1]))
    layer = gemmc.compile(graph, threads=1)
    assert layer._executable.workspace_bytes([]) >= x.nbytes
    before = kib_in_use()
    layer(x)
    del layer
    assert kib_in_use() - before < 1024
