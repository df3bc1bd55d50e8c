"""`torch.compile(backend="gemmc")`. Each test says which products PyTorch was left with."""

import copy
import re
import sys

import numpy as np
import pytest
from helpers import optional
from matrix import sampled
from test_torch_optimize import distance, inference, mlp, tiny  # noqa: F401  (a fixture)

import gemmc

torch = optional("torch")
nn, functional = torch.nn, torch.nn.functional
pytest.importorskip("torch.ao.quantization.fx._decomposed")  # which registers these
quantized = torch.ops.quantized_decomposed


@pytest.fixture
def layers(monkeypatch):
    """Those that the backend compiles."""
    from gemmc.torch.programs import pieces as calls

    made, original = [], calls.compile_for_torch
    monkeypatch.setattr(calls, "compile_for_torch", lambda graph: made.append(original(graph)) or made[-1])
    torch.compiler.reset()
    return made


def compiled(function, **options):
    return torch.compile(function, backend="gemmc", fullgraph=True, **options)


def ops_run_by(function, *inputs):
    with torch.profiler.profile() as profile:
        function(*inputs)
    return {event.name.partition("::")[2] for event in profile.events()}


def assert_all_in_gemmc(function, *inputs, tolerance=1e-5, but=()):
    fast, expected = compiled(function), function(*inputs)
    assert distance(fast(*inputs), expected) < tolerance
    assert ops_run_by(fast, *inputs) <= {"", "empty", "view", "permute", "as_strided", "_unsafe_view", *but}


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.gate, self.up, self.down = nn.Linear(32, 48), nn.Linear(32, 48, bias=False), nn.Linear(48, 32)

    def forward(self, x):
        return x + 0.5 * self.down(functional.silu(self.gate(x)) * self.up(x))


@pytest.mark.parametrize(("norm_first", "activation"), [(False, "relu"), (True, "gelu")])
def test_pytorchs_fused_transformer_layers_are_spelled_out(norm_first, activation):
    layer = nn.TransformerEncoderLayer(32, 2, 48, 0, activation, batch_first=True, norm_first=norm_first).eval()
    for each in layer.parameters():
        each.normal_(0, 0.3)
    x, padding = torch.randn(2, 5, 32), torch.arange(5) >= torch.tensor([[5], [3]])

    def function(x, padding, later):
        attended, _ = layer.self_attn(x, x, x, padding, need_weights=False)
        return layer(attended, later if norm_first else None, padding)

    inputs = x, padding, torch.ones(5, 5, dtype=torch.bool).triu(1)
    assert {"_native_multi_head_attention", "_transformer_encoder_layer_fwd"} <= ops_run_by(function, *inputs)
    assert_all_in_gemmc(function, *inputs)


@pytest.mark.parametrize("dim", [0, 1, None])
def test_weights_under_a_norm_are_packed_once_or_traced(dim):
    conv = nn.utils.parametrizations.weight_norm(nn.ConvTranspose1d(8, 16, 4, 2), dim=dim)
    conv.parametrizations.weight.original0.mul_(torch.rand_like(conv.parametrizations.weight.original0) + 1)
    model, x = nn.Sequential(conv, nn.Conv1d(16, 16, 1)), torch.randn(1, 8, 9)
    assert_all_in_gemmc(model, x)
    fused = gemmc.torch.optimize(copy.deepcopy(model))
    assert distance(fused(x), model(x)) < 1e-5 and "_weight_norm" not in ops_run_by(fused, x)


def test_resizes_and_pads_that_aot_autograd_spells_out_keep_the_channels_last(layers):
    steps = nn.Upsample(scale_factor=2), nn.ReflectionPad2d(1), nn.Upsample((9, 7), mode="bilinear")
    model = nn.Sequential(
        nn.Conv2d(16, 16, 1), *steps, nn.InstanceNorm2d(16), nn.ReplicationPad2d(1), nn.Conv2d(16, 16, 3)
    )
    assert_all_in_gemmc(model, x := torch.randn(1, 16, 4, 6))
    (fast := compiled(model))(x)
    with gemmc.profile() as profile:
        fast(x)
    assert sum(each.calls for each in profile.kernels if "transpose" in each.name or "channels" in each.name) == 3


