"""`optimize` on torchao's tensors, against torchao's own products."""

import pickle

import pytest
from helpers import assert_close, installed_apart, optional

import gemmc

torch = optional("torch")
nn = torch.nn


def quantized(kind, layers=1):
    installed_apart("torchao")
    ao = optional("torchao.quantization")
    torch.manual_seed(0)
    model = nn.Sequential(*(nn.Linear(64, 64) for _ in range(layers))).requires_grad_(False)
    if kind == "tinygemm":
        tensor = optional("torchao.prototype.quantization.int4.int4_opaque_tensor").Int4OpaqueTensor
        model[0].weight = nn.Parameter(tensor.from_hp(model[0].weight.data, [1, 32]), requires_grad=False)
        return model
    plain = {"set_inductor_config": False}
    configs = {
        "int8": ao.Int8WeightOnlyConfig(**plain),
        "whole int8": ao.Int8WeightOnlyConfig(granularity=ao.PerTensor(), **plain),
        "dynamic int8": ao.Int8DynamicActivationInt8WeightConfig(**plain),
        "int4": ao.IntxWeightOnlyConfig(torch.int4, ao.PerGroup(32), ao.MappingType.ASYMMETRIC),
    }
    ao.quantize_(model, configs[kind])
    return model


@pytest.mark.parametrize(
    ("kind", "scheme"),
    [("int8", "int8"), ("whole int8", "int8"), ("int4", "int4 in groups of 32"), ("tinygemm", "int4 in groups of 32")],
)
def test_the_codes_are_kept(kind, scheme):
    model, x = quantized(kind), torch.randn(3, 64)
    expected, codes = model(x).numpy(), model[0].weight.qdata.numpy()
    gemmc.torch.optimize(model)
    assert isinstance(model[0], gemmc.torch.Linear) and f"gemmc={scheme!r}" in repr(model)
    if kind != "tinygemm":
        assert (model[0].weight.store.matrix.codes().codes == codes).all()
    assert_close(pickle.loads(pickle.dumps(model))(x).numpy(), expected)


def test_activations_are_rounded_only_as_optimize_is_asked_to():
    model, x = quantized("dynamic int8"), torch.randn(3, 64)
    exact = nn.functional.linear(x, model[0].weight.dequantize(), model[0].bias).numpy()
    assert_close(gemmc.torch.optimize(model)(x).numpy(), exact)
    assert "int8 activations" in repr(gemmc.torch.optimize(quantized("dynamic int8"), activations="int8"))


def test_a_layer_that_is_left_alone_keeps_its_tensor():
    model, x = quantized("int8", layers=4), torch.randn(3, 64)
    model[2].weight.act_pre_scale = torch.rand(64)
    model[3].forward = lambda x: nn.functional.linear(x, model[3].weight)
    expected, kept = model(x).numpy(), [layer.weight for layer in model]
    with pytest.warns(UserWarning, match="uses act_pre_scale"):
        gemmc.torch.optimize(model, skip="1")
    assert [layer.weight is each for layer, each in zip(model, kept, strict=True)] == [False, True, True, True]
    assert_close(model(x).numpy(), expected)
