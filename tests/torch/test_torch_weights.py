"""A converted layer beside a plain one: whatever is done to both, they agree, or the converted one says why not."""

import copy
import gc
import io
import sys
import warnings
import weakref
from multiprocessing.reduction import ForkingPickler

import numpy as np
import pytest
from helpers import optional
from matrix import sampled
from test_torch_optimize import distance, inference, mlp, saved_and_loaded, tiny  # noqa: F401  (a fixture)

import gemmc

torch = optional("torch")
nn, forward_ad = torch.nn, torch.autograd.forward_ad
optional("torch.nn.utils.prune")

X = torch.linspace(-1, 2, 192).reshape(3, 64).sin()
NEW = torch.linspace(-40, 50, 4096).reshape(64, 64).cos()


def pair(weights=None, make=lambda: nn.Linear(64, 64)):
    """The plain one has the other's rounded weights."""
    layer = gemmc.torch.optimize(copy.deepcopy(plain := make()), weights)
    for ours, theirs in zip(layer.parameters(), plain.parameters(), strict=True):
        theirs.copy_(ours)
    return plain, layer


def _step(layer):
    layer.weight.grad = NEW.clone()
    torch.optim.SGD([layer.weight], 0.5).step()


def _add_to_data(layer):
    layer.weight.data += NEW


def _under_inference_mode(layer):
    with torch.inference_mode():
        layer.weight[1:9].fill_(1)


WRITES = {
    "in place": lambda m: m.weight.mul_(2).add_(NEW),
    "index": lambda m: m.weight.__setitem__((slice(9), 3), 1),
    "view of a view": lambda m: m.weight.T[::2].data.fill_(1),
    "detached": lambda m: m.weight.detach().sub_(NEW),
    "copy": lambda m: m.weight.copy_(NEW),
    "copy of a row": lambda m: m.weight.copy_(NEW[0]),
    "out": lambda m: torch.neg(NEW, out=m.weight),
    "init": lambda m: nn.init.eye_(m.weight),
    "data": lambda m: setattr(m.weight, "data", NEW.clone()),
    "data +=": _add_to_data,
    "set": lambda m: m.weight.set_(NEW.clone()),
    "transpose in place": lambda m: m.weight.requires_grad_(False).t_(),
    "numpy": lambda m: m.weight.detach().numpy().fill(1),
    "dlpack": lambda m: np.from_dlpack(m.weight.detach()).fill(1),
    "storage": lambda m: m.weight.untyped_storage().copy_(NEW.untyped_storage()),
    "foreach": lambda m: torch._foreach_add_(list(m.parameters()), 1),
    "optimizer": _step,
    "vector": lambda m: nn.utils.vector_to_parameters(torch.cat([NEW.flatten(), X[0]]), m.parameters()),
    "parameter": lambda m: setattr(m, "weight", nn.Parameter(NEW.clone())),
    "swap": lambda m: torch.utils.swap_tensors(m.weight, nn.Parameter(NEW.clone())),
    "assign": lambda m: m.load_state_dict({"weight": NEW.clone(), "bias": X[0].clone()}, assign=True),
    "inference mode": _under_inference_mode,
    "prune": lambda m: nn.utils.prune.custom_from_mask(m, "weight", NEW > 0),
    "parametrize": lambda m: nn.utils.parametrize.register_parametrization(m, "weight", nn.ReLU()),
    "bias as an attribute": lambda m: delattr(m, "bias") or setattr(m, "bias", X[0]),
    "no bias": lambda m: setattr(m, "bias", None),
}


@pytest.mark.parametrize("weights", [None, "int8"])
@pytest.mark.parametrize("write", WRITES)
def test_a_write_by_any_route_takes_effect(write, weights):
    plain, layer = pair(weights)
    before = layer(X)
    for each in plain, layer:
        WRITES[write](each)
    tolerance = 0.03 if weights else 1e-5
    assert distance(layer(X), plain(X)) < tolerance < distance(before, plain(X))
    assert distance(layer.weight + 0, plain.weight + 0) < tolerance
    assert write == "parametrize" or f"gemmc='{weights or 'f32'}'" in repr(layer)


