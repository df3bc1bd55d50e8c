"""What the machine code is made of. None of this runs it, so any target can be checked on any CPU."""

import re

import numpy as np
import pytest
from helpers import DTYPES, linear_graph
from machines import assert_instruction, assert_integer_instruction
from matrix import IS_WHOLE_MATRIX, also_on

import gemmc
from benchmarks.inner_loops import SCHEMES, Scheme, assembly_and_loops, graph_of
from gemmc import ops

# Each instruction on a CPU that has it. The whole matrix has both vendors', where that changes how weights are decoded.
AVX2_CPUS = ("znver3", "haswell") if IS_WHOLE_MATRIX else ("znver3",)
KERNELS = [
    *(("avx2", cpu, scheme) for cpu in AVX2_CPUS for scheme in ("f32", "bf16", "s8 x s8", "w4", "w4a8")),
    *(("avx-vnni", "alderlake", scheme) for scheme in ("u8 x s8", "w4a8")),
    *(("avx512", "skylake-avx512", scheme) for scheme in ("f32", "f16", "s8 x s8", "w4", "w4a8")),
    *(("avx512-bf16", "znver4", scheme) for scheme in ("bf16", "u8 x s8", "w8", "w4", "w4a8")),
    *(("amx", "sapphirerapids", scheme) for scheme in ("bf16", "u8 x s8", "s8 x s8", "w8", "w4", "w4a8")),
    *(("neon", "cortex-a72", scheme) for scheme in ("f32", "f16", "s8 x s8", "w4", "w4a8")),
    *(("neon-dot", "neoverse-n1", scheme) for scheme in ("u8 x s8", "w4a8")),
    *(("neon-i8mm", "neoverse-v2", scheme) for scheme in ("bf16", "u8 x s8", "s8 x s8", "w8", "w4", "w4a8")),
]


def calls(asm):
    """Those to functions that the layer does not define."""
    called = set(re.findall(r"\t(?:callq?|bl)\t_?([a-z_]\w*)", asm))
    return (
        called
        - set(re.findall(r"^(\w+):", asm, re.MULTILINE))
        - {"memcpy", "memset", "gemmc_kernel_begins", "gemmc_kernel_ends"}
    )


@pytest.mark.parametrize(("target", "cpu", "scheme"), KERNELS)
def test_micro_kernels_do_not_spill_or_call_a_library(target, cpu, scheme, monkeypatch):
    monkeypatch.setenv("GEMMC_CACHE", "0")
    monkeypatch.setattr("gemmc.machine.jit.object_code", lambda *_: b"")  # only the assembly is read
    asm, loops = assembly_and_loops(graph_of(SCHEMES[scheme], 192, 4096), target, cpu)
    assert loops and not any(loop.spills for loop in loops)
    assert not calls(asm)


@pytest.mark.parametrize(("bits", "instruction", "steps", "rows"), [(4, "vpmaddubsw", 8, 5), (8, "vpmaddwd", 16, 5)])
def test_a_block_whose_products_need_adds_is_one_trip(bits, instruction, steps, rows):
    _, loops = assembly_and_loops(graph_of(Scheme("f32", bits, 32, "int8-block"), 192, 4096), "avx2", "znver3")
    assert max(loop.count(instruction) for loop in loops) == steps * rows * 2


def test_so_is_that_of_each_lower_tile():
    _, loops = assembly_and_loops(graph_of(Scheme("f32", 8, 32, "int8-block"), 192, 4096), "avx2", "znver3")
    assert {rows * 32 for rows in range(1, 6)} == {loop.count("vpmaddwd") for loop in loops if loop.count("vpmovsxbw")}


def test_such_a_trip_prefetches_the_next_panel_itself_and_adds_a_row_late():
    _, loops = assembly_and_loops(graph_of(Scheme("f32", 8, 32, "int8-block"), 192, 4096), "avx2", "znver3")
    tall = [loop for loop in loops if loop.count("vpmaddwd") >= 4 * 32]
    # Two decode in registers, two do that for the other tiles too, and one is of those many others.
    assert sorted(loop.count("prefetcht1") for loop in tall) == [0, 0, 2, 4, 4]
    for loop in tall:  # after the first step, which needs no adds, come two rows of products
        order = re.findall(r"vpmaddwd|vpaddd", " ".join(loop.lines))
        assert order.index("vpaddd") == loop.count("vpmaddwd") // 16 + 4


