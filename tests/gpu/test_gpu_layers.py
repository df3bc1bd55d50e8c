"""What surrounds a GPU's kernels: options, refusals, the listing, the cache, pickles, tuning and gemmc-opt."""

import functools
import json
import operator
import pickle
import re
from pathlib import Path

import numpy as np
import pytest
from gpus import compile_on, need_opencl, small
from helpers import assert_close, assert_is_product, linear_graph, random, run_python
from quantized import random_weights

import gemmc
from gemmc import ops
from gemmc.commands import main as command
from gemmc.commands import opt
from gemmc.gpu import lowering, timing
from gemmc.machine.targets import GPU_TARGETS
from gemmc.passes.gpu.machine.catalogue import catalogue, contenders
from gemmc.passes.gpu.machine.instances import Instance, Workload
from gemmc.passes.gpu.machine.machines import GPUS
from gemmc.passes.gpu.pipeline import GPU_PIPELINE
from gemmc.tuning import search

W = random(np.random.default_rng(1), (72, 200), "f16")


def test_the_cpu_path_loads_nothing_of_this():
    script = """
import pickle, sys, numpy as np, gemmc, gemmc.commands.main
graph = gemmc.Graph()
graph.output(gemmc.ops.linear(graph.input("x", (1, 5)), np.ones((1, 5), np.float32)))
layer = pickle.loads(pickle.dumps(gemmc.compile(graph)))
layer(np.ones((1, 5), np.float32)), layer.explain(), layer.asm(), layer.ir(after="fuse")
print([name for name in sys.modules if {"gpu", "cuda", "pyopencl", "nvgpu", "amdgpu"} & set(name.split("."))])
"""
    assert run_python(script) == "[]\n"


@pytest.mark.parametrize("gpu", GPU_TARGETS)
def test_every_tile_has_a_use_and_every_name_reads_back(gpu):
    assert tuple(GPUS) == GPU_TARGETS
    listed = list(catalogue(GPUS[gpu], Workload(1, (1, 1, 1), (1, 1, 1), "f16", "f16", False, "rc", (1, 2, 4))))
    square = Workload(1, (4096,) * 3, (4096,) * 3, "f16", "f16", False, "rc", (16, 16, 16))
    assert {each.block for each in contenders(GPUS[gpu], square)} == {each.block for each in listed}
    assert len(set(map(str, listed))) == len(listed) and all(Instance.named(str(each)) == each for each in listed[::97])


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"dtype": "bf16"}, "dtype: it multiplies bf16, not f16"),
        ({"layout": "rr"}, "layout: it takes B row-major"),
        ({"padded": "nk"}, "divisibility: M is dynamic, so it need not be a multiple of 64, and it is not padded"),
        ({"padded": "mk"}, "divisibility: N = 72 is not a multiple of 64"),
        ({"split": 3}, "divisibility: K is split by a power of two, up to 32"),
        ({"split": 8}, r"divisibility: K has too few tiles \(7\) for 8 slices"),
        ({"vectors": (3, 8, 8)}, "vector alignment: a vector has a power of two"),
        ({"warps": (4, 1, 1)}, "warp fit: 4x1x1 warps of 32x32x16 do not fit in 64x64x32"),
        ({"warps": (1, 1, 2)}, "warp fit: several warps along K need a streamed B"),
        ({"block": (96, 64, 32)}, "warp fit: the block tile and the warps must be powers of two"),
        ({"block": (64, 64, 16)}, "warp fit: a tile of 64x64x16 is too small"),
        ({"warp_tile": (16, 16, 16)}, "warp fit: gfx942 has the warp tiles 32x32x16 and 16x16x32"),
        ({"scheduler": ""}, "warp fit: gfx942 takes intrawave or interwave"),
        ({"is_streamed": True}, "warp fit: a streamed B needs one row of warps"),
        ({"block": (256, 256, 64), "pipeline": "compv4"}, "shared memory: it needs 128 KiB, and a block has 64"),
        ({"block": (512, 256, 32)}, r"registers: it needs about \d+, and a thread has 512"),
    ],
)
def test_an_instance_that_does_not_fit_is_refused_with_its_reason(changes, message):
    with pytest.raises(gemmc.Error, match=f"cannot take .*, for its {message}"):
        gemmc.compile(linear_graph(W, dtype="f16"), "gfx942", instance=str(small("gfx942", **changes)))


