"""Thread counts, caches and targets, on made-up machines."""

import os
import re

import numpy as np
import pytest
from helpers import assert_close, linear_graph, random
from machines import NATIVE
from matrix import IS_WHOLE_MATRIX
from quantized import random_weights

import gemmc
from gemmc.machine import targets
from gemmc.machine.cpus import CPUS, TARGETS
from gemmc.machine.host import Host, default_threads, read_caches
from gemmc.machine.targets import resolve_target
from gemmc.passes.machine.encodings import ENCODINGS
from gemmc.passes.machine.formats import FORMATS


def write_files(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text + "\n")
    return root


@pytest.fixture
def big_host(monkeypatch):
    monkeypatch.delenv("GEMMC_NUM_THREADS", raising=False)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(64)))


@pytest.fixture(autouse=True)
def no_cap(monkeypatch):
    monkeypatch.delenv("GEMMC_TARGET", raising=False)


V1 = "sys/fs/cgroup/cpu/cpu.cfs_"


@pytest.mark.parametrize(
    ("cgroup", "files", "threads"),
    [
        ("0::/", {"sys/fs/cgroup/cpu.max": "200000 100000"}, 2),
        ("0::/", {"sys/fs/cgroup/cpu.max": "max 100000"}, 64),
        ("0::/", {"sys/fs/cgroup/cpu.max": "50000 100000"}, 1),
        ("0::/a/b", {"sys/fs/cgroup/a/cpu.max": "300000 100000", "sys/fs/cgroup/a/b/cpu.max": "max 100000"}, 3),
        ("4:cpu,cpuacct:/docker/1\n3:memory:/", {V1 + "quota_us": "200000", V1 + "period_us": "100000"}, 2),
        ("4:cpu,cpuacct:/", {V1 + "quota_us": "-1", V1 + "period_us": "100000"}, 64),
        ("", {}, 64),
    ],
)
def test_the_default_count_respects_a_container_quota(big_host, tmp_path, cgroup, files, threads):
    assert default_threads(write_files(tmp_path, {"proc/self/cgroup": cgroup, **files})) == threads


def test_the_default_count_respects_affinity(big_host, monkeypatch, tmp_path):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {3, 5, 7})
    assert default_threads(tmp_path) == 3


def test_the_argument_overrides_the_variable_which_overrides_the_machine(monkeypatch):
    monkeypatch.setenv("GEMMC_NUM_THREADS", "5")
    assert resolve_target("host", None).threads == 5
    assert resolve_target("host", 3).threads == 3


@pytest.mark.parametrize("value", ["0", "-1", "two", "1.5", "9" * 5000])
def test_a_bad_variable_is_refused(monkeypatch, value):
    monkeypatch.setenv("GEMMC_NUM_THREADS", value)
    with pytest.raises(gemmc.Error, match="GEMMC_NUM_THREADS must be a whole number from 1 to 1024"):
        default_threads()


def test_only_data_caches_are_read(tmp_path):
    caches = [("1", "Data", "48K"), ("1", "Instruction", "32K"), ("2", "Unified", "2048K")]
    files = {
        f"index{number}/{name}": text
        for number, cache in enumerate(caches)
        for name, text in zip(("level", "type", "size"), cache, strict=True)
    }
    assert read_caches(write_files(tmp_path, files)) == {1: 48 << 10, 2: 2 << 20}


def machine(vendor, target, l2=1 << 20):
    return Host("made up", vendor, frozenset(TARGETS[target]), {2: l2})


@pytest.mark.parametrize(
    ("vendor", "has", "asked", "instruction"),
    [
        ("amd", "avx512-bf16", "host", "vdpbf16ps.512"),
        ("other", "avx512-bf16", "host", "vfmadd231ps.512"),
        ("other", "avx512-bf16", "avx512-bf16", "vdpbf16ps.512"),
        ("other", "avx512", "host", "vfmadd231ps.512"),
        ("amd", "avx2", "host", "vfmadd231ps.256"),
    ],
)
def test_the_host_uses_the_bf16_dot_only_where_it_is_faster(vendor, has, asked, instruction):
    assert (
        resolve_target(asked, 1, machine(vendor, has)).instruction_for(FORMATS["bf16"], ENCODINGS["bf16"]).name
        == instruction
    )


def test_budgets_follow_the_cache():
    small, large = (resolve_target("host", 1, machine("amd", "avx2", l2)).budgets for l2 in (1 << 19, 1 << 20))
    assert [2 * budget for budget in small[:3]] == list(large[:3])


def host_with(*features):
    return resolve_target("host", 1, Host("sapphirerapids", "other", frozenset(features), {}))


