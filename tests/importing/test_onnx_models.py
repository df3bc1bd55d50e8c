"""Whole ONNX models: their sizes, their options, their files, and the commands that take them."""

import json
import pickle
import re
import warnings

import numpy as np
import pytest
from exported import ExportedLayer
from helpers import kernels_of_a_call, optional, random, run_python
from matrix import sampled
from onnx_models import assert_matches, by_onnxruntime, by_reference, model_of, node, onnx

import gemmc
from gemmc.commands import measure
from gemmc.commands.main import main

RNG = np.random.default_rng(0)
X = {"x": (random(RNG, (2, 5, 64)), ("batch size", "length", 64))}
FEED = {"x": X["x"][0]}
WEIGHTS = {"up.weight": random(RNG, (64, 96), scale=0.1), "down.weight": random(RNG, (96, 64), scale=0.1)}


def mlp(opset=21):
    nodes = [node("MatMul", "x up.weight", "up"), node("Relu", "up", "h"), node("MatMul", "h down.weight")]
    return model_of(nodes, X, WEIGHTS, opset=opset)


@pytest.fixture
def file(tmp_path):
    onnx.save(mlp(), path := tmp_path / "mlp.onnx")
    return path


def schemes_of(layer):
    return re.findall(r"scheme +(.*)", layer.explain())


def exported(kind, path):
    """Writes a small model of Transformers' as PyTorch exports it, and returns inputs of other sizes."""
    torch, transformers = optional("torch"), optional("transformers")
    settings = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 4, "intermediate_size": 32}
    settings |= {"vocab_size": 64, "image_size": 16, "patch_size": 8, "bos_token_id": 1, "eos_token_id": 1}
    if kind == "resnet":
        settings = {"embedding_size": 8, "hidden_sizes": [16, 32], "depths": [1, 1]}
    torch.manual_seed(0)
    model = transformers.AutoModel.from_config(transformers.AutoConfig.for_model(kind, **settings)).eval()

    def inputs(batch, length):
        if kind in ("vit", "resnet"):
            return {"pixel_values": torch.randn(batch, 3, 16, 16)}
        mask = (torch.arange(length) < torch.arange(length, length - batch, -1)[:, None]).long()
        return {"input_ids": torch.randint(64, (batch, length)), "attention_mask": mask}

    class Positional(torch.nn.Module):
        def forward(self, *given):
            return model(**dict(zip(sample, given, strict=True)), **{"use_cache": False} if kind == "gpt2" else {})[0]

    sample, outer = inputs(2, 6), Positional()
    outer.model = model
    axes = {name: {0: "batch"} | ({1: "length"} if each.ndim == 2 else {}) for name, each in sample.items()}
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(
            outer.eval(), (*sample.values(),), path, input_names=[*sample], dynamic_axes=axes, dynamo=False
        )
    return {name: each.numpy() for name, each in inputs(3, 9).items()}


@pytest.mark.parametrize("kind", ["bert", "gpt2", "vit", "resnet"])
@sampled
def test_an_export_matches_onnx_runtime_at_other_sizes(kind, tmp_path):
    feed = exported(kind, path := tmp_path / "model.onnx")
    assert_matches(layer := gemmc.compile(gemmc.from_onnx(path)), path, feed)
    assert "[batch, " in repr(layer) and ("attention" in layer.explain()) == (kind != "resnet")


@pytest.mark.parametrize("step", ["optimized", "quantized", "both"])
@sampled
def test_what_onnx_runtimes_tools_make_of_an_export(step, tmp_path):
    from onnxruntime.quantization import quantize_dynamic
    from onnxruntime.transformers.optimizer import optimize_model

    feed = exported("bert", path := str(tmp_path / "model.onnx"))
    if step != "quantized":
        optimize_model(path, "bert", 4, 32, opt_level=0).save_model_to_file(path)
        assert "SkipLayerNormalization" in {each.op_type for each in onnx.load(path).graph.node}
    if step != "optimized":  # of 7 bits, since ONNX Runtime's sums saturate on AVX2
        quantize_dynamic(path, path, reduce_range=True, extra_options={"DefaultTensorType": onnx.TensorProto.FLOAT})
    # A number that falls on the other side of a rounding changes by a whole code.
    assert_matches(layer := gemmc.compile(gemmc.from_onnx(path)), path, feed, 1e-5 if step == "optimized" else 1e-3)
    assert set(schemes_of(layer)) == (set() if step == "optimized" else {"static int8"})


