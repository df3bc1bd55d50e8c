"""`gemmc.compile` on MLIR text."""

import ml_dtypes
import numpy as np
import pytest
from helpers import DTYPES, assert_close, random, run_python
from machines import compile_for
from matrix import sampled

import gemmc

MATMUL = """\
func.func @matmul(%a: tensor<?x8xf32>, %b: tensor<8x5xf32>, %c: tensor<?x5xf32>) -> tensor<?x5xf32> {
  %y = linalg.matmul ins(%a, %b : tensor<?x8xf32>, tensor<8x5xf32>) outs(%c : tensor<?x5xf32>) -> tensor<?x5xf32>
  return %y : tensor<?x5xf32>
}
"""


def contraction(op, maps, shapes, dtype="f32"):
    a, b, c = (f"tensor<{''.join(f'{size}x' for size in shape)}{dtype}>" for shape in shapes)
    loops = sorted(set("".join(maps)))
    listed = ", ".join(f"affine_map<({', '.join(loops)}) -> ({', '.join(each)})>" for each in maps)
    operands = f"ins(%a, %b : {a}, {b}) outs(%c : {c})"
    if op == "linalg.generic":
        kinds = ", ".join('"parallel"' if loop in maps[2] else '"reduction"' for loop in loops)
        call = f"""{{indexing_maps = [{listed}], iterator_types = [{kinds}]}} {operands} {{
          ^bb0(%p: {dtype}, %q: {dtype}, %sum: {dtype}):
            %product = arith.mulf %q, %p : {dtype}
            %next = arith.addf %product, %sum : {dtype}
            linalg.yield %next : {dtype}
          }}"""
    else:
        call = f"indexing_maps = [{listed}] {operands}"
    return f"func.func @f(%a: {a}, %b: {b}, %c: {c}) -> {c} {{\n%y = {op} {call} -> {c}\nreturn %y : {c} }}"


@pytest.mark.parametrize(
    ("op", "spec"),
    [
        ("linalg.matmul", "mk,kn,mn"),
        ("linalg.contract", "mk,nk,mn"),
        ("linalg.contract", "km,kn,mn"),
        ("linalg.contract", "bmk,nk,bmn"),
        ("linalg.generic", "mk,kn,nm"),
        ("linalg.generic", "mjk,khjn,mhn"),
        ("linalg.generic", "mk,k,m"),
    ],
)
@sampled
def test_contractions_in_any_spelling(op, spec, dtype, rng):
    maps, sizes = spec.split(","), {"b": 2, "h": 3, "j": 4, "k": 9, "m": 7, "n": 19}
    if op == "linalg.matmul":
        maps = [each.translate(str.maketrans("mnk", "hjk")) for each in maps]  # its loops must be in that order
    shapes = [["?" if loop in "bm" else sizes[loop] for loop in each] for each in maps]
    arrays = [random(rng, [sizes[loop] for loop in each], dtype) for each in maps]
    copies = [array.copy() for array in arrays]
    a, b, c = (array.astype(np.float64) for array in arrays)
    expected = np.einsum(f"{maps[0]},{maps[1]}->{maps[2]}", a, b) + c
    assert_close(gemmc.compile(contraction(op, maps, shapes, dtype))(*arrays), expected.astype(DTYPES[dtype]))
    assert all(np.array_equal(array, copy) for array, copy in zip(arrays, copies, strict=True))


def test_alpha_beta_bias_and_activation_fuse(rng):
    text = """
    #id = affine_map<(m, n) -> (m, n)>
    !t = tensor<?x3xf32>
    func.func @malloc(%a: tensor<?x?xf32>, %c: !t, %bias: tensor<3xf32>, %alpha: f32) -> !t {
      %w = arith.constant dense<[[1.0, 2.0, 3.0], [0.1, -5.0, 6.0]]> : tensor<2x3xf32>
      %c0 = arith.constant 0 : index
      %zero = arith.constant 0.0 : f32
      %beta = arith.constant 0.25 : f32
      %m = tensor.dim %a, %c0 : tensor<?x?xf32>
      %empty = tensor.empty(%m) : !t
      %start = linalg.broadcast ins(%bias : tensor<3xf32>) outs(%empty : !t) dimensions = [0]
      %sums = linalg.matmul ins(%a, %w : tensor<?x?xf32>, tensor<2x3xf32>) outs(%start : !t) -> !t
      %twice = arith.addf %alpha, %alpha : f32
      %y = linalg.generic {indexing_maps = [#id, #id], iterator_types = ["parallel", "parallel"]}
          ins(%c : !t) outs(%sums : !t) {
      ^bb0(%old: f32, %sum: f32):
        %scaled = arith.mulf %sum, %twice : f32
        %total = math.fma %beta, %old, %scaled : f32
        linalg.yield %total : f32
      } -> !t
      %zeros = linalg.fill ins(%zero : f32) outs(%empty : !t) -> !t
      %relu = linalg.max ins(%y, %zeros : !t, !t) outs(%empty : !t) -> !t
      %mapped = linalg.map { math.tanh } ins(%relu : !t) outs(%empty : !t)
      %result = arith.negf %mapped : !t
      return %result : !t
    }"""
    layer = gemmc.compile(text)
    a, c, bias = random(rng, (9, 2)), random(rng, (9, 3)), random(rng, 3)
    w = np.array([[1, 2, 3], [0.1, -5, 6]], np.float32)
    assert_close(layer(a, c, bias, 0.1), -np.tanh(np.maximum(np.float32(0.2) * (a @ w + bias) + c / 4, 0)))
    assert "outside the GEMMs" not in layer.explain() and "linalg.max" in layer.explain()
    with pytest.raises(gemmc.Error, match=r"'arg0' has shape \[9, 3\]; expected \[d0, 2\]"):
        layer(c, c, bias, 0.1)


