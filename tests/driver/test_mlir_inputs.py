"""MLIR as a file, as bytecode or as a module, and with its weights inside."""

import io
import pickle

import numpy as np
import pytest
from helpers import DTYPES, assert_close, random, run_python

import gemmc
from gemmc.commands.main import main
from gemmc.passes.ir.mlir import ir

K, N = 24, 20


def linear(value, dtype="f32", k=K, n=N, blob=None):
    x, w, y = (f"tensor<{shape}x{each}>" for shape, each in ((f"3x{k}", dtype), (f"{k}x{n}", dtype), (f"3x{n}", "f32")))
    text = f"""func.func @f(%x: {x}) -> {y} {{
      %w = arith.constant {value} : {w}
      %zero = arith.constant dense<0.0> : {y}
      %y = linalg.matmul ins(%x, %w : {x}, {w}) outs(%zero : {y}) -> {y}
      return %y : {y}
    }}"""
    return text if blob is None else text + resources(w=blob)


def resources(**arrays):
    entries = ", ".join(f'{name}: "0x04000000{array.tobytes().hex()}"' for name, array in arrays.items())
    return f"\n{{-# dialect_resources: {{ builtin: {{ {entries} }} }} #-}}"


def with_resource(w, dtype="f32"):
    return linear("dense_resource<w>", dtype, *w.shape, blob=w)


def bytecode(text):
    ir.Module.parse(text, ir.Context()).operation.write_bytecode(stream := io.BytesIO())
    return stream.getvalue()


@pytest.mark.parametrize("dtype", ["f32", "bf16"])
@pytest.mark.parametrize("form", ["resource", "hexadecimal", "decimal"])
def test_weights_are_arguments_and_survive_a_pickle(form, dtype, rng):
    x, w = random(rng, (3, K), dtype), random(rng, (K, N), dtype)
    spelled = {"hexadecimal": f'dense<"0x{w.tobytes().hex()}">', "decimal": f"dense<{w.astype(float).tolist()}>"}
    layer = gemmc.compile(linear(spelled[form], dtype) if form in spelled else with_resource(w, dtype))
    assert_close(layer(x), x.astype(np.float32) @ w.astype(np.float32))
    assert 'gemmc.role = "constant"' in layer.ir() and len(layer.ir()) < w.nbytes + 1000
    assert layer._originals == [None]
    assert np.array_equal(pickle.loads(pickle.dumps(layer))(x), layer(x))


def test_a_small_resource(rng):
    x, w = random(rng, (3, 4)), random(rng, (4, 5))
    assert_close(gemmc.compile(with_resource(w))(x), x @ w)


def test_weights_do_not_count_towards_the_limit_on_text(rng):
    x, w = random(rng, (3, 1024)), random(rng, (1024, 2100))
    text = with_resource(w)
    assert len(text) > 2**24
    assert_close(gemmc.compile(text)(x), x @ w)


def test_other_weights_in_the_same_text_need_no_mlir(rng, tmp_path, empty_cache):
    gemmc.compile(with_resource(random(rng, (K, N))), threads=1)
    (path := tmp_path / "f.mlir").write_text(with_resource(np.ones((K, N), np.float32)))
    script = f"""import sys, gemmc, numpy as np
print(gemmc.compile({str(path)!r}, threads=1)(np.ones((3, {K}), np.float32)).max(), "torch_mlir" in sys.modules)"""
    assert run_python(script).split() == [f"{K}.0", "False"]


def test_a_global_in_a_called_function(rng):
    x, w = random(rng, (3, K)), random(rng, (K, N))
    callee = linear("").replace("func @f", "func private @f").replace("arith.constant  ", "ml_program.global_load @w ")
    text = f"""ml_program.global private @w(dense_resource<w> : tensor<{K}x{N}xf32>) : tensor<{K}x{N}xf32>
    {callee}
    func.func @forward(%x: tensor<3x{K}xf32>) -> tensor<3x{N}xf32> {{
      %a = call @f(%x) : (tensor<3x{K}xf32>) -> tensor<3x{N}xf32>
      %b = call @f(%x) : (tensor<3x{K}xf32>) -> tensor<3x{N}xf32>
      %y = arith.addf %a, %b : tensor<3x{N}xf32>
      return %y : tensor<3x{N}xf32>
    }}"""
    layer = gemmc.compile(text + resources(w=w, unused=w))
    assert_close(layer(x), 2 * (x @ w))
    assert layer.ir().count('gemmc.role = "constant"') == 1


