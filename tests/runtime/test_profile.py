"""`gemmc.profile`: its counts are exact, and its times add up. Nothing here asserts a speed."""

import gc
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from helpers import random

import gemmc
from gemmc import ops
from gemmc.profiling import limits, log


@pytest.fixture(autouse=True)
def fixed_limits(monkeypatch):
    monkeypatch.setattr(limits, "arithmetic_rate", lambda instruction, threads: 1e11)
    monkeypatch.setattr(limits, "memory_rate", lambda size, threads: 1e10)


def block(rng):
    graph = gemmc.Graph()
    x = graph.input("x", ("M", 128))
    graph.output(ops.linear(x, random(rng, (192, 128))), ops.exp(x))
    return gemmc.compile(graph)


def test_each_kernel_has_its_work_and_its_limit(rng):
    layer = block(rng)
    layer(random(rng, (1, 128)))
    with gemmc.profile() as profile:
        for rows in 1, 1, 300:
            layer(random(rng, (rows, 128)))
        time.sleep(0.01)
    layer(random(rng, (1, 128)))
    del layer
    gc.collect()
    found = {(each.name, each.bound): each for each in profile.kernels}
    few, many = (found.pop(("GEMM 192x128 f32", bound)) for bound in ("memory", "arithmetic"))
    assert (few.calls, few.operations, few.bytes) == (2, 4 * 192 * 128, 8 * 192 * 128)
    assert (many.calls, many.operations) == (1, 600 * 192 * 128)
    assert (few.least_seconds, many.least_seconds) == pytest.approx((few.bytes / 1e10, many.operations / 2e11))
    assert [(each.name, each.calls, each.bytes) for each in found.values()] == [("exp", 3, 302 * 128 * 8)]
    assert profile.outside_seconds >= 0.01
    assert profile.outside_seconds + sum(each.seconds for each in profile.kernels) == pytest.approx(profile.seconds)
    assert [line.split()[0] for line in str(profile).splitlines()[1:]].count("GEMM") == 2


@pytest.mark.parametrize(("options", "pairs"), [({}, 64 * 64), ({"causal": True}, 64 * 65 // 2)])
def test_attention_counts_the_pairs_that_it_sees(options, pairs, rng):
    graph = gemmc.Graph()
    q = graph.input("q", (1, 2, 64, 16))
    graph.output(ops.attention(q, q, q, **options))
    layer = gemmc.compile(graph)
    with gemmc.profile() as profile:
        layer(random(rng, (1, 2, 64, 16)))
    [kernel] = profile.kernels
    assert kernel.name == "attention" and kernel.operations == pytest.approx(2 * 2 * 32 * pairs, rel=0.02)


def test_other_threads_count_and_overlap(rng):
    layer, x = block(rng), random(rng, (200, 128))
    with ThreadPoolExecutor(3) as pool, gemmc.profile() as profile:
        list(pool.map(layer, [x] * 30))
    assert [each.calls for each in profile.kernels] == [30, 30] and 0 <= profile.outside_seconds < profile.seconds


def test_an_empty_profile_and_misuse(rng, monkeypatch):
    with gemmc.profile() as profile:
        with pytest.raises(gemmc.Error, match="another profile is open"), gemmc.profile():
            pass
        with pytest.raises(gemmc.Error, match="only once its `with` block has run"):
            str(profile)
    assert profile.kernels == [] and profile.outside_seconds == profile.seconds and "100.0%" in str(profile)
    layer = block(rng)
    monkeypatch.setattr(log, "MOST_ENTRIES", 1)
    with pytest.raises(gemmc.Error, match="2 kernels ran, and a profile holds 1"), gemmc.profile():
        layer(np.ones((1, 128), np.float32))


def test_the_probes_run_and_count_their_work():
    probes = limits.arithmetic(limits.instruction_for("f32", "f32"), 1), limits.memory(1 << 20, 2)
    assert [probe.run() is not None and probe.amount > 0 for probe in probes] == [True, True]
    assert probes[1].amount == 32 << 20


def test_experts_count_a_row_for_each_choice(rng):
    graph = gemmc.Graph()
    x, choices = graph.input("x", ("M", 64)), graph.input("choices", ("M", 3), "s64")
    graph.output(ops.chosen_linear(x, random(rng, (8, 64, 64)), choices))
    layer = gemmc.compile(graph)
    with gemmc.profile() as profile:
        layer(random(rng, (2, 64)), np.arange(6).reshape(2, 3))
    [kernel] = (each for each in profile.kernels if each.operations)
    assert (kernel.operations, kernel.bytes) == (2 * 6 * 64 * 64, 6 * 64 * 64 * 4)
