"""Every kind of kernel on operands and results that are parts of larger tensors, and so are not contiguous."""

import numpy as np
import pytest
from formulas import assert_all_match, check, graph_of
from helpers import DTYPES, against_guard_page, random
from machines import assert_integer_instruction, compile_for
from matrix import also_on, sampled

import gemmc
from gemmc import ops

RNG = np.random.default_rng(0)
IMAGE, HEADS, ROWS = (2, 10, 9, 16), (2, 4, 30, 16), (2, 9, 64)


def convolution(*shape, op=ops.conv, **options):
    weights = random(RNG, shape)
    return IMAGE, lambda x: op(x, weights.astype(DTYPES[x.dtype]), channels_last=True, **options)


def linear(bits=None, **options):
    weights = random(RNG, (48, 64))
    codes = bits and gemmc.quantize_weight(weights, bits=bits, group_size=32)
    return ROWS, lambda x: ops.linear(x, codes or weights.astype(DTYPES[x.dtype]), **options)


STACK, CHOICES, FILTERS = random(RNG, (4, 32, 64)), RNG.integers(0, 4, (*ROWS[:2], 2)), random(RNG, (8, 10, 2, 2))
GATES = random(RNG, (32, 64)) / 8, random(RNG, (32, 8))
KERNELS = {
    "windows": convolution(8, 16, 2, 3, padding=1),
    "strided windows": convolution(8, 16, 3, 3, stride=2, dilation=(2, 1)),
    "one pixel": convolution(8, 16, 1, 1),
    "winograd": convolution(16, 16, 3, 3, padding=1),
    "groups": convolution(8, 8, 3, 3, groups=2),
    "depthwise": convolution(16, 1, 3, 3, groups=16, padding=1),
    "transposed": convolution(16, 8, 3, 3, op=ops.conv_transpose, stride=2),
    "channels first": (IMAGE, lambda x: ops.conv(x, FILTERS.astype(DTYPES[x.dtype]))),
    "pool": (IMAGE, lambda x: ops.max_pool(x, 3, stride=2, padding=1, channels_last=True)),
    "transpose": (IMAGE, lambda x: ops.transpose(x, (0, 3, 1, 2))),
    "columns": (IMAGE, lambda x: ops.sum(x, 1)),
    "take": (IMAGE, lambda x: ops.take(x, np.array([3, 0, 3]), 2)),
    "attention": (HEADS, lambda x: ops.attention(x, x, x, causal=True)),
    "one query": (HEADS, lambda x: ops.attention(x[:, :, :1], x, x)),
    "products": (HEADS, lambda x: x @ ops.transpose(x, (0, 1, 3, 2))),
    "weights in place": (HEADS, lambda x: x[:, :, :1] @ x[:, :, :16]),
    "softmax": (ROWS, ops.softmax),
    "norm": (ROWS, lambda x: ops.layer_norm(x, None)),
    "linear": linear(),
    "int4": linear(4),
    "int8-block": linear(4, activations="int8-block"),
    "lstm": (ROWS, lambda x: ops.lstm(x, x[0, :, :8], x[1, :, 8:16], *(w.astype(DTYPES[x.dtype]) for w in GATES))[0]),
    "experts": (ROWS, lambda x: ops.chosen_linear(x, STACK, CHOICES)),
}


def assert_right(formula, x, target):
    graph = graph_of(formula, x=(x.shape, x))
    layer = compile_for(graph, target)
    assert_all_match(layer(x), gemmc.reference(graph, x))


@sampled
@also_on("avx2", kernel="windows", axis=-1)
@pytest.mark.parametrize("axis", [0, 1, -2, -1])
@pytest.mark.parametrize("kernel", KERNELS)
def test_an_operand_that_is_a_slice(kernel, axis, target, rng):
    shape, formula = KERNELS[kernel]
    wider, part = list(shape), [slice(None)] * len(shape)
    wider[axis], part[axis] = shape[axis] + 3, slice(1, -2)
    assert_right(lambda x: formula(x[tuple(part)]), random(rng, wider), target)


@sampled
@also_on("avx2", kernel="windows", axis=-1)
@pytest.mark.parametrize("axis", [1, -2, -1])
@pytest.mark.parametrize("kernel", KERNELS)
def test_an_operand_and_a_result_that_are_pieces_of_concatenations(kernel, axis, target, rng):
    shape, formula = KERNELS[kernel]

    def pieces(x):
        y = formula(operand := -x)
        return ops.concatenate([x, operand], axis), ops.concatenate([y * 2, y], axis)

    assert_right(pieces, random(rng, shape), target)


def test_codes_that_are_made_of_a_concatenation_are_multiplied_as_codes(integer_target, rng):
    weights = rng.integers(-128, 128, (24, 32, 1, 1), np.int8)

    def products(x):
        image = ops.dequantize(ops.quantize(ops.concatenate([x, ops.relu(x)], -1), 0.125, 100, "u8"), 0.125, 100)
        return ops.conv(image, ops.dequantize(weights, 0.25), channels_last=True)

    x = random(rng, IMAGE)
    codes = np.clip(np.rint(np.concatenate([x, np.maximum(x, 0)], -1) * 8), -100, 155)
    layer = check(products, codes @ weights[..., 0, 0].T / 32, integer_target, x=(x.shape, x))
    assert_integer_instruction(layer, integer_target, "u8")


@pytest.mark.parametrize("axis", [1, -2, -1])
@sampled
def test_codes_that_are_a_slice(axis, integer_target, rng):
    weights, part = rng.integers(0, 256, (8, 16, 3, 3), np.uint8), (slice(None),) * (axis % 4) + (slice(3, None),)

    def products(x):
        image, filters = ops.dequantize(x[part], 0.5, 7), ops.dequantize(weights, 0.25, 100)
        return ops.conv(image, filters, padding=1, channels_last=True), ops.linear(
            image, ops.dequantize(weights[..., 0, 0], 2)
        )

    shape = [size + 3 * (at == axis % 4) for at, size in enumerate(IMAGE)]
    assert_right(products, rng.integers(0, 256, shape, np.uint8), integer_target)


@sampled
@pytest.mark.parametrize("kernel", [name for name in KERNELS if name not in ("int8-block", "experts", "take", "lstm")])
def test_a_slice_on_a_gpu(kernel, gpu, rng):
    (*leading, last), formula = KERNELS[kernel]
    assert_right(lambda x: formula(x[..., 3:]), random(rng, (*leading, last + 3), "f16"), gpu)


@sampled
@also_on("avx2", "neon", dtype="bf16", width=64)
@pytest.mark.parametrize("width", [3, 63, 64, 71])
@pytest.mark.parametrize("dtype", ["f32", "bf16"])
def test_every_other_element_is_read_without_passing_the_last(dtype, width, target, rng):
    x = against_guard_page(rng.integers(-100, 100, (3, width)).astype(DTYPES[dtype]), "end")
    layer = compile_for(graph_of(lambda x: (x[:, ::2], x[:, 1::2]), x=(("M", width), x)), target)
    assert all(map(np.array_equal, layer(x), (x[:, ::2], x[:, 1::2])))
