"""Graphs, weights and layers in other processes, on other CPUs, and from earlier releases."""

import copy
import gc
import json
import multiprocessing
import os
import pickle
import pickletools
import re
import subprocess
import sys
import weakref
from pathlib import Path

import numpy as np
import pytest
from helpers import assert_close, assert_is_product, linear_graph, optional, random, run_python
from machines import NATIVE, assert_instruction
from quantized import random_codes, random_weights
from test_properties import RandomGraph

import gemmc
from gemmc import ops
from gemmc.graph.values import constant_array
from gemmc.machine.host import host
from gemmc.tuning import records

SAMPLES = sorted((Path(__file__).parents[1] / "stored").glob("format*"))


def again(thing):
    return pickle.loads(pickle.dumps(thing))


@pytest.mark.parametrize("seed", range(12))
def test_a_graph_comes_back_the_same(seed):
    case = RandomGraph(np.random.default_rng(seed), ["f32", "bf16", "f16"][seed % 3])
    arrays = case.arrays(M=3, B=2, S=4)
    np.testing.assert_equal(gemmc.reference(again(case.graph), *arrays), gemmc.reference(case.graph, *arrays))


def test_a_long_graph_and_an_unfinished_one_pickle():
    graph = gemmc.Graph()
    y = graph.input("x", (1,))
    assert list(again(graph)._inputs) == ["x"]
    for _ in range(990):
        y = y + 1
    graph.output(y)
    assert gemmc.reference(copy.deepcopy(graph), np.zeros(1, np.float32)) == 990
    with pytest.raises(gemmc.Error, match="pickle its graph"):
        pickle.dumps(y)


def every_packing(rng):
    graph = gemmc.Graph()
    x, half, codes = (
        graph.input("x", ("M", 70)),
        graph.input("half", ("M", 70), "bf16"),
        graph.input("q", (3, 70), "s8"),
    )
    graph.output(
        ops.linear(half, random(rng, (19, 70), "bf16"), random(rng, 19, "bf16")),
        x @ random(rng, (2, 70, 19), "f16"),
        ops.linear(half, random_weights(rng, 19, 70, 4, 20, "u8", zero_point=True).quantized),
        ops.linear(x, random_weights(rng, 19, 70, 4, 32).quantized, activations="int8-block"),
        ops.linear(codes, random_codes(rng, (19, 70), "s8")),
    )
    return graph


def test_a_layer_keeps_one_copy_of_its_weights_and_gives_them_back_exactly(any_target, rng):
    graph = every_packing(rng)
    layer = gemmc.compile(graph, any_target, 1, emulate=any_target not in NATIVE)
    for position, value in enumerate(graph._constants()):
        original = constant_array(value)
        assert layer._original(position).tobytes() == original.tobytes()
        assert layer._originals[position] is None or original.size < 19 * 70


def test_a_layer_does_not_keep_its_graph_alive(rng):
    graph = linear_graph(random(rng, (19, 7)))  # enough columns to be packed, and so copied
    layer, weights = gemmc.compile(graph), weakref.ref(constant_array(graph._constants()[0]))
    del graph
    gc.collect()
    assert weights() is None and copy.deepcopy(layer) is layer


def test_a_layer_gives_the_same_bits_when_it_comes_back(rng):
    layer = gemmc.compile(every_packing(rng), threads=3)
    inputs = random(rng, (9, 70)), random(rng, (9, 70), "bf16"), random_codes(rng, (3, 70), "s8")
    assert [y.tobytes() for y in again(again(layer))(*inputs)] == [y.tobytes() for y in layer(*inputs)]


@pytest.mark.skipif("avx2" not in NATIVE, reason="it needs an x86 CPU")
@pytest.mark.parametrize("pickled_for", ["host", "avx512", "neon"])
def test_a_layer_is_repacked_where_only_avx2_may_be_used(pickled_for, rng, monkeypatch):
    w, x = random(rng, (70, 33)), random(rng, (9, 33))
    blocking = gemmc.Blocking(register=(6, 64)) if pickled_for == "avx512" else None
    pickled = pickle.dumps(gemmc.compile(linear_graph(w), pickled_for, blocking=blocking))
    monkeypatch.setenv("GEMMC_TARGET", "avx2")
    layer = pickle.loads(pickled)
    assert_instruction(layer, "avx2", "f32")
    assert_is_product(layer(x), x, w, "f32")


def test_threads_that_were_left_unset_follow_the_process_that_loads_it(monkeypatch):
    graph = linear_graph(np.ones((5, 7), np.float32))
    pickled = pickle.dumps([gemmc.compile(graph), gemmc.compile(graph, threads=3)])
    monkeypatch.setenv("GEMMC_NUM_THREADS", "5")
    assert [re.search(r"at most (\d+)", each.explain())[1] for each in pickle.loads(pickled)] == ["5", "3"]


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_a_pool_of_processes_runs_a_layer(method, rng):
    w, batches = random(rng, (300, 200)), random(rng, (4, 50, 200))
    layer = gemmc.compile(linear_graph(w), threads=2)
    layer(batches[0])  # so that the fork is from a process with workers
    with multiprocessing.get_context(method).Pool(2) as pool:
        for x, y in zip(batches, pool.map_async(layer, batches).get(120), strict=True):
            assert_is_product(y, x, w, "f32")


def test_the_ray_example_runs():
    optional("ray")
    example, quiet = Path(__file__).parents[2] / "examples" / "ray_batch.py", {"RAY_USAGE_STATS_ENABLED": "0"}
    done = subprocess.run(
        [sys.executable, example], capture_output=True, text=True, timeout=300, env=os.environ | quiet
    )
    assert done.returncode == 0, done.stderr
    assert "worker 0: threads at most 1" in done.stdout
    assert float(re.search(r"at most (\S+) from", done.stdout)[1]) < 1e-4