@pytest.mark.parametrize("write", ["in place", "copy", "data", "numpy", "swap", "assign", "no bias"])
def test_a_write_between_calls_of_a_compiled_layer_takes_effect(write):
    torch.compiler.reset()
    plain, layer = pair()
    fast = torch.compile(lambda x: layer(x), backend="gemmc")
    before = [fast(X) for _ in range(3)][-1]
    for each in plain, layer:
        WRITES[write](each)
    assert distance(fast(X), plain(X)) < 1e-5 < distance(before, plain(X))


def test_a_compiled_layer_follows_a_view_that_is_held_and_a_second_optimize():
    torch.compiler.reset()
    plain, layer = pair()
    fast, held = torch.compile(lambda x: layer(x), backend="gemmc"), [each.weight[:9] for each in (plain, layer)]
    for _ in range(4):
        assert distance(fast(X), plain(X)) < 1e-5
        torch._foreach_add_(held, 1)
    held.clear()
    before = [fast(X) for _ in range(4)][-1]
    gemmc.torch.optimize(layer, "int4")
    assert distance(fast(X), layer(X)) < 1e-5 < distance(before, layer(X))


HOLDERS = {
    "view": lambda m: m.weight[:9],
    "array": lambda m: torch.from_numpy(m.weight.detach().numpy()),
    "dlpack": lambda m: torch.from_dlpack(m.weight.detach()),
    "state dict": lambda m: m.state_dict()["weight"],
    "given data": lambda m: setattr(m.weight, "data", data := NEW.clone()) or data,
    "given array": lambda m: setattr(m.weight, "data", torch.from_numpy(array := NEW.numpy().copy())) or array,
}


@pytest.mark.parametrize("holder", HOLDERS)
def test_what_shares_a_weights_memory_does_so_across_calls(holder):
    plain, layer = pair()
    held = [HOLDERS[holder](each) for each in (plain, layer)]
    for _ in range(3):
        assert distance(layer(X), plain(X)) < 1e-5
        for each in held:
            each += 1
    for each in plain, layer:
        each.load_state_dict({"weight": NEW.T}, strict=False)
    assert np.array_equal(*held) and distance(layer(X), plain(X)) < 1e-5


def test_writes_to_the_codes_in_a_state_dict_take_effect():
    plain, layer = pair("int8", lambda: nn.Linear(64, 64, bias=False))
    state = layer.state_dict()
    assert all(type(each) is torch.Tensor for each in state.values())
    for factor in 2, 4:
        state["weight_scale"].mul_(2)
        assert distance(layer(X), factor * plain(X)) < 1e-5
    layer.state_dict()["weight"].zero_()
    with pytest.raises(gemmc.Error, match="use the layer's own `weight`"):
        layer(X)
    state = layer.state_dict()
    with pytest.raises(gemmc.Error, match="use the layer's own `weight`"):
        torch.func.functional_call(layer, state, X)
    with pytest.raises(RuntimeError, match="would be lost"):
        layer.load_state_dict(state | {"weight": 2 * state["weight"]})
    assert distance(layer(X), 4 * plain(X)) < 1e-5
    layer.weight.mul_(2)
    layer.load_state_dict(state)  # which has followed
    assert distance(layer(X), 8 * plain(X)) < 1e-4
    with pytest.raises(RuntimeError, match="size mismatch for weight"):
        plain.load_state_dict(state, strict=False)


def test_reading_keeps_the_codes_and_the_floats_go_at_the_next_call():
    _, layer = pair("int4")
    kernels, floats = layer._current(), weakref.ref(layer.weight.data.untyped_storage())
    assert layer.weight.detach().numpy().shape == (64, 64) and layer.weight.data_ptr() and floats()
    layer(X)
    assert layer._current() is kernels and floats() is None


