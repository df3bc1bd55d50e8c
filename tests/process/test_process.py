"""gemmc as a guest in a process: its systems, its progress bars, paths, and the settings that it leaves alone."""

import gc
import io
import os
import pty
import select
import sys
import termios
import threading
from pathlib import Path

import llvmlite.binding as llvm
import pytest
from gpus import has_device
from helpers import run_python

import gemmc
from gemmc.commands.main import main
from gemmc.commands.opt import main as opt
from gemmc.machine import jit
from gemmc.passes.ir.mlir import context
from gemmc.process.progress import progress_bar

ROOT = Path(__file__).parents[2]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ("sys.platform = 'win32'; del os.fork, os.register_at_fork, os.uname", "Windows (use WSL 2)"),
        ("sys.platform = 'freebsd14'", "freebsd14"),
        ("del os.fork, os.register_at_fork", "a system without fork"),
        ("platform.machine = lambda: 'riscv64'", "the architecture riscv64"),
        ("sys.maxsize = 2**31 - 1", "a 32-bit Python"),
        ("sys.implementation.name = 'pypy'", "the interpreter pypy"),
    ],
)
def test_an_unsupported_system_says_so(change, message):
    script = f"import os, platform, sys\n{change}\ntry: import gemmc\nexcept ImportError as error: print(error)"
    assert run_python(script).startswith(f"{message} is not supported: gemmc needs Linux or macOS")


@pytest.mark.parametrize(("switch", "is_drawn"), [("", True), ("0", True), ("1", False), ("True", False)])
def test_a_bar_on_a_terminal_obeys_tqdm_disable(switch, is_drawn, monkeypatch):
    screen, terminal = pty.openpty()
    termios.tcsetwinsize(terminal, (24, 80))
    monkeypatch.setenv("TQDM_DISABLE", switch)
    with open(screen, "rb", buffering=0) as shown, open(terminal, "w") as stderr:
        monkeypatch.setattr(sys, "stderr", stderr)
        assert list(progress_bar(range(3), "working")) == [0, 1, 2]
        print("end", file=stderr, flush=True)
        text = b""
        while b"end" not in text and select.select([shown], [], [], 60)[0]:
            text += shown.read(4096)
    assert (b"working" in text) == is_drawn


@pytest.mark.parametrize("stderr", [io.StringIO(), None])
def test_there_is_no_bar_anywhere_else(stderr, monkeypatch):
    monkeypatch.setattr(sys, "stderr", stderr)
    assert list(progress_bar(range(3), "working")) == [0, 1, 2]
    assert not (stderr and stderr.getvalue())


def test_every_bar_is_made_in_one_place():
    sources = [path for folder in ("gemmc", "benchmarks", "examples") for path in (ROOT / folder).rglob("*.py")]
    assert {path.name for path in sources if "from tqdm" in path.read_text()} == {"progress.py"}


@pytest.mark.parametrize("path", ["layer.mlir", "my layers/layer", "README.md", "Makefile", b"a.mlir"])
def test_a_path_in_place_of_a_graph(path, tmp_path, monkeypatch):
    monkeypatch.chdir(ROOT)
    for call in gemmc.compile, gemmc.reference, lambda graph: gemmc.export(graph, tmp_path):
        with pytest.raises(gemmc.Error, match=r"takes a gemmc\.Graph.*, but '.*' is a path; "):
            call(path)


def test_a_models_path_and_text_that_is_no_path():
    with pytest.raises(gemmc.Error, match=r"is a path; read a model's weights with gemmc\.load_weights"):
        gemmc.compile("model.gguf", "sm_80")
    with pytest.raises(gemmc.Error, match=r"is a path; make a graph of it with gemmc\.from_onnx"):
        gemmc.compile("model.onnx")
    for text in "", "// see layer.mlir", "func.func", "nonsense", "func.func @f(%x: tensor<4xf32>) // a/b":
        with pytest.raises(gemmc.Error) as refusal:
            gemmc.compile(text)
        assert "path" not in str(refusal.value)


@pytest.mark.parametrize("command", [opt, lambda words: main(["export", *words])])
def test_the_commands_tell_a_path_from_text(command, tmp_path, capsys):
    (listing := tmp_path / "listing").write_text("layer.mlir\n")
    for argument, message in [
        (str(listing), "must hold MLIR text, but 'layer.mlir' is a path"),
        ("model.gguf", "is the path of a model"),
        ("func.func @f() { return }", "expected the path of a file, but got MLIR text"),
    ]:
        assert command([argument]) == 1 and message in capsys.readouterr().err


def test_the_process_is_left_as_it_was():
    script = """
import ctypes, gc, locale, logging, multiprocessing, os, pickle, random, sys, tempfile, threading, warnings
import numpy as np, threadpoolctl

def through_libc(function, *arguments):
    getattr(ctypes.CDLL(None), function)(*arguments, buffer := ctypes.create_string_buffer(256))
    return buffer.raw

def settings():
    return {
        "subnormals": (np.float32(1e-40) * np.float32(1)).tobytes(),
        "rounding": ctypes.CDLL(None).fegetround(),
        "signals": [through_libc("sigaction", number, None)[:8] for number in range(1, 32)],
        "environment": {name: value for name, value in os.environ.items() if name != "PYOPENCL_HOME"},
        "numpy": (np.geterr(), np.get_printoptions(), np.random.get_state()[1].tobytes()),
        "python": (random.getstate(), sys.getrecursionlimit(), sys.getdlopenflags(), sys.path[:], os.getcwd()),
        "messages": (warnings.filters[:], logging.root.handlers[:], locale.setlocale(locale.LC_ALL)),
        "switch interval": sys.getswitchinterval(),
        "collector": (gc.isenabled(), gc.get_threshold(), gc.get_freeze_count()),
        "threads": (threading.active_count(), multiprocessing.get_start_method(allow_none=True)),
        "blas": [each["num_threads"] for each in threadpoolctl.threadpool_info() if each["user_api"] == "blas"],
    }

before = settings()
import gemmc
graph, x = gemmc.Graph(), np.ones((1, 16), np.float32)
graph.output(gemmc.ops.linear(graph.input("x", (1, 16)), np.ones((16, 16), np.float32)))
pickle.loads(pickle.dumps(gemmc.compile(graph, threads=2, tune=0.01)))(x)
gemmc.reference(graph, x), gemmc.quantize_weight(x, "fp8")
for target in sys.argv[1:]:
    gemmc.compile(graph, target)(x)
print([name for name, value in settings().items() if value != before[name]])
"""
    environment = os.environ | {"GEMMC_CACHE": "0"}
    assert run_python(script, *["opencl"] * has_device("opencl"), env=environment) == "[]\n"


def test_the_collector_keeps_running_for_other_threads():
    seen = []

    def look():
        with context():
            seen.append(gc.isenabled())

    (thread := threading.Thread(target=look)).start()
    thread.join()
    assert seen == [True]


def test_another_user_of_llvm_gets_the_code_that_it_would_have():
    loop = "define void @f(ptr %p) {\n  br label %a\na:\n  store volatile i8 0, ptr %p\n  br label %a\n}"
    ours, machine = jit.assembly(loop, ["sse2"]), llvm.Target.from_triple("x86_64-linux-gnu").create_target_machine()
    assert ".p2align\t6" in ours and ".p2align\t6" not in machine.emit_assembly(llvm.parse_assembly(loop))
