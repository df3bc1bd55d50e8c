"""`gemmc.torch.optimize`, and all that people do with a model afterwards."""

import copy
import gc
import io
import platform
import re
import warnings
import weakref
from pathlib import Path

import numpy as np
import pytest
from helpers import optional, run_python
from matrix import sampled

import gemmc

torch, transformers = optional("torch"), optional("transformers")
nn = torch.nn

SCHEMES = {
    (None, None): 1e-5,
    ("bf16", None): 1e-2,
    ("f16", None): 1e-3,
    ("fp8", None): 8e-2,
    ("int8", "int8-block"): 3e-2,
    ("int4", None): 0.25,
    ("int4", "int8"): 0.25,
}


@pytest.fixture(autouse=True)
def inference():
    torch.manual_seed(0)
    with torch.no_grad():
        yield


def mlp():
    return nn.Sequential(nn.Linear(64, 64), nn.GELU(), nn.Linear(64, 64, bias=False))


def distance(got, wanted):
    assert (got.shape, got.dtype) == (wanted.shape, wanted.dtype)
    return float((got.double() - wanted.double()).norm() / wanted.double().norm())


def saved_and_loaded(thing, **options):
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Couldn't retrieve source code")  # which the legacy format stores too
        torch.save(thing, file := io.BytesIO(), **options)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=isinstance(thing, dict))


def tiny(kind):
    sizes = {"vocab_size": 64, "hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}
    if kind == "t5":
        config = transformers.T5Config(vocab_size=64, d_model=64, d_kv=32, d_ff=64, num_layers=1, num_heads=2)
        config.decoder_start_token_id = 0
        return transformers.T5ForConditionalGeneration(config).eval()
    more = {"intermediate_size": 64, "tie_word_embeddings": True} if kind == "llama" else {"n_inner": 64}
    config = transformers.AutoConfig.for_model(kind, **sizes, **more, bos_token_id=1, eos_token_id=None)
    return transformers.AutoModelForCausalLM.from_config(config).eval()


@pytest.mark.parametrize(("weights", "activations"), SCHEMES)
@sampled
def test_each_scheme_converts_saves_and_loads(weights, activations):
    model, x = mlp(), torch.randn(2, 5, 64)
    exact, floats, original = (
        model(x),
        copy.deepcopy(model.state_dict()),
        weakref.ref(model[0].weight.untyped_storage()),
    )
    assert gemmc.torch.optimize(model, weights, activations) is model
    gc.collect()
    y = model(x)
    assert (
        original() is None and SCHEMES[weights, activations] / 1000 < distance(y, exact) < SCHEMES[weights, activations]
    )
    explained = model[0]._current().layer().explain()
    assert ("dynamic int8" in explained) == bool(activations)

    other = gemmc.torch.optimize(mlp(), weights, activations)
    other.load_state_dict(saved_and_loaded(model.state_dict()))
    legacy = saved_and_loaded(model, _use_new_zipfile_serialization=False)
    for twin in other, copy.deepcopy(model), saved_and_loaded(model), legacy:
        assert torch.equal(twin(x), y)
    other = gemmc.torch.optimize(mlp(), weights, activations)
    other.load_state_dict(floats)
    assert torch.equal(other(x), y)
    error = distance(model[0].weight.clone(), floats["0.weight"])
    assert re.search(rf"\n0 +64x64 +\S+ KiB +{error:.2%}  {weights or 'f32'}", gemmc.torch.report(model))


def test_new_weights_give_the_new_result_and_leave_a_copy_alone():
    model, fresh, x = gemmc.torch.optimize(mlp()), mlp(), torch.randn(3, 64)
    twin, old = copy.deepcopy(model), model(x)
    model.load_state_dict(fresh.state_dict())
    assert distance(model(x), fresh(x)) < 1e-5 and torch.equal(twin(x), old)
    fresh.load_state_dict(twin.state_dict())
    assert distance(fresh(x), old) < 1e-5
    twin[2].weight = nn.Parameter(torch.ones(7, 64))
    twin[0].bias.data.add_(1)
    assert distance(twin(x), fresh[1](fresh[0](x) + 1).sum(1, keepdim=True).expand(3, 7)) < 1e-5


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        ({"0.weight_scale": torch.ones(3, 3)}, "0.weight cannot be loaded.*damaged"),
        ({"0.weight_format": torch.tensor([99, 4, 0, 64, 32])}, "version 99.*upgrade gemmc"),
        ({"0.weight_codes": torch.ones(64, 32)}, "damaged"),
        ({"0.weight": torch.ones(64, 65)}, r"size mismatch for 0.weight.*\[64, 65\]"),
        ({"0.weight": torch.full((64, 64), torch.nan)}, "NaN"),
    ],
)
def test_a_bad_state_dict_is_refused_and_the_weights_are_kept(damage, message):
    model, x = gemmc.torch.optimize(mlp(), "int4"), torch.randn(3, 64)
    y = model(x)
    with pytest.raises(RuntimeError, match=message):
        model.load_state_dict(model.state_dict() | damage)
    assert model.load_state_dict({}, strict=False).missing_keys == ["0.weight", "0.bias", "2.weight"]
    assert torch.equal(model(x), y)