def test_a_loop_over_the_weights_does_not_leave_them_all_in_floats(monkeypatch):
    monkeypatch.setattr("gemmc.torch.store._MOST_UNPACKED", 0)
    plain, model = pair("int8", lambda: nn.Sequential(*(nn.Linear(64, 64) for _ in range(5))))
    for each in (*plain, *model):
        each.weight.mul_(2)
    assert [bool(each.weight.store.lent_bytes) for each in model] == [False] * 3 + [True] * 2
    assert distance(model(X), plain(X)) < 1e-4


def test_weights_that_cannot_be_rounded_are_refused_until_they_are_mended():
    plain, layer = pair("int8")
    layer.weight[0, 0] = torch.nan
    for _ in range(2):
        with pytest.raises(gemmc.Error, match="NaN"):
            layer(X)
    layer.weight[0, 0] = plain.weight[0, 0]
    assert distance(layer(X), plain(X)) < 1e-2


def test_a_weight_is_the_same_parameter_as_before_and_keeps_its_values_when_replaced():
    layer = nn.Linear(64, 64)
    weight, values, y = layer.weight, layer.weight.clone(), layer(X)
    weight.note, view = "mine", weight[0]
    gemmc.torch.optimize(layer)
    assert layer.weight is weight and weight.note == "mine" and weight.requires_grad and torch.equal(view, values[0])
    assert [name for name, _ in layer.named_parameters()] == ["weight", "bias"] and isinstance(layer, nn.Linear)
    layer.weight = nn.Parameter(NEW[:7].clone())
    layer.bias, bias = None, layer.bias
    assert distance(layer(X), X @ NEW[:7].T) < 1e-5
    for twin in weight, copy.deepcopy(weight), saved_and_loaded({"": weight})[""], nn.Parameter(weight):
        assert torch.equal(twin, values)
    layer.weight, layer.bias = weight, bias
    assert distance(layer(X), y) < 1e-5 and layer.half().weight is weight and weight.dtype == torch.float16


@pytest.mark.parametrize("weights", [None, "int8"])
def test_a_detached_weight_shares_its_values_and_not_its_fate(weights):
    plain, layer = pair(weights)
    backup = layer.weight.detach()
    backup.detach().t_()
    layer.weight.data = NEW[:7].clone()
    assert torch.equal(backup, plain.weight) and backup.shape == backup.size() and layer.weight.shape == (7, 64)
    layer.weight.data = backup
    backup.mul_(2), plain.weight.mul_(2)
    assert distance(layer(X), plain(X)) < 1e-4
    assert layer.half().weight.dtype != backup.dtype


def test_other_processes_get_the_weights_and_no_write_is_hidden_from_them():
    plain, layer = pair("int8")
    sent = ForkingPickler.dumps(layer.share_memory().weight)
    gc.collect()
    assert torch.equal(ForkingPickler.loads(sent), plain.weight)
    layer.weight.data.mul_(2)
    with pytest.raises(gemmc.Error, match="cannot reach the processes"):
        layer(X)
    assert distance(layer(X), plain(X)) < 1e-5


def test_a_packed_weight_that_is_tied_afterwards_stays_tied():
    model = nn.Sequential(nn.Embedding(64, 64), nn.Linear(64, 64, bias=False))
    model[1].weight = model[0].weight
    tokens, values = torch.arange(3), model[0].weight.clone()
    gemmc.torch.optimize(model[1])
    for each in model, copy.deepcopy(model), saved_and_loaded(model):
        each[0].weight.add_(1)
        assert each[0].weight is each[1].weight and distance(each(tokens), (values[:3] + 1) @ (values + 1).T) < 1e-5
    storages = {id(kept := (model(tokens), model[0].weight.data.untyped_storage())[1]) for _ in range(3)}
    assert len(storages) == 1 and kept.nbytes()