def test_a_child_compiles_although_another_thread_was_in_llvm_at_the_fork():
    script = """
import os, signal, threading, time, llvmlite.binding as llvm, numpy as np, gemmc
def stay_in_llvm():
    with llvm.ffi.lib._lock:
        is_inside.set()
        time.sleep(0.3)
is_inside, graph = threading.Event(), gemmc.Graph()
graph.output(graph.input("x", (1,)) * 2)
threading.Thread(target=stay_in_llvm).start()
is_inside.wait()
if not os.fork():
    signal.alarm(60)
    os._exit(int(gemmc.compile(graph)(np.ones(1, np.float32))[0]))
print(os.waitstatus_to_exitcode(os.wait()[1]))
"""
    assert run_python(script) == "2\n"


def test_a_pickle_names_only_public_classes_and_numpy(rng):
    graph, weight = every_packing(rng), random_weights(rng, 3, 5, dtype="fp8").quantized
    opcodes = pickletools.genops(pickle.dumps([graph, weight, gemmc.compile(graph, threads=3)], 3))
    named = {argument for opcode, argument, _ in opcodes if opcode.name == "GLOBAL" and "numpy" not in argument}
    assert named == {"gemmc Graph", "gemmc QuantizedWeight", "gemmc Layer"}


@pytest.mark.parametrize("kind", [gemmc.Graph, gemmc.QuantizedWeight, gemmc.Layer])
def test_a_newer_or_a_damaged_pickle_is_refused(kind):
    for state, message in (
        ({"format": 99}, "format version 99.*upgrade gemmc"),
        ({"format": 1}, "damaged"),
        (3, "damaged"),
    ):
        with pytest.raises(gemmc.Error, match=message):
            kind.__new__(kind).__setstate__(state)


def test_a_constant_that_is_too_small_never_reaches_the_kernel():
    state = linear_graph(np.ones((5, 7), np.float32)).__getstate__()
    state["constants"] = [("f32", np.ones((4, 7), np.uint32))]
    with pytest.raises(gemmc.Error, match=r"damaged.*a constant does not have the dtype and shape"):
        gemmc.Graph().__setstate__(state)


def test_there_is_a_sample_of_every_format():
    assert [folder.name for folder in SAMPLES] == [f"format{n}" for n in range(1, gemmc.storage.stored.FORMAT + 1)]


@pytest.mark.parametrize("folder", SAMPLES, ids=lambda folder: folder.name)
def test_the_sample_pickles_open_whole(folder):
    loaded = {path.stem: pickle.loads(path.read_bytes()) for path in folder.glob("*.pickle")}
    codes, weight = np.arange(15).reshape(3, 5), loaded["weight"]
    assert (weight.bits, weight.group_size) == (4, 3) and np.array_equal(weight.codes, codes)
    assert np.array_equal(weight.dequantize(), (codes - 3) * np.array([0.5, 0.5, 0.5, 2, 2]) + 0.25)
    *inputs, scores, rounded = np.load(folder / "numbers.npz").values()
    for results in gemmc.reference(loaded["graph"], *inputs), loaded["layer"](*inputs):
        assert_close(results[0], scores)
        assert np.array_equal(results[1], rounded)
    assert "at most 3" in loaded["layer"].explain()
    assert (loaded["text_layer"](np.full((3, 2), 3, np.float32)) == 9).all()
    assert (loaded["tuned_layer"](np.ones((3, 512), np.float32)) == 512).all()
    graph, inputs, results = loaded["convolutions"]
    for ours, stored in zip(gemmc.compile(graph)(*inputs), results, strict=True):
        assert_close(ours, stored)
    weight, layer = loaded["group_index"]
    assert weight.dequantize().tolist() == layer(np.eye(3, dtype=np.float32)).T.tolist() == [[1, 20, 3]]


@pytest.mark.parametrize("folder", SAMPLES[1:], ids=lambda folder: folder.name)
def test_the_sample_with_attention_opens_whole(folder):
    graph, inputs, results, with_weights = pickle.loads((folder / "layers.pickle").read_bytes())
    for ours, stored in zip(gemmc.compile(graph)(*inputs), results, strict=True):
        assert_close(ours, stored)
    assert with_weights(np.ones(200, np.float32)).tolist() == list(range(200))


@pytest.mark.parametrize("folder", SAMPLES[1:], ids=lambda folder: folder.name)
def test_the_sample_with_a_table_and_experts_opens_whole(folder):
    table, values, graph, inputs, result = pickle.loads((folder / "mixtures.pickle").read_bytes())
    np.testing.assert_array_equal(table.dequantize(), values)
    assert_close(gemmc.compile(graph)(*inputs), result)


@pytest.mark.parametrize("folder", SAMPLES, ids=lambda folder: folder.name)
def test_the_sample_tuning_result_is_found_and_used(folder, empty_cache, monkeypatch):
    """The name of its file is part of the format."""
    [sample] = folder.glob("*.json")
    stored = json.loads(sample.read_text())
    if not host().features.issuperset(stored["features"]):
        pytest.skip("it needs an x86 CPU")
    (empty_cache / "tuning").mkdir(parents=True)
    (empty_cache / "tuning" / sample.name).write_bytes(sample.read_bytes())
    monkeypatch.setattr(records, "host", lambda: host().__class__(stored["cpu"], "other", frozenset(), {}))
    layer = gemmc.compile(linear_graph(np.ones((16, 512), np.float32)), "x86-64", threads=2)
    assert f"tried {len(stored['trials'])} in" in layer.explain() and layer.explain().count("as tuned") >= 3
    assert (layer(np.ones((300, 512), np.float32)) == 512).all()