def test_arithmetic_on_shapes_folds_into_sizes():
    nodes = [
        node("Shape", "x", "leading", end=2),
        node("ReduceProd", "leading", "rows", keepdims=0),
        node("Range", "zero rows one", "places"),
        node("Unsqueeze", "rows first", "height"),
        node("Concat", "height rest", "shape", axis=0),
        node("Reshape", "x shape", "flat"),
        node("Size", "shape", "rank"),
        node("Equal", "rank one", "is_vector"),
        node("Not", "is_vector", "is_matrix"),
        node("If", "is_matrix", **{f"{side}_branch": branch(op) for side, op in (("then", "Neg"), ("else", "Abs"))}),
    ]
    model = model_of(nodes, X, {"zero": 0, "one": 1, "first": [0], "rest": [-1]}, "y places")
    model.graph.output[1].type.tensor_type.elem_type = onnx.TensorProto.INT64
    assert_matches(layer := gemmc.compile(gemmc.from_onnx(model)), model, FEED)
    assert "(f32[batch_size*length, 64], s64[batch_size*length])" in repr(layer)


@pytest.mark.parametrize(("groups", "transposes"), [(1, 2), (4, 3)])
def test_an_exported_norm_of_groups_keeps_the_channels_last(groups, transposes):
    """Only the input and the output are turned, and a copy for the moments of several groups."""
    nodes = [
        node("Conv", "x w", "image"),
        node("Reshape", "image split", "rows"),
        node("InstanceNormalization", "rows gain shift", "normed"),
        node("Shape", "image", "shape"),
        node("Reshape", "normed shape", "again"),
        node("Conv", "again w"),
    ]
    weights = {"w": random(RNG, (16, 16, 1, 1)), "gain": random(RNG, groups), "shift": random(RNG, groups)}
    x = random(RNG, (2, 16, 4, 8)) + 3
    model = model_of(nodes, {"x": (x, ("B", 16, 4, 8))}, weights | {"split": [0, groups, -1]})
    assert_matches(layer := gemmc.compile(gemmc.from_onnx(model)), model, {"x": x})
    kernels = kernels_of_a_call(layer, "extract-kernels")
    assert sum('["parallel", "parallel", "parallel"]' in each for each in kernels) == transposes


@pytest.mark.parametrize(("options", "cause"), [({"blocksize": 0}, "0 by 0"), ({"blocksize": 2, "mode": "x"}, "mode")])
def test_depth_to_space_names_what_is_wrong(options, cause):
    with pytest.raises(gemmc.Error, match=cause):
        gemmc.from_onnx(model_of([node("DepthToSpace", "x", **options)], {"x": random(RNG, (1, 8, 2, 2))}))


def rounded(name, grid):
    return [
        node("QuantizeLinear", f"{name} {grid}.scale {grid}.zero", f"{name}.codes"),
        node("DequantizeLinear", f"{name}.codes {grid}.scale {grid}.zero", f"{name}.rounded"),
    ]


