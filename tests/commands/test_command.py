"""`gemmc info` and `gemmc bench`."""

import json

import numpy as np
import pytest
from helpers import random
from matrix import sampled
from model_files import gptq_tensors, random_blocks, random_layer, write_blocks, write_folder, write_nbits
from safetensors.numpy import save_file

from gemmc.commands import measure
from gemmc.commands.main import main
from gemmc.commands.models import distinct_linears
from gemmc.commands.timed_linear import TimedLinear
from gemmc.machine.host import host


@pytest.fixture(autouse=True)
def hurry(monkeypatch):
    monkeypatch.setattr(measure, "_SETTLE_SECONDS", 0)
    monkeypatch.setattr(measure, "_BURST_SECONDS", 0)


@pytest.fixture
def model(tmp_path, rng):
    shards = {
        "a": {"embed_tokens.weight": (50, 16), "0.up.weight": (24, 16), "0.up.bias": (24,), "0.norm.weight": (16,)},
        "b": {"1.up.weight": (24, 16), "1.up.bias": (24,), "c_fc.weight": (16, 40), "c_fc.bias": (40,)},
    }
    for name, shapes in shards.items():
        save_file({key: random(rng, shape, "bf16") for key, shape in shapes.items()}, tmp_path / f"{name}.safetensors")
    return tmp_path


def test_info(capsys):
    assert main(["info"]) == 0
    text = capsys.readouterr().out
    assert host().model in text and "caches" in text and "f32 by vfmadd231ps" in text


def test_bench_checks_and_times_a_shape(dtype, capsys):
    assert main(["bench", "5x19x70", "--dtype", dtype, "--threads", "1", "--json"]) == 0
    printed = capsys.readouterr()
    [result] = json.loads(printed.out)["results"]
    assert (result["m"], result["n"], result["k"], result["dtype"]) == (5, 19, 70, dtype)
    assert 0 <= result["error"] < 5e-3 and not result["wrong_peers"]
    assert {"gemmc", "numpy" if dtype == "f32" else "numpy-f32"} <= result["seconds"].keys()
    assert "0/1" not in printed.err  # which is no terminal


@pytest.mark.parametrize(
    ("flags", "bits", "least", "most"),
    [
        ("--weights int4 --activations int8-block", 4.5, 0.05, 0.1),
        ("--weights int4 --group 64 --dtype bf16", 4.25, 0.05, 0.11),
        ("--weights int8 --activations int8", 8.25, 0.004, 0.02),
        ("--weights fp8", 8.25, 0.015, 0.03),
    ],
)
def test_bench_quantizes_and_shows_the_error(flags, bits, least, most, capsys):
    assert main(["bench", "5x32x128", *flags.split(), "--threads", "1", "--json"]) == 0
    [result] = json.loads(capsys.readouterr().out)["results"]
    assert result["bits"] == bits and least < result["quantization_error"] < most and result["error"] < 5e-3


def test_bench_quantizes_a_model(model, capsys):
    assert main(["bench", str(model), "--rows", "3", "--weights", "int4"]) == 0
    title, header, row, *_ = capsys.readouterr().out.splitlines()
    assert "int4 weights" in title and "quant error" in header and "%" in row


def test_bench_tabulates_a_models_distinct_layers(model, capsys):
    assert main(["bench", str(model), "--rows", "3"]) == 0
    _, header, *rows, _ = capsys.readouterr().out.splitlines()
    assert header.split()[:5] == ["layer", "MxNxK", "dtype", "error", "gemmc"]
    assert [row.split(" bf16 ")[0].split() for row in rows] == [
        ["0.up", "and", "1", "more", "3x24x16"],
        ["c_fc", "3x40x16"],
    ]


def test_a_tied_embedding_is_also_a_linear_layer(model):
    (model / "config.json").write_text('{"architectures": ["LlamaForCausalLM"]}', encoding="utf-8-sig")
    assert (50, 16) in [(layer.n, layer.k) for layer in distinct_linears(str(model))]


