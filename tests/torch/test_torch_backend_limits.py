"""The backend gives eager's result or leaves the op to PyTorch, and says which. Most products share one kernel."""

import copy
import gc
import math
import threading
import weakref

import pytest
from helpers import optional
from test_torch_backend import compiled, ops_run_by, quantized
from test_torch_optimize import inference  # noqa: F401  (a fixture)

import gemmc
from gemmc.passes.core.errors import InternalError
from gemmc.tuning.lookup import Budget

torch = optional("torch")
nn, functional, forward_ad = torch.nn, torch.nn.functional, torch.autograd.forward_ad
backend = pytest.importorskip("gemmc.torch.backend")

THEIRS = {"mm", "addmm", "bmm", "convolution", "lstm", "gru"}
BYTE = -128, 127, torch.int8


@pytest.fixture(autouse=True)
def _no_graphs():
    torch.compiler.reset()


class Model(nn.Module):
    """`function` takes the model, which has a linear layer and the given parts, and then the inputs."""

    def __init__(self, function, **parts):
        super().__init__()
        self.function, self.linear = function, nn.Linear(16, 16, bias=False)
        for name, part in parts.items():
            (self.add_module if isinstance(part, nn.Module) else self.register_buffer)(name, part)

    def forward(self, *inputs):
        return self.function(self, *inputs)


def plain():
    return Model(lambda m, x: m.linear(x))


def codes(*shape, dtype=torch.int8):
    return torch.randint(0, 256, shape, dtype=torch.uint8).view(dtype)


def about(model):
    return "\n".join(backend.lines_about(model))


def assert_same(got, wanted, tolerance=1e-5):
    torch.testing.assert_close(got, wanted, rtol=tolerance, atol=tolerance, equal_nan=True)


def assert_as_eager(model, *inputs, left=(), tolerance=1e-5, **options):
    """`left` are the ops of `THEIRS` that PyTorch must run."""
    twin, fast = copy.deepcopy(model), compiled(model, **options)
    assert_same(fast(*inputs), twin(*inputs), tolerance)
    assert ops_run_by(fast, *inputs) & THEIRS == set(left)
    return fast


def test_a_cast_that_changes_codes_is_not_looked_through():
    def function(m, x):
        casts = m.bytes.to(torch.int8), m.bytes.bool(), m.bytes.to(torch.float8_e5m2).float()
        return [functional.linear(x + number, each * m.scale) for number, each in enumerate(casts)]

    model = Model(function, bytes=codes(16, 16, dtype=torch.uint8), scale=torch.rand(16, 1) / 128)
    assert_as_eager(model, torch.randn(4, 16))
    assert about(model).count("weight-only int8") == 1


def test_a_narrow_result_is_rounded_before_it_is_widened_or_quantized_to_fp8():
    def function(m, x):
        y = m.linear(x).float()
        return y, quantized.quantize_per_tensor(y, 0.25, 0, -448, 448, torch.float8_e4m3fn).float()

    model = Model(function).bfloat16()
    model.linear.weight.copy_(codes(16, 16) / 128)  # so that the sums are exact
    assert_as_eager(model, (codes(4, 16) / 128).bfloat16(), tolerance=0)


@pytest.mark.parametrize(
    ("scale", "zero_point", "dtype", "reason"),
    [
        (0.01, torch.full((16,), 100, dtype=torch.int8), torch.float32, "overflows"),  # a difference of int8s wraps
        (1000.0, None, torch.float16, "overflows"),
        (0.01, torch.full((16,), 300), torch.float32, "zero_point"),
        (math.inf, None, torch.float32, "finite"),
    ],
)
def test_pytorch_runs_what_gemmc_refuses_when_it_sees_the_weights(scale, zero_point, dtype, reason):
    def function(m, x):
        w, filters = (
            quantized.dequantize_per_channel(each, m.scale, m.zero_point, 0, *BYTE, out_dtype=dtype)
            for each in (m.codes, m.codes[..., None])
        )
        y = functional.linear(x, w, x[0, 0]).relu() * x[..., :1] + x
        return y, torch.addmm(x[1] / 0, x[0], w.T, beta=0), functional.conv1d(x.mT, filters).relu() + x.mT

    model = Model(function, codes=codes(16, 16), scale=torch.full((16,), scale), zero_point=zero_point)
    assert_as_eager(model, torch.randn(2, 3, 16, dtype=dtype), left=["addmm", "convolution"])
    assert about(model).count(reason) >= 2 and "took" not in about(model)


