"""The real AMX instructions: in the assembly, and run. A CPU without them traps each one into `trap_tiles.c`."""

import itertools
import re

import numpy as np
import pytest
from exported import ExportedLayer
from helpers import DTYPES, assert_close, linear_graph, random
from machines import NATIVE
from matrix import sampled
from quantized import random_codes, random_weights

import gemmc
from gemmc import Blocking, ops

needs_its_vector_code = pytest.mark.skipif("avx512-bf16" not in NATIVE, reason="this CPU lacks AVX-512 with bf16")


def functions_of(asm):
    return dict(re.findall(r"^(\w+):\n(.*?)^\.Lfunc_end", asm, re.MULTILINE | re.DOTALL))


def two_layers(rng):
    """Their tiles differ in shape."""
    graph = gemmc.Graph()
    hidden = ops.linear(graph.input("x", ("M", 200), "bf16"), random(rng, (96, 200), "bf16", 0.1))
    graph.output(ops.linear(hidden, random_weights(rng, 70, 96, 4, 24).quantized))
    return graph


def test_each_threads_work_configures_its_tiles_once_and_releases_them(rng):
    asm = gemmc.compile(two_layers(rng), "amx", blocking=Blocking(threads=(1, 2, 1))).asm()
    tiled = [body for body in functions_of(asm).values() if re.search(r"tile(load|zero|release)|ldtilecfg|%tmm", body)]
    assert len(tiled) == 2
    for body in tiled:
        assert re.findall(r"\t(ldtilecfg|tilerelease|call)", body) == ["ldtilecfg", "tilerelease"]
        assert body.index("ldtilecfg") < body.index("%tmm") and "tdpbf16ps" in body
    # The configuration: a width in bytes and a height for each of the eight tiles.
    for body, depth in zip(tiled, (32, 24), strict=True):
        start = int(re.search(r"ldtilecfg\t(-?\d+)\(%r[sb]p\)", body)[1])
        stored = {int(at) - start: int(n) for n, at in re.findall(r"mov[bw]\t\$(\d+), (-?\d+)\(%r[sb]p\)", body)}
        shapes = [(stored[48 + tile], stored[16 + 2 * tile]) for tile in range(8) if 48 + tile in stored]
        assert stored[0] == 1 and set(shapes) == {(16, 64), (16, 2 * depth), (depth // 2, 64)}


@sampled
@pytest.mark.parametrize(
    ("activations", "groups", "functions"),
    [(None, (32, 16, 8, 32), 4), ("int8", (32, 48, 40, 32), 4), ("int8-block", (32, 16, 32), 1)],
)
def test_gemms_that_share_their_rows_may_have_tiles_of_any_shapes(activations, groups, functions, rng):
    """One function with all their shapes would need too many registers."""
    graph = gemmc.Graph()
    x = graph.input("x", ("M", 256), "bf16")
    weights = [random_weights(rng, 64, 256, 4, group).quantized for group in groups]
    graph.output(*(ops.linear(x, w, activations=activations) for w in weights))
    asm = gemmc.compile(graph, "amx", 1).asm()
    assert [body.count("ldtilecfg") for body in functions_of(asm).values() if "%tmm" in body] == [1] * functions
    rows = random(rng, (40, 256), "bf16")
    for y, expected in zip(
        gemmc.compile(graph, "amx", 1, emulate=True)(rows), gemmc.reference(graph, rows), strict=True
    ):
        assert_close(y, expected)


@sampled
@pytest.mark.parametrize("k", [32, 96, 128, 203])
@pytest.mark.parametrize(("dtype", "activations"), [("bf16", None), ("f32", "int8-block")])
def test_short_blocks_overlap_with_their_rescale_for_any_rows_and_count_of_blocks(dtype, activations, k, rng):
    graph, x = graph_and_input((dtype, 4, 32, activations), k, rng)
    layer = gemmc.compile(graph, "amx", 1, emulate=True)
    for m in 25, 32, 48, 70:
        assert_close(layer(x[:m]), gemmc.reference(graph, x[:m]))


def test_two_short_blocks_are_multiplied_between_the_rescales_of_the_two_before(rng):
    graph = gemmc.Graph()
    w = gemmc.QuantizedWeight(rng.integers(-8, 8, (64, 512), np.int8), rng.random((64, 16)).astype("f2"), bits=4)
    graph.output(ops.linear(graph.input("x", (64, 512)), w, activations="int8-block"))
    loops = re.split(r"^\.LBB\w+:", gemmc.compile(graph, "sapphirerapids", 1).asm(), flags=re.MULTILINE)
    hot = max(loops, key=lambda body: body.count("vfmadd") * body.count("tdp"))
    steps = [(name, len(list(run))) for name, run in itertools.groupby(re.findall("tdpbssd|vfmadd|tilestored", hot))]
    assert [name for name, _ in steps] == ["tdpbssd", "vfmadd", "tdpbssd", "tilestored", "vfmadd", "tilestored"]
    assert steps[1] == steps[4] == ("vfmadd", 32) and "vcvtdq2ps" not in hot


def test_blocks_of_sixteen_integers_stay_on_the_vector_dot(rng):
    asm = gemmc.compile(graph_and_input(("f32", 6, 16, "int8-block"), 64, rng)[0], "amx").asm()
    assert "vpdpbusd" in asm and "tmm" not in asm


def test_few_rows_take_the_vector_kernel_on_the_same_weights():
    w = np.ones((64, 64), DTYPES["bf16"])
    few, many, either = (gemmc.compile(linear_graph(w, dtype="bf16", rows=m), "amx", 1) for m in (4, 5, "M"))
    assert [("vdpbf16ps" in each.asm(), "tmm" in each.asm()) for each in (few, many, either)] == [
        (True, False),
        (False, True),
        (True, True),
    ]
    assert "constants    8 KiB" in either.explain()


@pytest.mark.parametrize(
    ("scheme", "most"),
    [(("u8", 8, None, None), 8), (("s8", 8, None, None), 4), (("f32", 4, 32, "int8-block"), 24)],
)
def test_how_many_rows_are_few_depends_on_the_operands(scheme, most, rng):
    explained = gemmc.compile(graph_and_input(scheme, 64, rng)[0], "amx", 1).explain()
    assert re.search(rf"vpdpbusd\S*, for up to {most} rows", explained)


def test_threads_divide_the_rows_that_they_would_each_copy():
    graph = linear_graph(np.ones((2048, 64), DTYPES["bf16"]), dtype="bf16", rows=128)
    grids = (
        re.search(r"threads +(\w+) \(M", gemmc.compile(graph, each, 16).explain())[1] for each in ("amx", "avx512")
    )
    assert list(grids) == ["2x8x1", "1x16x1"]


def test_emulation_replaces_only_the_last_step(rng):
    real, emulated = (gemmc.compile(two_layers(rng), "amx", emulate=flag) for flag in (False, True))
    assert "emulated" not in real.explain() and re.search(r"emulated +tdpbf16ps", emulated.explain())
    assert "tmm" not in emulated.asm() and "x86.amx.tile_mulf" in emulated.ir(after="outline-tiles")
    if "avx512-bf16" in NATIVE:
        one, other = (each.ir(after="outline-tiles").partition("\n  func.func")[2] for each in (real, emulated))
        assert one == other


def test_emulation_reads_denormals_as_zero_and_sums_even_and_odd_apart():
    x = np.zeros((5, 32), np.float32)
    x[0, 0], x[1, :4] = 2.0**-130, (2.0**30, 1, -(2.0**30), 1)
    graph = gemmc.Graph()
    graph.output(ops.linear(graph.input("x", (5, 32), "bf16"), np.full((1, 32), 1024, DTYPES["bf16"])))
    assert gemmc.compile(graph, "amx", emulate=True)(x.astype(DTYPES["bf16"]))[:2, 0].tolist() == [0, 2048]


def graph_and_input(scheme, k, rng):
    graph, (dtype, bits, group, activations) = gemmc.Graph(), scheme
    x = graph.input("x", ("M", k), dtype)
    w = random_weights(rng, 70, k, bits, group, zero_point=True).quantized if bits else random(rng, (70, k), dtype)
    graph.output(ops.linear(x if dtype in DTYPES else ops.dequantize(x, 0.5, 3), w, activations=activations))
    return graph, (random if dtype in DTYPES else random_codes)(rng, (70, k), dtype)


@needs_its_vector_code
@pytest.mark.parametrize(
    ("scheme", "k", "blocking"),
    [
        (("bf16", None, None, None), 203, Blocking((2, 1, 2), (32, 64, 64))),
        (("u8", 8, None, None), 203, Blocking((1, 2, 1), (64, 32, 128))),
        (("s8", 8, None, None), 7, None),
        (("bf16", 8, None, None), 1300, None),
        (("bf16", 4, 24, None), 100, None),
        (("f32", 4, 32, "int8-block"), 203, Blocking(register=(16, 48))),
    ],
)
def test_the_real_instructions_give_what_emulation_does(scheme, k, blocking, rng):
    graph, x = graph_and_input(scheme, k, rng)
    real = ExportedLayer(graph, "amx", blocking=blocking, trap_tiles="amx" not in NATIVE)
    emulated = gemmc.compile(graph, "amx", blocking=blocking, emulate=True)
    for m in 1, 9, 32, 49, 70:
        y = real(x[:m])
        assert_close(y, gemmc.reference(graph, x[:m]))
        assert y.tobytes() == emulated(x[:m]).tobytes()


@needs_its_vector_code
@pytest.mark.skipif("amx" in NATIVE, reason="only traps can count instructions")
def test_a_call_configures_once_for_each_thread_and_multiplies_no_more_than_it_must():
    graph = linear_graph(np.ones((128, 1024), DTYPES["bf16"]), dtype="bf16")
    layer = ExportedLayer(graph, "amx", blocking=Blocking(threads=(1, 2, 1)), trap_tiles=True)
    assert (layer(np.ones((48, 1024), DTYPES["bf16"])) == 1024).all()
    assert layer.stderr == f"2 2 {48 * 128 * 1024 // (16 * 16 * 32)}"


@pytest.mark.parametrize(("tile", "message"), [((8, 32), "a multiple of 16"), ((32, 64), "needs 14 tile registers")])
def test_a_register_tile_that_is_not_whole_tiles_is_refused(tile, message):
    graph = linear_graph(np.ones((64, 64), DTYPES["bf16"]), dtype="bf16")
    with pytest.raises(gemmc.Error, match=message):
        gemmc.compile(graph, "amx", blocking=Blocking(register=tile))