@pytest.mark.parametrize(
    ("bits", "instruction", "vectors", "tallest"), [(4, "vpmaddubsw", 16, 4), (8, "vpmaddwd", 32, 5)]
)
def test_the_rows_left_over_store_what_they_decode_for_tiles_of_one_height(bits, instruction, vectors, tallest):
    _, loops = assembly_and_loops(graph_of(Scheme("f32", bits, 32, "int8-block"), 192, 4096), "avx2", "znver3")
    stores = [(loop, len(re.findall(r"vmovdq[au]\t%ymm\d+, [^%]*\(%r(?!sp)", "\n".join(loop.lines)))) for loop in loops]
    assert sorted(loop.count(instruction) // vectors for loop, count in stores if count == vectors) == [
        *range(1, tallest + 1)
    ]
    assert [x.count(instruction) for x in loops if not x.count("vpand") + x.count("vpmovsxbw")] == [5 * vectors]


def test_its_operands_are_at_hidden_offsets_without_which_it_compiles_half_as_fast():
    layer = gemmc.compile(graph_of(Scheme("f32", 8, 32, "int8-block"), 192, 4096), "znver3", 1)
    hidden = r'llvm.inline_asm has_side_effects "", "=r,0".*\n.*index_cast.*\n.*memref.reinterpret_cast'
    assert len(re.findall(hidden, layer.ir("lower-contraction"))) == 5 * 4 + 5 * 5 + 4  # heights by operands


def test_a_block_of_symmetric_int4_is_rescaled_an_op_at_a_time_with_no_conversion():
    _, loops = assembly_and_loops(graph_of(Scheme("f32", 4, 32, "int8-block"), 192, 4096), "avx2", "znver3")
    tallest = max(loops, key=lambda loop: loop.count("vpmaddubsw"))
    rescale = re.findall(r"vpmaddwd|vpaddd|vcvtdq2ps|vfmadd", " ".join(tallest.lines))
    assert rescale == ["vpmaddwd"] * 10 + ["vpaddd"] * 10 + ["vfmadd"] * 20


def test_a_transpose_crosses_the_halves_of_avx2_once_for_each_vector():
    graph = gemmc.Graph()
    graph.output(ops.transpose(graph.input("x", (64, 64)), (1, 0)))
    assert len(re.findall(r"vperm|vinsert|vextract", gemmc.compile(graph, "znver3", 1).asm())) == 8


def test_an_outputs_lines_are_fetched_for_writing():
    assert "prefetchw" in gemmc.compile(graph_of(SCHEMES["f32"], 192, 256), "znver3", 2).asm()


def test_a_quantizer_of_blocks_narrows_whole_registers_with_avx2():
    asm = gemmc.compile(graph_of(Scheme("f32", 8, 32, "int8-block"), 192, 256), "znver3", 1).asm()
    assert re.search(r"vpackuswb\t%ymm", asm) and not re.search(r"vpmovsxbw\t.*%xmm\d+$", asm, re.MULTILINE)


@pytest.mark.parametrize(
    ("cpu", "lookup", "other"), [("znver3", "vpshufb", "vpermd"), ("haswell", "vpermd", "vpshufb")]
)
def test_a_table_of_floats_has_a_wide_tile_the_cores_quicker_lookup_and_aligned_spills(cpu, lookup, other):
    asm, loops = assembly_and_loops(graph_of(Scheme("f32", "nf4", 64), 192, 4096), "avx2", cpu)
    assert any(loop.count(lookup) for loop in loops) and not any(loop.count(other) for loop in loops)
    assert any(loop.count("vfmadd") == 4 * 6 * 2 and not loop.count(lookup) for loop in loops)
    assert not re.search(r"vmov(ups|dqu)\t%ymm\d+, -?\d*\(%r[sb]p\)", asm)


@pytest.mark.parametrize("rows", [1, 2])
def test_a_turn_of_one_block_prefetches_each_of_its_lines_once(rows):
    graph, w = gemmc.Graph(), gemmc.quantize_weight(np.ones((192, 4096), np.float32), 8, 32)
    graph.output(ops.linear(graph.input("x", (rows, 4096)), w, activations="int8-block"))
    asm = gemmc.compile(graph, "icelake-server", threads=1, blocking=gemmc.Blocking(register=(6, 32))).asm()
    lines_of_codes, lines_of_scales = asm.count("vpdpbusd") // rows, 32 * w.scale.itemsize // 64
    assert lines_of_codes == 16 and asm.count("prefetcht0") == lines_of_codes + lines_of_scales