def test_a_refusal_lasts_only_as_long_as_the_weights_and_a_fault_is_raised(monkeypatch):
    scale = torch.full((16, 1), math.nan)
    model = Model(lambda m, x: functional.linear(x, m.codes * m.scale), codes=codes(16, 16), scale=scale)
    assert_as_eager(model, x := torch.randn(4, 16), left=["mm"])
    scale.fill_(0.01)
    fast = assert_as_eager(model, x)
    assert "left" not in about(model)

    def fail(graph):
        raise InternalError("a fault")

    monkeypatch.setattr("gemmc.torch.programs.pieces.compile_for_torch", fail)
    scale.mul_(2)
    with pytest.raises(InternalError):
        fast(x)


def test_a_batch_norm_that_overflows_is_left():
    model = Model(
        lambda m, x: functional.batch_norm(m.conv(x), m.zeros, m.zeros, eps=1e-300),
        conv=nn.Conv1d(2, 2, 1),
        zeros=torch.zeros(2),
    )
    assert_as_eager(model, torch.randn(3, 2, 4))
    assert "its eps is 0 in f32" in about(model)


def test_scales_and_zero_points_that_are_tensors_are_checked_in_each_call():
    def function(m, x, *parameters):
        x = quantized.quantize_per_tensor.tensor(x, *parameters, *BYTE)
        x = quantized.dequantize_per_tensor.tensor(x, *parameters, *BYTE)
        return functional.linear(x, quantized.dequantize_per_tensor(m.codes, 2**-7, 0, *BYTE))

    model, ties = Model(function, codes=codes(16, 16)), (torch.arange(64.0).view(4, 16) + 0.5) * 0.3
    for scale, zero_point, left in (0.3, 3, []), (0.3, 2**32, ["mm"]), (math.inf, 3, ["mm"]), (0.1, -9, []):
        parameters = torch.tensor([scale], dtype=torch.float64), torch.tensor([zero_point])
        assert_as_eager(model, ties, *parameters, left=left, tolerance=1e-4)
    assert "static int8" in about(model) and "in some calls: a scale is inf" in about(model)


def test_lazily_negated_and_overlapping_inputs():
    z, x = torch.randn(4, 16, dtype=torch.complex64), torch.randn(4, 16)
    model = Model(lambda m, z, *others: [m.linear(each) for each in (z.conj().imag, *others)])
    assert_as_eager(model, z, torch._neg_view(x), x.as_strided((4, 16), (1, 1)), x[:1].expand(4, 16))


def test_numbers_at_the_edges():
    def function(m, x, number):
        return m.linear(x)[:1, :1], m.one(x[:1]) * number, torch.addmm(x, x / 0, m.linear.weight, alpha=0)

    model = Model(function, one=nn.Linear(16, 1, bias=False))
    assert_as_eager(model, torch.randn(4, 16), torch.tensor(2.0), left=["addmm"])
    assert "alpha is 0" in about(model)


def test_a_dynamic_number_of_rows_may_be_0():
    model, x = Model(lambda m, x: m.linear(x[x[:, 0] > 0])), torch.rand(4, 16)
    for each in x, -x:
        assert_as_eager(model, each)


def test_an_operator_of_the_users_is_not_taken_for_a_constant():
    factor = [1]

    @torch.library.custom_op("gemmc_tests::scaled", mutates_args=())
    def scaled(w: torch.Tensor) -> torch.Tensor:
        return w * factor[0]

    scaled.register_fake(torch.empty_like)
    model, x = Model(lambda m, x: x @ scaled(m.linear.weight)), torch.randn(4, 16)
    for factor[0] in 1, 2:
        assert_as_eager(model, x)


def test_weights_that_the_graph_writes_to():
    def in_place(m, x):
        return x @ m.linear.weight, x @ m.linear.weight.mul_(2)

    def replaced(m, x):
        m.linear.weight.data = m.linear.weight.data * 2
        return m.linear(x)

    for function, left in (in_place, []), (replaced, ["mm"]):
        for _ in range(2):
            assert_as_eager(model := Model(function), torch.randn(4, 16), left=left)
    assert "AOTAutograd cannot trace it" in about(model)


def test_a_result_can_be_written_to_in_training():
    model = Model(lambda m, x: (m.linear(x) * 2, m.conv(x) * 2), conv=nn.Conv1d(2, 2, 1))
    x = torch.randn(3, 2, 16, requires_grad=True)
    with torch.enable_grad():
        got, wanted = (
            torch.autograd.grad(sum(y.add_(1).square().sum() for y in each(x)), x) for each in (compiled(model), model)
        )
    assert_same(got, wanted, 1e-4)
    assert "took linear (mm, float32 [6, 16]), conv (convolution" in about(model)


def test_tangents_are_not_dropped():
    def tangent(function, x):
        with forward_ad.dual_level():
            return forward_ad.unpack_dual(function(forward_ad.make_dual(x, x))).tangent

    fast = assert_as_eager(model := plain(), x := torch.randn(4, 16))
    assert_same(tangent(fast, x), tangent(model, x))
    assert "forward-mode" in about(model)
    model = Model(lambda m, x: tangent(lambda x: m.rnn(x)[0], x), rnn=nn.RNN(16, 16).double())
    assert_same(compiled(model)(x := x[:1].double()), model(x))