@pytest.mark.parametrize(
    "folder", sorted(Path(__file__).parents[1].glob("stored/format*")), ids=lambda folder: folder.name
)
def test_the_sample_model_and_state_dict_open_whole(folder):
    model, (state, x, y) = torch.load(folder / "model.pt", weights_only=False), torch.load(folder / "state.pt").values()
    assert distance(model(x), y) < 1e-5 and model[4].weight is model[5].weight
    now = model.state_dict()
    assert all(torch.equal(now[name][1:], tensor[1:]) for name, tensor in state.items() if name.endswith("format"))
    assert all(torch.equal(now[name], tensor) for name, tensor in state.items() if not name.endswith("format"))
    model.load_state_dict({name: torch.zeros(32, 32) for name in ("0.weight", "1.weight", "2.weight")}, strict=False)
    model.load_state_dict(state)
    assert distance(model(x), y) < 1e-5


def test_codes_with_a_group_index_survive_a_state_dict():
    model, x = gemmc.torch.optimize(mlp(), "int4"), torch.randn(3, 64)
    state = model.state_dict() | {"0.weight_group_index": torch.arange(64, dtype=torch.int32) % 2}
    state["0.weight_scale"] = torch.tensor([[1.0, 0.0]]).repeat(64, 1)
    model.load_state_dict(state)
    weight = model[0].weight.clone()
    assert weight[:, ::2].any() and not weight[:, 1::2].any()
    assert distance(model[0](x), x @ weight.T + model[0].bias) < 1e-5
    assert all(torch.equal(tensor, state[name]) for name, tensor in model.state_dict().items())


@pytest.mark.parametrize("kind", ["llama", "gpt2", "t5"])
@sampled
def test_a_language_model_generates_the_same_tokens(kind, tmp_path):
    model, prompt = tiny(kind), torch.tensor([[1, 5, 9, 20]])
    generating = {"max_new_tokens": 6, "do_sample": False, "output_logits": True, "return_dict_in_generate": True}
    wanted, keys = model.generate(prompt, **generating), list(model.state_dict())
    got = gemmc.torch.optimize(model).generate(prompt, **generating)
    assert "left alone" not in gemmc.torch.report(model) and sorted(model.state_dict()) == sorted(keys)
    assert distance(torch.stack(got.logits), torch.stack(wanted.logits)) < 1e-5
    model.save_pretrained(tmp_path)
    assert torch.equal(type(model).from_pretrained(tmp_path).generate(prompt, **generating).logits[0], wanted.logits[0])


def test_a_tied_head_follows_its_embedding():
    model, hidden = gemmc.torch.optimize(tiny("llama")), torch.randn(2, 64)
    for each in model, copy.deepcopy(model), saved_and_loaded(model):
        table = each.model.embed_tokens.weight
        assert each.lm_head.weight is table
        for change in (
            table.mul_,
            table.data.mul_,
            lambda factor, table=table: np.copyto(table.detach().numpy(), factor),
        ):
            for factor in 2, 3:
                change(factor)
                assert distance(each.lm_head(hidden), hidden @ table.T) < 1e-5
    packed = (model := gemmc.torch.optimize(tiny("llama"))).lm_head._current()
    model(torch.tensor([[1, 2]]))
    assert model.lm_head._current() is packed


