"""The ops of ONNX Runtime's optimizer and quantizer, against ONNX Runtime."""

import re

import numpy as np
import pytest
from helpers import random
from matrix import sampled
from onnx_models import assert_matches, by_reference, feed_of, model_of, node, onnx

import gemmc

RNG = np.random.default_rng(0)


def floats(*shape):
    return random(RNG, shape, scale=0.5)


def codes(dtype, *shape):
    """Those of s8 have 7 bits, since ONNX Runtime's sums of them saturate on AVX2."""
    return RNG.integers(*(-64, 64) if dtype is np.int8 else (0, 256), shape).astype(dtype)


def ints(*values):
    return np.array(values, np.int32)


def case(nodes, inputs, weights=(), outputs="y", tolerance=1e-5):
    return model_of(nodes if isinstance(nodes, list) else [nodes], inputs, weights, outputs), feed_of(inputs), tolerance


X = {"x": (floats(2, 5, 16), ("batch", "length", 16))}
QKV = {name: (floats(2, 5, 16), ("batch", "length", 16)) for name in "qkv"}
MASK = ints([1, 1, 1, 0, 0], [1, 1, 1, 1, 1])
PACKED = {"w": floats(16, 48), "b": floats(48)}
NORM = {"g": floats(16), "s": floats(16), "b": floats(16)}
ANGLES = {"cos": np.cos(turns := floats(12, 8) * 6), "sin": np.sin(turns)}
INT8 = {"w": codes(np.int8, 16, 24), "ws": np.abs(floats(24)) / 64, "wz": np.zeros(24, np.int8), "b": floats(24)}
CODES = {"a": (codes(np.uint8, 2, 5, 16), ("batch", "length", 16))}
OF_A = {"as": np.float32(0.02), "az": np.uint8(120)}
IMAGE = {"x": (floats(2, 4, 7, 7), ("batch", 4, 7, 7))}


def attention(inputs="x w b", outputs="y", mask=None, extra=(), **attributes):
    given = X | ({} if mask is None else {"mask": mask}) | dict(extra)
    return case(node("ms.Attention", inputs, outputs, num_heads=2, **attributes), given, PACKED, outputs)


def grouped(count, past, lengths, is_packed=False, outputs="y pk pv", **attributes):
    """As exporters write it, with its total from a mask's shape."""
    widths = {"q": 128} if is_packed else {"q": 64, "k": 32, "v": 32}
    inputs = {name: (floats(len(lengths), count, width), ("batch", "length", width)) for name, width in widths.items()}
    inputs |= {name: (floats(len(lengths), 2, past, 16), ("batch", 2, "past", 16)) for name in ("old_k", "old_v")}
    inputs |= {"last": (ints(*lengths) - 1, ["batch"]), "mask": (np.ones(past + count, np.int32), ["total"])}
    names = f"q {'_ _' if is_packed else 'k v'} old_k old_v last total" + " cos sin" * ("do_rotary" in attributes)
    nodes = [
        node("Size", "mask", "size"),
        node("Cast", "size", "total", to=onnx.TensorProto.INT32),
        node("ms.GroupQueryAttention", names, "y pk pv", num_heads=4, kv_num_heads=2, **attributes),
    ]
    return case(nodes, inputs, ANGLES, outputs)


