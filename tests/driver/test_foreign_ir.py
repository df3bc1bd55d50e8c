"""Linalg as torch-mlir, IREE and upstream's passes write it: the numbers, and the path that each form takes."""

import re

import numpy as np
import pytest
from helpers import assert_close, kernels_of_a_call, optional, random
from linalg_text import Function, tensor
from machines import compile_for
from matrix import sampled
from numpy.lib.stride_tricks import sliding_window_view

import gemmc

ADD_PRODUCT = "%p = arith.mulf %l, %r : f32\n%new = arith.addf %out, %p : f32"


def codes(rng, *shape, low=-128, high=128):
    return rng.integers(low, high, shape).astype(np.int8)


def checked(text, inputs, expected):
    layer = gemmc.compile(text)
    if np.issubdtype(expected.dtype, np.floating):
        assert_close(layer(*inputs), expected.astype(np.float32))
    else:
        np.testing.assert_array_equal(layer(*inputs), expected)
    return layer


def gemms_of(layer):
    return re.findall(r"(?:a batch of )?M = \w+, N = \w+, K = \w+", layer.explain())


def test_weights_broadcast_over_a_dynamic_batch_are_packed_once(rng):
    x, w, f = random(rng, (5, 3, 32)), random(rng, (32, 24)), Function()
    rows = f.argument(x, dynamic=[0])
    spread = f.generic(
        "k n -> b k n", [f.literal(w)], f.empty((f.dim(rows, 0), 32, 24)), "%new = arith.bitcast %a : f32 to f32"
    )
    text = f.returning(f.named("batch_matmul", [rows, spread], f.zeros((f.dim(rows, 0), 3, 24))))
    layer = checked(re.sub(r"%new = arith.bitcast .*\nlinalg.yield %new", "linalg.yield %a", text), [x], x @ w)
    assert gemms_of(layer) == ["M = dynamic, N = 24, K = 32"]
    assert len(kernels_of_a_call(layer, "extract-kernels")) == 1


def pack(f, source, shape, tiling, padding=""):
    whole = f.empty(shape)
    return f.define(
        f"linalg.pack {source} {padding} {tiling} into {whole} : {f.types[source]} -> {f.types[whole]}", f.types[whole]
    )


def unpack(f, source, shape, tiling):
    whole = f.empty(shape)
    return f.define(
        f"linalg.unpack {source} {tiling} into {whole} : {f.types[source]} -> {f.types[whole]}", f.types[whole]
    )


@pytest.mark.parametrize("dynamic", [[], [0]])
def test_pack_pads_and_unpack_cuts(dynamic, rng):
    x, f = random(rng, (10, 3, 7)), Function()
    source, tiling = f.argument(x, dynamic), "outer_dims_perm = [2, 0, 1] inner_dims_pos = [2, 0] inner_tiles = [2, 4]"
    rows = f.dim(source, 0) if dynamic else 10
    tiles = f.define(f"affine.apply affine_map<()[s] -> (s ceildiv 4)>()[{rows}]", "index") if dynamic else 3
    packed = pack(f, source, (4, tiles, 3, 2, 4), tiling, f"padding_value({f.scalar('9.0', 'f32')} : f32)")
    tiled, plain = gemmc.compile(f.returning(packed, unpack(f, packed, (rows, 3, 7), tiling)))(x)
    padded = np.pad(x, [(0, 2), (0, 0), (0, 1)], constant_values=9)
    np.testing.assert_array_equal(tiled, padded.reshape(3, 4, 3, 4, 2).transpose(3, 0, 2, 4, 1))
    np.testing.assert_array_equal(plain, x)


def test_mmt4d_is_one_gemm(rng):
    a, b, c, f = random(rng, (3, 5, 4, 2)), random(rng, (6, 5, 8, 2)), random(rng, (3, 6, 4, 8)), Function()
    text = f.returning(f.named("mmt4d", [f.argument(a, [0]), f.argument(b)], f.argument(c, [0])))
    layer = checked(text, [a, b, c], np.einsum("mkac,nkbc->mnab", a, b) + c)
    assert gemms_of(layer) == ["M = dynamic, N = 48, K = 10"]


def test_packing_round_mmt4d_costs_nothing(rng):
    x, w, f = random(rng, (16, 12)), random(rng, (24, 12)), Function()
    tiling = "inner_dims_pos = [0, 1] inner_tiles = [8, {}]".format
    operands = [pack(f, f.argument(x), (2, 6, 8, 2), tiling(2)), pack(f, f.literal(w), (3, 6, 8, 2), tiling(2))]
    text = f.returning(unpack(f, f.named("mmt4d", operands, f.zeros((2, 3, 8, 8))), (16, 24), tiling(8)))
    layer = checked(text, [x], x @ w.T)
    assert gemms_of(layer) == ["M = 16, N = 24, K = 12"] and len(kernels_of_a_call(layer, "extract-kernels")) == 1


