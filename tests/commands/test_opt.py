"""`gemmc-opt` against real layers. `lit_tests/` has its flags and each pass on its own."""

import shlex
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
from helpers import random
from machines import NATIVE
from matrix import IS_WHOLE_MATRIX, sampled

import gemmc
from gemmc import Blocking, ops
from gemmc.commands.opt import main
from gemmc.commands.pass_flags import PASSES
from gemmc.passes.dialect.gemm import Gemm
from gemmc.passes.pipeline import PIPELINE
from gemmc.passes.tile.tile_cache import TileCache


def network(rng, dtype):
    graph = gemmc.Graph()
    x = graph.input("x", ("B", "S", 37), dtype)
    hidden = ops.gelu(ops.linear(x, random(rng, (70, 37), dtype), random(rng, 70, dtype)))
    hidden = hidden + graph.input("position", ("S", 70), dtype)
    graph.output(hidden, ops.transpose(ops.silu(hidden @ graph.input("w", (70, 9), dtype)), (0, 2, 1)))
    return graph


@pytest.fixture
def save(tmp_path):
    def save(text):
        (tmp_path / "layer.mlir").write_text(text)
        return str(tmp_path / "layer.mlir")

    return save


@pytest.mark.parametrize(
    ("dtype", "options"),
    [
        ("f32", {}),
        ("bf16", {"target": "avx512-bf16", "threads": 7}),
        ("f16", {"target": "avx2", "blocking": Blocking((2, 1, 2), (12, 32, 16), (4, 16))}),
    ],
)
@sampled
def test_a_layers_ir_gives_its_very_assembly(dtype, options, save, rng, capsys):
    layer = gemmc.compile(network(rng, dtype), **options)
    assert main([save(layer.ir()), "--gemmc-pipeline", "--emit=asm"]) == 0
    assert capsys.readouterr().out == layer.asm()


def test_each_pass_needs_only_the_text_that_the_last_one_printed(save, rng, capsys):
    layer = gemmc.compile(network(rng, "f16"), threads=3)
    text = layer.ir()
    for step in PIPELINE:
        assert main([save(text), f"--{step.name}"]) == 0
        text = capsys.readouterr().out
    assert text == layer.ir(after="lower-to-llvm")


def assert_every_stage_runs(layer, save, capsys):
    """The whole matrix runs what each pass makes of the last one's text. A default run tries only two stages."""

    def assert_runs_after(name):
        assert main([save(layer.ir()), f"--gemmc-pipeline=until={name}", "--run"]) == 0, name
        assert "the numbers agree" in capsys.readouterr().err

    if not IS_WHOLE_MATRIX:
        assert_runs_after("tile-registers")  # gemmc's own ops are decomposed
        assert_runs_after(PIPELINE[-1].name)
        return
    text = layer.ir()
    for name in (step.name for step in PIPELINE):
        assert main([save(text), f"--{name}"]) == 0
        if text != (text := capsys.readouterr().out):
            assert_runs_after(name)
    assert text == layer.ir(after=PIPELINE[-1].name)


@sampled
@pytest.mark.parametrize(
    ("dtype", "target", "blocking"),
    [
        ("f32", "host", None),
        ("bf16", "amx", Blocking(threads=(2, 2, 1))),
        ("f16", "avx2", Blocking((2, 1, 2), (12, 32, 16), (2, 16))),
    ],
)
def test_every_stage_runs_and_gives_the_same_numbers(dtype, target, blocking, save, rng, capsys):
    assert_every_stage_runs(gemmc.compile(network(rng, dtype), target, blocking=blocking, emulate=True), save, capsys)


def test_every_stage_of_a_batch_and_a_group_runs(save, rng, capsys):
    graph = gemmc.Graph()
    x = graph.input("x", ("S", "B", 20), "f32")
    q, gate, up = (ops.linear(x, random(rng, (18, 20), scale=0.2)) for _ in range(3))
    graph.output(ops.transpose(q, (1, 2, 0)) @ ops.transpose(ops.silu(gate) * up, (1, 0, 2)))
    assert_every_stage_runs(gemmc.compile(graph, blocking=Blocking(threads=(1, 2, 2), register=(2, 16))), save, capsys)