def test_narrow_constants_and_arithmetic_round_as_written(target):
    text = """
    func.func @f(%a: tensor<2xbf16>) -> tensor<2xbf16> {
      %big = arith.constant dense<[256.0, 1.0]> : tensor<2xbf16>
      %sum = arith.addf %a, %big : tensor<2xbf16>
      %back = arith.subf %sum, %big : tensor<2xbf16>
      return %back : tensor<2xbf16>
    }"""
    assert compile_for(text, target)(np.ones(2, DTYPES["bf16"])).tolist() == [0, 1]


def test_weights_on_the_left(rng):
    layer = gemmc.compile(contraction("linalg.generic", ["nk", "km", "nm"], [[5, 8], [8, "?"], [5, "?"]]))
    w, x, c = random(rng, (5, 8)), random(rng, (8, 3)), random(rng, (5, 3))
    assert_close(layer(w, x, c), w @ x + c)


def test_masks_and_f64_literals_as_exporters_write_them(rng):
    text = """!t = tensor<?xf32>
    func.func @f(%x: !t) -> !t {
      %literal = arith.constant 0.1 : f64
      %unused = arith.constant 1 : i64
      %scaled = linalg.generic {indexing_maps = [affine_map<(i) -> (i)>], iterator_types = ["parallel"]} outs(%x : !t) {
      ^bb0(%in: f32):
        %slope = arith.truncf %literal : f64 to f32
        %product = arith.mulf %in, %slope : f32
        linalg.yield %product : f32
      } -> !t
      %is_positive = arith.cmpf ogt, %x, %scaled : !t
      %y = arith.select %is_positive, %x, %scaled : tensor<?xi1>, !t
      return %y : !t
    }"""
    x = random(rng, 37)
    np.testing.assert_array_equal(gemmc.compile(text)(x), np.maximum(x, x * np.float32(0.1)))


def test_dynamic_sizes_that_must_agree_are_checked(rng):
    with pytest.raises(gemmc.Error, match=r"'arg2' has shape \[4, 5\]; expected \[d0, 5\] with d0 = 3"):
        gemmc.compile(MATMUL)(random(rng, (3, 8)), random(rng, (8, 5)), random(rng, (4, 5)))


@pytest.mark.parametrize("text", ["\ufeff" + MATMUL, MATMUL.replace("\n", "\r\n"), f"// é (\nmodule @m {{{MATMUL}}}"])
def test_text_as_editors_save_it(text):
    assert gemmc.compile(text).asm() == gemmc.compile(MATMUL).asm()


REFUSED = {
    "module is empty": "",
    "<mlir>:1:1: custom op 'hello' is unknown": "hello",
    "NUL character": MATMUL + "\0",
    "<mlir>:5:1: 'func.func' is one of several.*: @matmul, @other": MATMUL + MATMUL.replace("@matmul", "@other"),
    "must have a body": "func.func private @f(tensor<2xf32>) -> tensor<2xf32>",
    "returns nothing": "func.func @f() { return }",
    "<mlir>:2:8: 'linalg.matmul' works on tensor<\\?x8xf128>": MATMUL.replace("f32", "f128"),
    "has a rounding mode": """func.func @f(%x: tensor<4xf32>) -> tensor<4xf16> {
      %y = arith.truncf %x downward : tensor<4xf32> to tensor<4xf16> return %y : tensor<4xf16> }""",
    "<mlir>:3:.* is not UTF-8": MATMUL.replace("%y : tensor<?x5xf32>", '%y : tensor<?x5xf32> loc("\\FF")'),
    "transpose of rank 0": """func.func @f(%x: tensor<f32>) -> tensor<f32> {
      %y = linalg.transpose ins(%x : tensor<f32>) outs(%x : tensor<f32>) permutation = [] return %y : tensor<f32> }""",
    "past the limits": MATMUL.replace("8", "99999999999"),
    "past the limit of 16777216": " " * 2**24 + MATMUL,
}