def test_producers_fused_into_a_contraction(rng):
    x, shift, w, f = random(rng, (5, 12)), random(rng, 12), random(rng, (12, 7)), Function()
    body = f"%s = arith.addf %a, %b : f32\n%l = math.tanh %s : f32\n%r = arith.negf %c : f32\n{ADD_PRODUCT}"
    inputs = f.argument(x, [0]), f.argument(shift), f.literal(w)
    text = f.returning(f.generic("m k, k, k n -> m n", inputs, f.zeros((f.dim(inputs[0], 0), 7)), body))
    layer = checked(text, [x, shift], np.tanh(x + shift) @ -w)
    assert gemms_of(layer) == ["M = dynamic, N = 7, K = 12"] and ", since" not in layer.explain()


def test_a_producer_fused_into_a_convolution(rng):
    x, gain, w, f = random(rng, (11, 3)), random(rng, 3), random(rng, (4, 3, 5)), Function()
    body = f"%l = arith.mulf %a, %b : f32\n%r = math.absf %c : f32\n{ADD_PRODUCT}"
    text = f.returning(
        f.generic("o*2+t c, c, t c f -> o f", list(map(f.argument, (x, gain, w))), f.zeros((4, 5)), body)
    )
    expected = np.einsum("oct,tcf->of", sliding_window_view(x * gain, 4, 0)[::2], abs(w))
    assert gemms_of(checked(text, [x, gain, w], expected)) == ["M = 4, N = 5, K = 12"]


def dequantizer(code, wide="f32"):
    """Of %b, with the zero point %c and the scale %d, as %r."""
    narrow = "%n = arith.trunci %b : i8 to i4" if code == "i8" else ""
    return f"""{narrow}
        %f = arith.uitofp {"%n" if narrow else "%b"} : i4 to {wide}
        %u = arith.subf %f, %c : {wide}
        %r = arith.mulf %u, %d : {wide}"""


