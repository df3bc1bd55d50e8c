"""The cache of compiled code."""

import os
import re
import shutil
import signal
import stat
import subprocess
import sys
import warnings
from pathlib import Path

import numpy as np
import pytest
from helpers import assert_is_product, linear_graph, random, run_python

import gemmc
from gemmc import ops
from gemmc.commands.main import main
from gemmc.lowering import stages as lowering
from gemmc.storage import cache

pytestmark = pytest.mark.usefixtures("empty_cache")

W = np.ones((19, 7), np.float32)
PROGRAM = """
import sys, numpy as np, gemmc
graph = gemmc.Graph()
graph.output(gemmc.ops.linear(graph.input("x", ("M", 7)), np.ones((19, 7), np.float32)))
layer = gemmc.compile(graph)
assert (layer(np.ones((3, 7), np.float32)) == 7).all() and "GEMM 0" in layer.explain() and layer.asm()
print("compiled" if {"torch_mlir", "sympy"} & set(sys.modules) else "cached")
"""


@pytest.fixture
def builds(monkeypatch):
    """The source of each kernel that has been compiled."""
    seen, build = [], lowering.build
    monkeypatch.setattr(lowering, "build", lambda source: seen.append(source) or build(source))
    return seen


def compile_and_check():
    assert (gemmc.compile(linear_graph(W))(np.ones((3, 7), np.float32)) == 7).all()


def entries(folder):
    return sorted((folder / "code").iterdir())


def test_layers_that_differ_only_in_their_weights_share_a_kernel(builds, rng):
    for w in random(rng, (2, 5, 7)):
        x = random(rng, (3, 7))
        assert_is_product(gemmc.compile(linear_graph(w))(x), x, w, "f32")
    assert len(builds) == 1


def test_all_that_shapes_the_code_is_in_the_key(monkeypatch):
    class Built(Exception):
        pass

    def key(function=lambda x: ops.linear(x, W), name="x", rows="M", dtype="f32", **options):
        graph = gemmc.Graph()
        graph.output(function(graph.input(name, (rows, 32 if "wide" in name else 7), dtype)))
        with pytest.raises(Built) as stopped:
            gemmc.compile(graph, **{"threads": 1} | options)
        return str(stopped.value)

    def stop(key, build):
        raise Built(repr(key))

    def quantized(*arguments, **options):
        return key(lambda x: ops.linear(x, gemmc.quantize_weight(np.eye(32), *arguments), **options), "wide")

    monkeypatch.setattr("gemmc.driver.building.cached", stop)
    keys = [key(), key(name="y"), key(rows="S"), key(rows=3), key(dtype="f16"), key(threads=2), key(target="x86-64")]
    keys += [key(target="amx"), key(target="amx", emulate=True), key(blocking=gemmc.Blocking(max_k_slices=1))]
    keys += [key(lambda x, c=c: x * c) for c in (0.0, -0.0, 1 + 2**-23, 1)]
    keys += [
        key(lambda x: ops.linear(x, W.astype(np.float16))),
        key(lambda x: ops.leaky_relu(x, 0.5)),
        key(ops.leaky_relu),
    ]
    keys += [quantized(4), quantized(8), quantized(4, 16), quantized(4, 16, False), quantized(4, activations="int8")]
    monkeypatch.setenv("GEMMC_TARGET", "x86-64" if os.uname().machine == "x86_64" else "neon")
    assert len({*keys, key()}) == len(keys) + 1


def test_a_change_to_the_compilers_source_is_a_miss(tmp_path):
    shutil.copytree(Path(gemmc.__file__).parent, tmp_path / "gemmc")
    assert [run_python(PROGRAM, cwd=tmp_path) for _ in range(2)] == ["compiled\n", "cached\n"]
    with (tmp_path / "gemmc" / "passes" / "machine" / "blocking.py").open("a") as file:
        file.write("\n")
    assert run_python(PROGRAM, cwd=tmp_path) == "compiled\n"


def test_the_version_of_mlir_is_found():
    assert len(cache._mlir_version()) == 1


def test_eight_processes_fill_one_cache_and_a_ninth_reads_it():
    """They are forked once the compiler is loaded, so they all reach the cache together."""
    script = """
import multiprocessing, sys, gemmc.lowering.stages
fillers = [multiprocessing.get_context("fork").Process(target=exec, args=(sys.argv[1], {})) for _ in range(8)]
for each in fillers:
    each.start()
sys.exit(any([each.join() or each.exitcode for each in fillers]))
"""
    assert len(re.findall("compiled|cached", run_python(script, PROGRAM))) == 8  # their lines may run together
    assert run_python(PROGRAM) == "cached\n"


def test_a_process_that_is_killed_in_a_write_harms_no_later_one(empty_cache):
    """The limit on a file's size kills it part of the way through its first entry."""
    killer = "import resource, signal; signal.signal(signal.SIGXFSZ, signal.SIG_DFL)\n"
    killer += "resource.setrlimit(resource.RLIMIT_CORE, (0, 0)); resource.setrlimit(resource.RLIMIT_FSIZE, (999, 999))"
    assert subprocess.run([sys.executable, "-B", "-c", killer + PROGRAM]).returncode == -signal.SIGXFSZ
    assert [path.stat().st_size for path in entries(empty_cache)] == [999]
    assert [run_python(PROGRAM) for _ in range(2)] == ["compiled\n", "cached\n"]


def flip_a_bit(path):
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 1
    path.write_bytes(content)