def test_a_gated_block_is_one_graph_for_any_shape(layers):
    block = Block()
    assert_all_in_gemmc(block, torch.randn(2, 5, 32))
    fast = compiled(block)
    for shape in (3, 7, 32), (4, 9, 32), (1, 1, 32), (32,):
        x = torch.randn(shape)
        assert distance(fast(x), block(x)) < 1e-5
    assert "takes the result of GEMM 0 a block at a time" in layers[0].explain()
    assert len({id(constant) for layer in layers for constant in layer._executable.constants}) == 3


def test_elementwise_ops_fuse_and_unknown_ones_are_left(layers):
    linear, row, column = nn.Linear(32, 20), torch.randn(20), torch.randn(6, 1)

    def fused(x):
        y = torch.sub(linear(x), row, alpha=2).relu_() * column
        y = functional.gelu(y, approximate="tanh") - functional.leaky_relu(-y, 0.2).clamp(max=0.5) ** 3 / 3
        return functional.hardswish(1 - functional.relu6(y)).tanh().to(torch.float16)

    def interrupted(x):
        y = linear(x)
        return torch.div(y, 0.25, rounding_mode="floor") + y * y.softmax(-1) + linear(x + y.sum()).clamp(2, 1) + y.exp()

    assert_all_in_gemmc(fused, torch.randn(6, 32), tolerance=1e-3)
    x = torch.randn(32, 6).T
    assert distance(compiled(interrupted)(x), interrupted(x)) < 1e-2 and len(layers) == 3


def test_regions_that_feed_each_other_stay_apart(layers):
    a, b = nn.Linear(16, 16), nn.Linear(16, 16)

    def crossed(x, y):
        p, q = a(x), b(y)
        return torch.stack([p + q.cos(), q + p.sin(), b(x) * q, a(y) * p])

    x, y = torch.randn(2, 4, 16)
    assert distance(compiled(crossed)(x, y), crossed(x, y)) < 1e-5
    assert not ops_run_by(compiled(crossed), x, y) & {"addmm", "mm"}


@pytest.mark.parametrize("dynamic", [False, True])
def test_products_of_activations(dynamic, layers):
    def attention(q, k, v, w):
        scores = q.transpose(1, 2) @ k.permute(0, 2, 3, 1) / 4
        return torch.addmm(w[0], (scores.softmax(-1) @ v.transpose(1, 2)).flatten(0, 2), w, beta=0.5, alpha=2)

    fast = compiled(attention, dynamic=dynamic)
    for length in (9, 21)[: 1 + dynamic]:
        inputs = *torch.randn(3, 1, length, 3, 16), torch.randn(16, 5)
        assert distance(fast(*inputs), attention(*inputs)) < 1e-5
    assert not ops_run_by(fast, *inputs) & {"bmm", "addmm", "div", "copy_"} and len(layers) == 1


class Buffers(nn.Module):
    def __init__(self, function, **tensors):
        super().__init__()
        self.function = function
        for name, tensor in tensors.items():
            self.register_buffer(name, tensor)

    def forward(self, x):
        return self.function(x, **self._buffers)


def test_quantize_and_dequantize_become_the_integer_kernel(layers):
    def static(x, codes, scale):
        w = quantized.dequantize_per_channel(codes, scale, None, 0, -127, 127, torch.int8)
        for step, zero_point in (1 / 32, 128), (1 / 8, 3):
            x = quantized.quantize_per_tensor(x, step, zero_point, 0, 255, torch.uint8)
            x = functional.linear(quantized.dequantize_per_tensor(x, step, zero_point, 0, 255, torch.uint8), w).relu()
        return x

    codes, scale = torch.randint(-127, 128, (32, 32), dtype=torch.int8), 2.0 ** torch.randint(-9, -6, (32,))
    assert_all_in_gemmc(Buffers(static, codes=codes, scale=scale), torch.randn(7, 32))
    assert [layer.explain().count("static int8") for layer in layers] == [2]