def rotary(x, places, **attributes):
    weights = {name: each[:, : attributes.get("rotary_embedding_dim", 8) // 2] for name, each in ANGLES.items()}
    return case(node("ms.RotaryEmbedding", "x at cos sin", **attributes), {"x": x, "at": np.array(places)}, weights)


def n_bits(bits=4, has_zeros=True, tolerance=1e-5, **attributes):
    weights = {
        "w": codes(np.uint8, 24, 2, 4 * bits),
        "s": floats(48) / 8,
        "z": codes(np.uint8, 6 * bits),
        "b": floats(24),
    }
    names = "x w s z _ b" if has_zeros else "x w s"
    op = node("ms.MatMulNBits", names, K=64, N=24, bits=bits, block_size=32, **attributes)
    return case(op, {"x": (floats(2, 5, 64), ("batch", "length", 64))}, weights, tolerance=tolerance)


def through_codes(name):
    return [node("QuantizeLinear", f"{name} as az", f"{name}q"), node("DequantizeLinear", f"{name}q as az", f"{name}d")]


NIBBLES = onnx.helper.make_tensor("w", onnx.TensorProto.INT4, (64, 24), RNG.integers(-8, 8, 64 * 24))
EMBEDDINGS = {"words": floats(30, 16), "places": floats(8, 16), "segments": floats(2, 16), **NORM}
CASES = {
    "Attention": attention(),
    "Attention, mask": attention("x w b mask", mask=(MASK, ("batch", "length"))),
    "Attention, lengths": attention("x w b mask", mask=(ints(3, 5), ["batch"]), scale=0.2),
    "Attention, ends and starts": attention("x w b mask", mask=ints(3, 5, 1, 2), extra={"x": floats(2, 5, 16)}),
    "Attention, mask for each query": attention("x w b mask", mask=np.tril(np.ones((2, 5, 5), np.int32))),
    "Attention, bias": attention("x w b _ _ added", extra={"added": floats(2, 2, 5, 5)}),
    "Attention, widths": attention(qkv_hidden_sizes=[12, 12, 24]),
    "Attention, past": attention(
        "x w b _ past",
        "y present",
        extra={"past": (floats(2, 2, 2, 3, 8), (2, "batch", 2, "past", 8))},
        unidirectional=1,
    ),
    "QAttention": case(
        node("ms.QAttention", "a w b as ws mask az wz", num_heads=2),
        CODES | {"mask": MASK},
        INT8 | OF_A,
    ),
    "MultiHeadAttention": case(
        node("ms.MultiHeadAttention", "q k v b mask", num_heads=2), QKV | {"mask": MASK}, {"b": floats(48)}
    ),
    "MultiHeadAttention, causal": case(node("ms.MultiHeadAttention", "q k v", num_heads=2, unidirectional=1), QKV),
    "MultiHeadAttention, across": case(
        node("ms.MultiHeadAttention", "q k v", num_heads=2), QKV | {"k": floats(2, 2, 7, 8), "v": floats(2, 2, 7, 8)}
    ),
    "MultiHeadAttention, past": case(
        node("ms.MultiHeadAttention", "q k v _ _ _ old_k old_v", "y pk pv", num_heads=2, unidirectional=1),
        QKV | {name: (floats(2, 2, 3, 8), ("batch", 2, "past", 8)) for name in ("old_k", "old_v")},
        outputs="y pk pv",
    ),
    "GroupQueryAttention, prompt": grouped(5, 0, [5, 5], do_rotary=1),
    "GroupQueryAttention, token": grouped(1, 6, [7, 4], do_rotary=1, rotary_interleaved=1),
    "GroupQueryAttention, packed": grouped(3, 4, [7], is_packed=True, softcap=1.0, scale=0.7),
    "GroupQueryAttention, window": grouped(3, 4, [7], local_window_size=3),
    "RotaryEmbedding": rotary(floats(2, 5, 16), [[3, 4, 5, 6, 7], [0, 1, 2, 9, 11]]),
    "RotaryEmbedding, offset": rotary(floats(2, 2, 5, 8), [4], interleaved=1),
    "RotaryEmbedding, part": rotary(floats(2, 5, 16), [2], num_heads=2, rotary_embedding_dim=4),
    "SkipLayerNormalization": case(
        node("ms.SkipLayerNormalization", "q k g s b", "y _ _ total", epsilon=1e-3), QKV, NORM, "y total"
    ),
    "SkipSimplifiedLayerNormalization": case(node("ms.SkipSimplifiedLayerNormalization", "q k g b"), QKV, NORM),
    "SimplifiedLayerNormalization": case(node("SimplifiedLayerNormalization", "x g", axis=-1), X, NORM),
    "EmbedLayerNormalization": case(
        node("ms.EmbedLayerNormalization", "ids mask words places segments g b mask", "y lengths"),
        {"ids": (RNG.integers(0, 30, (2, 5), np.int32), ("batch", "length")), "mask": (MASK, ("batch", "length"))},
        EMBEDDINGS,
    ),
    "GELUs": case(
        [
            node("ms.Gelu", "x"),
            node("ms.BiasGelu", "x b", "z"),
            node("ms.FastGelu", "x b", "f"),
            node("ms.QuickGelu", "x", "q"),
        ],
        X,
        NORM,
        "y z f q",
    ),
    "FusedMatMul": case(node("ms.FusedMatMul", "q k", alpha=0.3, transB=1), QKV),
    "FusedGemm": case(
        node("ms.FusedGemm", "x w b", activation="LeakyRelu", activation_alpha=0.2), {"x": floats(3, 16)}, PACKED
    ),
    "FusedConv": case(
        node("ms.FusedConv", "x w b", activation="Clip", activation_params=[0.0, 0.6], pads=[1] * 4),
        IMAGE,
        {"w": floats(6, 4, 3, 3), "b": floats(6)},
    ),
    "DynamicQuantizeMatMul": case(node("ms.DynamicQuantizeMatMul", "x w ws wz b"), X, INT8),
    "MatMulIntegerToFloat": case(node("ms.MatMulIntegerToFloat", "a w as ws az wz b"), CODES, INT8 | OF_A),
    "MatMulInteger": case(
        [
            node("DynamicQuantizeLinear", "x", "a as az"),
            node("MatMulInteger", "a w az wz", "sums"),
            node("Cast", "sums", "wide", to=onnx.TensorProto.FLOAT),
            node("Mul", "as ws", "scale"),
            node("Mul", "wide scale"),
        ],
        X,
        INT8,
    ),
    "QDQ MatMul": case(
        [*through_codes("x"), node("DequantizeLinear", "w ws wz", "wd"), node("MatMul", "xd wd")], X, INT8 | OF_A
    ),
    "QDQ Conv": case(
        [*through_codes("x"), node("DequantizeLinear", "w ws", "wd", axis=0), node("Conv", "xd wd b", pads=[1] * 4)],
        IMAGE,
        INT8 | OF_A | {"w": codes(np.int8, 24, 4, 3, 3)},
    ),
    "QDQ int4": case(
        [node("DequantizeLinear", "w s", "wd", axis=0, block_size=32), node("MatMul", "x wd")],
        {"x": floats(3, 64)},
        {"w": NIBBLES, "s": floats(2, 24)},
    ),
    "MatMulNBits": n_bits(),
    "MatMulNBits, 8 bits": n_bits(8, has_zeros=False),
    "MatMulNBits, int8 activations": n_bits(accuracy_level=4, tolerance=2e-2),  # each rounds them in its own way
}
SCHEMES = dict.fromkeys(
    ["DynamicQuantizeMatMul", "MatMulInteger", "QAttention", "QDQ MatMul", "QDQ Conv"], "static int8"
)
SCHEMES |= dict.fromkeys(["QDQ int4", "MatMulNBits"], "weight-only int4") | {
    "MatMulNBits, int8 activations": "dynamic int8"
}


@pytest.mark.parametrize("name", CASES)
def test_the_graph_means_what_onnx_runtime_computes(name):
    model, feed, tolerance = CASES[name]
    assert_matches(by_reference(gemmc.from_onnx(model)), model, feed, tolerance)


@pytest.mark.parametrize("name", [name for name in CASES if name not in SCHEMES])
@sampled
def test_it_compiles_to_the_same(name):
    model, feed, tolerance = CASES[name]
    assert_matches(gemmc.compile(gemmc.from_onnx(model)), model, feed, tolerance)


@pytest.mark.parametrize("name", SCHEMES)
def test_quantized_ops_reach_the_quantized_kernels(name):
    model, feed, tolerance = CASES[name]
    assert_matches(layer := gemmc.compile(gemmc.from_onnx(model)), model, feed, tolerance)
    assert set(re.findall(r"scheme +(.*)", layer.explain())) == {SCHEMES[name]}