def _resize(weight):
    weight.resize_(70, 64)[64:] = 1


def _free_and_refill(weight):
    storage = weight.untyped_storage()
    storage.resize_(0).resize_(NEW.nbytes)
    weight.copy_(NEW)


@pytest.mark.parametrize("change", [_resize, _free_and_refill, lambda weight: weight.share_memory_().add_(1)])
@pytest.mark.parametrize("route", ["own", "tied", "backend"])
def test_watching_for_writes_does_not_trip_pytorch(route, change):
    torch.compiler.reset()
    model = nn.ModuleList([nn.Linear(64, 64, bias=False), nn.Embedding(64, 64)]).requires_grad_(False)
    model[1].weight = model[route != "tied"].weight
    layer = torch.compile(model[0], backend="gemmc") if route == "backend" else gemmc.torch.optimize(model)[0]
    values = model[0].weight.clone()
    layer(X)
    for each in model[0].weight, values:
        change(each)
    assert distance(layer(X), X @ values.T) < 1e-5


def test_memory_that_others_could_write_unseen_is_compared_and_any_other_is_not():
    from gemmc.torch import stamps

    tensor = NEW.clone()
    array, first = np.from_dlpack(tensor), stamps.stamp_of(tensor)
    with pytest.warns(UserWarning, match="compares a weight with a snapshot"):
        assert all(stamps.stamp_of(tensor) == first for _ in range(20))
    array[0, 0] += 1
    assert stamps.stamp_of(tensor) != first
    del array
    marked, view = stamps.stamp_of(tensor), tensor.data
    assert tensor.untyped_storage() not in stamps._snapshots and (view @ view).any()
    assert stamps.stamp_of(tensor) == marked and view[0].zero_() is not None and stamps.stamp_of(tensor) != marked


@pytest.mark.parametrize("is_resizable", [True, False])
@pytest.mark.parametrize(
    ("hold", "is_watched"),
    [(torch.detach, True), (lambda x: x[1:].T, True), (np.from_dlpack, False), (lambda x: x.data.numpy(), False)],
)
def test_other_tensors_on_a_weights_memory_need_no_comparing(hold, is_watched, is_resizable):
    from gemmc.torch import stamps

    held = {"weight": nn.Parameter(NEW.clone() if is_resizable else saved_and_loaded({"": NEW})[""], False)}
    held["other"] = hold(held["weight"].detach())
    first = stamps.stamp_of(held["weight"])
    assert (held["weight"].untyped_storage() in stamps._snapshots) != is_watched
    assert stamps.stamp_of(held["weight"]) == first
    held["other"][1, 1] += 1
    assert stamps.stamp_of(held["weight"]) != first


def _dual(layer):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(layer(forward_ad.make_dual(X, X.cos()))).tangent


def _autocast(layer):
    with torch.autocast("cpu", torch.float16):
        return layer(X)


def _traced(layer):
    with warnings.catch_warnings(action="ignore"):
        return torch.jit.trace(layer, X)(2 * X)


def _compiled_with_others(layer):
    call = torch.compile(lambda given: torch.func.functional_call(layer, given, X), backend="aot_eager", fullgraph=True)
    return call({"weight": NEW}) + call({"weight": nn.Parameter(NEW.T)}) + call({})


def _written_in_a_graph(layer):
    def call(x):
        layer.weight.data.mul_(2)
        return layer(x) + torch.vmap(layer)(x)

    return torch.compile(call, backend="eager")(X)


