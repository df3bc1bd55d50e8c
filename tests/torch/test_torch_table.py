"""The table of PyTorch's ops, against eager. A group is one graph, over x of `[2, length, 16]`."""

import pytest
from helpers import optional
from matrix import sampled
from test_torch_backend import compiled
from test_torch_optimize import inference  # noqa: F401  (a fixture)
from test_tracing import fusion_of, pair

import gemmc

torch = optional("torch")
F = torch.nn.functional


def activations(x):
    names = ["exp", "sin", "cos", "erf", "tanh", "sigmoid", "expm1", "reciprocal", "floor", "ceil", "round", "abs"]
    names += ["neg", "square", "sign"]
    layers = ["silu", "hardswish", "hardsigmoid", "mish", "logsigmoid", "relu", "relu6", "gelu", "elu", "softplus"]
    layers += ["glu", "leaky_relu", "hardtanh"]
    positive = [getattr(x.abs(), name)() for name in ("log", "sqrt", "rsqrt", "log1p")]
    return positive + [getattr(4 * x, name)() for name in names] + [getattr(F, name)(4 * x) for name in layers]


def arithmetic(x):
    y, whole = x.flip(2).abs() + 1, (8 * x).long()
    return [
        *(torch.add(x, y, alpha=2), torch.sub(x, y, alpha=3), 1 - x, x / y, 2 / y, x**3, y**-0.5, y**x, 2**x),
        *(whole % 3, whole % -3, whole // 3, torch.div(whole, -3, rounding_mode="trunc"), whole / 2, whole * 0.5),
        *(
            x.clamp(-0.1, 0.2),
            x.clamp_min(0),
            whole.clamp(max=1),
            torch.maximum(x, -x),
            torch.addcmul(x, x, y, value=2),
        ),
        *(x.bfloat16().float(), x.half(), x.bool(), whole.int(), (x > 0).float()),
    ]


def masks(x):
    a, b, odd = x > 0, x <= 0.3, x.log()
    return [
        *(a & b, a | b, a ^ b, ~a, torch.logical_not(x), x == x.flip(2), x != 0, odd.isnan(), odd.isfinite()),
        *((1 / x.relu()).isinf(), x.masked_fill(a, -1), torch.where(b, x, 2.0), a.any(1), b.all(-1, keepdim=True)),
        *(a.sum(-1), x.triu(1), x.tril(-1), a + b),
    ]


def reductions(x):
    return [
        *(x.sum(), x.sum((0, 2)), x.mean(1, keepdim=True), x.amax(1), x.amin(-1), *x.max(1), x.argmin(-1), x.min()),
        *(x.var(1), x.std(-1, correction=0), torch.linalg.vector_norm(x, 1, -1), F.normalize(x, dim=-1)),
        *(x.softmax(1), x.log_softmax(-1)),
    ]


def views(x):
    return [
        *(x.view(2, -1), x.flatten(0, 1).T, x.unflatten(2, (2, 8)).permute(2, 0, 3, 1), x.movedim(0, 2), x.mT),
        *(x[1], x[:, -1], x[:, 1:-1], x[..., ::3], x[:, None, -2:, 3], x[:1].squeeze(0), x.narrow(1, -3, 2)),
        *(*x.chunk(3, -1), *x.split([4, 12], 2), *x.unbind(0), x[:, :1].expand(-1, 3, -1), x.flip(1)),
    ]


def movements(x):
    places = torch.arange(x.shape[1] - 1, -1, -2)
    written = x.clone()
    written[:, 1:3, -4:], written[0, 0] = 7, x[1, 1]
    return [
        *(torch.cat([x, -x[:, 1:]], 1), torch.stack([x, -x], -1), x.repeat(1, 2, 1), x.repeat_interleave(2, 0)),
        *(x.roll(3, 2), F.pad(x, (1, 2, 2, 0), value=4), F.pad(x, (2, 1), "reflect"), F.pad(x, (1, 3), "replicate")),
        *(x[:, places], x.index_select(1, places), x.gather(2, (x > 0).long()), F.embedding(places, x[0]), written),
        *(x.new_ones(x.shape[1], 3), torch.full_like(x, 2), torch.tensor([1.5, 2])[:, None, None] * x),
    ]


def products(x):
    heads = x.unflatten(2, (2, 8)).transpose(1, 2)
    return [
        *(x @ x.mT, x[0] @ x[1, 0], torch.baddbmm(x[..., :1], x, x.mT, beta=2, alpha=0.5)),
        *(torch.einsum("bik,bjk->ij", x, x), torch.outer(x[0, :, 0], x[1, 0])),
        F.scaled_dot_product_attention(heads[:, :, 1:], heads, heads, is_causal=True),
    ]


def images(x):
    image = x.unflatten(2, (4, 4)).transpose(1, 2)  # whose height is dynamic
    weight, bias = x[0, 0, :4], x[1, 0, :4]
    return [
        *(
            F.max_pool2d(image, 2),
            F.avg_pool2d(image, 3, 1, 1, count_include_pad=False),
            F.adaptive_avg_pool2d(image, 1),
        ),
        *(F.interpolate(image, scale_factor=2), F.prelu(image, weight), F.group_norm(image, 2, weight, bias)),
        *(
            F.instance_norm(image, weight=weight, bias=bias),
            F.instance_norm(image, weight, bias.abs(), None, None, False),
        ),
        *(F.pixel_shuffle(image, 2), F.conv_transpose2d(image, x[:, :2].reshape(4, 4, 2, 2), stride=2, padding=(1, 0))),
        *(F.batch_norm(image, weight, bias.abs(), weight, bias), F.layer_norm(x, (16,)), F.rms_norm(x, (16,), x[0, 0])),
    ]


def between_convolutions(x):
    weight = x[:, :4].reshape(8, 4, 2, 2) / 4
    image = F.conv2d(F.pad(x.unflatten(2, (4, 4)).transpose(1, 2), (1, 0, 0, 1)), weight)
    low, high = image.chunk(2, 1)
    steps = [
        *(F.pad(low, (0, 1, 3, 2), mode) for mode in ("constant", "reflect", "replicate", "circular")),
        *(F.pad(low, (1, 1), value=2), F.pad(low, (-1, 2)), F.pad(image[:, 2:5], (0, 0, 0, 0, 1, 0)), high[:, :, 1::2]),
        *(torch.cat([low, high], axis) for axis in (0, 2, -1)),
        *(F.interpolate(low, scale_factor=2, mode=mode) for mode in ("nearest", "bilinear")),
        *(
            F.group_norm(low, 2, x[0, 0, :4], x[1, 0, :4]),
            F.avg_pool2d(F.pad(low[:, :, :3], (0, 1)), (2, 900), ceil_mode=True),
        ),
    ]
    return [*(F.conv2d(each, weight, padding=1) for each in steps), torch.cat([low, x[:, None, :, :4]], 1)]


GROUPS = [activations, arithmetic, masks, reductions, views, movements, products, images, between_convolutions]


def models_of(group):
    """The linear layer makes it worth fusing. The ops read the input, so that both sides round the same numbers."""
    return pair(lambda m, x: [m.linear(x), *group(x)])


def assert_same(plain, model):
    for length in 5, 8:
        x = torch.randn(2, length, 16)
        torch.testing.assert_close(model(x), plain(x), rtol=2e-5, atol=1e-5)


@pytest.mark.parametrize("group", GROUPS)
def test_a_traced_module_gives_eagers_results_and_leaves_nothing(group):
    plain, model = models_of(group)
    assert_same(plain, model)
    assert fusion_of(model) == "The model is one native call."


@pytest.mark.parametrize("group", GROUPS)
@sampled
def test_the_backend_gives_them_too(group):
    torch.compiler.reset()
    plain, _ = models_of(group)
    assert_same(plain, compiled(plain, dynamic=True))


def transposes_in(model, x):
    with gemmc.profile() as profile:
        model(x)
    assert fusion_of(model) == "The model is one native call."
    return sum(each.calls for each in profile.kernels if "transpose" in each.name or "channels" in each.name)


def test_tokens_that_are_convolved_as_an_image_are_not_transposed():
    def function(model, x):
        image = model.linear(x).transpose(1, 2).reshape(-1, 16, 4, 5)
        return model.linear(model.conv(image).relu().flatten(2).transpose(1, 2))

    plain, model = pair(function, conv=torch.nn.Conv2d(16, 16, 3, padding=1, groups=16))
    torch.testing.assert_close(model(x := torch.randn(2, 20, 16)), plain(x), rtol=2e-5, atol=1e-5)
    assert transposes_in(model, x) == 0


def test_an_image_keeps_its_channels_last_between_convolutions():
    def function(model, x):
        low, high = model.first(x).chunk(2, 1)
        joined = F.interpolate(torch.cat([low.relu(), high], 1), scale_factor=2)
        return model.second(F.pad(joined, (0, 1, 0, 1)))

    plain, model = pair(function, first=torch.nn.Conv2d(16, 32, 1), second=torch.nn.Conv2d(32, 16, 3, 2))
    torch.testing.assert_close(model(x := torch.randn(1, 16, 6, 6)), plain(x), rtol=2e-5, atol=1e-5)
    assert transposes_in(model, x) == 1
