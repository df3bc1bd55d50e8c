"""The autotuner. Its clock is replaced, so that no test depends on what is really faster."""

import json
import pickle
import re
import sys
from dataclasses import replace

import numpy as np
import pytest
from helpers import assert_close, assert_is_product, linear_graph, random, run_python
from machines import NATIVE
from matrix import sampled

import gemmc
from gemmc import Blocking, ops
from gemmc.commands.main import main
from gemmc.machine import jit
from gemmc.machine.options import Options
from gemmc.machine.targets import resolve_target
from gemmc.passes.ir import mlir
from gemmc.passes.machine.choices import Choice, Schedule
from gemmc.tuning import search, timing
from gemmc.tuning.candidates import Candidates, is_legal, with_choice
from gemmc.tuning.extraction import sites_of

pytestmark = pytest.mark.usefixtures("empty_cache")

W = random(np.random.default_rng(1), (200, 1024), scale=1 / 32)


class Clock:
    """`time_of(schedule, sample)` stands for a measurement. The code still runs when its numbers are checked."""

    def __init__(self):
        self.time_of, self.samples = lambda schedule, sample: 1, []


@pytest.fixture(scope="module", autouse=True)
def _cheap_candidates():
    """Many tests try the same ones, which are compiled once. No timing counts, so weights need not outgrow a cache."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(timing, "lower_probe", once_for_equal_arguments(timing.lower_probe))
        patch.setattr(jit, "object_code", once_for_equal_arguments(jit.object_code))
        patch.setattr(timing, "_MOST_POOL", 4 << 20)
        yield


def once_for_equal_arguments(function):
    results = {}

    def remembering(*arguments):
        if (key := repr(arguments)) not in results:
            results[key] = function(*arguments)
        return results[key]

    return remembering


@pytest.fixture
def clock(monkeypatch):
    fake, measure = Clock(), timing.Bench.seconds

    def seconds(bench, contender, sample, burst=None):
        if burst == 0:
            return measure(bench, contender, sample, 0)
        fake.samples.append(sample)
        return 1e-4 * fake.time_of(next(key for key, each in bench._contenders.items() if each is contender), sample)

    monkeypatch.setattr(timing.Bench, "seconds", seconds)
    monkeypatch.setattr(search, "_BEST_FEW", 1)
    return fake


def slices_k(schedule):
    return any(choice.threads and choice.threads.k > 1 for _, choice in schedule.classes)


def test_each_class_keeps_what_is_clearly_faster_and_later_compiles_use_it(clock, empty_cache, rng, capsys):
    def time_of(schedule, sample):
        has_cache = any(choice.cache for _, choice in schedule.classes)
        return 0.8 if (slices_k(schedule) and sample.m == 1) or (has_cache and sample.m > 256) else 1

    clock.time_of = time_of
    tuned = gemmc.compile(linear_graph(W), threads=2, tune=True)
    assert not capsys.readouterr().err  # which is no terminal
    assert {sample.m for sample in clock.samples if sample.from_memory} == {1, 3, 8, 32}
    [stored] = (json.loads(path.read_text()) for path in (empty_cache / "tuning").iterdir())
    assert (stored["format"], stored["complete"]) == (2, True)
    assert [sorted(each) for each in stored["schedule"]["classes"]] == [
        ["rows", "threads"],
        ["rows"],
        ["cache", "rows"],
    ]

    # Another epilogue, other weights, and no `tune`.
    clock.samples.clear()
    graph = gemmc.Graph()
    graph.output(ops.linear(graph.input("x", ("M", 1024)), 2 * W) * 0.5)
    for layer in tuned, gemmc.compile(graph, threads=2), gemmc.compile(linear_graph(W), threads=2, tune=True):
        explained = layer.explain()
        assert "1x1x2 (M x N x K): as tuned" in explained and "(Mc x Nc x Kc): as tuned" in explained
        assert "M = 1, threads 1x1x2: faster (80.0 us for 100.0 at M = 1)" in explained
        for m in 0, 1, 2, 256, 257:
            x = random(rng, (m, 1024))
            assert_is_product(layer(x, out=np.full((m, 200), np.nan, np.float32)), x, W, "f32")
    assert not clock.samples
    assert "tuned" not in gemmc.compile(graph, threads=3).explain()
    gemmc.export(graph, empty_cache.parent, threads=2)
    assert "as tuned" in (empty_cache.parent / "layer.h").read_text()


@pytest.mark.parametrize(
    "time_of",
    [
        lambda schedule, sample: 1 if schedule == Schedule() else 0.975,
        lambda schedule, sample: 1 if schedule == Schedule() else 0.5 if sample.from_memory else 1.05,
    ],
    ids=["by too little", "only from memory"],
)
def test_the_default_stays_unless_another_is_clearly_faster(time_of, clock):
    clock.time_of = time_of
    layer = gemmc.compile(linear_graph(W, rows=4), threads=2, tune=True)
    assert "kept the default" in layer.explain() and "gemmc.tuned" not in layer.ir() and clock.samples


@pytest.mark.parametrize("lucky", [lambda schedule: schedule.tile, slices_k], ids=["kernel", "grid"])
def test_a_winner_that_cannot_win_again_is_dropped(lucky, clock, monkeypatch):
    def review(self):
        clock.time_of = lambda schedule, sample: 1
        return real_review(self)

    real_review = search._Search._review
    monkeypatch.setattr(search._Search, "_review", review)
    clock.time_of = lambda schedule, sample: 0.8 if lucky(schedule) else 1
    explained = gemmc.compile(linear_graph(W, rows=4), threads=2, tune=True).explain()
    assert ": faster" in explained and ", again: not clearly faster" in explained and "kept the default" in explained


def test_a_candidate_with_wrong_numbers_is_never_kept(clock, monkeypatch):
    def spoil(bench, contender, m):
        sums = real_sums(bench, contender, m)
        sums[0][-1] += contender is not bench.default
        return sums

    real_sums = timing.Bench._sums
    monkeypatch.setattr(timing.Bench, "_sums", spoil)
    clock.time_of = lambda schedule, sample: 1 if schedule == Schedule() else 0.1
    with pytest.warns(UserWarning, match="is wrong"):
        explained = gemmc.compile(linear_graph(W, rows=4), tune=True).explain()
    assert "kept the default" in explained and "wrong at M = 4" in explained


def test_ctrl_c_keeps_what_was_learned_and_a_later_call_goes_on(clock, rng, capsys):
    def time_of(schedule, sample):
        if schedule.classes:
            raise KeyboardInterrupt
        return 0.5 if schedule.tile else 1

    clock.time_of, graph, x = time_of, linear_graph(W, rows=20), random(rng, (20, 1024))
    for layer in gemmc.compile(graph, threads=2, tune=True), gemmc.compile(graph, threads=2):
        assert "registers: as tuned" in layer.explain() and "tried 1 in" in layer.explain()
        assert_is_product(layer(x), x, W, "f32")
    assert "tuning was interrupted" in capsys.readouterr().err
    clock.time_of = lambda schedule, sample: 0.5 if schedule.tile else 1
    explained = gemmc.compile(graph, threads=2, tune=True).explain()
    assert "registers: as tuned" in explained and "more left to try" not in explained


def test_the_search_stops_when_its_seconds_are_spent(clock, monkeypatch):
    ticks = iter(range(10**6))
    monkeypatch.setattr(search.time, "perf_counter", lambda: next(ticks) / 10)
    [record] = gemmc.compile(linear_graph(W), threads=2, tune=5)._tuning.records
    assert 4 <= record.seconds < 6 and record.trials and not record.is_complete


def test_a_short_budget_goes_to_the_largest_problem_even_with_no_stderr(clock, monkeypatch):
    monkeypatch.setattr("sys.stderr", None)
    graph = gemmc.Graph()
    graph.output(*(ops.linear(graph.input(f"x{n}", (1, 1024)), W[:n]) for n in (8, 200, 16)))
    records = gemmc.compile(graph, threads=1, tune=3.9)._tuning.records
    assert [record.seconds > 0 for record in records] == [False, True, False]


def test_ctrl_c_is_never_raised_inside_a_walk_of_the_ir():
    """MLIR would turn it into a RuntimeError. Python raises it only in Python code."""
    frames = []
    with mlir.context():
        module = mlir.ir.Module.parse("func.func @f() { return }")
        mlir.find_all(module, mlir.func.FuncOp)  # which makes its patterns
        sys.setprofile(lambda frame, event, _: frames.append(frame.f_code.co_qualname) if event == "call" else None)
        found = mlir.find_all(module), mlir.find_all(module, mlir.func.FuncOp)
        sys.setprofile(None)
        assert list(map(len, found)) == [3, 1]
    assert set(frames) <= {"walk", "find_all", "find_all.<locals>.<listcomp>", "remembered.<locals>.look_up"}


def test_what_blocking_names_is_not_tuned(clock):
    blocking = Blocking(cache=(8, 64, 64), register=(2, 16), max_k_slices=1)
    [record] = gemmc.compile(linear_graph(W, rows=40), threads=2, tune=True, blocking=blocking)._tuning.records
    grid, fetching = (trial.candidate for trial in record.trials)
    assert grid in ("threads 2x1x1", "threads 1x2x1")
    has_streams = resolve_target("host", 2).lanes == 16  # so many rows read one stream of shorter vectors
    assert fetching in (("up to 1 stream", "up to 2 streams") if has_streams else ("16384 bytes prefetched",))


def test_a_pickle_carries_its_results(clock, empty_cache):
    clock.time_of = lambda schedule, sample: 0.5 if slices_k(schedule) else 1
    layer = gemmc.compile(linear_graph(W, rows=1), threads=2, tune=True)
    assert main(["cache", "clear", "--tuning"]) == 0
    assert "as tuned" in layer.explain() and pickle.loads(pickle.dumps(layer)).explain() == layer.explain()


def test_a_tuned_hit_loads_no_mlir(clock):
    clock.time_of = lambda schedule, sample: 0.5 if slices_k(schedule) else 1
    gemmc.compile(linear_graph(W, rows=1), threads=2, tune=True)
    script = """
