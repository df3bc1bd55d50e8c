"""ggml's block types: their values against the `gguf` package, their size in a layer, and their kernels."""

import pickle
import re

import numpy as np
import pytest
from helpers import optional, random
from machines import compile_for
from matrix import also_on, sampled
from model_files import BLOCK_TYPES, random_blocks, write_blocks
from quantized import Weights, assert_is_quantized_product, rounded_by_blocks, rounded_by_rows

import gemmc
from gemmc import ops
from gemmc.files.saved import load_codes, store_codes
from gemmc.runtime.arguments import size_of


@pytest.fixture
def opened(tmp_path, rng):
    """Writes random blocks, and gives the weight that gemmc reads, what `gguf` makes of them, and their bytes."""

    def open_blocks(kind, *shape):
        gguf, blocks = optional("gguf"), random_blocks(rng, kind, int(np.prod(shape[:-1])), shape[-1])
        blocks = blocks.reshape(*shape[:-1], -1)
        weight = gemmc.load_weights(write_blocks(tmp_path / "a.gguf", {"w": (kind, blocks)}))["w"]
        return weight, gguf.dequantize(blocks, gguf.GGMLQuantizationType[kind]), blocks.nbytes

    return open_blocks


def graph_for(w, activations=None, rows="M"):
    graph = gemmc.Graph()
    graph.output(ops.linear(graph.input("x", (rows, w.shape[-1])), w, activations=activations))
    return graph


def assert_is_right(layer, weight, exact, rows, rng, rounding=None):
    reach = np.abs(weight.scale).repeat(weight.group_size, -1) * 2**weight.bits
    for m in rows:
        x = random(rng, (m, exact.shape[1]))
        seen, magnitude = rounding(x) if rounding else (x, None)
        assert_is_quantized_product(
            layer(x), seen, Weights(None, exact.astype(float), np.abs(exact) + reach), magnitude
        )


@pytest.mark.parametrize("kind", BLOCK_TYPES)
def test_values_are_the_librarys_however_they_are_stored(kind, opened):
    stack, exact, _ = opened(kind, 2, 3, 512)
    rebuilt = gemmc.QuantizedWeight(stack.codes, stack.scale, stack.zero_point, stack.offset, stack.encoding)
    for each in stack, rebuilt, pickle.loads(pickle.dumps(stack)), load_codes(store_codes(stack)):
        np.testing.assert_array_equal(each.dequantize(), exact)
    np.testing.assert_array_equal(stack[1].dequantize(), exact[1])
    assert stack.bits == int(re.search(r"\d", kind)[0])


def test_every_exponent_of_mxfp4(tmp_path, rng):
    gguf, blocks = optional("gguf"), random_blocks(rng, "MXFP4", 256, 32)
    blocks[:, 0] = range(256)
    weight = gemmc.load_weights(write_blocks(tmp_path / "a.gguf", {"w": ("MXFP4", blocks)}))["w"]
    with np.errstate(over="ignore"):
        np.testing.assert_array_equal(weight.dequantize(), gguf.dequantize(blocks, gguf.GGMLQuantizationType.MXFP4))


@sampled
@also_on("avx2", kind="Q6_K")
@also_on("avx2", "amx", kind="Q3_K")
@also_on("avx2", "neon-i8mm", kind="IQ4_XS")
@pytest.mark.parametrize("kind", BLOCK_TYPES)
def test_activations_in_int8_blocks(integer_target, kind, opened, rng):
    weight, exact, _ = opened(kind, 37, 512)
    layer = compile_for(graph_for(weight, "int8-block"), integer_target)
    assert "dynamic int8" in layer.explain() and "with i32 sums" in layer.explain()
    assert_is_right(layer, weight, exact, (1, 2, 3, 7, 150), rng, rounded_by_blocks)


@also_on("avx2", kind="Q3_K")
@pytest.mark.parametrize("kind", ["Q2_K", "Q3_K", "Q5_K", "Q6_K", "IQ4_XS"])
def test_float_activations(target, kind, opened, rng):
    weight, exact, _ = opened(kind, 37, 512)
    layer = compile_for(graph_for(weight), target)
    assert "weight-only" in layer.explain()
    assert_is_right(layer, weight, exact, (1, 5, 150), rng)


@pytest.mark.parametrize("kind", ["Q2_K", "Q3_K", "Q4_K", "IQ4_XS", "Q5_1", "MXFP4"])
@sampled
def test_activations_in_int8_rows(kind, opened, rng):
    weight, exact, _ = opened(kind, 37, 256)
    assert_is_right(gemmc.compile(graph_for(weight, "int8", 5)), weight, exact, [5], rng, rounded_by_rows)


@pytest.mark.parametrize("kind", BLOCK_TYPES)
def test_a_layer_is_within_a_tenth_of_the_files_bytes_and_pickles_from_there(kind, opened):
    weight, _, stored = opened(kind, 960, 256)
    layer = gemmc.compile(graph := graph_for(weight, "int8-block", 1))
    assert sum(size_of(each, {}) for each in layer._program.layer.with_role("constant")) <= 1.1 * stored
    assert layer._originals[0] is None
    np.testing.assert_equal(layer.__getstate__()["graph"], graph.__getstate__())


@pytest.mark.parametrize("kind", ["Q2_K", "Q5_K"])
def test_a_gpu_takes_two_levels_of_scales(gpu, kind, opened, rng):
    weight, exact, _ = opened(kind, 16, 256)
    x, layer = random(rng, (2, 256), "f16"), gemmc.Graph()
    layer.output(ops.linear(layer.input("x", (2, 256), "f16"), weight))
    y, expected = gemmc.compile(layer, gpu, emulate=True)(x), x.astype(float) @ exact.T
    assert np.abs(y - expected).max() < 2e-3 * np.abs(expected).max()


def test_a_scale_that_is_not_finite_is_refused(tmp_path, rng):
    blocks = random_blocks(rng, "Q4_K", 2, 256)
    blocks[1, 2:4] = np.float16([np.inf]).view(np.uint8)
    with pytest.raises(gemmc.Error, match="its offset holds a NaN or an infinity"):
        gemmc.load_weights(write_blocks(tmp_path / "a.gguf", {"w": ("Q4_K", blocks)}))["w"]


def test_a_weight_outlives_its_file(opened, tmp_path):
    weight, exact, _ = opened("Q6_K", 64, 256)
    (tmp_path / "a.gguf").write_bytes(b"")
    np.testing.assert_array_equal(weight.dequantize(), exact)