@pytest.mark.parametrize("activations", [[], ["--activations", "int8-block"]])
@sampled
def test_bench_takes_quantized_files_as_they_are(activations, tmp_path, rng, capsys):
    blocks = {f"blk.0.{kind}.weight": (kind, random_blocks(rng, kind, 16, 256)) for kind in ("Q4_0", "Q4_K", "Q6_K")}
    gguf = write_blocks(
        tmp_path / "a.gguf", blocks | {"token_embd.weight": ("Q8_0", random_blocks(rng, "Q8_0", 8, 64))}
    )
    layer = random_layer(rng, 16, 128)
    onnx = write_nbits(tmp_path / "a.onnx", layer, zeros="packed", floats=random(rng, (16, 24)))
    shuffled = gptq_tensors("shuffled.", layer._replace(groups=rng.permutation(layer.groups)))
    write_folder(tmp_path, gptq_tensors("up.", random_layer(rng, 32, 128)) | shuffled, {"quant_method": "gptq"})
    assert main(["bench", str(gguf), str(onnx), str(tmp_path), "--rows", "3", "--json", *activations]) == 0
    results = json.loads(capsys.readouterr().out)["results"]
    assert [(each.get("weights"), each["n"], each["k"]) for each in results] == [
        *[("Q4_0", 16, 256), ("Q4_K", 16, 256), ("Q6_K", 16, 256), ("Q8_0", 8, 64)],
        *[("NBits4", 16, 128), (None, 24, 16), ("GPTQ4", 16, 128), ("GPTQ4", 32, 128)],
    ]
    assert not any(each["wrong_peers"] or "quantization_error" in each for each in results)


def test_tune_takes_a_quantized_file(tmp_path, rng, empty_cache, capsys):
    path = write_blocks(tmp_path / "a.gguf", {"up.weight": ("Q4_0", random_blocks(rng, "Q4_0", 16, 64))})
    assert main(["tune", str(path), "--seconds", "0.1", "--activations", "int8-block"]) == 0
    assert "and kept" in capsys.readouterr().out


def test_bench_fails_on_wrong_numbers(monkeypatch, capsys):
    real = TimedLinear.graph
    monkeypatch.setattr(TimedLinear, "graph", lambda problem: real(problem._replace(w=2 * problem.w)))
    assert main(["bench", "4x4x4"]) == 1
    assert "the numbers are wrong" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["384x3072"], "is not a shape"),
        (["0x4x4"], "M must be a whole number"),
        (["1000000x1000000x1000000"], "GiB"),
        (["4x4x4", "--group", "32"], "--group needs --weights"),
        (["4x4x4", "--weights", "int4", "--group", "0"], "--group must be from 16"),
        (["4x4x4", "--weights", "fp8", "--activations", "int8"], "--activations needs --weights of 'int8', "),
        (["a.safetensors", "--activations", "int8"], "or a file of quantized weights"),
        (["4x4x4", "--threads", "0"], "threads must be"),
        (["4x4x4", "--target", "z80"], "unknown target"),
        (["missing.safetensors"], "a file or folder that exists"),
        (["truncated.safetensors"], "not a readable safetensors file"),
        (["vectors.safetensors"], "has no linear layer"),
        (["empty"], "has no .safetensors file"),
    ],
)
def test_bad_input_gets_one_line(words, message, model, monkeypatch, capsys):
    monkeypatch.chdir(model)
    (model / "empty").mkdir()
    (model / "truncated.safetensors").write_bytes((model / "a.safetensors").read_bytes()[:-10])
    save_file({"bias": np.ones(3, np.float32)}, model / "vectors.safetensors")
    assert main(["bench", *words]) == 1
    [line] = capsys.readouterr().err.splitlines()
    assert line.startswith("gemmc: error: ") and message in line