import sys, numpy as np, gemmc
graph = gemmc.Graph()
graph.output(gemmc.ops.linear(graph.input("x", (1, 1024)), np.ones((200, 1024), np.float32)))
print("as tuned" in gemmc.compile(graph, threads=2, tune=True).explain(), "torch_mlir" in sys.modules)
"""
    assert run_python(script) == "True False\n"


SPOILED = {
    "cannot be read as JSON": lambda text: text[:-5],
    "is damaged: a tuned threads must be 3 numbers": lambda text: text.replace('"threads": [', '"threads": [1, '),
    "is damaged: it needs a number of seconds": lambda text: text.replace('"complete": true', '"complete": "no"'),
    "cannot run on this target": lambda text: text.replace('"threads": [\n     1', '"threads": [\n     9'),
    "has format version 3, and this gemmc reads up to 2": lambda text: text.replace('"format": 2', '"format": 3'),
}


@pytest.mark.parametrize("message", SPOILED)
def test_a_result_that_cannot_be_used_costs_a_warning(message, clock, empty_cache):
    clock.time_of, graph = lambda schedule, sample: 0.5 if slices_k(schedule) else 1, linear_graph(W, rows=1)
    gemmc.compile(graph, threads=2, tune=True)
    [path] = (empty_cache / "tuning").iterdir()
    path.write_text(spoiled := SPOILED[message](path.read_text()))
    with pytest.warns(UserWarning, match=message):
        assert "as tuned" not in gemmc.compile(graph, threads=2).explain()
        gemmc.compile(graph, threads=2, tune=True)
    assert (path.read_text() == spoiled) == ("version" in message)  # a later release's is not overwritten


def graphs(rng):
    def quantized(dtype, bits, activations):
        graph = gemmc.Graph()
        x = graph.input("x", ("M", 512), dtype)
        gate, up = (gemmc.quantize_weight(random(rng, (70, 512), scale=0.05), bits, 32) for _ in range(2))
        graph.output(
            ops.silu(ops.linear(x, gate, activations=activations)) * ops.linear(x, up, activations=activations)
        )
        return graph, lambda m: [random(rng, (m, 512), dtype)]

    batch = gemmc.Graph()
    batch.output(batch.input("a", (3, 30, 600), "bf16") @ batch.input("b", (3, 600, 70), "bf16"))
    yield batch, lambda _: [random(rng, (3, 30, 600), "bf16"), random(rng, (3, 600, 70), "bf16")]
    yield quantized("bf16", 8, None)
    yield quantized("f32", 4, "int8-block")


@sampled
@pytest.mark.parametrize("which", range(3), ids=["a batch", "weight-only", "int8 blocks"])
def test_candidates_are_legal_and_right_in_a_whole_graph(which, target, rng, monkeypatch):
    """Even those that the model ranks last. Where the target does not run here, it is emulated."""
    graph, inputs = list(graphs(rng))[which]
    options = Options.checked(target, 4, None, target not in NATIVE)
    [(gemms, problem, _)] = sites_of(graph, options)
    candidates = Candidates(problem, options.target, Blocking())
    schedule = (candidates.kernels() or [Schedule()])[-1]
    for rows in problem.classes[::2]:
        grids, caches, heights, ways = ((each or [Choice()])[-1] for each in candidates.for_class(schedule, rows))
        schedule = with_choice(
            problem, schedule, rows, replace(ways, mr=heights.mr, threads=grids.threads, cache=caches.cache)
        )
    assert is_legal(problem, options.target, schedule) and schedule.classes
    monkeypatch.setattr("gemmc.tuning.lookup.Tuning.schedules", dict.fromkeys(gemms, schedule))
    layer = gemmc.compile(graph, target, 4, emulate=options.emulate)
    assert f"instruction  {schedule.instruction or ''}" in layer.explain() and "as tuned" in layer.explain()
    for m in 1, 3, 8, 70:
        arrays = inputs(m)
        assert_close(layer(*arrays), gemmc.reference(graph, *arrays))


def test_ways_to_fetch_are_tried_for_few_rows_and_change_how_a_panel_is_read(monkeypatch):
    graph, options = linear_graph(np.ones((64, 4096), np.float32), rows=1), Options.checked("znver3", 1, None)
    [(gemms, problem, _)] = sites_of(graph, options)
    *_, tried = Candidates(problem, options.target, Blocking()).for_class(Schedule(), problem.classes[0])
    assert tried == [Choice(streams=2), Choice(streams=1), Choice(run_ahead=16384), Choice(run_ahead=2048)]

    def kib_ahead(choice):
        stored = Schedule(classes=((1, choice),)).to_fields()
        monkeypatch.setattr("gemmc.tuning.lookup.Tuning.schedules", dict.fromkeys(gemms, Schedule.from_fields(stored)))
        offsets = re.findall(r"prefetcht0\t(\d+)", gemmc.compile(graph, "znver3", 1).asm())
        return round(max(map(int, offsets), default=0) / 2048) * 2

    assert list(map(kib_ahead, [Choice(), *tried])) == [0, 0, 4, 16, 2]


def test_other_instructions_are_candidates():
    options = Options.checked("amx", 2, None)
    [(_, problem, _)] = sites_of(linear_graph(W.astype("bfloat16"), dtype="bf16", rows=2), options)
    kernels = Candidates(problem, options.target, Blocking()).kernels()
    assert {"vdpbf16ps.512", "vfmadd231ps.512"} <= {each.instruction for each in kernels}


def test_a_group_is_timed_by_the_real_clock_and_a_dynamic_batch_is_not(rng):
    graph = gemmc.Graph()
    x, a = graph.input("x", (5, 64)), graph.input("a", ("B", 3, 5))
    w = gemmc.quantize_weight(random(rng, (40, 64)), 4, 32)
    graph.output(
        ops.linear(x, w, activations="int8"), ops.linear(x, w, activations="int8") * 2, a @ ops.transpose(a, (0, 2, 1))
    )
    layer = gemmc.compile(graph, tune=1000)
    [record] = layer._tuning.records
    assert record.trials and record.seconds < 1000  # it is incomplete if noise made a winner that the review drops
    assert all(0 < each.seconds < 1 for trial in record.trials for each in trial.timings)
    assert "no dynamic size but M is timed" in layer.explain()


def test_the_command_tunes_a_shape_for_its_own_m_and_for_any(clock, empty_cache, capsys):
    clock.time_of = lambda schedule, sample: 0.5 if schedule.tile else 1
    assert main(["tune", "3x96x64", "--threads", "1"]) == 0
    printed = capsys.readouterr().out
    assert "3x96x64, f32 by f32: tried" in printed and "Mx96x64, f32 by f32: tried" in printed
    for rows in 3, "M":
        assert "as tuned" in gemmc.compile(linear_graph(W[:96, :64], rows=rows), threads=1).explain()


def test_the_command_stops_at_ctrl_c(clock, capsys):
    def interrupt(schedule, sample):
        raise KeyboardInterrupt

    clock.time_of = interrupt
    assert main(["tune", "Mx96x64", "Mx96x32"]) == 130
    assert "Mx96x32" not in capsys.readouterr().out
