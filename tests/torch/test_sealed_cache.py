"""The cache that `generate` makes for a converted model, against Transformers' own."""

import copy
import gc
import pickle
import weakref

import pytest
from helpers import optional
from matrix import sampled
from test_torch_optimize import distance, inference  # noqa: F401  (a fixture)
from test_traced_models import TOKENS, assert_same_tokens, fusion_of, pair

import gemmc

torch, transformers = optional("torch"), optional("transformers")

QUANTIZED = "int8", "int8-block"
ASKED = {"max_new_tokens": 6, "do_sample": False, "output_logits": True, "return_dict_in_generate": True}


class Rounding(transformers.DynamicCache):
    """Holds f32 that has been through bf16."""

    def update(self, keys, values, *args, **kwargs):
        return super().update(keys.bfloat16().float(), values.bfloat16().float(), *args, **kwargs)


def generate(model, **asked):
    return model.generate(torch.tensor(TOKENS[1:]), **ASKED | asked)


def held_by(cache):
    return cache._held.open().layers


@sampled
@pytest.mark.parametrize("least_room", [2, 64])
def test_tokens_make_no_tensors_for_the_cache_until_it_is_read(least_room, monkeypatch):
    from gemmc.torch.programs import rooms

    closed, close = [], rooms.Rooms.close
    monkeypatch.setattr(rooms, "_LEAST_ROOM", least_room)
    monkeypatch.setattr(rooms.Rooms, "close", lambda self: closed.append(self.shape[2]) or close(self))
    wanted, got = (generate(each, max_new_tokens=8).past_key_values for each in pair())
    assert closed == ([6, 8, 11] if least_room == 2 else [6])  # the prompt, and each time that the room ran out
    assert got.get_seq_length() == 13 and isinstance(got, transformers.DynamicCache)
    for (*ours, _), (*theirs, _) in zip(got, wanted, strict=True):
        assert distance(torch.stack(ours), torch.stack(theirs)) < 1e-5


@sampled
@pytest.mark.parametrize(
    "action",
    [
        lambda cache: cache,
        lambda cache: cache.crop(-3) or cache,
        lambda cache: cache.reorder_cache(torch.tensor([0])) or cache,
        lambda cache: cache.reset() or cache,
        lambda cache: cache.layers[1].values.mul_(2).any() and cache,
        lambda cache: setattr(cache, "layers", cache.layers[::-1]) or cache,
        copy.deepcopy,
        lambda cache: pickle.loads(pickle.dumps(cache)),
    ],
    ids=["nothing", "crop", "reorder", "reset", "edit", "assign", "copy", "pickle"],
)
def test_a_returned_cache_can_be_used_as_any_other(action):
    tokens, results = torch.tensor(TOKENS[1:]), []
    for model in pair():
        cache = action(generate(model).past_key_values)
        results.append(torch.cat([model(each, cache=cache).logits for each in tokens.split([1, 1, 3, 1], 1)], 1))
    assert distance(*results) < 1e-5


def test_a_hook_or_a_patch_between_tokens_sees_every_row():
    def run(model):
        def interfere(tokens, scores):
            if tokens.shape[1] == 9:
                model.model.layers[1].self_attn.scaling *= 2
            if tokens.shape[1] == 12:
                model.model.norm.register_forward_hook(lambda *given: given[2] * 2)
            return scores

        return torch.stack(generate(model, max_new_tokens=10, logits_processor=[interfere]).logits)

    assert distance(*map(run, pair())) < 1e-5


def test_a_failed_call_adds_no_rows():
    results = []
    for model in pair():
        cache = generate(model).past_key_values
        with pytest.raises((IndexError, gemmc.Error)):
            model(torch.tensor([[64]]), cache=cache)
        results.append(model(torch.tensor([[3]]), cache=cache).logits)
    assert distance(*results) < 1e-5


def test_a_module_that_keeps_a_sealed_cache_is_not_traced():
    class Chat(torch.nn.Module):
        def __init__(self, model):
            super().__init__()
            self.model, self.cache = model, generate(model).past_key_values

        def forward(self, token):
            return self.model(token, cache=self.cache).logits

    plain, model = map(Chat, pair())
    gemmc.torch.optimize(model)
    for token in torch.tensor(TOKENS[1:]).split(1, 1):
        assert distance(model(token), plain(token)) < 1e-5
    assert "it may read a SealedCache" in fusion_of(model)


@pytest.mark.parametrize(
    ("kind", "asked"), [("llama", {}), ("llama", {"num_beams": 2}), ("gemma3_text", {}), ("gpt2", {})], ids=str
)
@sampled
def test_with_quantized_activations_keys_and_values_are_held_and_read_in_bf16(kind, asked):
    _, model = pair(kind, *QUANTIZED)
    wanted = generate(model, cache=Rounding(config=model.config), **asked)
    generate(model, **asked)
    with gemmc.profile() as profile:
        got = generate(model, **asked)
    assert distance(torch.stack(got.logits), torch.stack(wanted.logits)) < 1e-5
    assert sum(each.calls for each in profile.kernels if "cast to f32" in each.name) <= 2 * 6  # of the positions
    assert sum(each.calls for each in profile.kernels if "update_cache" in each.name) == 2 * 3 * 6
    assert {each.keys.dtype for each in held_by(got.past_key_values)} == {torch.bfloat16}
    for ours, theirs in zip(got.past_key_values.layers, wanted.past_key_values.layers, strict=True):
        assert ours.keys.dtype is torch.float32 and torch.equal(ours.values, theirs.values)


def test_other_caches_are_not_rounded():
    (plain, model), (_, quantized) = pair(), pair("llama", *QUANTIZED)
    assert_same_tokens(plain, model, torch.tensor(TOKENS[1:]))
    given = transformers.DynamicCache(config=plain.config)
    assert generate(quantized, cache=given).past_key_values is given
    assert not torch.equal(given.layers[0].keys, given.layers[0].keys.bfloat16().float())


def test_a_model_that_reads_the_caches_layers_gets_f32():
    _, model = pair("llama", *QUANTIZED)
    mixer = model.model.layers[2].self_attn

    def forward(*args, cache, **kwargs):
        output, weights = type(mixer).forward(mixer, *args, cache=cache, **kwargs)
        return output + (cache.layers[0].keys @ torch.ones(8)).mean(), weights

    mixer.forward = forward
    got, wanted = generate(model), generate(model, cache=transformers.DynamicCache(config=model.config))
    assert distance(got.logits[0], wanted.logits[0]) < 0.05 and got.past_key_values.get_seq_length() == 11


def test_copies_of_a_model_round_alike_and_nothing_keeps_it_alive(request):
    _, model = pair("llama", *QUANTIZED)
    wanted = torch.stack(generate(model).logits)
    for other in copy.deepcopy(model), pickle.loads(pickle.dumps(model)):
        assert torch.equal(torch.stack(generate(other).logits), wanted)
    request.addfinalizer(gc.enable)
    gc.collect()
    gc.disable()
    cache = generate(model).past_key_values
    watched = weakref.ref(model), weakref.ref(cache._held.backlog.rooms.buffers[0].untyped_storage())
    del model, cache
    assert [each() for each in watched] == [None, None]
