"""The emulator finds the faults that it is there to find. Each test puts one into a kernel that was right."""

import numpy as np
import pytest
from gpus import by_warpgroups, small
from helpers import assert_is_product, linear_graph, random
from matrix import sampled

import gemmc
from gemmc.gpu.emulator import matrix_units
from gemmc.gpu.emulator.threads import Fault
from gemmc.gpu.executable import GpuExecutable
from gemmc.passes.gpu.warps import warp_tiles
from gemmc.passes.ir.index import Index
from gemmc.passes.ir.mlir import arith
from gemmc.runtime.program import Compiled

RNG = np.random.default_rng(0)
X, W = random(RNG, (67, 200), "f16"), random(RNG, (72, 200), "f16")


def compiled(gpu, form=small, **changes):
    layer = gemmc.compile(linear_graph(W, dtype="f16"), gpu, emulate=True, instance=str(form(gpu, **changes)))
    return layer, layer._program.kernels.splitlines()


def run(layer, lines):
    kernel = Compiled("", layer._program, "\n".join(lines).encode(), [], {})
    assert_is_product(GpuExecutable(kernel, [W]).enter(None, X), X, W, "f16")


def where(lines, text):
    found = [number for number, line in enumerate(lines) if text in line]
    assert found
    return found


@sampled
@pytest.mark.parametrize("gpu", ["gfx942", "sm_80"])
@pytest.mark.parametrize("pipeline", ["compv3", "compv4", "mem3"])
def test_removing_any_barrier_is_a_race(gpu, pipeline):
    layer, lines = compiled(gpu, pipeline=pipeline)
    run(layer, lines)
    for number in where(lines, "gpu.barrier"):
        with pytest.raises(Fault, match=r"in the kernel gemm_\w+_0, thread \d+ of block \d+ races on shared memory"):
            run(layer, lines[:number] + lines[number + 1 :])


@pytest.mark.parametrize(
    ("op", "message"),
    [
        ("nvvm.fence.proxy", "was written with no fence since"),
        ("nvvm.wgmma.wait", "is still being multiplied"),
        ("cp.async.wait", "has not been copied yet"),
        ("gpu.barrier", "was written with no barrier since"),
    ],
)
def test_a_warpgroup_that_does_not_wait_is_a_race(op, message):
    layer, lines = compiled("sm_90", by_warpgroups)
    with pytest.raises(Fault, match=message):
        run(layer, [line for line in lines if op not in line])


def test_not_waiting_for_a_copy_is_a_race():
    layer, lines = compiled("sm_80", pipeline="mem3")
    first = where(lines, "cp.async.wait.group 1")[0]
    for wrong in "", "nvvm.cp.async.wait.group 2":
        with pytest.raises(Fault, match="has not finished copying to"):
            run(layer, [*lines[:first], wrong, *lines[first + 1 :]])


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("index.minu", "index.maxu", "out of bounds"),
        ("arith.cmpi ult", "arith.cmpi ule", "writes out of bounds: from .* on axis"),
        ("arith.xori", "arith.ori", "races on shared memory: .* writes at the same time"),
        ("alignment = 16", "alignment = 32", "not aligned to 32 bytes"),
        ("shared = 8192", "shared = 4096", "out of bounds of shared memory"),
    ],
)
def test_a_wrong_access_is_reported(old, new, message):
    layer, lines = compiled("gfx942", epilogue="direct")
    with pytest.raises(Fault, match=message):
        run(layer, [line.replace(old, new) for line in lines])


def test_reading_what_nobody_wrote_is_reported():
    layer, lines = compiled("gfx942")
    first = where(lines, "vector.store")[0]
    with pytest.raises(Fault, match="which nobody wrote"):
        run(layer, lines[:first] + lines[first + 1 :])


@pytest.mark.parametrize(
    ("op", "message"), [("gpu.barrier", "a barrier without"), ("amdgpu.mfma", "a matrix instruction without")]
)
def test_a_collective_op_in_a_branch_is_reported(op, message):
    layer, lines = compiled("gfx942", epilogue="direct")
    [*_, line], [branch, *_] = where(lines, op), where(lines, "scf.if")
    stray = lines[line].replace(lines[line].partition("=")[0], "%stray ") if "mfma" in op else op
    with pytest.raises(Fault, match=message):
        run(layer, [*lines[: branch + 1], stray, *lines[branch + 1 :]])


@pytest.mark.parametrize("operand", ["a", "b", "sums"])
@pytest.mark.parametrize(("gpu", "name"), [("gfx942", "mfma"), ("sm_80", "mma")])
def test_swapping_two_lanes_of_the_manuals_layout_gives_wrong_numbers(gpu, name, operand, monkeypatch):
    def swapped(*shape):
        layouts = right(*shape)
        for table in getattr(layouts, operand):
            table[[1, 6]] = table[[6, 1]]
        return layouts

    layer, lines = compiled(gpu)
    right = getattr(matrix_units, name)
    monkeypatch.setattr(matrix_units, name, swapped)
    with pytest.raises(AssertionError):
        run(layer, [*lines, f"// with {operand} swapped, so not the kernel that is loaded"])


@pytest.mark.parametrize("gpu", ["gfx942", "sm_80"])
def test_swapping_lanes_in_the_compiler_gives_wrong_numbers(gpu, monkeypatch):
    def swapped(gpu, instance, lane):
        return warp_tiles.warp_tile(gpu, instance, Index(arith.xori(lane.value, Index(1).value)))

    monkeypatch.setenv("GEMMC_CACHE", "0")
    monkeypatch.setattr("gemmc.passes.gpu.tile_warps.warp_tile", swapped)
    layer, lines = compiled(gpu)
    with pytest.raises(AssertionError):
        run(layer, lines)


def test_the_layouts_have_the_manuals_examples():
    """From AMD's Matrix Instruction Calculator, and the figures of the PTX manual."""

    def holder(layout, row, column):
        [place] = np.argwhere((layout[0] == row) & (layout[1] == column)).tolist()
        return tuple(place)

    large, narrow, nvidia = matrix_units.mfma(32, 8), matrix_units.mfma(16, 16), matrix_units.mma()
    assert (holder(large.a, 3, 6), holder(large.b, 5, 9), holder(large.sums, 13, 7)) == ((35, 2), (41, 1), (39, 5))
    assert (holder(narrow.a, 3, 14), holder(narrow.sums, 13, 7)) == ((51, 2), (55, 1))
    assert (holder(nvidia.a, 9, 11), holder(nvidia.b, 11, 6), holder(nvidia.sums, 9, 5)) == ((5, 7), (25, 3), (6, 3))