def test_bad_options_and_graphs_are_refused(tmp_path):
    graph, integers = linear_graph(W, dtype="f16"), linear_graph(np.ones((8, 8), np.int8), dtype="u8")
    odd = linear_graph(W[:, :199], dtype="f16")
    by_rows, dynamic, many = gemmc.Graph(), gemmc.Graph(), gemmc.Graph()
    by_rows.output(ops.linear(by_rows.input("x", (1, 200), "f16"), gemmc.quantize_weight(W, 8), activations="int8"))
    dynamic.output(dynamic.input("x", (1, 8), "f16") @ ops.dequantize(dynamic.input("w", (8, "N"), "u8"), 0.1, 3))
    many.output(functools.reduce(operator.add, (many.input(f"x{number}", (1,)) for number in range(300))))
    for message, call in {
        "activations in f32, .* only weights stay quantized": lambda: gemmc.compile(by_rows, "sm_80"),
        "weights in f32, .* a dynamic N or K": lambda: gemmc.compile(dynamic, "gfx942"),
        "a kernel of 301 tensors, which is past the 4096 bytes": lambda: gemmc.compile(many, "sm_80"),
        "threads is for CPU targets": lambda: gemmc.compile(graph, "sm_80", 2),
        "blocking is for CPU targets": lambda: gemmc.compile(graph, "sm_80", blocking=gemmc.Blocking()),
        "instance is for GPU targets": lambda: gemmc.compile(graph, instance=str(small("sm_80"))),
        "'best' is not the name of an instance": lambda: gemmc.compile(graph, "sm_80", instance="best"),
        "3 is not the name of an instance": lambda: gemmc.compile(graph, "sm_80", instance=3),
        "emulate must be True or False": lambda: gemmc.compile(graph, "sm_80", emulate="yes"),
        "speed means nothing": lambda: gemmc.compile(graph, "sm_80", tune=True, emulate=True),
        r"did you mean sm_80\?": lambda: gemmc.compile(graph, "sm80"),
        "rows of A are not multiples of 8": lambda: gemmc.compile(odd, "sm_80", instance=str(small("sm_80"))),
        "multiplies f32 by f16, and sm_90 multiplies f16 by f16": lambda: gemmc.compile(linear_graph(W), "sm_90"),
        "sums integers": lambda: gemmc.compile(integers, "opencl"),
        "gfx90a is a GPU, but this takes only a CPU": lambda: gemmc.export(graph, tmp_path, target="gfx90a"),
    }.items():
        with pytest.raises(gemmc.Error, match=message):
            call()


def test_calls_are_checked_as_on_the_cpu(rng):
    layer, x = compile_on(linear_graph(W, dtype="f16"), "sm_80", small("sm_80")), random(rng, (5, 200), "f16")
    out = np.zeros((72, 5), np.float16).T
    assert layer(x=np.asfortranarray(x)[::-1].astype(">f2"), out=out) is out
    assert_is_product(out, x[::-1], W, "f16")

    class OnAnotherDevice:
        def __dlpack_device__(self):
            return 14, 0

    for message, inputs, destination in [
        ("takes 1 input", (x, x), None),
        ("has dtype float32", (x.astype(np.float32),), None),
        ("must be a NumPy array", ([1.0],), None),
        ("out has shape", (x,), out[:4]),
        ("host's memory", (OnAnotherDevice(),), None),
    ]:
        with pytest.raises(gemmc.Error, match=message):
            layer(*inputs, out=destination)


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
def test_a_plan_that_was_interrupted_is_not_kept(monkeypatch, rng):
    def interrupted(*_):
        raise KeyboardInterrupt

    layer, x = compile_on(linear_graph(W, dtype="f16"), "sm_80", small("sm_80")), random(rng, (5, 200), "f16")
    with monkeypatch.context() as patch, pytest.raises(gemmc.Error, match="interrupted"):
        patch.setattr("gemmc.gpu.launch_lists.Launch", interrupted)
        layer(x)
    assert_is_product(layer(x), x, W, "f16")


def listing(capsys, *words):
    assert command.main(["instances", *words]) == 0
    return capsys.readouterr().out


def test_the_listing_starts_with_the_default_and_gives_reasons(capsys):
    text = listing(capsys, "4096x4096x4096", "--target", "gfx942", "--dtype", "f16")
    graph = gemmc.Graph()
    graph.output(ops.linear(*(graph.input(name, (4096, 4096), "f16") for name in "xw")))
    assert re.search(r"\w+_split\d+", text)[0] in gemmc.compile(graph, "gfx942", emulate=True).explain()
    assert all(each in text for each in ("256x256x32_2x2x1_32x32x16", "256x256x64", "compv3", "compv4", "mem3"))
    assert "shared memory: it needs 128 KiB, and a block has 64" in text

    words = "33x100x72", "--target", "opencl", "--weights", "int4"
    fitting, total = map(int, re.search(r"(\d+) of (\d+) instances", text := listing(capsys, *words, "--all")).groups())
    refused = listing(capsys, *words, "--refused").splitlines()[1:]
    assert len(re.findall("_split", text)) == fitting > 0 and len(refused) == total - fitting
    assert all(re.fullmatch(r"\w+  [a-z ]+: .+", line) for line in refused)
    assert "0 of" in listing(capsys, "8x8x8", "--target", "sm_80", "--dtype", "f32")
    for shape in "8x8", "0x8x8", "9999999999x8x8":
        assert command.main(["instances", shape, "--target", "sm_80"]) == 1
        assert capsys.readouterr().err.startswith("gemmc: error: ")


