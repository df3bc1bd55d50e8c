"""`gemmc.export` and `gemmc export`. The kernels' numbers on Arm are checked wherever a test takes a target."""

import os
import re
import runpy
import subprocess
from pathlib import Path

import numpy as np
import pytest
from exported import C_SOURCES, ExportedLayer, build, tool, toolchain
from helpers import assert_close, linear_graph, random
from machines import NATIVE, UNDER_QEMU
from matrix import sampled
from quantized import random_codes, random_weights

import gemmc
from gemmc import ops
from gemmc.commands.main import main
from gemmc.machine.cpus import TARGETS

EXAMPLE = Path(__file__).parents[2] / "examples" / "export"
ONES = np.ones((256, 512), np.float32)
MATMUL = """
func.func @f(%a: tensor<2x3xf32>, %zero: tensor<2x1xf32>) -> tensor<2x1xf32> {
  %b = arith.constant dense<[[1.0], [2.0], [3.0]]> : tensor<3x1xf32>
  %c = linalg.matmul ins(%a, %b : tensor<2x3xf32>, tensor<3x1xf32>) outs(%zero : tensor<2x1xf32>) -> tensor<2x1xf32>
  return %c : tensor<2x1xf32>
}
"""


def run(command, folder):
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=300)
    return (done.stdout + done.stderr).strip()


def run_the_example(target, folder, monkeypatch):
    monkeypatch.setattr("sys.argv", ["export.py", str(folder), target])
    runpy.run_path(EXAMPLE / "export.py")


@pytest.mark.parametrize("target", ["host", *UNDER_QEMU])
@sampled
def test_the_example_gives_the_references_numbers(target, tmp_path, monkeypatch, capsys):
    run_the_example(target, tmp_path, monkeypatch)
    expected = capsys.readouterr().out
    actual = run(build(tmp_path, target, "-std=c11", "-pedantic", EXAMPLE / "main.c", "layer.o"), tmp_path)
    assert float(actual.split()[-1]) == pytest.approx(float(expected.split()[-1]), abs=0.11)
    needed = re.findall(r"U (\w+)", run([toolchain(target) + "nm", "layer.o"], tmp_path))
    assert needed and all(
        re.fullmatch(r"pthread_\w+|sched_yield|aligned_alloc|free|mem\w+|_GLOBAL\w+", x) for x in needed
    )


def test_an_exported_layer_gives_the_bits_of_a_compiled_one(runnable_target, rng):
    graph = gemmc.Graph()
    x, codes = graph.input("x", ("B", "S", 70), "bf16"), graph.input("codes", (3, 70), "u8")
    y = ops.linear(x, random_weights(rng, 33, 70, 4, 32).quantized, random(rng, (33,))) * graph.input("gain", ())
    graph.output(ops.reshape(y, (-1, 33)), ops.linear(codes, random_codes(rng, (5, 70), "s8")))
    inputs = random(rng, (2, 9, 70), "bf16"), random_codes(rng, (3, 70), "u8"), np.float32(0.5)
    exported, compiled = ExportedLayer(graph, runnable_target, 1), gemmc.compile(graph, runnable_target, 1)
    assert [each.tobytes() for each in exported(*inputs)] == [each.tobytes() for each in compiled(*inputs)]


@pytest.mark.parametrize("target", ["host", *UNDER_QEMU[:1]])
def test_layers_share_a_program_with_its_threads_and_forks(target, tmp_path):
    for name, value in ("ones", 1), ("twos", 2):
        gemmc.export(linear_graph(np.full((128, 256), value, np.float32)), tmp_path, name, target, threads=3)
    assert run(build(tmp_path, target, C_SOURCES / "threads.c", "ones.o", "twos.o"), tmp_path) == "all right"


@pytest.mark.parametrize("target", [name for name in TARGETS if "neon" not in name and "x86-64" in NATIVE])
@sampled
def test_the_header_knows_what_this_cpu_lacks(target, tmp_path):
    gemmc.export(linear_graph(ONES), tmp_path, target=target, threads=1)
    said = run(build(tmp_path, target, EXAMPLE / "main.c", "layer.o"), tmp_path)
    missing = [name for name in TARGETS[target] if name not in gemmc.machine.host.host().features]
    assert said == f"this CPU lacks {missing[0]}" if missing else said.startswith("the outputs sum")


@pytest.mark.parametrize(("cpu", "missing"), [("cortex-a72", "dotprod"), ("neoverse-n1", "i8mm")])
def test_the_header_knows_what_an_arm_cpu_lacks(cpu, missing, tmp_path):
    gemmc.export(linear_graph(ONES), tmp_path, target="neon-i8mm")
    program = build(tmp_path, "neon-i8mm", EXAMPLE / "main.c", "layer.o")[-1]
    assert run([tool("qemu-aarch64"), "-cpu", cpu, program], tmp_path) == f"this CPU lacks {missing}"


@pytest.mark.skipif("x86-64" not in NATIVE, reason="it needs a compiler for x86-64")
@pytest.mark.parametrize(("target", "said"), [("x86-64", "the outputs sum to"), ("avx2", "this CPU lacks avx2")])
def test_a_cpu_with_nothing_past_sse2(target, said, tmp_path, monkeypatch):
    run_the_example(target, tmp_path, monkeypatch)
    program = build(tmp_path, target, EXAMPLE / "main.c", "layer.o")
    assert run([tool("qemu-x86_64"), "-cpu", "Opteron_G1", *program], tmp_path).startswith(said)