DAMAGE = {
    "truncated": lambda path: os.truncate(path, path.stat().st_size - 1),
    "empty": lambda path: os.truncate(path, 0),
    "altered": flip_a_bit,
    "another entry": lambda path: shutil.copy(min(path.parent.iterdir(), key=os.path.getsize), path),
    "writable by others": lambda path: path.chmod(0o666),
    "a pipe": lambda path: [path.unlink(), os.mkfifo(path)],
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_entry_is_rebuilt(damage, builds, empty_cache):
    compile_and_check()
    DAMAGE[damage](max(entries(empty_cache), key=os.path.getsize))
    for _ in range(2):
        cache._in_memory.clear()
        compile_and_check()
        assert len(builds) == 2


def test_the_cache_is_private(empty_cache):
    old = os.umask(0)
    try:
        compile_and_check()
    finally:
        os.umask(old)
    assert {stat.S_IMODE(path.stat().st_mode) for path in (empty_cache, *empty_cache.rglob("*"))} == {0o700, 0o600}


def test_a_folder_that_cannot_be_written_costs_one_warning(builds, empty_cache):
    empty_cache.write_text("a file, where the folder should be")
    with pytest.warns(UserWarning, match="cannot write to its cache") as caught:
        for _ in range(2):
            compile_and_check()
    assert len(caught) == len(builds) == 1


def test_a_full_disk_costs_one_warning_and_leaves_nothing(empty_cache):
    limit = "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (999, 999))"
    done = subprocess.run([sys.executable, "-B", "-c", limit + PROGRAM], capture_output=True, text=True)
    assert (done.stdout, done.stderr.count("cannot write to its cache")) == ("compiled\n", 1)
    assert entries(empty_cache) == []


def test_the_switch_turns_it_off(builds, empty_cache, monkeypatch):
    monkeypatch.setenv("GEMMC_CACHE", "0")
    for _ in range(2):
        compile_and_check()
    assert len(builds) == 2 and not empty_cache.exists()
    monkeypatch.setenv("GEMMC_CACHE", "off")
    with pytest.raises(gemmc.Error, match="GEMMC_CACHE must be 0 or 1, not 'off'"):
        compile_and_check()


def test_the_default_folder_is_the_platforms(monkeypatch, tmp_path):
    monkeypatch.delenv("GEMMC_CACHE_DIR")
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.delenv("XDG_CACHE_HOME", raising=False)
    assert cache.code_folder() == tmp_path / ("Library/Caches" if sys.platform == "darwin" else ".cache") / "gemmc/code"


def test_the_least_recently_used_go_when_it_is_full(empty_cache, monkeypatch):
    monkeypatch.setattr(cache, "MOST_ON_DISK", 3500)
    monkeypatch.setattr(cache, "_MOST_IN_MEMORY", 1500)
    built = []
    with warnings.catch_warnings(action="error"):
        for number in 0, 1, 2, 0, 3, 0, 1:
            for path in empty_cache.glob("code/*"):  # a file system's clock may be coarse
                os.utime(path, (0, path.stat().st_mtime - 10))
            assert cache.cached((number,), lambda n=number: built.append(n) or bytes([n]) * 1000)[0] == number
    assert built == [0, 1, 2, 3, 1] and len(entries(empty_cache)) == 3 and len(cache._in_memory) == 1


@pytest.mark.parametrize("has_tally", [True, False])
def test_small_entries_seldom_list_the_folder_and_never_overfill_it(empty_cache, monkeypatch, has_tally):
    monkeypatch.setattr(cache, "MOST_ON_DISK", most := 1 << 20)
    listings, files_in = [], cache.files_in
    monkeypatch.setattr(cache, "files_in", lambda folder: listings.append(folder) or files_in(folder))
    for number in range(10):
        cache.cached(("large", number), lambda: bytes(100_000))
    if not has_tally:
        (empty_cache / "code.tally").mkdir()
    listings.clear()
    for number in range(170):
        cache.cached(("small", number), lambda: bytes(900))
        assert 0.85 * most < sum(path.stat().st_size for path in entries(empty_cache)) <= most
    assert len(listings) == (10 if has_tally else 170)


def test_what_other_processes_wrote_counts_towards_the_next_trim(empty_cache):
    program = "from gemmc.storage import cache; cache.MOST_ON_DISK = 2**20; cache.cached(({},), lambda: bytes(10_000))"
    (empty_cache / "code").mkdir(parents=True, exist_ok=True)
    (oldest := empty_cache / "code" / f"{'0' * 64}.bin").write_bytes(bytes(1_030_000))
    os.utime(oldest, (0, 0))
    run_python(program.format(1))
    assert oldest.exists()
    run_python(program.format(2))
    assert not oldest.exists() and len(entries(empty_cache)) == 2


def test_the_command_shows_and_clears_only_its_own_files(empty_cache, capsys):
    compile_and_check()
    (empty_cache / "tuning").mkdir()
    kept = [empty_cache / "code" / "notes.txt", empty_cache / "tuning" / f"{'0' * 64}.json"]
    for path in kept:
        path.write_text("{}")
    assert main(["cache", "info"]) == 0
    assert f"folder  {empty_cache}\ncode    4 entries in" in capsys.readouterr().out
    assert main(["cache", "clear"]) == 0 and sorted(empty_cache.glob("*/*")) == kept
    assert main(["cache", "clear", "--tuning"]) == 0 and sorted(empty_cache.glob("*/*")) == kept[:1]