@pytest.mark.parametrize(
    ("bits", "activations", "target"), [(4, None, "avx2"), (4, "int8-block", "amx"), (8, "int8", "host")]
)
@sampled
def test_every_stage_of_a_quantized_layer_runs(bits, activations, target, save, rng, capsys):
    graph = gemmc.Graph()
    w = gemmc.quantize_weight(rng.standard_normal((19, 70)), bits, 32, symmetric=bool(activations))
    graph.output(ops.relu(ops.linear(graph.input("x", ("M", 70), "f32"), w, activations=activations)))
    is_on_tiles = target == "amx" or (target == "host" and "amx" in NATIVE)
    blocking = Blocking((1, 2, 2), (64, 16, 32), None if is_on_tiles else (2, 16))
    assert_every_stage_runs(gemmc.compile(graph, target, blocking=blocking, emulate=True), save, capsys)


def test_run_catches_a_pass_that_changes_the_numbers(save, rng, capsys, monkeypatch):
    def drops_the_end_of_k(gemm):
        m, n, k = gemm.sizes[-3:]
        return m, n, k - 1

    path = save(gemmc.compile(network(rng, "f32")).ir(after="extract-kernels"))
    monkeypatch.setattr(Gemm, "extents", property(drops_the_end_of_k))
    assert main([path, "--tile-cache", "--run"]) == 1
    assert "the numbers differ (result 0" in capsys.readouterr().err


def test_an_internal_failure_names_the_pass_and_saves_a_reproducer(rng, capsys, monkeypatch, tmp_path):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    monkeypatch.setenv("GEMMC_CACHE", "0")
    with monkeypatch.context() as broken:
        broken.setattr(TileCache, "run", lambda *_: 1 / 0)
        with pytest.raises(gemmc.Error, match="internal failure in the pass tile-cache: ZeroDivisionError") as failure:
            gemmc.compile(network(rng, "f32"))
        command = shlex.split(str(failure.value).rpartition("gemmc-opt ")[2])
        assert Path(command[0]).parent == tmp_path
        assert main(command) == 1
        shown = capsys.readouterr().err
        assert "internal failure in the pass tile-cache" in shown
        assert "Traceback" in shown and f'File "{__file__}"' in shown
        assert main([command[0], "--run-reproducer"]) == 1
        assert "internal failure in the pass tile-cache" in capsys.readouterr().err
    assert main(command) == 0


def test_run_reports_a_crash(save):
    text = """func.func @layer(%x: memref<4xf32>, %y: memref<4xf32> {gemmc.role = "output"}) {
      %far = arith.constant 0x100000000000 : index
      %zero = arith.constant 0.0 : f32
      memref.store %zero, %y[%far] : memref<4xf32>
      return
    }"""
    done = subprocess.run([Path(sys.executable).with_name("gemmc-opt"), save(text), "--run"], capture_output=True)
    assert done.returncode == 1 and b"the compiled code crashed" in done.stderr


@pytest.mark.parametrize(
    "flags",
    [
        ["--one-shot-bufferize"],
        ["--one-shot-bufferize=bufferize-function-boundaries"],
        ["--gemmc-pipeline=until=bufferize", "--decompose", "--buffer-deallocation-pipeline"],
        ["--gemmc-pipeline=until=tile-cache", "--canonicalize", "--cse"],
    ],
)
def test_run_follows_upstreams_passes(flags, save, rng, capsys):
    assert main([save(gemmc.compile(network(rng, "f32")).ir()), *flags, "--run"]) == 0
    assert "the numbers agree" in capsys.readouterr().err


def test_help_has_every_pass_and_option(capsys):
    with pytest.raises(SystemExit):
        main(["--help"])
    text = capsys.readouterr().out
    for name, kind in PASSES.items():
        assert f"--{name} " in text and all(f"{option}=" in text for option in kind.options())


def test_every_pass_has_its_own_file_and_lit_tests():
    root = Path(__file__).parents[2]
    for name in PASSES:
        [source] = (root / "passes").glob(f"*/{name.replace('-', '_')}.py")
        tests = "".join(path.read_text() for path in (root / "lit_tests" / source.parent.name / name).glob("*.mlir"))
        assert "FileCheck" in tests and "--run" in tests and "error" in tests, name