@pytest.mark.parametrize("kind", [nn.GRU, nn.LSTM])
def test_a_recurrent_op_sees_autocast(kind):
    def function(m, x):
        with torch.autocast("cpu"):
            return m.rnn(x), m.rnn(x.bfloat16())

    model, x = Model(function, rnn=kind(16, 16, batch_first=True)), torch.randn(3, 2, 16)
    try:
        model(x)
    except RuntimeError:
        pytest.skip("PyTorch has no such kernel for this CPU")
    fast = compiled(model)
    assert_same(fast(x), model(x), 0)
    kinds_of_result = {each[0].dtype for each in model(x)}  # a report has one line for equal ops
    assert kind.__name__.lower() in ops_run_by(fast, x) and about(model).count("left rnn") == len(kinds_of_result)


def test_only_gemmc_traces_recurrent_modules_and_in_any_thread():
    model, x = Model(lambda m, x: m.rnn(x), rnn=nn.GRU(16, 16)), torch.randn(3, 2, 16)
    results = []
    thread = threading.Thread(target=torch.no_grad()(lambda: results.append(compiled(model)(x))))
    thread.start()
    thread.join()
    assert_same(results, [model(x)])
    assert_same(compiled(model, dynamic=True)(x), model(x))
    assert torch._dynamo.config.allow_rnn is False
    assert b"gemmc" not in torch._dynamo.config.save_config()
    with torch.enable_grad():
        torch.compile(model, backend="gemmc")(x)
    assert "rnn (GRU) is in no graph when gradients are on" in about(model)


@pytest.mark.parametrize(
    ("given", "budget"),
    [
        ({"mode": "reduce-overhead"}, None),
        ({"mode": "max-autotune"}, Budget(None)),
        ({"mode": "max-autotune-no-cudagraphs"}, Budget(None)),
        ({"options": {"tune": 3}}, Budget(3)),
    ],
)
def test_mode_and_options_ask_for_tuning(given, budget, monkeypatch):
    from gemmc.torch import hosting

    budgets, build = [], hosting.build_for_cpu

    def untuned(graph, options, budget, **more):
        budgets.append(budget)
        return build(graph, options, **more)

    monkeypatch.setattr(hosting, "build_for_cpu", untuned)
    assert_as_eager(plain(), torch.randn(4, 16), **given)
    assert budgets == [budget] and hosting._budget.get() is None


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"mode": "fastest"}, "no mode 'fastest'.*'max-autotune'"),
        ({"options": {"trace.enabled": True}}, "no option 'trace.enabled'.*'tune' and 'verbose'"),
        ({"options": {"weights": "int8"}}, r"gemmc\.torch\.optimize"),
        ({"options": {"tune": -1}}, "positive number"),
    ],
)
def test_an_unknown_mode_or_option_is_named(given, message):
    with pytest.raises(gemmc.Error, match=message):
        compiled(plain(), **given)(torch.randn(4, 16))


def test_the_user_sees_what_was_taken_from_each_model_and_no_model_is_kept(capsys):
    def function(m, x):
        return m.linear(x).relu(), m.wide(x.double()), x.cumsum(0)

    models, x = [Model(function, wide=nn.Linear(16, 16).double()) for _ in range(3)], torch.randn(4, 16)
    fast = assert_as_eager(models[0], x, left=["addmm"], options={"verbose": True})
    models[1].compile(backend="gemmc", fullgraph=True, options={"verbose": True})
    models[1](x)  # in the first one's graph
    title, *lines = backend.lines_about(fast)
    assert title.startswith("The graph of Model.forward (test_torch_backend_limits.py:")
    assert lines == [
        "  took linear (mm, float32 [4, 16]), with relu: floats",
        "  left cast float64 [4, 16] to PyTorch: gemmc has no torch.float64",
        "  left wide (t, float64 [16, 16]) to PyTorch: one of its tensors is torch.float64",
        "  left wide (addmm, float64 [4, 16]) to PyTorch: one of its tensors is torch.float64",
        "  left cumsum float32 [4, 16] to PyTorch: gemmc has no kernel for it",
    ]
    assert about(fast) == about(models[0]) == about(models[1]) and not about(models[2])
    assert {f"gemmc: {line.strip()}" for line in lines} < set(capsys.readouterr().err.splitlines())
    references = [weakref.ref(each) for model in models for each in (model, model.linear.weight)]
    del models, fast
    gc.collect()
    assert not any(each() is not None for each in references)


def test_a_graph_that_packs_nothing_knows_each_model_that_it_serves():
    for model in plain().double(), plain().double():
        assert_as_eager(model, torch.randn(4, 16).double(), left=["mm"])
        assert "float64" in about(model)