def _by_groups(x, codes, scale):
    scale = scale[:, None].repeat(1, 2)
    return x @ quantized.dequantize_per_channel_group(codes // 16, scale, None, -8, 7, torch.int8, 32, x.dtype).T


def _tinygemm(x, codes, scale):
    packed = torch._convert_weight_to_int4pack_for_cpu((codes & 15).int(), 1)
    return torch._weight_int4pack_mm_for_cpu(x, packed, 32, scale[None, :, None].repeat(2, 1, 2))


@pytest.mark.parametrize(
    ("function", "scheme"),
    [
        (lambda x, codes, scale: torch._weight_int8pack_mm(x, codes, scale), "weight-only int8"),
        (lambda x, codes, scale: functional.linear(x, codes.to(x.dtype)) * scale, "weight-only int8"),
        (lambda x, codes, scale: functional.linear(x, codes.float() * scale[:, None]), "weight-only int8"),
        (_by_groups, "weight-only int4"),
        (_tinygemm, "weight-only int4"),
    ],
)
def test_quantized_weights_stay_codes(function, scheme, layers):
    codes, scale = torch.randint(-128, 128, (32, 64), dtype=torch.int8), torch.rand(32)
    assert_all_in_gemmc(Buffers(function, codes=codes, scale=scale), torch.randn(7, 64))
    assert scheme in layers[0].explain()


def _through_numpy(weight):
    weight.detach().numpy()[3, 4] += 5


@pytest.mark.parametrize(
    "change",
    [
        lambda weight: weight.mul_(2),
        lambda weight: weight.data[3, 4].add_(5),
        lambda weight: setattr(weight, "data", torch.randn_like(weight)),
        lambda weight: weight.share_memory_().data.neg_(),
        _through_numpy,
    ],
)
def test_a_changed_weight_is_never_stale(change, layers):
    model, x = mlp(), torch.randn(3, 64)
    fast = compiled(model)
    for count in 1, 2, 3:
        assert distance(fast(x), model(x)) < 1e-5 and distance(fast(x), model(x)) < 1e-5 and len(layers) == count
        change(model[0].weight)


def test_a_weight_in_numpys_memory_is_never_stale_and_one_graph_serves_two_models(layers):
    array, x = np.ones((64, 64), np.float32), torch.randn(3, 64)
    models = mlp(), mlp()
    models[0][2].weight = nn.Parameter(torch.from_numpy(array))
    for model in *models, *models:
        array[5] += 1
        assert distance(compiled(model)(x), model(x)) < 1e-5
    assert len(layers) == 3


@pytest.mark.skipif(sys.platform != "linux", reason="elsewhere a mapped weight is compared")
def test_a_weight_mapped_from_a_file_is_neither_stale_nor_compared(layers, tmp_path):
    torch.save((model := mlp()).state_dict(), tmp_path / "state.pt")
    model.load_state_dict(state := torch.load(tmp_path / "state.pt", mmap=True), assign=True)
    fast, x = compiled(model), torch.randn(3, 64)
    assert distance(fast(x), model(x)) < 1e-5 and "equal" not in ops_run_by(fast, x)
    state["0.weight"].data[3, 4] += 5
    assert distance(fast(x), model(x)) < 1e-5 and len(layers) == 2


def test_converted_layers_fuse_and_are_not_packed_twice(layers):
    block, x = gemmc.torch.optimize(Block(), "int4", "int8-block"), torch.randn(2, 5, 32)
    assert_all_in_gemmc(block, x, tolerance=1e-2, but=["item", "_local_scalar_dense"])
    assert re.search(r"quantize to int8-block.*\(2 times\)", layers[0].explain())
    codes = max(block.up._current().layer()._executable.constants, key=np.size)
    assert any(np.shares_memory(codes, each) for each in layers[0]._executable.constants)
    block.load_state_dict(Block().state_dict())
    assert distance(compiled(block)(x), block(x)) < 1e-2
    with torch.enable_grad(), pytest.raises(gemmc.Error, match="has no gradients"):
        compiled(block)(x).sum().backward()
    assert torch.equal(torch.compile(block, backend="aot_eager")(x), block(x))


def test_training_gets_pytorchs_gradients(layers):
    model, x = Block(), torch.randn(2, 5, 32)
    plain = copy.deepcopy(model)
    with torch.enable_grad():
        for each in compiled(model), plain:
            optimizer = torch.optim.SGD(each.parameters(), 0.1)
            for _ in range(2):
                each(x).square().mean().backward()
                optimizer.step()
    assert distance(model.gate.weight, plain.gate.weight) < 1e-5 and len(layers) == 2


@sampled
@pytest.mark.parametrize("kind", ["llama", "gpt2"])
def test_a_language_model_gives_eagers_logits(kind, layers):
    model, tokens = tiny(kind), torch.tensor([[1, 5, 9, 20]])
    fast = compiled(lambda tokens: model(tokens, use_cache=False).logits)
    assert distance(fast(tokens), model(tokens).logits) < 1e-5
    assert not ops_run_by(fast, tokens) & {"mm", "addmm", "silu", "tanh"}
    assert kind == "gpt2" or len(re.findall("one kernel with GEMM", "".join(each.explain() for each in layers))) == 10