def test_only_whole_weights_of_the_same_layer_are_loaded(tmp_path):
    for name, w in ("layer", ONES), ("twice", 2 * ONES), ("other", ONES.T):
        gemmc.export(linear_graph(w), tmp_path, name)
    whole = (tmp_path / "layer.weights").read_bytes()
    for name, contents in ("short", whole[:-1]), ("long", whole + b"\n"), ("empty", b""):
        (tmp_path / name).write_bytes(contents)
    program = build(tmp_path, "host", EXAMPLE / "main.c", "layer.o")
    for file, said in {
        "layer.weights": "sum to -768.0",
        "twice.weights": "sum to -1536.0",
        "other.weights": "not exported for this layer",
        "empty": "not exported for this layer",
        "short": "truncated",
        "long": "has grown",
        "absent": "cannot open",
        ".": "cannot read",
    }.items():
        assert said in run([*program, file], tmp_path)


def test_a_header_links_only_with_its_own_object(tmp_path):
    gemmc.export(linear_graph(ONES), tmp_path, threads=1)
    gemmc.export(linear_graph(ONES), tmp_path / "newer", threads=2)
    assert "layer_kernel_" in run([tool("gcc"), "-I.", EXAMPLE / "main.c", "newer/layer.o"], tmp_path)
    assert not (tmp_path / "a.out").exists()


def test_users_names_stay_text_in_the_header(rng):
    graph = gemmc.Graph()
    names = ["*/ #error /*", "int", "b\\", "??/", "größe", "*\\", "$name", "0"]
    graph.output(sum((graph.input(name, ("Ω", "t")) for name in names[1:]), graph.input(names[0], ("Ω", "t"))))
    layer, inputs = ExportedLayer(graph, "host"), [random(rng, (2, 3)) for _ in names]
    assert_close(layer(*inputs), sum(inputs))
    (layer.folder / "user.c").write_text('#include "layer.h"\n#include "layer.h"\nint main(void) { return 0; }\n')
    build(layer.folder, "host", "-std=c11", "-pedantic", "user.c")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        *(({"name": name}, "must be a C identifier") for name in ("../x", "a b", "1st", "", "é", "a\n", "a" * 65, 3)),
        ({"directory": None}, "the directory must be a path"),
        ({"directory": "a\0"}, "the directory must be a path"),
        ({"directory": os.devnull}, "cannot export to"),
        ({"directory": os.devnull + "\ud800"}, "cannot export to"),
        ({"target": "neon-dt"}, "did you mean neon-dot"),
        ({"graph": ONES}, "export takes a gemmc.Graph"),
    ],
)
def test_a_bad_argument_is_refused_and_nothing_is_written(options, message, tmp_path):
    with pytest.raises(gemmc.Error, match=message):
        gemmc.export(**{"graph": MATMUL, "directory": tmp_path / "out", **options})
    assert not list(tmp_path.iterdir())


def test_a_directory_in_the_way_stops_the_whole_export(tmp_path):
    (tmp_path / "layer.o").mkdir()
    with pytest.raises(gemmc.Error, match=r"layer\.o is a directory"):
        gemmc.export(MATMUL, tmp_path)
    assert [path.name for path in tmp_path.iterdir()] == ["layer.o"]


def test_a_failed_export_leaves_the_earlier_one(tmp_path, monkeypatch):
    gemmc.export(MATMUL, tmp_path)
    earlier = {path: path.read_bytes() for path in tmp_path.iterdir()}
    monkeypatch.setattr("gemmc.exporting.weights_file.WeightsFile.write", lambda *_: os.write(-1, b""))
    with pytest.raises(gemmc.Error, match="cannot export to"):
        gemmc.export(linear_graph(ONES), tmp_path)
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == earlier


def test_the_command_exports_mlir_with_its_constants(tmp_path, capsys):
    (tmp_path / "f.mlir").write_text(MATMUL, encoding="utf-8-sig", newline="\r\n")
    assert main(["export", str(tmp_path / "f.mlir"), "-o", str(tmp_path / "a" / "b"), "--name", "free"]) == 0
    assert "free.o" in capsys.readouterr().out
    (tmp_path / "user.c").write_text(
        '#include "a/b/free.h"\nint main(void) { void *w; float a[] = {1, 1, 1, 0, 0, 2}, c[] = {0, 1};\n'
        'if (free_load("a/b/free.weights", &w) || free_run(w, a, c, c)) return 1;\nprintf("%g %g", c[0], c[1]); }\n'
    )
    assert run(build(tmp_path, "host", "user.c", "a/b/free.o"), tmp_path) == "6 7"


def test_the_command_names_the_file_and_line_of_a_fault(tmp_path, capsys):
    (tmp_path / "f.mlir").write_text(MATMUL.replace("linalg.matmul", "linalg.matmull"))
    assert main(["export", str(tmp_path / "f.mlir"), "-o", str(tmp_path / "out")]) == 1
    assert f"{tmp_path / 'f.mlir'}:4:" in capsys.readouterr().err and not (tmp_path / "out").exists()


def test_a_layer_and_the_runtime_compile_for_macos(tmp_path, monkeypatch):
    monkeypatch.setattr("llvmlite.binding.get_process_triple", lambda: "arm64-apple-darwin24.0.0")
    graph = gemmc.Graph()  # with no constants, since nothing in that format could run here to pack them
    graph.output(ops.linear(graph.input("x", ("M", 512)), graph.input("w", (256, 512))))
    gemmc.export(graph, tmp_path, target="apple-m2", threads=4)
    code = (tmp_path / "layer.o").read_bytes()
    assert code[:8] == bytes.fromhex("cffaedfe0c000001") and b"_layer_kernel" in code and b"_gemmc_parallel_for" in code