def test_the_host_goes_by_features_and_not_by_its_name(monkeypatch):
    monkeypatch.setattr(targets, "may_use_tiles", lambda: True)
    assert host_with(*TARGETS["amx"]).instruction_for(FORMATS["bf16"], ENCODINGS["bf16"]).name == "tdpbf16ps"
    assert host_with(*TARGETS["avx512-bf16"]).instruction_for(FORMATS["u8"], ENCODINGS["s8"]).name == "vpdpbusd.512"
    assert host_with(*TARGETS["avx2"], "avx512f").features == TARGETS["avx2"], "as on a Xeon Phi"
    assert host_with("sse2", "avx", "avx2").features == ("sse2",), "a virtual machine may hide FMA"
    assert host_with("neon", "dotprod", "i8mm").instruction_for(FORMATS["bf16"], ENCODINGS["bf16"]).name == "fmla"


def test_amx_needs_the_systems_permission(monkeypatch):
    monkeypatch.setattr(targets, "may_use_tiles", lambda: False)
    monkeypatch.setattr(targets, "host", lambda: machine("other", "amx"))
    assert resolve_target("host", 1).features == TARGETS["avx512-bf16"]
    with pytest.raises(gemmc.Error, match="the system refuses it amx-tile"):
        gemmc.compile(linear_graph(np.ones((4, 4), np.float32)), "amx")(np.ones((1, 4), np.float32))


@pytest.mark.parametrize(
    ("has", "cap", "gets"),
    [
        ("amx", "avx2", "avx2"),
        ("avx2", "avx512", "avx2"),
        ("avx512", " x86-64\n", "x86-64"),
        ("avx512", "znver3", "avx2"),
        ("avx512", "", "avx512"),
        ("neon-i8mm", "neon-dot", "neon-dot"),
    ],
)
def test_the_variable_caps_the_host_and_no_named_target(has, cap, gets, monkeypatch):
    monkeypatch.setenv("GEMMC_TARGET", cap)
    assert resolve_target("host", 1, machine("other", has)).features == TARGETS[gets]
    assert resolve_target(has, 1, machine("other", has)).features == TARGETS[has]


@pytest.mark.parametrize(("cap", "message"), [("AVX2", "did you mean avx2"), ("neon", "for another architecture")])
def test_a_bad_cap_is_refused(cap, message, monkeypatch):
    monkeypatch.setenv("GEMMC_TARGET", cap)
    with pytest.raises(gemmc.Error, match=f"GEMMC_TARGET.*{message}"):
        resolve_target("host", 1, machine("other", "avx2"))


def test_a_cpus_name_gives_the_same_target_on_any_machine():
    for name in CPUS:
        assert resolve_target(name, 1, machine("amd", "avx512-bf16")) == resolve_target(name, 1, machine("arm", "neon"))
    assert resolve_target("apple-m1", 1).features == TARGETS["neon-dot"]
    assert resolve_target("znver4", 1).instruction_for(FORMATS["bf16"], ENCODINGS["bf16"]).name == "vdpbf16ps.512"
    assert resolve_target("cooperlake", 1).instruction_for(FORMATS["bf16"], ENCODINGS["bf16"]).name == "vfmadd231ps.512"


@pytest.mark.parametrize(("target", "missing"), [("avx512", "avx512f"), ("amx", "avx512f.*amx-tile"), ("neon", "neon")])
def test_any_target_compiles_but_only_what_the_cpu_has_runs(target, missing, monkeypatch):
    monkeypatch.setattr(targets, "host", lambda: machine("other", "avx2"))
    layer = gemmc.compile(linear_graph(np.ones((4, 4), np.float32)), target)
    assert re.search("%zmm|fmla", layer.asm()) and "not known, since this CPU" in layer.explain()
    with pytest.raises(gemmc.Error, match=f"cannot run code for {target}: it lacks {missing}"):
        layer(np.ones((1, 4), np.float32))


LESSER_CPUS = [name for name in ("x86-64", "avx2", "avx512", "neon") if name in NATIVE]


@pytest.mark.parametrize("target", ["avx-vnni", "avx512-bf16", "amx", "neon-i8mm"])
@pytest.mark.parametrize("has", LESSER_CPUS if IS_WHOLE_MATRIX else LESSER_CPUS[:1])
def test_any_target_can_be_emulated_on_a_lesser_cpu(target, has, monkeypatch, rng):
    monkeypatch.setattr(targets, "host", lambda: machine("other", has))
    graph, w = gemmc.Graph(), random_weights(rng, 20, 70, 4, 32).quantized
    x, a = graph.input("x", (6, 70), "bf16"), random(rng, (6, 70), "bf16")
    graph.output(gemmc.ops.linear(x, w), gemmc.ops.linear(x, w, activations="int8"))
    layer = gemmc.compile(graph, target, emulate=True)
    assert "emulated" in layer.explain()
    for actual, expected in zip(layer(a), gemmc.reference(graph, a), strict=True):
        assert_close(actual, expected)