@pytest.mark.parametrize(("code", "points"), [("i8", "n k//16"), ("i4", "n k//32"), ("i4", "n")])
def test_fused_codes_with_a_float_zero_point_stay_codes(code, points, rng):
    x, q, scale, f = random(rng, (3, 64)), codes(rng, 9, 64, low=0, high=16), random(rng, (9, 2)), Function()
    point = 8 + random(rng, {"n": 9, "n k//16": (9, 4), "n k//32": (9, 2)}[points])
    inputs = f.argument(x), f.argument(q, element=code), f.argument(point), f.argument(scale)
    body = f"{dequantizer(code)}\n{ADD_PRODUCT.replace('%l', '%a')}"
    text = f.returning(f.generic(f"m k, n k, {points}, n k//32 -> m n", inputs, f.zeros((3, 9)), body))
    spread = np.repeat(point.reshape(9, -1), 64 // (point.size // 9), 1)
    layer = checked(text, [x, q, point, scale], x.astype(float) @ ((q - spread) * np.repeat(scale, 32, 1)).T)
    assert "weight-only int4" in layer.explain()


@pytest.mark.parametrize(
    ("dtype", "more", "reason"),
    [
        ("f16", "arith.bitcast %r : f16 to f16", "the weights are dequantized to f16: that rounds them"),
        (
            "f32",
            "math.absf %r : f32",
            "the weights are dequantized to f32: they are not computed as `(codes - zero_point)",
        ),
    ],
)
def test_a_contraction_that_misses_the_quantized_kernel_says_why(dtype, more, reason):
    f, floats = Function(), np.zeros((8, 32), f"float{dtype[1:]}")
    x, point, scale = (f.argument(floats) for _ in range(3))
    inputs = [x, f.argument(np.zeros((8, 32), np.int8)), point, scale]
    w = f.generic(
        "k n, k n, k n, k n -> k n", inputs, f.empty((8, 32), dtype), f"{dequantizer('i8', dtype)}\n%new = {more}"
    )
    text = f.returning(f.named("matmul", [f.argument(floats[:3, :8]), w], f.zeros((3, 32), dtype)))
    assert reason in gemmc.compile(text).explain()


@pytest.mark.parametrize("points", [(3, -7), (0, 5), (-100_000, 0), "arguments"])
def test_quantized_matmul_multiplies_bytes(points, integer_target, rng):
    a, b, f = codes(rng, 6, 40), codes(rng, 40, 19), Function()
    inputs, given = [f.argument(a, [0]), f.literal(b)], []
    if points == "arguments":
        given = points = [np.array(-128, np.int32), np.array(127, np.int32)]
        scalars = [f.define(f"tensor.extract {f.argument(each)}[] : tensor<i32>", "i32") for each in given]
    else:
        scalars = [f.scalar(each, "i32") for each in points]
    text = f.returning(f.named("quantized_matmul", inputs + scalars, f.zeros((f.dim(inputs[0], 0), 19), "i32")))
    layer = compile_for(text, integer_target)
    np.testing.assert_array_equal(
        layer(a, *given), ((a - np.int64(points[0])) @ (b - np.int64(points[1]))).astype(np.int32)
    )
    assert "integer" in layer.explain() and ", since" not in layer.explain()


@pytest.mark.parametrize(
    ("op", "shapes", "spec"),
    [
        ("quantized_batch_matmul", [(2, 3, 9), (2, 9, 5), (2, 3, 5)], "bmk,bkn->bmn"),
        ("conv_2d_nhwc_hwcf_q", [(2, 6, 5, 4), (3, 2, 4, 7), (2, 4, 4, 7)], "nhwcij,ijcf->nhwf"),
        ("depthwise_conv_2d_nhwc_hwc_q", [(2, 6, 5, 4), (3, 2, 4), (2, 4, 4, 4)], "nhwcij,ijc->nhwc"),
    ],
)
def test_other_named_ops_with_zero_points(op, shapes, spec, rng):
    a, b, start, f = codes(rng, *shapes[0]), codes(rng, *shapes[1]), codes(rng, *shapes[2]).astype(np.int32), Function()
    inputs = [f.argument(a), f.argument(b), f.scalar(-20, "i32"), f.scalar(11, "i32")]
    left = sliding_window_view(a, (3, 2), (1, 2)) if "conv" in op else a
    expected = np.einsum(spec, left + np.int32(20), b - np.int32(11)) + start
    assert (
        ", since" not in checked(f.returning(f.named(op, inputs, f.argument(start))), [a, b, start], expected).explain()
    )


def test_a_pad_before_the_split_into_groups_is_not_stored(rng):
    x, w, f = random(rng, (1, 4, 5, 5)), random(rng, (2, 3, 2, 3, 3)), Function()
    region = f"{{\n^bb0(%i: index, %j: index, %k: index, %l: index):\ntensor.yield {f.scalar('0.0', 'f32')} : f32\n}}"
    plain, split = tensor((1, 4, 7, 7)), tensor((1, 2, 2, 7, 7))
    padded = f.define(
        f"tensor.pad {f.argument(x)} low[0, 0, 1, 1] high[0, 0, 1, 1] {region} : {tensor(x.shape)} to {plain}", plain
    )
    groups = f.define(
        f"tensor.expand_shape {padded} [[0], [1, 2], [3], [4]] output_shape [1, 2, 2, 7, 7] : {plain} into {split}",
        split,
    )
    text = f.returning(f.named("conv_2d_ngchw_gfchw", [groups, f.literal(w)], f.zeros((1, 2, 3, 5, 5))))
    windows = sliding_window_view(np.pad(x, [(0, 0), (0, 0), (1, 1), (1, 1)]).reshape(1, 2, 2, 7, 7), (3, 3), (3, 4))
    layer = checked(text, [x], np.einsum("ngchwij,gfcij->ngfhw", windows, w))
    assert "7x7" not in layer.ir("bufferize")


def test_a_convolution_with_dynamic_weights_takes_the_generic_path(rng):
    x, w, y, f = random(rng, 9), random(rng, 3), np.zeros(7, np.float32), Function()
    text = f.returning(f.named("conv_1d", [f.argument(x, [0]), f.argument(w, [0])], f.argument(y, [0])))
    layer = checked(text, [x, w, y], np.correlate(x, w))
    assert re.search(
        "linalg.conv_1d at line 2: by upstream's generic lowering.*weights have a dynamic shape", layer.explain()
    )
    with pytest.raises(gemmc.Error, match="an indexing map needs"):
        layer(x[:8], w, y)


def test_an_op_with_no_vector_code_takes_the_generic_path(target, rng):
    x, y, f = random(rng, (3, 5)), random(rng, (3, 5)), Function()
    inputs = [f.argument(x, [0]), f.argument(y, [0])]
    angles = f.generic("m n, m n -> m n", inputs, f.empty((f.dim(inputs[0], 0), 5)), "%new = math.atan2 %a, %b : f32")
    layer = compile_for(f.returning(angles), target)
    assert_close(layer(x, y), np.arctan2(x, y))
    assert (
        "by upstream's generic lowering, in scalar loops, since there is no vector code for math.atan2"
        in layer.explain()
    )


def test_a_product_that_no_instruction_has_is_vector_loops(rng):
    a, b, f = codes(rng, 3, 9).astype(np.int32) * 999, codes(rng, 9, 20).astype(np.int32), Function()
    layer = checked(
        f.returning(f.named("matmul", [f.argument(a), f.argument(b)], f.zeros((3, 20), "i32"))), [a, b], a @ b
    )
    assert "by vector loops, and not as a GEMM, since no instruction sums s32 x s32" in layer.explain()


def test_an_assertion_in_a_body_fails_the_call(rng):
    x, f = random(rng, 40), Function()
    body = '%ok = arith.cmpf oeq, %a, %a : f32\ncf.assert %ok, "it is NaN"\n%new = arith.negf %a : f32'
    layer = checked(f.returning(f.generic("m -> m", [f.argument(x)], f.empty((40,)), body)), [x], -x)
    x[33] = np.nan
    with pytest.raises(gemmc.Error, match="it is NaN"):
        layer(x)


@pytest.mark.parametrize("element", ["bool", "int64", "float64"])
def test_large_literals_of_every_type(element, rng):
    table, f = rng.integers(0, 2, 600).astype(element), Function()
    numbers = str(table.tolist()).lower()
    type = f.types[x := f.argument(table)]
    literal = f.define(f"arith.constant dense<{numbers}> : {type}", type)
    total = f.define(f"arith.{'addf' if element == 'float64' else 'xori'} {x}, {literal} : {type}", type)
    given = table[::-1].copy()
    np.testing.assert_array_equal(
        gemmc.compile(f.returning(total))(given), given + table if element == "float64" else given ^ table
    )


def exported_models(torch):
    nn = torch.nn

    class Block(nn.Module):
        def __init__(self, attend):
            super().__init__()
            self.norm, self.qkv, self.out, self.attend = nn.LayerNorm(32), nn.Linear(32, 96), nn.Linear(32, 32), attend

        def forward(self, x):
            q, k, v = (each.unflatten(-1, (4, 8)).transpose(1, 2) for each in self.qkv(self.norm(x)).chunk(3, -1))
            return x + self.out(self.attend(q, k, v).transpose(1, 2).flatten(2))

    def plain(q, k, v):
        future = torch.ones(q.shape[2], q.shape[2], dtype=torch.bool).triu(1)
        return (q @ k.mT / 8**0.5).masked_fill(future, -torch.inf).softmax(-1) @ v

    images = nn.Conv2d(3, 8, 3, padding=1), nn.BatchNorm2d(8), nn.ReLU(), nn.MaxPool2d(3, 2, 1)
    groups = nn.Conv2d(8, 8, 3, padding=1, groups=2), nn.AvgPool2d(2), nn.AdaptiveAvgPool2d(1)
    return {
        "mlp": (nn.Sequential(nn.Linear(8, 48), nn.GELU(), nn.Linear(48, 4)), (3, 8), [0]),
        "attention": (
            Block(lambda *qkv: nn.functional.scaled_dot_product_attention(*qkv, is_causal=True)),
            (2, 6, 32),
            [],
        ),
        "plain attention": (Block(plain), (2, 6, 32), [0]),
        "cnn": (nn.Sequential(*images, *groups, nn.Flatten(), nn.Linear(8, 4), nn.LogSoftmax(-1)), (2, 3, 12, 12), []),
    }


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("name", ["mlp", "attention", "plain attention", "cnn"])
@sampled
def test_what_torch_mlir_exports(name):
    torch, fx = optional("torch"), optional("torch_mlir.fx")
    torch.manual_seed(0)
    model, shape, dynamic = exported_models(torch)[name]
    sizes = ({axis: torch.export.Dim(f"size{axis}") for axis in dynamic},)
    module = fx.export_and_import(
        model.eval(), torch.randn(shape), output_type="linalg-on-tensors", dynamic_shapes=sizes
    )
    x = torch.randn([size + 3 * (axis in dynamic) for axis, size in enumerate(shape)])
    explained = checked(module, [x.numpy()], model(x).detach().numpy()).explain()
    assert ", since" not in explained and ("attention" in explained) == ("attention" in name)