@pytest.mark.parametrize("message", REFUSED)
def test_what_cannot_be_compiled_is_refused_by_name_and_place(message):
    with pytest.raises(gemmc.Error, match=message):
        gemmc.compile(REFUSED[message])


def test_text_that_would_exhaust_the_parser_is_refused():
    script = """
import gemmc
deep = 200_000
chain = "#a0 = [1]\\n" + "".join(f"#a{i + 1} = [#a{i}]\\n" for i in range(deep))
doubling = "#a0 = [1]\\n" + "".join(f"#a{i + 1} = [#a{i}, #a{i}]\\n" for i in range(60))
for text in (
    "#a = " + "[" * deep,
    "module {" * deep,
    "!t = " + "tuple<" * deep,
    "#m = affine_map<(d) -> (" + "-" * deep + "d)>",
    "#m = affine_map<(d, e) -> (" + "d floordiv 3 + " * deep + "e)>",
    chain + f"module attributes {{a.b = #a{deep}}} {{}}",
    doubling + "module attributes {a.b = #a60} {}",
):
    try:
        gemmc.compile(text)
    except gemmc.Error as error:
        print(str(error).partition(": ")[2])
"""
    assert run_python(script).splitlines() == [
        *["the MLIR nests deeper than 200 levels"] * 6,
        "the MLIR has aliases that expand past the size limit",
    ]


def test_a_function_of_too_many_ops_is_refused(monkeypatch):
    monkeypatch.setattr("gemmc.passes.normalize.check_input.MAX_OPS", 99)
    constants = "".join(f"%{i} = arith.constant 0 : index\n" for i in range(100))
    with pytest.raises(gemmc.Error, match="is past the limit of 99 ops"):
        gemmc.compile(f"func.func @f() {{ {constants} return }}")


def generic(maps, ins, outs, arguments, body, iterators='"parallel", "parallel"'):
    """A function of one `linalg.generic` over (i, j), whose last argument is where it starts from."""
    types = [f"tensor<{each}>" for each in (*ins, outs)]
    names = [f"%t{position}" for position in range(len(types))]
    spelled = ", ".join(f"affine_map<(i, j) -> ({each})>" for each in maps)
    return f"""func.func @f({", ".join(map(": ".join, zip(names, types, strict=True)))}) -> {types[-1]} {{
      %y = linalg.generic {{indexing_maps = [{spelled}], iterator_types = [{iterators}]}}
          ins({", ".join(names[:-1])} : {", ".join(types[:-1])}) outs({names[-1]} : {types[-1]}) {{
      ^bb0({arguments}):
        {body}
      }} -> {types[-1]}
      return %y : {types[-1]}
    }}"""


def test_a_blocked_op_may_read_a_transposed_operand(rng):
    body = "%r = arith.mulf %a, %s : f32 \n linalg.yield %r : f32"
    text = generic(
        ["j, i", "i, j floordiv 4", "i, j"], ["9x5xf32", "5x3xf32"], "5x9xf32", "%a: f32, %s: f32, %o: f32", body
    )
    a, s = rng.random((9, 5), np.float32), rng.random((5, 3), np.float32)
    assert np.array_equal(gemmc.compile(text)(a, s, a.T), a.T * s.repeat(4, axis=1)[:, :9])


def test_the_dot_products_of_rows_are_a_reduction(rng):
    body = "%p = arith.mulf %a, %b : f32 \n %r = arith.addf %o, %p : f32 \n linalg.yield %r : f32"
    text = generic(
        ["i, j", "i, j", "i"], ["?x37xf32"] * 2, "?xf32", "%a: f32, %b: f32, %o: f32", body, '"parallel", "reduction"'
    )
    a, b = rng.random((2, 5, 37), np.float32)
    np.testing.assert_allclose(gemmc.compile(text)(a, b, np.ones(5, np.float32)), 1 + (a * b).sum(axis=1), rtol=1e-6)