def test_a_resource_of_a_type_that_no_argument_has_stays_a_literal(rng):
    from gemmc.driver.inputs import take_apart

    values = rng.integers(0, 99, 200, np.int64)
    text = "!t = tensor<200xindex> func.func @f() -> !t { %w = arith.constant dense_resource<w> : !t return %w : !t }"
    source = take_apart((text + resources(w=values)).encode(), "the text")
    assert not source.weights and f'dense<"0x{values.tobytes().hex()}">' in source.text


@pytest.mark.parametrize(
    ("message", "text"),
    [
        ("<mlir>:2:.*dense_resource<__elided__>", linear("dense_resource<__elided__>")),
        ("<mlir>:2:.*resource 'lost' is not among", linear("dense_resource<lost>", blob=np.ones((K, N), np.float32))),
        ("needs 1920 bytes .* resource 'w' has 960", linear("dense_resource<w>", blob=np.ones((K, N), DTYPES["f16"]))),
        ("needs 1920 bytes .* its literal has 300", linear(f'dense<"0x{"00" * 300}">')),
        ("<mlir>:2:.*not pairs of hexadecimal digits", linear(f'dense<"0x{"zz" * 1920}">')),
    ],
    ids=range(5),
)
def test_weights_that_are_not_all_there_are_refused(message, text):
    with pytest.raises(gemmc.Error, match=message):
        gemmc.compile(text)


@pytest.mark.parametrize(("count", "calls", "message"), [(70, 1, "deeper than"), (40, 2, "once its calls are inlined")])
def test_inlining_has_limits(count, calls, message):
    bodies = [f"call @f{i + 1}() : () -> ()\n" * calls for i in range(count)]
    text = "".join(f"func.func {'private' * bool(i)} @f{i}() {{ {x} return }}\n" for i, x in enumerate([*bodies, ""]))
    with pytest.raises(gemmc.Error, match=message):
        gemmc.compile(text)


def test_files_and_modules(rng, tmp_path):
    x, w = random(rng, (3, K)), random(rng, (K, N))
    text = "func.func private @unused()\n" + with_resource(w)
    (tmp_path / "f.mlir").write_text(text, encoding="utf-8-sig")
    (tmp_path / "f.mlirbc").write_bytes(bytecode(text))
    before = str(module := ir.Module.parse(text, ir.Context()))
    for given in tmp_path / "f.mlir", str(tmp_path / "f.mlir"), str(tmp_path / "f.mlirbc"), module:
        assert_close(gemmc.compile(given)(x), x @ w)
    assert str(module) == before


def test_bytecode_whose_weights_are_aligned_to_pages(rng, tmp_path):
    x, w = random(rng, (3, K)), random(rng, (K, N))
    (tmp_path / "f.mlirbc").write_bytes(bytecode(with_resource(w).replace('"0x04000000', '"0x00100000')))
    assert_close(gemmc.compile(tmp_path / "f.mlirbc")(x), x @ w)


def test_export_packs_the_weights_of_any_form(rng, tmp_path):
    text = with_resource(random(rng, (K, N)))
    (tmp_path / "f.mlirbc").write_bytes(bytecode(text))
    gemmc.export(ir.Module.parse(text, ir.Context()), tmp_path / "a")
    assert main(["export", str(tmp_path / "f.mlirbc"), "-o", str(tmp_path / "b")]) == 0
    first, second = ((tmp_path / folder / "layer.weights").read_bytes() for folder in "ab")
    assert first == second and len(first) > 4 * K * N


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, "cannot read .*No such file"),
        (b"\n  hello", r"f\.mlir:2:3: custom op"),
        (linear("dense<1.0>").encode("utf-16"), "neither UTF-8 text nor MLIR bytecode"),
        (bytecode(linear("dense<1.0>"))[:-20], "cannot read the bytecode in"),
    ],
    ids=range(4),
)
def test_a_bad_file_is_refused_by_name(content, message, tmp_path):
    if content:
        (tmp_path / "f.mlir").write_bytes(content)
    with pytest.raises(gemmc.Error, match=message):
        gemmc.compile(tmp_path / "f.mlir")


def test_a_crash_in_the_reader_of_bytecode_is_an_error(tmp_path, monkeypatch):
    monkeypatch.setattr("gemmc.lowering.bytecode._CHILD", ("-c", "import os; os.kill(os.getpid(), 9)"))
    (tmp_path / "f.mlirbc").write_bytes(b"ML\xefR" + bytes(1 << 20))
    with pytest.raises(gemmc.Error, match="MLIR's reader stopped"):
        gemmc.compile(tmp_path / "f.mlirbc")


def test_a_models_path_is_refused(tmp_path):
    with pytest.raises(gemmc.Error, match=r"gemmc\.load_weights"):
        gemmc.compile(tmp_path / "model.gguf")
