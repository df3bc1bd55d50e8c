"""PEFT's adapters on a converted model, against the same on a plain one."""

import copy

import pytest
from helpers import optional
from matrix import sampled
from test_torch_optimize import distance, inference, tiny  # noqa: F401  (a fixture)

import gemmc

torch, peft = optional("torch"), optional("peft")

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")
TOKENS = torch.tensor([[1, 5, 9, 20]])


def logits(model):
    return model(input_ids=TOKENS).logits


def saved_adapter(base, folder, **settings):
    """The model with it."""
    config = peft.LoraConfig(r=4, lora_alpha=16, target_modules="all-linear", init_lora_weights=False, **settings)
    model = peft.get_peft_model(copy.deepcopy(base), config).eval()
    for name, parameter in model.named_parameters():
        parameter.add_(0.1 * torch.randn_like(parameter) * ("modules_to_save" in name))
    model.save_pretrained(folder)
    return model


@pytest.mark.parametrize(("kind", "weights"), [("llama", None), ("gpt2", None), ("llama", "int8")])
@sampled
def test_adapters_load_swap_and_merge(kind, weights, tmp_path):
    base, tolerance = tiny(kind), 0.04 if weights else 1e-5
    first, second = (logits(saved_adapter(base, tmp_path / name, use_dora=name == "b")) for name in "ab")
    model = peft.PeftModel.from_pretrained(gemmc.torch.optimize(copy.deepcopy(base), weights), tmp_path / "a", "a")
    assert distance(logits(model), first) < tolerance and distance(first, second) > 0.3
    model.load_adapter(tmp_path / "b", "b")
    model.set_adapter("b")
    assert distance(logits(model), second) < tolerance
    with model.disable_adapter():
        assert distance(logits(model), logits(base)) < tolerance
    model.set_adapter("a")
    model.merge_adapter()
    assert distance(logits(model), first) < tolerance
    model.unmerge_adapter()
    merged = model.merge_and_unload(safe_merge=True)
    assert distance(logits(merged), first) < 2 * tolerance
    report = gemmc.torch.report(merged)
    assert "2 of 2 blocks are fused" in report and "left alone" not in report


def test_an_adapters_own_matrices_stay_floats(tmp_path):
    base = tiny("llama")
    model = saved_adapter(base, tmp_path / "before")
    wanted = logits(model)
    gemmc.torch.optimize(model, "int8").save_pretrained(tmp_path / "after")
    assert "left alone: it is part of a PEFT adapter" in gemmc.torch.report(model)
    assert torch.equal(logits(peft.PeftModel.from_pretrained(base, tmp_path / "after")), wanted)


def test_an_adapter_that_replaces_a_whole_layer_and_a_folder_that_is_an_adapter(tmp_path):
    tiny("llama").save_pretrained(tmp_path / "base")
    base = type(tiny("llama")).from_pretrained(tmp_path / "base")
    wanted = logits(saved_adapter(base, tmp_path / "adapter", modules_to_save=["down_proj"]))
    model = peft.PeftModel.from_pretrained(gemmc.torch.optimize(base, "int8"), tmp_path / "adapter")
    for each in model, gemmc.torch.from_pretrained(tmp_path / "adapter", weights="int8"):
        assert distance(logits(each), wanted) < 0.04 and "int8" in gemmc.torch.report(each)
