"""Convolutions and LSTMs of PyTorch's, through `optimize` and through the backend."""

import copy
import io
import warnings
from functools import partial
from pathlib import Path

import pytest
from helpers import optional
from matrix import sampled
from test_torch_backend import compiled, ops_run_by, quantized
from test_torch_optimize import distance, inference  # noqa: F401  (a fixture)

import gemmc

torch = optional("torch")
nn = torch.nn

CONVOLUTIONS = {
    "1d": (partial(nn.Conv1d, 6, 8, 4, padding="same", padding_mode="reflect"), (2, 6, 11)),
    "2d": (partial(nn.Conv2d, 6, 8, (3, 2), stride=2, padding=1, groups=2, bias=False), (2, 6, 9, 8)),
    "3d": (partial(nn.Conv3d, 3, 4, 2, dilation=(1, 2, 1)), (1, 3, 4, 5, 3)),
    "depthwise": (partial(nn.Conv2d, 12, 12, 3, padding=1, groups=12), (2, 12, 5, 6)),
    "transposed 1d": (partial(nn.ConvTranspose1d, 6, 4, 5, stride=3, output_padding=2, groups=2), (2, 6, 7)),
    "transposed 2d": (partial(nn.ConvTranspose2d, 6, 8, 4, stride=2, padding=1), (2, 6, 5, 4)),
    "transposed 3d": (partial(nn.ConvTranspose3d, 2, 3, 2, stride=2), (1, 2, 3, 2, 4)),
}
THEIRS = {"convolution", "mkldnn_rnn_layer", "addmm", "native_batch_norm", "relu", "sigmoid_", "mm"}


@pytest.fixture(autouse=True)
def _fresh():
    torch.compiler.reset()