USES = {
    "written in a graph": _written_in_a_graph,
    "sparse": lambda m: m(X.to_sparse()),
    "keyword": lambda m: m(input=X),
    "functional_call": lambda m: torch.func.functional_call(m, {"weight": NEW}, X) + m(X),
    "functional_call of a parameter": lambda m: torch.func.functional_call(m, {"weight": nn.Parameter(NEW)}, X) + m(X),
    "vmap": lambda m: torch.vmap(m)(X),
    "vmap of a bias": lambda m: torch.vmap(lambda bias: torch.func.functional_call(m, {"bias": bias}, X))(X),
    "ensemble": lambda m: torch.vmap(lambda each: torch.func.functional_call(m, each, X))(
        torch.func.stack_module_state([m, m])[0]
    ),
    "jvp": lambda m: torch.func.jvp(m, (X,), (X.cos(),))[1],
    "jacrev": lambda m: torch.func.jacrev(m)(X[0]),
    "dual": _dual,
    "jagged": lambda m: m(torch.nested.nested_tensor([X, X[:1]], layout=torch.jagged)).values(),
    "nested": lambda m: m(torch.nested.nested_tensor([X, X[:1]])).to_padded_tensor(0),
    "autocast": _autocast,
    "jit.trace": _traced,
    "fx": lambda m: torch.fx.symbolic_trace(nn.Sequential(m))(X),
    "compile": _compiled_with_others,
    "weight in a graph": lambda m: torch.compile(lambda x: m(x.to(m.weight.dtype)) @ m.weight, backend="eager")(X),
    "shallow copy": lambda m: copy.copy(m)(X),
}


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested", "ignore::DeprecationWarning")
@pytest.mark.parametrize("use", USES)
def test_pytorchs_tools_give_the_plain_layers_result(use):
    torch.compiler.reset()
    plain, layer = pair()
    assert distance(USES[use](layer), USES[use](plain)) < (1e-3 if use == "autocast" else 1e-5)
    assert distance(layer(X), plain(X)) < 1e-5


@pytest.mark.parametrize("make", [lambda: nn.Conv1d(6, 8, 3), lambda: nn.LSTM(11, 4)], ids=["conv", "lstm"])
@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_convolutions_and_lstms_are_ordinary_too(make):
    (plain, layer), x = pair(None, make), torch.randn(2, 6, 11)

    def first(result):
        return result[0] if isinstance(result, tuple) else result

    with torch.backends.mkldnn.flags(
        enabled=False, allow_tf32=None
    ):  # whose LSTM has no forward mode, nor bf16 on AVX2
        with torch.autocast("cpu"):
            assert distance(first(layer(x)), first(plain(x)).bfloat16()) < 2e-2
        assert (
            distance(*(torch.func.jvp(lambda x, m=each: first(m(x)), (x,), (x,))[1] for each in (layer, plain))) < 1e-5
        )
    for each in plain, layer:
        next(each.parameters()).data[0].add_(1)
    assert distance(first(layer(x)), first(plain(x))) < 1e-5
    for trained in next(layer.parameters()), list(layer.parameters())[-1]:
        layer.requires_grad_(False), trained.requires_grad_()
        with torch.enable_grad(), pytest.raises(gemmc.Error, match="has no gradients"):
            torch.autograd.grad(first(layer(x)).sum(), trained, allow_unused=True)


@pytest.mark.parametrize(
    "settings",
    [{"stride": 2}, {"dilation": (2, 2), "padding": "same"}, {"padding": "valid"}, {"padding_mode": "circular"}],
    ids=str,
)
def test_a_convolutions_settings_may_change(settings):
    torch.compiler.reset()
    (plain, layer), x = pair(None, lambda: nn.Conv2d(4, 4, 3, padding=1)), torch.randn(1, 4, 9, 9)
    fast = torch.compile(layer, backend="aot_eager", fullgraph=True)
    fast(x)
    for each in plain, layer:
        vars(each).update(settings)
    with torch.enable_grad():
        assert distance(layer(x).detach(), plain(x).detach()) < 1e-5
    assert distance(layer(x), plain(x)) < 1e-5 and distance(fast(x), plain(x)) < 1e-5