def test_layers_of_one_shape_share_a_cache_entry(empty_cache, monkeypatch):
    builds, build = [], lowering.build
    monkeypatch.setattr(lowering, "build", lambda source: builds.append(source) or build(source))
    for w, gpu, instance in (
        (W, "sm_80", None),
        (2 * W, "sm_80", None),
        (W, "sm_90", None),
        (W, "sm_80", small("sm_80")),
    ):
        gemmc.compile(linear_graph(w, dtype="f16", rows=3), gpu, emulate=True, instance=instance and str(instance))
    assert len(builds) == 3


def test_a_pickle_reads_the_weights_back_from_the_device(gpu, rng):
    graph, x = gemmc.Graph(), random(rng, (3, 41), "f16")
    kinds = {"bits": 4, "group": 16, "zero_point": True}, {"bits": 8}, {"dtype": "fp8"}
    weights = [random_weights(rng, 9, 41, **each).quantized for each in kinds]
    activations = graph.input("x", (3, 41), "f16")
    graph.output(*(ops.linear(activations, each) for each in (*weights, W[:, :41])))
    layer = compile_on(graph, gpu)
    assert not any(layer._originals)
    copy = pickle.loads(pickle.dumps(layer))
    assert copy.explain() == layer.explain()
    assert all(np.array_equal(*pair) for pair in zip(copy(x), layer(x), strict=True))


def test_a_pickle_keeps_its_gpu_where_there_is_none():
    layer = gemmc.compile(linear_graph(W, dtype="f16"), "gfx90a", instance=str(small("gfx90a")))
    assert pickle.loads(pickle.dumps(layer)).asm() == layer.asm()


@pytest.mark.parametrize("sample", sorted(Path(__file__).parents[1].glob("stored/*/gpu_layer.pickle")))
def test_the_sample_pickle_opens(sample):
    layer = pickle.loads(sample.read_bytes())
    assert "as asked" in layer.explain() and (layer(np.ones((3, 64), np.float16)) == 64).all()


@pytest.fixture
def clock(monkeypatch, empty_cache):
    """The real bursts run, but what is reported is that any instance that does not stream B is faster."""
    need_opencl()

    def seconds(bench, contender, sample):
        assert measure(bench, contender, sample) > 0
        remarks = str(contender.compiled.remarks)
        return 1e-4 if "as asked" in remarks and "streamed" not in remarks else 2e-4

    measure = timing.GpuBench.seconds
    monkeypatch.setattr(timing.GpuBench, "seconds", seconds)
    monkeypatch.setattr(timing, "_BURST_SECONDS", 2e-4)
    monkeypatch.setattr(timing, "_MOST_COPIES", 2)
    monkeypatch.setattr(search, "_BEST_FEW", 1)


def test_tuning_keeps_a_faster_instance_for_later_compiles_and_pickles(clock, empty_cache, monkeypatch, rng):
    weights, x = gemmc.quantize_weight(W, 4, 40), random(rng, (2, 200))
    graph = linear_graph(weights, rows=2)
    assert "streamed" in gemmc.compile(graph, "opencl", emulate=True).explain()
    layer = gemmc.compile(graph, "opencl", tune=True)
    [instance] = re.findall(r"instance +(\w+)\n +as tuned", layer.explain())
    [stored] = (json.loads(each.read_text()) for each in empty_cache.glob("tuning/*.json"))
    assert "streamed" not in instance and stored["schedule"] == {"classes": [{"rows": 2, "instance": instance}]}
    assert stored["problem"] == "2x72x200, f32 by s4 codes, rc, aligned to 8x16x8" and stored["complete"]
    assert_close(layer(x), gemmc.reference(graph, x))

    assert "as tuned" in gemmc.compile(graph, "opencl").explain()
    monkeypatch.setenv("GEMMC_CACHE_DIR", str(empty_cache / "elsewhere"))
    assert "as tuned" in pickle.loads(pickle.dumps(layer)).explain()


def test_each_pass_needs_only_the_text_that_the_last_one_printed(gpu, tmp_path, capsys):
    graph, file = linear_graph(gemmc.quantize_weight(W, 4, 40), W[:, 0], "f16"), tmp_path / "layer.mlir"
    layer = gemmc.compile(graph, gpu, instance=str(small(gpu, pipeline="mem3", split=2)))

    def run(text, *flags):
        file.write_text(text)
        assert opt.main([str(file), *flags]) == 0
        return capsys.readouterr().out

    text = layer.ir()
    for step in GPU_PIPELINE:
        text = run(text, f"--{step.name}")
    assert text == layer.ir(after="lower-kernels") and run(text, "--emit=asm") == layer.asm()
    assert run(layer.ir(), "--gemmc-pipeline", "--emit=asm") == layer.asm()