def test_any_input_gives_the_right_result_or_a_clear_error():
    plain = nn.Linear(64, 64)
    layer, x = gemmc.torch.optimize(copy.deepcopy(plain)), torch.randn(64, 128)
    for each in x.T, x[:, ::2], x[0, :64], x[:1, :64].expand(2, 3, 64), torch._neg_view(x[0, :64]), nn.Parameter(x.T):
        assert distance(layer(each), plain(each)) < 1e-5
    assert layer(x[:0, :64]).shape == (0, 64)
    for wrong in x, x.T.double(), x[0, 0], x.T.to("meta"):
        with pytest.raises(gemmc.Error, match=r"expected torch.float32 of shape \[..., 64\] on the CPU"):
            layer(wrong)
    with torch.autocast("cpu"):
        assert distance(layer(x.T.bfloat16()), plain(x.T)) < 1e-2
    with warnings.catch_warnings(action="ignore"):
        assert distance(torch.jit.trace(layer, x.T)(2 * x.T), plain(2 * x.T)) < 1e-5
    assert distance(layer.bfloat16()(x.T.bfloat16()), plain.bfloat16()(x.T.bfloat16())) < 1e-2


def test_gradients_and_other_devices_are_refused():
    model, x = gemmc.torch.optimize(mlp(), "int8"), torch.randn(3, 64)
    with torch.enable_grad():
        y = model(x)
        with pytest.raises(gemmc.Error, match="has no gradients"):
            y.sum().backward()
    for move, message in ("meta", "cannot move to meta"), (torch.float64, "not torch.float64"):
        with pytest.raises(gemmc.Error, match=message):
            model.to(move)
    assert distance(model.cpu()(x), y) < 1e-6


def test_the_report_says_why_a_layer_was_left_alone():
    encoder = nn.TransformerEncoderLayer(64, 2, 64, batch_first=True).eval()
    normed, calls = nn.utils.parametrizations.weight_norm(nn.Linear(64, 64)), []
    model = nn.ModuleDict({"encoder": encoder, "head": mlp(), "normed": normed, "wide": nn.Linear(2, 2).double()})
    x = torch.randn(2, 3, 64)
    wanted = encoder(x)
    model.head[0].register_forward_hook(lambda *_: calls.append(1))
    with pytest.warns(UserWarning, match="'haed', which matches no module"):
        report = gemmc.torch.report(gemmc.torch.optimize(model, skip=["head.2", "haed"]))
    for name, reason in {
        "out_proj": "never calls it",
        "head.2": "skipped by",
        "normed": "subclass",
        "wide": "float64",
    }.items():
        assert re.search(f"{name} .*left alone: .*{reason}", report)
    assert "3 of 7 layers are converted" in report
    with warnings.catch_warnings(action="error"):
        assert distance(encoder(x), wanted) < 1e-5
    model.head(x)
    assert calls == [1]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"weights": "int7"}, "weights must be None"),
        ({"activations": "int8"}, "needs weights='int8' or .*'int4'"),
        ({"group_size": 32}, "group_size needs"),
        ({"weights": "int4", "group_size": 3}, "16 or more"),
        ({"skip": [3]}, "skip must be patterns"),
    ],
)
def test_bad_options_leave_the_model_as_it_was(options, message):
    with pytest.raises(gemmc.Error, match=message):
        gemmc.torch.optimize(model := mlp(), **options)
    assert type(model[0]) is nn.Linear


def test_kernels_are_shared_and_run_on_pytorchs_threads():
    script = """
import os, sys, gemmc
assert "torch" not in sys.modules
import torch
torch.set_num_threads(1)
model, x = torch.nn.Sequential(*(torch.nn.Linear(512, 512) for _ in range(3))), torch.randn(256, 512)
wanted = model(x)
gemmc.torch.optimize(model)
torch.set_num_threads(3)
x.repeat(9, 1).exp()
before = len(os.listdir("/proc/self/task"))
assert torch.allclose(model(x), wanted, atol=1e-5)
layers = [each._current().layer() for each in model]
print(len(os.listdir("/proc/self/task")) - before, len({id(each._executable._library) for each in layers}))
print("at most 3" in layers[0].explain())
"""
    assert run_python(script).split() == ["0", "1", "True"]


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="it is about glibc's heap")
def test_the_memory_of_a_large_activation_is_used_again_without_page_faults():
    script = """
import resource, torch, gemmc
gemmc.torch.optimize(torch.nn.Linear(16, 16))
for _ in range(2):
    before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
    bytearray(24 << 20)
print(resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before)
"""
    assert int(run_python(script)) < 100  # of 6144 pages