def test_six_bit_products_are_widened_in_pairs():
    _, loops = assembly_and_loops(graph_of(Scheme("f32", 6, 16, "int8-block"), 192, 4096), "avx2", "znver3")
    assert {loop.count("vpmaddubsw") / loop.count("vpmaddwd") for loop in loops} == {2}


def test_avx2_widens_a_vector_of_bf16_in_one_instruction():
    full = max(assembly_and_loops(graph_of(SCHEMES["bf16"], 192, 512), "avx2", "znver3")[1], key=lambda x: x.products)
    assert full.count("vpshufb") == full.count("vbroadcasti128") > 0 == full.count("vpslld")


def test_an_epilogues_constants_do_not_crowd_out_the_sums():
    graph = gemmc.Graph()
    x = ops.dequantize(graph.input("x", ("N", 56, 56, 256), "u8"), 0.5)
    w = ops.dequantize(np.ones((128, 256, 1, 1), np.int8), np.ones((128, 1, 1, 1), np.float32))
    y = ops.conv(x, w, np.ones(128, np.float32), channels_last=True)
    graph.output(ops.quantize(ops.relu(y), 0.5, 0, "u8"))
    _, loops = assembly_and_loops(graph, "avx2", "znver3")
    assert loops and not any(loop.spills for loop in loops)


def test_each_target_has_its_instructions(any_target):
    for dtype in "f32", "bf16":
        graph = linear_graph(np.ones((32, 64), DTYPES[dtype]), dtype=dtype, rows=8)
        assert_instruction(gemmc.compile(graph, any_target), any_target, dtype)
    graph = gemmc.Graph()
    graph.output(ops.linear(graph.input("x", (16, 64), "u8"), np.ones((32, 64), np.int8)))
    assert_integer_instruction(gemmc.compile(graph, any_target), any_target, "u8")


@also_on("x86-64", "avx2", "neon", dtype="bf16")
@also_on("x86-64", dtype="f16")
def test_epilogues_are_vectorized_and_call_no_library(target, dtype):
    graph = gemmc.Graph()
    y = ops.linear(graph.input("x", (2, 33), dtype), np.ones((67, 33), DTYPES[dtype]), np.ones(67, DTYPES[dtype]))
    y = ops.tanh(ops.silu(ops.gelu(y))) * graph.input("scalar", (), dtype) * graph.input("column", (2, 1), dtype)
    y = y + graph.input("r", (2, 67), dtype) + ops.transpose(graph.input("t", (67, 2), dtype))
    graph.output(y, ops.quantize(y, 0.1, 0, "s8"))
    asm = gemmc.compile(graph, target, threads=1).asm()
    assert not calls(asm)
    assert re.search(r"divps|fdiv\tv", asm) and not re.search(r"divss|fdiv\ts", asm)


def test_one_row_streams_several_steps_into_separate_sums():
    [loop] = assembly_and_loops(linear_graph(np.ones((64, 512), np.float32), rows=1), "avx512", "znver4")[1]
    assert len(set([line.split()[-1] for line in loop.lines if "vfmadd" in line][:8])) == 8


def test_three_rows_have_two_copies_of_their_six_sums():
    loops = assembly_and_loops(linear_graph(np.ones((32, 512), np.float32)), "avx2", "znver3")[1]
    sums = [len({line.split()[-1] for line in loop.lines if "vfmadd231" in line}) for loop in loops]
    assert sorted(sums) == [8, 8, 8, 10, 12, 12]


@pytest.mark.parametrize(("target", "cpu", "count"), [("avx2", "znver3", 6 + 2), ("avx512", "skylake-avx512", 8 + 4)])
def test_a_thread_does_no_address_arithmetic_in_its_inner_loops(target, cpu, count):
    """There is a loop for each height, and for the turns of one and two rows, which with AVX-512 have remainders."""
    asm, loops = assembly_and_loops(graph_of(SCHEMES["f32"], 1536, 576), target, cpu, threads=2)
    assert len(loops) == count and ".p2align\t6" in asm
    assert all(sum(not re.search("mm|prefetch", line) for line in loop.lines) <= 5 for loop in loops)


def test_layers_of_one_shape_have_the_same_code(rng):
    one, other = (gemmc.compile(linear_graph(rng.random((20, 30), np.float32))) for _ in range(2))
    assert one.asm() == other.asm()
