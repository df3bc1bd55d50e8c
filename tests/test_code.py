"""What the machine code is made of. None of this runs it, so every target is checked on any CPU."""

import re

import numpy as np
import pytest
from helpers import DTYPES, inner_loops, linear_graph
from machines import assert_instruction

import gemmc
from gemmc import ops
from gemmc.cpus import TARGETS


@pytest.mark.parametrize("target", TARGETS)
def test_the_micro_kernel_has_its_instruction_and_no_spills(target, dtype):
    layer = gemmc.compile(linear_graph(np.ones((256, 512), DTYPES[dtype]), dtype=dtype), target)
    assert_instruction(layer, target, dtype)
    loops = inner_loops(layer.asm())
    assert len(loops) >= 6, "one for each height of the tile"
    assert not any("%rsp" in body for body in loops)


@pytest.mark.parametrize("target", ["avx2", "avx512", "avx512-bf16"])
def test_epilogues_are_vectorized_and_call_no_library(target, dtype):
    graph = gemmc.Graph()
    y = ops.linear(graph.input("x", ("M", 33), dtype), np.ones((67, 33), DTYPES[dtype]), np.ones(67, DTYPES[dtype]))
    y = ops.tanh(ops.silu(ops.gelu(y))) * graph.input("scalar", (), dtype) * graph.input("column", ("M", 1), dtype)
    graph.output(y + graph.input("r", ("M", 67), dtype) + ops.transpose(graph.input("t", (67, "M"), dtype)))
    asm = gemmc.compile(graph, target, threads=1).asm()
    assert set(re.findall(r"\bcallq?\t(\S+)", asm)) <= {"memcpy@PLT"}
    assert "vdivps" in asm and "vdivss" not in asm


def test_one_row_streams_several_steps_into_separate_sums():
    [loop] = inner_loops(gemmc.compile(linear_graph(np.ones((64, 512), np.float32), rows=1), "avx512", 1).asm())
    assert len(set(re.findall(r"vfmadd231ps\t.*(%zmm\d+)\n", loop))) == 8


def test_layers_of_one_shape_have_the_same_code(rng):
    one, other = (gemmc.compile(linear_graph(rng.random((20, 30), np.float32))) for _ in range(2))
    assert one.asm() == other.asm()
