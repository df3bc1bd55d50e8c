"""Quantized layers beside PyTorch's own ops."""

import os

import numpy as np
import pytest
from helpers import run_python
from matrix import sampled
from quantized import random_codes

import gemmc
from gemmc import QuantizedWeight, ops
from gemmc.machine.cpus import TARGETS
from gemmc.machine.host import host

torch = pytest.importorskip("torch")

N, K = 112, 256  # N has a short block in each of tinygemm's layouts
TORCH_FLOATS = {"f32": (torch.float32, 1e-5), "bf16": (torch.bfloat16, 5e-3), "f16": (torch.float16, 1e-3)}


def run(x, dtype, w, **options):
    graph = gemmc.Graph()
    graph.output(ops.linear(graph.input("x", ("M", K), dtype), w, **options))
    return gemmc.compile(graph)(x)


def distance(ours, theirs):
    theirs = theirs.double().numpy()
    return np.linalg.norm(ours.astype(float) - theirs) / np.linalg.norm(theirs)


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


@pytest.mark.parametrize("requantized", [False, True])
def test_static_int8_is_onednns_qlinear(requantized, rng):
    # Without VNNI, oneDNN saturates unless the activations keep to 7 bits.
    x, codes = torch.from_numpy(random_codes(rng, (9, K), "u8", 7)), torch.from_numpy(random_codes(rng, (N, K), "s8"))
    scale, bias = torch.rand(N) / 100, torch.randn(N)
    weights = torch.ops.onednn.qlinear_prepack(codes, [9, K]), scale, torch.zeros(N, dtype=torch.int64), bias
    output = (0.1, 5, None) if requantized else (1.0, 0, torch.float32)
    theirs = torch.ops.onednn.qlinear_pointwise(x, 0.02, 60, *weights, *output, "relu", [], "")

    graph = gemmc.Graph()
    y = ops.relu(
        ops.linear(ops.dequantize(graph.input("x", ("M", K), "u8"), 0.02, 60), QuantizedWeight(codes, scale), bias)
    )
    graph.output(ops.quantize(y, 0.1, 5, "u8") if requantized else y)
    ours = gemmc.compile(graph)(x)
    if requantized:
        differences = np.abs(ours.astype(int) - theirs.numpy())
        assert differences.max() <= 1 and differences.mean() < 0.01
    else:
        assert distance(ours, theirs) < 1e-6


def test_weight_only_int8_is_int8pack_mm(dtype, rng):
    element, tolerance = TORCH_FLOATS[dtype]
    x, codes, scale = (
        torch.randn(9, K).to(element),
        torch.from_numpy(random_codes(rng, (N, K), "s8")),
        torch.rand(N).to(element),
    )
    assert (
        distance(run(x, dtype, QuantizedWeight(codes, scale)), torch._weight_int8pack_mm(x, codes, scale)) < tolerance
    )


@pytest.mark.parametrize("group", [32, 128])
@sampled
def test_weight_only_int4_is_tinygemm(dtype, group):
    element, tolerance = TORCH_FLOATS[dtype]
    x, scales_and_zeros = torch.randn(9, K).to(element), torch.randn(K // group, N, 2).to(element)
    packed = torch._convert_weight_to_int4pack_for_cpu(torch.randint(0, 16, (N, K), dtype=torch.int32), 1)
    ours = run(x, dtype, QuantizedWeight.from_tinygemm(packed, scales_and_zeros, group))
    assert distance(ours, torch._weight_int4pack_mm_for_cpu(x, packed, group, scales_and_zeros)) < tolerance


READ_TINYGEMM = """
import sys, torch, gemmc
codes = torch.randint(0, 16, (112, 64), dtype=torch.int32)
packed = torch._convert_weight_to_int4pack_for_cpu(codes, 1)
for layout in "avx512", "avx2", "generic", "host":
    if (gemmc.QuantizedWeight.from_tinygemm(packed, torch.ones(2, 112, 2), 32, layout).codes == codes.numpy()).all():
        print(layout)
"""


@pytest.mark.parametrize(
    "layout", [name for name in ("avx512", "avx2", "generic") if host().features >= set(TARGETS.get(name, ()))]
)
def test_from_tinygemm_reads_each_cpus_byte_order(layout, capsys):
    capability = layout.replace("generic", "default")
    if torch.backends.cpu.get_cpu_capability().lower() == capability:
        exec(READ_TINYGEMM, {})
        printed = capsys.readouterr().out
    else:  # PyTorch chooses it once, as it loads
        printed = run_python(READ_TINYGEMM, env=os.environ | {"ATEN_CPU_CAPABILITY": capability})
    assert printed.split() == [layout, "host"]


@pytest.mark.parametrize("group", [K, 32])
def test_dynamic_int8_is_dyn_quant_matmul_4bit(group):
    x, bias = torch.randn(9, K) + 0.5, torch.randn(N)
    packed, scale = torch.randint(0, 256, (N, K // 2), dtype=torch.uint8), torch.rand(N, K // group)
    theirs = torch._dyn_quant_matmul_4bit(
        x, torch._dyn_quant_pack_4bit_weight(packed, scale, bias, group, K, N), group, K, N
    )
    assert (
        distance(run(x, "f32", QuantizedWeight.from_packed(packed, scale), bias=bias, activations="int8"), theirs)
        < 1e-6
    )


def test_fp8_tensors_pass_by_dlpack():
    x, codes = torch.randn(9, K).to(torch.float8_e4m3fn), torch.randn(N, K).to(torch.float8_e4m3fn)
    graph = gemmc.Graph()
    graph.output(ops.linear(ops.dequantize(graph.input("x", ("M", K), "fp8"), 2), QuantizedWeight(codes, 0.25)))
    assert distance(gemmc.compile(graph)(x), x.double() @ codes.double().T / 2) < 1e-6
