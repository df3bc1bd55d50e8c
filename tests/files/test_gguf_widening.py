"""The GGUF types that have no encoding of their own, against the `gguf` package."""

import tracemalloc

import numpy as np
import pytest
from helpers import assert_close, linear_graph, optional, random
from model_files import BLOCK_TYPES, random_blocks, write_blocks

import gemmc
from gemmc.files.saved import load_codes, store_codes

gguf = optional("gguf")
Kind = gguf.GGMLQuantizationType

# With the encoding, and the bits for each weight.
WIDENED = {
    "IQ1_S": ("iq1", 2.375), "IQ1_M": ("iq1", 3.125), "IQ2_XXS": ("iq2", 4.375), "IQ2_XS": ("iq2", 4.625),
    "IQ2_S": ("iq2", 4.625), "IQ3_XXS": ("iq3", 4.375), "IQ3_S": ("iq3s", 4.375), "TQ1_0": ("s2", 2.0625),
    "TQ2_0": ("s2", 2.0625), "NVFP4": ("fp4", 5),
}  # fmt: skip


def finite_blocks(rng, kind, n, k):
    """Any bytes, and so scales of every size, less the blocks whose scale is not finite."""
    blocks = random_blocks(rng, kind, 2 * n, k).reshape(-1, gguf.GGML_QUANT_SIZES[Kind[kind]][1])
    with np.errstate(invalid="ignore"):
        kept = blocks[np.isfinite(gguf.dequantize(blocks, Kind[kind])).all(1)][: len(blocks) // 2]
    kept[1] = 0
    return kept.reshape(n, -1)


def opened(folder, kind, blocks):
    return gemmc.load_weights(write_blocks(folder / "a.gguf", {"w": (kind, blocks)}))


def test_every_type_that_gguf_decodes_is_tested():
    assert {each.name for each in gguf.quants._type_traits} == {"BF16", *BLOCK_TYPES, *WIDENED}


@pytest.mark.parametrize("kind", WIDENED)
def test_values_are_the_librarys(kind, tmp_path, rng):
    blocks = finite_blocks(rng, kind, 600, 512).reshape(3, 200, -1)  # a slab and part of another
    stack = opened(tmp_path, kind, blocks)["w"]
    for each in stack, load_codes(store_codes(stack)):
        np.testing.assert_array_equal(each.dequantize(), gguf.dequantize(blocks, Kind[kind]))
    assert (stack.encoding, 8 * stack.nbytes / (600 * 512)) == WIDENED[kind]


@pytest.mark.parametrize("kind", ["IQ1_M", "IQ2_XS", "IQ3_S"])
def test_a_layer_multiplies_by_them(kind, tmp_path, rng):
    weight, x = opened(tmp_path, kind, blocks := finite_blocks(rng, kind, 20, 256))["w"], random(rng, (3, 256))
    exact = gguf.dequantize(blocks, Kind[kind])
    sizes = np.abs(exact).max(1) + 1e-30
    assert_close(gemmc.compile(linear_graph(weight))(x) / sizes, x @ exact.T / sizes)


def test_no_floats_are_made_of_a_whole_tensor(tmp_path, monkeypatch):
    monkeypatch.setattr("gemmc.files.gguf_widening.default_threads", lambda: 1)
    file = opened(tmp_path, "TQ2_0", np.full((4096, 16 * 66), 0x21, np.uint8))
    tracemalloc.start()
    try:
        count, (_, peak) = np.prod(file["w"].shape), tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < count  # bytes


def test_a_scale_that_is_not_finite_is_refused(tmp_path, rng):
    blocks = finite_blocks(rng, "IQ2_XXS", 2, 256)
    blocks[1, :2] = np.float16([np.nan]).view(np.uint8)
    with pytest.raises(gemmc.Error, match="its scale holds a NaN or an infinity"):
        opened(tmp_path, "IQ2_XXS", blocks)["w"]


def test_report_says_what_was_widened(tmp_path, rng):
    optional("torch"), optional("transformers")
    writer = gguf.GGUFWriter(tmp_path / "a.gguf", "llama")
    sizes = {"context_length": 8, "embedding_length": 256, "feed_forward_length": 256, "block_count": 1}
    for key, value in (sizes | {"attention.head_count": 2}).items():
        writer.add_uint32(f"llama.{key}", value)
    writer.add_layer_norm_rms_eps(1e-5)
    writer.add_tensor("token_embd.weight", random(rng, (8, 256)))
    for name in "output_norm", "blk.0.attn_norm", "blk.0.ffn_norm":
        writer.add_tensor(f"{name}.weight", np.ones(256, np.float32))
    blocks = finite_blocks(rng, "IQ3_XXS", 256, 256)
    for name in "attn_q", "attn_k", "attn_v", "attn_output", "ffn_gate", "ffn_up", "ffn_down":
        writer.add_tensor(f"blk.0.{name}.weight", blocks, raw_dtype=Kind.IQ3_XXS)
    writer.write_header_to_file(), writer.write_kv_data_to_file(), writer.write_tensors_to_file(), writer.close()
    model = gemmc.torch.from_pretrained(tmp_path / "a.gguf")
    said = "from IQ3_XXS, 3.06 bits a weight, to iq3, 4.38 bits: blk.0.attn_q.weight and 6 more."
    assert said in (report := gemmc.torch.report(model)) and "iq3 in groups of 32" in report
    floats = model.model.layers[0].mlp.up_proj.weight.detach().numpy()
    np.testing.assert_array_equal(floats, gguf.dequantize(blocks, Kind.IQ3_XXS))