@pytest.mark.parametrize(
    ("scale", "zero", "filler"), [(0.0625, 120, 0), (0.0625, 20, 0), (0.125, 120, 0), (0.0625, 120, 1)]
)
def test_zeros_round_a_quantized_image_are_not_stored_and_its_codes_are_rounded_once(scale, zero, filler):
    """ONNX Runtime's quantizer rounds a pad's result and its filler too. With these scales, even ties are exact."""
    nodes = [
        *rounded("x", "first"),
        node("DequantizeLinear", "codes step", "w"),
        node("Conv", "x.rounded w", "image"),
        *rounded("image", "first"),
        *rounded("filler", "first"),
        node("Pad", "image.rounded margins filler.rounded", "padded"),
        *rounded("padded", "second"),
        node("Conv", "padded.rounded w"),
    ]
    weights = {"codes": RNG.integers(-8, 8, (16, 16, 1, 1), np.int8), "step": np.float32(1 / 16)}
    weights |= {"first.scale": np.float32(0.0625), "first.zero": np.uint8(120), "filler": np.float32(filler)}
    weights |= {"second.scale": np.float32(scale), "second.zero": np.uint8(zero), "margins": [0, 0, 1, 0, 0, 0, 2, 1]}
    model = model_of(nodes, feed := {"x": random(RNG, (1, 16, 6, 5))}, weights)
    assert_matches(layer := gemmc.compile(gemmc.from_onnx(model)), model, feed)
    is_stored, quantizers = "tensor.concat" in (text := layer.ir("check-input")), text.count("arith.divf")
    assert is_stored == bool(filler) and (filler or quantizers == 2 + ((scale, zero) != (0.0625, 120)))
    assert all("int8" in scheme for scheme in schemes_of(layer))


def test_codes_that_are_only_moved_are_not_rounded_again_and_a_rounded_size_is_still_a_size():
    nodes = [
        *rounded("x", "grid"),
        *rounded("sizes", "grid"),
        node("Cast", "sizes.rounded", "shape", to=onnx.TensorProto.INT64),
        node("Reshape", "x.rounded shape", "rows"),
        *rounded("rows", "grid"),
        node("Transpose", "rows.rounded", "turned"),
        node("Slice", "turned one three", "some"),
        *rounded("some", "grid"),
        node("Neg", "some.rounded"),
    ]
    weights = {"grid.scale": np.float32(0.5), "grid.zero": np.int8(-3), "sizes": np.float32([5.8, 4.1])}
    model = model_of(nodes, feed := {"x": random(RNG, (2, 12), scale=40)}, weights | {"one": [1], "three": [3]})
    assert_matches(layer := gemmc.compile(gemmc.from_onnx(model)), model, feed, tolerance=0)
    assert layer.ir("check-input").count("arith.divf") == 1


def test_a_gather_checks_each_index_once_and_before_it_is_expanded():
    x, places = random(RNG, (3, 5)), np.array([[0, -1, 4, -5]])
    nodes = [node("Expand", "at shape", "spread"), node("GatherElements", "x spread", axis=1)]
    model = model_of(nodes, {"x": (x, ("B", "L")), "at": places}, {"shape": [3, 4]})
    assert_matches(layer := gemmc.compile(gemmc.from_onnx(model)), model, {"x": x, "at": places})
    assert layer.ir("guard-bodies").count("cf.assert") == 2 and "3x4xi32" not in layer.ir("guard-bodies")
    for image, cause in (x[:, :4], "of size L"), (x[:2], "of size B"), (x[:, :0], "needs L >= 1"):
        with pytest.raises(gemmc.Error, match=cause):
            layer(image, places)


def branch(op):
    output = onnx.helper.make_tensor_value_info(op, onnx.TensorProto.FLOAT, None)
    return onnx.helper.make_graph([node(op, "flat", op)], op, [], [output])


@pytest.mark.parametrize("opset", [7, 11, 13, onnx.defs.onnx_opset_version()])
def test_each_opset_has_its_own_meaning(opset):
    """Before opset 13, a softmax took all the axes from its own on."""
    model = model_of([node("Softmax", "x", axis=1)], X, opset=opset)
    x = np.exp(FEED["x"])
    wanted = x / x.sum((1, 2) if opset < 13 else 1, keepdims=True)
    np.testing.assert_allclose(gemmc.reference(gemmc.from_onnx(model), **FEED), wanted, rtol=1e-5)


def test_a_refusal_names_all_that_is_missing():
    nodes = [
        node("NonZero", "x", "a"),
        node("Det", "x", "b"),
        node("Det", "b", "c"),
        node("Resize", "x _ s", mode="cubic"),
    ]
    with pytest.raises(gemmc.Error) as refusal:
        gemmc.from_onnx(model_of(nodes, X, {"s": np.ones(3, np.float32)}))
    assert "does not have: Det (2), NonZero (1)" in str(refusal.value) and "Resize, 'y': " in str(refusal.value)