def test_an_integer_rounds_to_fp8():
    body = "%w = arith.sitofp %a : i8 to f32 \n %r = arith.truncf %w : f32 to f8E4M3FN \n linalg.yield %r : f8E4M3FN"
    layer = gemmc.compile(generic(["i, j"] * 2, ["1x3xi8"], "1x3xf8E4M3FN", "%a: i8, %o: f8E4M3FN", body))
    y = layer(np.array([[-3, 17, 127]], np.int8), np.zeros((1, 3), ml_dtypes.float8_e4m3fn))
    assert y.astype(int).tolist() == [[-3, 16, 128]]


def test_rows_of_16_bits_are_summed_in_f32():
    body = "%r = arith.addf %o, %a : bf16 \n linalg.yield %r : bf16"
    text = generic(["i, j", "i"], ["1x768xbf16"], "1xbf16", "%a: bf16, %o: bf16", body, '"parallel", "reduction"')
    assert gemmc.compile(text)(np.ones((1, 768), DTYPES["bf16"]), np.zeros(1, DTYPES["bf16"])).tolist() == [768]


@pytest.mark.parametrize(
    ("maps", "edit", "expected"),
    [
        (["jmk", "kn", "mn"], ("", ""), lambda a, b, c: a.sum(0) @ b + c),
        (["mk", "kn", "mn"], ("addf", "maximumf"), lambda a, b, c: np.maximum((a[..., None] * b).max(1), c)),
        (["mk", "kn", "mn"], ("arith.mulf", "math.powf"), lambda a, b, c: (b ** a[..., None]).sum(1) + c),
        (["mk", "kn", "mn"], ("f32", "f64"), lambda a, b, c: a @ b + c),
    ],
)
def test_reductions_that_no_gemm_computes(maps, edit, expected, rng):
    arrays = [rng.random([9] * len(each), np.float64 if "f64" in edit else np.float32) for each in maps]
    layer = gemmc.compile(contraction("linalg.generic", maps, [each.shape for each in arrays]).replace(*edit))
    np.testing.assert_allclose(layer(*arrays), expected(*arrays), rtol=1e-6)


def test_index_0_of_a_dynamic_axis_must_exist(rng):
    layer = gemmc.compile(
        generic(["0, j", "i, j"], ["?x4xf32"], "2x4xf32", "%a: f32, %o: f32", "linalg.yield %a : f32")
    )
    x = random(rng, (2, 4))
    assert np.array_equal(layer(x, x), x[[0, 0]])
    with pytest.raises(gemmc.Error, match="needs d0 >= 1"):
        layer(x[:0], x)


@pytest.mark.parametrize(
    ("starts", "sizes", "axis"),
    [
        ((0, 0, 4), (3, 4, 1), 3),
        ((0, 2, 5), (3, 1, 1), 0),
        ((1, 0, 0), (2, 4, 6), 0),
        ((0, 1, 2), (3, 2, 3), 0),
        ((1, 1, 0), (2, 3, 6), 3),
        ((0, 3, 1), (3, 1, 5), 1),
    ],
)
def test_a_slice_that_is_broadcast(starts, sizes, axis, rng):
    x, shape = random(rng, (3, 4, 6), "f32"), (*sizes[:axis], 2, *sizes[axis:])
    whole, part, result = (f"tensor<{'x'.join(map(str, each))}xf32>" for each in (x.shape, sizes, shape))
    layer = gemmc.compile(f"""func.func @f(%x: {whole}) -> {result} {{
      %part = tensor.extract_slice %x{list(starts)} {list(sizes)} [1, 1, 1] : {whole} to {part}
      %empty = tensor.empty() : {result}
      %y = linalg.broadcast ins(%part : {part}) outs(%empty : {result}) dimensions = [{axis}]
      return %y : {result} }}""")
    cut = x[*(slice(start, start + size) for start, size in zip(starts, sizes, strict=True))]
    assert np.array_equal(layer(x), np.stack([cut, cut], axis))


@pytest.mark.parametrize("last", ["%flat", "%column"])
def test_arithmetic_on_one_column(last, rng):
    x, result = random(rng, (40, 3), "f32"), "tensor<40xf32>" if last == "%flat" else "tensor<40x1xf32>"
    layer = gemmc.compile(f"""func.func @f(%x: tensor<40x3xf32>) -> {result} {{
      %column = tensor.extract_slice %x[0, 1] [40, 1] [1, 1] : tensor<40x3xf32> to tensor<40x1xf32>
      %flat = tensor.collapse_shape %column [[0, 1]] : tensor<40x1xf32> into tensor<40xf32>
      %y = arith.negf {last} : {result}
      return %y : {result} }}""")
    assert np.array_equal(layer(x).ravel(), -x[:, 1])