def saved_and_loaded(model):
    torch.save(model, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


def assert_same(ours, theirs, tolerance=1e-5):
    leaves = torch.utils._pytree.tree_leaves
    for one, other in zip(leaves(ours), leaves(theirs), strict=True):
        assert one.shape == other.shape and one.dtype == other.dtype
        assert distance(one, other) < tolerance if one.is_floating_point() else torch.equal(one, other)


@pytest.mark.parametrize("name", CONVOLUTIONS)
@sampled
def test_each_convolution_by_both_routes(name):
    make, shape = CONVOLUTIONS[name]
    original, x = make(), torch.randn(shape)
    converted = gemmc.torch.optimize(copy.deepcopy(original))
    assert isinstance(converted, gemmc.torch.Conv) and isinstance(converted, type(original))
    for each in x, x[0], x[:0], x.repeat(1, 1, *[2] * (x.ndim - 2)):
        y = converted(each)
        assert y.is_contiguous() and torch.allclose(y, original(each), atol=1e-5)
    assert_same(converted.state_dict(), original.state_dict(), 1e-30)
    assert torch.equal(saved_and_loaded(converted)(x), converted(x))
    for fast in compiled(original), compiled(converted):
        assert_same(fast(x), original(x))
        assert fast(x).is_contiguous() and not ops_run_by(fast, x) & {*THEIRS, "conv"}


def test_a_converted_convolution_keeps_pytorchs_memory_formats_and_output_size():
    original, x = nn.ConvTranspose2d(4, 6, 3, stride=2), torch.randn(2, 4, 5, 5)
    converted = gemmc.torch.optimize(copy.deepcopy(original))
    assert_same(converted(x, output_size=(12, 11)), original(x, output_size=(12, 11)))
    for format in torch.channels_last, torch.contiguous_format:
        assert converted(x.to(memory_format=format)).stride() == original(x.to(memory_format=format)).stride()
    for format in torch.channels_last, torch.contiguous_format:
        assert converted.to(memory_format=format)(x).stride() == original.to(memory_format=format)(x).stride()
    for bad, message in (x[:, :3], r"expected \[N, 4, H, W\]"), (x.double(), "float64"), (x[:, :, :0], "needs H >= 1"):
        with pytest.raises(gemmc.Error, match=message):
            converted(bad)
    with pytest.raises(gemmc.Error, match="output_size"):
        converted(x, output_size=(13, 11))
    with torch.inference_mode(False), torch.enable_grad(), pytest.raises(gemmc.Error, match="no gradients"):
        converted(torch.randn(2, 4, 5, 5, requires_grad=True)).sum().backward()


def test_gemmc_moves_the_channels_of_a_large_image_itself():
    original, x = nn.Conv2d(20, 24, 3), torch.randn(2, 20, 17, 19)
    for model in gemmc.torch.optimize(copy.deepcopy(original)), compiled(original):
        assert_same(model(x), original(x))
        assert model(x).is_contiguous() and "copy_" not in ops_run_by(model, x)


def test_a_result_with_one_channel_does_not_change_the_format_of_what_follows():
    class Gated(nn.Sequential):
        def forward(self, x):
            return (self[0](x) + x).view(len(x), -1)

    original, x = Gated(nn.Conv2d(4, 1, 1)), torch.randn(2, 4, 5, 5)
    converted = gemmc.torch.optimize(copy.deepcopy(original))
    assert converted[0](x).stride() == compiled(original[0])(x).stride() == original[0](x).stride()
    with warnings.catch_warnings(action="ignore"):
        traced = torch.jit.trace(converted, x)
    for model in converted, compiled(original), traced:
        assert_same(model(x), original(x))


class Mixed(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.up = nn.Conv1d(16, 32, 3), nn.ConvTranspose1d(32, 16, 2, stride=2)
        self.lstm, self.projected = nn.LSTM(16, 32, batch_first=True), nn.LSTM(32, 8, proj_size=4, batch_first=True)

    def forward(self, x):
        self.lstm.flatten_parameters()
        return self.projected(self.lstm(self.up(self.conv(x)).transpose(1, 2))[0])[0]


@pytest.mark.filterwarnings("ignore:LSTM with projections")
@pytest.mark.parametrize(("weights", "tolerance"), [("int8", 0.02), ("int4", 0.2)])
@sampled
def test_quantized_convolutions_and_lstms_save_and_load(weights, tolerance):
    original, x = Mixed(), torch.randn(2, 16, 7)
    model = gemmc.torch.optimize(copy.deepcopy(original), weights, "int8-block")
    assert 0 < distance(y := model(x), original(x)) < tolerance
    assert {"conv.weight_codes", "lstm.weight_hh_l0_scale"} < model.state_dict().keys()
    other = gemmc.torch.optimize(Mixed(), weights)
    for state in model.state_dict(), original.state_dict():
        other.load_state_dict(state)
        assert torch.equal(other(x), y)
    assert torch.equal(saved_and_loaded(model)(x), y) and torch.equal(copy.deepcopy(model)(x), y)
    assert distance(model.lstm.weight_hh_l0, original.lstm.weight_hh_l0) < tolerance
    report = gemmc.torch.report(model)
    assert "3 of 4 layers" in report and "left alone: it has a projection" in report and "activations" not in report


@pytest.mark.parametrize(
    "options", [{"num_layers": 2, "bidirectional": True, "batch_first": True}, {"bias": False}], ids=["deep", "plain"]
)
@sampled
def test_an_lstm_by_both_routes(options):
    original = nn.LSTM(12, 20, **options).eval()
    converted = gemmc.torch.optimize(copy.deepcopy(original))
    assert isinstance(converted, gemmc.torch.LSTM) and isinstance(converted, nn.LSTM)
    x = torch.randn(5, 5, 12)
    state = original(x)[1]
    sequences = nn.utils.rnn.pack_sequence([torch.randn(n, 12) for n in (2, 6, 1, 6, 3)], enforce_sorted=False)
    for inputs in (x,), (x, state), (x[0],), (x[0], tuple(each[:, 0] for each in state)), (sequences, state):
        assert_same(converted(*inputs), original(*inputs))
    with pytest.raises(gemmc.Error, match="h0 and c0"):
        converted(x[:2, :2], state)
    for fast in compiled(original), compiled(converted):
        for inputs in (x, state), (torch.randn(7, 3, 12),):
            assert_same(fast(*inputs), original(*inputs))
        assert not ops_run_by(fast, x, state) & THEIRS
    torch.compiler.reset()
    assert_same(compiled(original.train(), dynamic=True)(x), original(x))
    original.weight_hh_l0.data.mul_(2)
    converted.weight_hh_l0 = nn.Parameter(original.weight_hh_l0.clone())
    assert_same(compiled(original)(x, state), original(x, state))
    assert_same(converted(x), original(x))


@pytest.mark.filterwarnings("error:Dynamo does not know how to trace")
@pytest.mark.parametrize("backend", ["eager", "aot_eager", "gemmc"])
@pytest.mark.parametrize("has_gradients", [False, True])
@sampled
def test_a_converted_lstm_under_any_backend(backend, has_gradients):
    with torch.inference_mode(False), torch.set_grad_enabled(has_gradients):
        original, x = nn.LSTM(12, 20, 2, bidirectional=True).eval(), torch.randn(5, 3, 12)
        converted = gemmc.torch.optimize(copy.deepcopy(original))
        state = tuple(each.detach() for each in original(x)[1])
        for fast in (torch.compile(each, backend=backend) for each in (converted, lambda *inputs: converted(*inputs))):
            for inputs in (x,), (x, state):
                with torch.no_grad():
                    wanted = original(*inputs)
                assert_same(torch.utils._pytree.tree_map(torch.detach, fast(*inputs)), wanted)
            if has_gradients:
                with pytest.raises(gemmc.Error, match="has no gradients"):
                    fast(x)[0].sum().backward()


@pytest.mark.filterwarnings("ignore:LSTM with projections")
def test_other_recurrent_layers_and_other_backends_are_as_they_were():
    x = torch.randn(3, 5, 4)
    for layer in nn.GRU(4, 6, 2, batch_first=True, bidirectional=True), nn.LSTM(4, 6, proj_size=2):
        assert_same(compiled(layer)(x), layer(x))
    with pytest.raises(torch._dynamo.exc.Unsupported, match="RNN"):
        torch.compile(lambda x: layer(x), backend="eager", fullgraph=True)(x)
    with torch.inference_mode(False), torch.enable_grad():
        layer = nn.LSTM(4, 6)
        torch.compile(layer, backend="gemmc")(torch.randn(3, 5, 4))[0].sum().backward()
        assert layer.weight_hh_l0.grad.any()


@pytest.mark.parametrize(
    "folder", sorted(Path(__file__).parents[1].glob("stored/format*")), ids=lambda folder: folder.name
)
def test_the_sample_of_convolutions_and_an_lstm_opens_whole(folder):
    model, state, x, y = torch.load(folder / "convolutions.pt", weights_only=False).values()
    assert_same(model(x)[0], y)
    model.load_state_dict(state)
    assert_same(model(x)[0], y)


def test_a_transformers_model_of_convolutions_opens_converted_and_saves_its_codes(tmp_path):
    transformers = optional("transformers")
    config = transformers.ResNetConfig(embedding_size=8, hidden_sizes=[8], depths=[1], layer_type="basic")
    (original := transformers.ResNetModel(config).eval()).save_pretrained(tmp_path / "floats")
    model, x = gemmc.torch.from_pretrained(tmp_path / "floats", weights="int8"), torch.randn(1, 3, 16, 16)
    assert "3 of 3 layers" in gemmc.torch.report(model) and 0 < distance(model(x)[0], original(x)[0]) < 0.03
    model.save_pretrained(tmp_path / "codes")
    assert torch.equal(gemmc.torch.from_pretrained(tmp_path / "codes")(x)[0], model(x)[0])


class Bottleneck(nn.Module):
    def __init__(self):
        super().__init__()

        def normed(*arguments, **options):
            layers = nn.Sequential(nn.Conv2d(*arguments, bias=False, **options), nn.BatchNorm2d(arguments[1]))
            for tensor in *layers[1].parameters(), layers[1].running_mean, layers[1].running_var:
                tensor.data.uniform_(0.5, 1.5)
            return layers

        self.main = nn.Sequential(normed(8, 4, 1), nn.ReLU(inplace=True), normed(4, 16, 3, stride=2, padding=1))
        self.shortcut = normed(8, 16, 1, stride=2)

    def forward(self, x):
        y = self.main(x)
        y += self.shortcut(x)
        return y.relu()


@sampled
@pytest.mark.parametrize("format", [torch.channels_last, torch.contiguous_format], ids=["last", "first"])
def test_the_backend_folds_batch_norm_and_fuses_the_activation_and_the_residual(format):
    block = Bottleneck().eval().to(memory_format=format)
    fast = compiled(block)
    for shape in (2, 8, 9, 6), (3, 8, 5, 12):
        x = torch.randn(shape).to(memory_format=format)
        assert_same(fast(x), block(x))
        assert fast(x).stride() == block(x).stride()
    copies = {"contiguous", "clone", "empty_like", "copy_"} if format is torch.contiguous_format else set()
    assert ops_run_by(fast, x) <= {
        "",
        "empty",
        "movedim",
        "resolve_neg",
        "permute",
        "as_strided",
        "flatten",
        "view",
        *copies,
    }
    block.shortcut[1].running_var.mul_(3)
    assert_same(fast(x), block(x))


def test_a_convolution_trains_through_the_backend():
    with torch.inference_mode(False), torch.enable_grad():
        block, x = Bottleneck(), torch.randn(2, 8, 6, 6)
        gradients = [
            torch.autograd.grad(each(x).square().sum(), list(block.parameters())) for each in (compiled(block), block)
        ]
    assert_same(*gradients, 1e-3)


def test_the_backend_multiplies_a_quantized_convolution_as_codes(monkeypatch):
    from gemmc.torch.programs import pieces

    made, original = [], pieces.compile_for_torch
    monkeypatch.setattr(pieces, "compile_for_torch", lambda graph: made.append(original(graph)) or made[-1])
    model = nn.Module()
    model.register_buffer("codes", torch.randint(-127, 128, (8, 8, 3, 3), dtype=torch.int8))
    model.register_buffer("scales", torch.full((8,), 2.0**-9))

    def forward(x):
        for _ in range(2):
            w = quantized.dequantize_per_channel(model.codes, model.scales, None, 0, -127, 127, torch.int8)
            y = nn.functional.conv2d(quantized.dequantize_per_tensor(x, 1 / 64, 3, 0, 255, torch.uint8), w, padding=1)
            x = quantized.quantize_per_tensor(y.relu(), 1 / 32, 3, 0, 255, torch.uint8)
        return x

    x = torch.randint(0, 256, (2, 8, 5, 5), dtype=torch.uint8)
    assert torch.equal(compiled(forward)(x), forward(x))
    wanted = "static int8", "activations: u8", "weights: int8"
    assert len(made) == 1 and all(made[0].explain().count(each) == 2 for each in wanted)