def test_patches_to_pytorchs_own_code_are_obeyed(monkeypatch):
    (plain, layer), x = pair(None, lambda: nn.Conv2d(4, 4, 3, padding=1)), torch.randn(1, 4, 9, 9)
    layer._conv_forward = lambda x, *rest: -plain._conv_forward(x, *rest)
    assert distance(layer(x), -plain(x)) < 1e-5
    plain, layer = pair()
    monkeypatch.setattr(nn.Linear, "forward", lambda self, x: x @ self.weight)
    with pytest.warns(UserWarning, match="converted nothing"):
        later = gemmc.torch.optimize(copy.deepcopy(plain))
    assert distance(layer(X), plain(X)) < 1e-5 and distance(later(X), plain(X)) < 1e-5


def test_an_lstm_whose_settings_no_longer_fit_its_weights_is_refused():
    _, layer = pair(None, lambda: nn.LSTM(11, 4))
    layer.num_layers = 2
    with pytest.raises(gemmc.Error, match="no longer fit its settings"):
        layer(torch.ones(2, 6, 11))


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_what_cannot_hold_a_converted_layer_says_so():
    model = gemmc.torch.optimize(mlp())
    with pytest.raises(gemmc.Error, match="export the original model"):
        torch.export.export(model, (X,))
    with pytest.raises(Exception, match="export the original model"):
        torch.export.export(model, (X,), strict=True)
    with pytest.raises(gemmc.Error, match="script the original model"):
        torch.jit.script(model)
    model[0].bias.requires_grad_(False)
    with torch.enable_grad(), pytest.raises(gemmc.Error, match="has no gradients"):
        model(X).sum().backward()
    with pytest.raises(RuntimeError, match="data pointer"), warnings.catch_warnings(action="ignore"):
        torch.jit.save(torch.jit.trace(model, X), io.BytesIO())


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested")
def test_an_encoder_hands_nested_tensors_to_converted_layers():
    model = nn.TransformerEncoder(nn.TransformerEncoderLayer(64, 2, 64, batch_first=True), 2).eval()
    x, padding = torch.randn(2, 5, 64), torch.arange(5) >= torch.tensor([[3], [4]])
    wanted = model(x, src_key_padding_mask=padding)[~padding]
    got = gemmc.torch.optimize(model, skip="layers.0")(x, src_key_padding_mask=padding)[~padding]
    assert distance(got, wanted) < 1e-5


def test_an_optimize_that_is_interrupted_at_any_line_loses_nothing():
    plain = nn.Linear(64, 64)
    gemmc.torch.optimize(copy.deepcopy(plain))
    for stop in range(10**4):
        layer, lines = copy.deepcopy(plain), iter(range(10**6))

        def interrupt(frame, event, _, lines=lines, stop=stop):
            if event == "line" and next(lines) == stop:
                raise KeyboardInterrupt
            return (
                interrupt if frame.f_code.co_filename.endswith(("takeover.py", "parameter.py", "linear.py")) else None
            )

        try:
            sys.settrace(interrupt)
            gemmc.torch.optimize(layer)
            break
        except KeyboardInterrupt:
            sys.settrace(None)
            assert distance(layer(X), plain(X)) < 1e-5
            assert distance(gemmc.torch.optimize(layer)(X), plain(X)) < 1e-5 and isinstance(layer, gemmc.torch.Linear)
        finally:
            sys.settrace(None)
            gc.collect(0)
    assert stop > 30


def test_a_second_optimize_takes_its_options_or_says_why_not():
    plain = mlp()
    once, model = gemmc.torch.optimize(copy.deepcopy(plain), "int8", "int8-block"), gemmc.torch.optimize(plain)
    gemmc.torch.optimize(gemmc.torch.optimize(model, "int8"), "int8", "int8-block")
    assert torch.equal(gemmc.torch.optimize(model)(X), once(X))
    with pytest.raises(gemmc.Error, match=r"0 and 1 more are rounded already.*load the model again"):
        gemmc.torch.optimize(model, "int4")
    assert torch.equal(model(X), once(X))
    with pytest.warns(UserWarning, match="converts only the other layers"):
        gemmc.torch.optimize(model.append(nn.Linear(64, 64)), "int4")
    assert "int4" in repr(model[3]) and "int4" not in repr(model[:3])


