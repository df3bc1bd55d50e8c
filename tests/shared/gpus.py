"""What the tests of GPU targets share. A target runs on its device if there is one, and otherwise in the emulator."""

import dataclasses
import functools
import os
import re

import numpy as np
import pytest
from helpers import ROUNDING

import gemmc
from gemmc.gpu.opening import as_present, open_device
from gemmc.passes.gpu.machine.instances import Instance
from gemmc.passes.gpu.machine.machines import GPUS

TESTED = "gfx942", "sm_80", "opencl"
SEARCHES_LONG = "GEMMC_TEST_EXAMPLES" in os.environ  # only then do property tests wait for PoCL's compiler
INSTRUCTIONS = {"amd": "v_mfma", "nvidia": "mma.sync", "opencl": "fma"}

# Small, so that a few hundred rows and columns are many blocks.
_SMALL = {
    "amd": "f16_rc_64x64x32_2x2x1_32x32x16_padmnk_v8x8x8_compv3_intrawave_shuffle_split1",
    "nvidia": "f16_rc_64x64x32_2x2x1_16x16x16_padmnk_v8x8x8_compv3_shuffle_split1",
    "opencl": "f32_rc_32x32x16_2x2x1_16x16x4_padmnk_v4x4x4_compv3_shuffle_split1",
}
FEW_ROWS = {
    "amd": {"block": (16, 64, 128), "warps": (1, 4, 1), "warp_tile": (16, 16, 32), "is_streamed": True},
    "nvidia": {"block": (8, 64, 128), "warps": (1, 4, 1), "warp_tile": (8, 16, 32), "is_streamed": True},
    "opencl": {"block": (4, 32, 32), "warps": (1, 2, 1), "warp_tile": (4, 16, 4), "is_streamed": True},
}


def small(target, **changes):
    return dataclasses.replace(Instance.named(_SMALL[GPUS[target].family]), **changes)


def few_rows(target, **changes):
    return small(target, **FEW_ROWS[GPUS[target].family] | changes)


def along_k(target, **changes):
    """Four warps divide K."""
    m, n, _ = (base := few_rows(target)).warp_tile
    return dataclasses.replace(base, **{"block": (m, n, 2 * base.block[2]), "warps": (1, 1, 4)} | changes)


def by_warpgroups(target, **changes):
    return small(
        target, **{"block": (64, 128, 64), "warps": (4, 1, 1), "warp_tile": (16, 128, 16), "pipeline": "mem3"} | changes
    )


@functools.cache
def has_device(target):
    try:
        open_device(GPUS[target], False)
    except gemmc.Error:
        return False
    return True


def need_opencl():
    if not has_device("opencl"):
        (pytest.fail if os.environ.get("GEMMC_TEST_NO_SKIPS") else pytest.skip)(
            "no OpenCL device; run `make gpu-tools`"
        )


def compile_on(graph, target, instance=None, emulate=False):
    if target == "opencl" and not emulate:
        need_opencl()
    if instance and Instance.named(str(instance)).warp_tile not in as_present(GPUS[target]).warp_tiles:
        emulate = True
    layer = gemmc.compile(graph, target, emulate=emulate or not has_device(target), instance=instance and str(instance))
    assert not instance or f"{instance}\n" in layer.explain()
    for name in re.findall(r"\w+_split\d+", layer.explain()):
        assert ("wgmma" if Instance.named(name).by_warpgroups else INSTRUCTIONS[GPUS[target].family]) in layer.explain()
    assert "GEMM 0" not in layer.explain() or "_split" in layer.explain()
    return layer


def dtype_on(target, dtype="f16"):
    return "f32" if target == "opencl" else dtype


def assert_is_quantized_product(y, x, weights, dtype, rounds_weights):
    """As `assert_is_product`, and where each weight is rounded, a little more than so many roundings add up to."""
    x = x.astype(np.float64)
    exact, spread = x @ weights.exact.T, np.sqrt(x**2 @ (weights.exact**2).T)
    slack = 2.0**-21 * np.sqrt(x.shape[-1]) * np.sqrt(x**2 @ (weights.magnitude**2).T)
    slack += 3 * ROUNDING[dtype] * spread * rounds_weights
    assert y.shape == exact.shape and np.all(
        np.abs(y.astype(np.float64) - exact) <= ROUNDING[dtype] * np.abs(exact) + slack
    )


_UNARY = "math.absf math.sqrt math.rsqrt math.exp math.erf math.tanh math.floor math.ceil math.trunc math.roundeven"
_ON_FLOATS = "addf subf mulf divf maximumf minimumf maxnumf minnumf"
_ON_INTEGERS = "addi subi muli andi ori xori maxsi minsi maxui minui"


def every_scalar_op():
    """MLIR with a result for each."""
    lines = ["%i = arith.fptosi %b : f32 to i32", "%size = math.absf %b : f32", "%j = arith.fptoui %size : f32 to i32"]
    lines += ["%p = arith.cmpf ult, %a, %b : f32", "%q = arith.cmpi ugt, %i, %j : i32"]
    floats = [f"{name} %a : f32" for name in (*_UNARY.split(), "arith.negf")] + ["math.fma %a, %b, %b : f32"]
    floats += [f"arith.{name} %a, %b : f32" for name in _ON_FLOATS.split()] + ["arith.select %p, %a, %b : f32"]
    for name in _ON_INTEGERS.split():
        for type, operands in ("i32", "%i, %j"), ("i1", "%p, %q"):
            lines.append(f"%{name}_{type} = arith.{name} {operands} : {type}")
            floats.append(f"arith.{'s' if type == 'i32' else 'u'}itofp %{name}_{type} : {type} to f32")
    lines += ["%low = arith.trunci %i : i32 to i1", "%either = arith.select %p, %q, %low : i1"]
    lines += ["%less = arith.cmpi slt, %p, %q : i1", "%nibble = arith.extsi %p : i1 to i4"]
    floats += [f"arith.sitofp %{name} : i1 to f32" for name in ("low", "either", "less")]
    floats.append("arith.uitofp %nibble : i4 to f32")
    for type in "i8", "i4":
        lines.append(f"%as_{type} = arith.trunci %i : i32 to {type}")
        floats += [f"arith.{sign}itofp %as_{type} : {type} to f32" for sign in "su"]
    for type in "f16", "bf16", "f8E4M3FN":
        lines.append(f"%as_{type} = arith.truncf %b : f32 to {type}")
        floats.append(f"arith.extf %as_{type} : {type} to f32")
    lines += [f"%r{number} = {text}" for number, text in enumerate(floats)]

    def each(text):
        return ", ".join(text.format(number) for number in range(len(floats)))

    tensor, body = "tensor<24xf32>", "\n".join(lines)
    return f"""
    #m = affine_map<(i) -> (i)>
    func.func @f(%x: {tensor}, %y: {tensor}) -> ({each(tensor)}) {{
      %e = tensor.empty() : {tensor}
      {each("%o{}")} = linalg.generic {{indexing_maps = [#m, #m, {each("#m")}], iterator_types = ["parallel"]}}
          ins(%x, %y : {tensor}, {tensor}) outs({each("%e")} : {each(tensor)}) {{
      ^bb0(%a: f32, %b: f32, {each("%u{}: f32")}):
        {body}
        linalg.yield {each("%r{}")} : {each("f32")}
      }} -> ({each(tensor)})
      return {each("%o{}")} : {each(tensor)}
    }}"""