def test_options_quantize_the_float_weights_that_skip_does_not_name(file):
    layer = gemmc.compile(gemmc.from_onnx(file, "int8", "int8-block", skip="down"))
    assert schemes_of(layer) == ["dynamic int8"]
    assert_matches(layer, file, FEED, 2e-2)
    with pytest.warns(UserWarning, match="'sideways', which matches no"):
        gemmc.from_onnx(file, "int4", skip="sideways")
    with pytest.raises(gemmc.Error, match="int7"):
        gemmc.from_onnx(file, "int7")


def test_weights_in_another_file_are_read_and_never_remembered(file, tmp_path):
    for sign in 1, -1:
        model = model_of([node("MatMul", "x w")], X, {"w": sign * WEIGHTS["up.weight"]})
        (tmp_path / "data").unlink(missing_ok=True)
        onnx.save(model, file, save_as_external_data=True, location="data")
        assert_matches(by_reference(gemmc.from_onnx(file)), file, FEED)
    with pytest.raises(gemmc.Error, match="give from_onnx the model's path"):
        gemmc.from_onnx(onnx.load(file, load_external_data=False))
    (tmp_path / "data").write_bytes(b"short")
    with pytest.raises(gemmc.Error, match="data"):
        gemmc.from_onnx(file)


def test_a_damaged_file_is_read_or_refused(file, rng):
    whole = model_of([node("Conv", "x w", "h", pads=[1, 1]), node("Gemm", "w w")], X, {"w": np.ones((1, 5, 1), "f")})
    content = np.frombuffer(whole.SerializeToString(), np.uint8)
    for damaged in b"", b"version https://git-lfs", content[:-9].tobytes():
        file.write_bytes(damaged)
        with pytest.raises(gemmc.Error, match="is not a valid ONNX model"):
            gemmc.from_onnx(file)
    for _ in range(300):
        damaged = content.copy()
        damaged[rng.integers(len(content))] = rng.integers(256)
        file.write_bytes(damaged)
        with pytest.raises(gemmc.Error) as refusal:
            gemmc.from_onnx(file)
        assert refusal.type is gemmc.Error


def test_a_warm_start_needs_neither_pytorch_nor_onnx_nor_mlir(file):
    script = """
import sys, numpy, gemmc
y = gemmc.compile(gemmc.from_onnx(sys.argv[1]))(numpy.ones((1, 1, 64), "f"))
print(y.sum(), *(name for name in ("torch", "onnx", "torch_mlir") if name in sys.modules))
"""
    (total, *cold), warm = (run_python(script, file).split() for _ in range(2))
    assert "torch" not in cold and warm == [total]
    assert float(total) == pytest.approx(by_onnxruntime(file, {"x": np.ones((1, 1, 64), "f")})[0].sum(), rel=1e-4)


def test_its_graph_is_pickled_and_exported_like_any_other(file, runnable_target):
    graph = pickle.loads(pickle.dumps(gemmc.from_onnx(file)))
    layer = ExportedLayer(graph, runnable_target)
    assert_matches(lambda x: layer(x), file, FEED)


def test_the_commands_take_the_whole_model(file, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(measure, "_SETTLE_SECONDS", 0)
    monkeypatch.setattr(measure, "_BURST_SECONDS", 0)
    assert main(["bench", str(file), "--rows", "3", "--sizes", "length=7", "--json"]) == 0
    [model] = json.loads(capsys.readouterr().out)["models"]
    assert model["sizes"] == {"batch_size": 1, "length": 7} and model["error"] < 1e-5
    assert list(model["seconds"]) == ["gemmc", "onnxruntime"]
    assert main(["bench", str(file), "--rows", "3", "--sizes", "width=7"]) == 1
    assert "has no size 'width'; its dynamic sizes are: batch_size, length" in capsys.readouterr().err
    assert main(["export", str(file), "--weights", "int4", "-o", str(tmp_path)]) == 0
    header = (tmp_path / "layer.h").read_text()
    assert "weight-only int4" in header and "int64_t dim_batch_size" in header
    assert main(["tune", str(file), "--seconds", "0.1", "--threads", "1"]) == 0
    assert "tried" in capsys.readouterr().out