class Renamed(nn.Linear):
    def __init__(self):
        super().__init__(64, 64)

    def width(self):
        return self.in_features


class SpelledOut(Renamed):
    def forward(self, hidden):
        product = hidden @ self.weight.T
        return product if self.bias is None else product + self.bias


class Deferring(Renamed):
    def forward(self, x):
        return super().forward(x)


class Doubled(Renamed):
    def forward(self, x):
        return 2 * super().forward(x)


class Switched(Renamed):
    def forward(self, x):
        return super().forward(x.relu() if self.training else x)


class ByLength(Renamed):
    def forward(self, x):
        return super().forward(x if x.shape[0] < 9 else -x)


class Untransposed(Renamed):
    def forward(self, x):
        return x @ self.weight + self.bias


@pytest.mark.filterwarnings("ignore:gemmc converted nothing")
@pytest.mark.parametrize("kind", [Renamed, SpelledOut, Deferring, Doubled, Switched, ByLength, Untransposed])
def test_only_a_subclass_that_computes_a_plain_linear_is_converted(kind):
    plain, layer = pair(None, kind)
    assert isinstance(layer, gemmc.torch.Linear) == (kind in (Renamed, SpelledOut, Deferring))
    for each in layer, saved_and_loaded(layer):
        assert isinstance(each, kind) and each.width() == 64 and distance(each(X), plain(X)) < 1e-5


@sampled
@pytest.mark.parametrize("is_tied", [False, True])
def test_a_vocabulary_can_grow(is_tied):
    plain = tiny("llama")
    if not is_tied:
        plain.config.tie_word_embeddings, plain.lm_head.weight = False, nn.Parameter(NEW.clone())
    model, tokens = gemmc.torch.optimize(copy.deepcopy(plain)), torch.tensor([[1, 69, 5]])
    for each in plain, model:
        torch.manual_seed(0)
        each.resize_token_embeddings(70, mean_resizing=False)
    assert distance(model(tokens).logits, plain(tokens).logits) < 1e-5
    assert "left alone" not in gemmc.torch.report(gemmc.torch.optimize(model))


def test_the_report_accounts_for_every_byte_and_block():
    transformers = optional("transformers")
    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_attention_heads": 4, "num_key_value_heads": 4}
    config = transformers.MixtralConfig(vocab_size=64, num_hidden_layers=1, num_local_experts=4, **sizes)
    model = transformers.MixtralForCausalLM(config).eval()
    others = (sum(each.nbytes for each in model.parameters()) - (5 + 4 * 3) * 64 * 64 * 4) / 1024
    report = gemmc.torch.report(gemmc.torch.optimize(model))
    assert f"their weights take 272 KiB. The other parameters take {others:.4g} KiB." in report
    assert "4x128x64" in report and "mlp.gate.weight" in report and "embed_tokens.weight" in report
    assert report.endswith("The model will be traced at its first call.\n1 of 1 blocks are fused.")


def test_converting_nothing_names_the_way_that_works():
    class Quantized(nn.Parameter):
        def __tensor_flatten__(self):
            return ["data"], None

    with pytest.warns(UserWarning, match=r"converted nothing; gemmc.torch.report"):
        gemmc.torch.optimize(nn.GRU(4, 4))
    (layer := nn.Linear(64, 64)).weight.__class__ = Quantized
    with pytest.warns(UserWarning, match='quantized by tensor subclasses; use torch.compile.model, backend="gemmc"'):
        gemmc.torch.optimize(layer)
