"""Thread counts, caches and targets, on made-up machines."""

import os

import numpy as np
import pytest
from helpers import linear_graph

import gemmc
from gemmc import targets
from gemmc.host import Host, default_threads, read_caches
from gemmc.targets import TARGETS, resolve_target


def write_files(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text + "\n")
    return root


@pytest.fixture
def big_host(monkeypatch):
    monkeypatch.delenv("GEMMC_NUM_THREADS", raising=False)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(64)))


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
    return Host("made up", vendor, frozenset(TARGETS.get(target, ())), {2: l2})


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
    assert resolve_target(asked, 1, machine(vendor, has)).instruction_for("bf16", "bf16").name == instruction


def test_budgets_follow_the_cache():
    small, large = (resolve_target("host", 1, machine("amd", "avx2", l2)).budgets for l2 in (1 << 19, 1 << 20))
    assert [2 * budget for budget in small] == list(large)


def test_a_cpu_below_avx2_is_refused():
    with pytest.raises(gemmc.Error, match="lacks avx2"):
        resolve_target("host", 1, machine("other", "none"))


def test_any_target_compiles_but_only_what_the_cpu_has_runs(monkeypatch):
    monkeypatch.setattr(targets, "host", lambda: machine("other", "avx2"))
    layer = gemmc.compile(linear_graph(np.ones((4, 4), np.float32)), "avx512")
    assert "%zmm" in layer.asm() and "vfmadd231ps.512" in layer.explain()
    with pytest.raises(gemmc.Error, match="cannot run code for avx512: it lacks avx512f"):
        layer(np.ones((1, 4), np.float32))
