"""What the author of a pass relies on: options of each type, and remarks that are all shown."""

import pytest

import gemmc
from gemmc import ops
from gemmc.commands.opt import main
from gemmc.commands.pass_flags import PASSES, parse_pipeline, passes_for
from gemmc.passes.core.remarks import Remark
from gemmc.passes.ir.base import Pass, option, remark
from gemmc.passes.ir.mlir import context, ir
from gemmc.passes.vector.vectorize import Vectorize
from gemmc.runtime.explain import describe_gemms

MATMUL = """func.func @f(%a: tensor<4x4xf32>) -> tensor<4x4xf32> {
  %y = linalg.matmul ins(%a, %a : tensor<4x4xf32>, tensor<4x4xf32>) outs(%a : tensor<4x4xf32>) -> tensor<4x4xf32>
  return %y : tensor<4x4xf32>
}"""


class DropSome(Pass):
    keep: int | None = option("how many to leave")
    loudly: bool | None = option("whether to say so")
    label: "str | None" = option("what to call them")


@pytest.fixture(autouse=True)
def registered(monkeypatch):
    monkeypatch.setitem(PASSES, DropSome.name, DropSome)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("keep=0 loudly=false label=007", DropSome(0, False, "007")),
        ("loudly label='a, {b'", DropSome(None, True, "a, {b")),
        ('label=""', DropSome(label="")),
    ],
)
def test_an_option_has_the_type_of_its_annotation(text, expected):
    assert passes_for("drop-some", text) == parse_pipeline(f"builtin.module({expected})") == [expected]


@pytest.mark.parametrize(
    ("text", "message"), [("keep=-1", "from 0 to"), ("keep", "whole number"), ("loudly=2", "true or false")]
)
def test_an_option_of_another_type_is_refused(text, message):
    with pytest.raises(gemmc.Error, match=message):
        passes_for("drop-some", text)


def test_options_of_each_type_come_from_the_module():
    with context():
        module = ir.Module.parse('module attributes {"gemmc.drop-some" = {keep = 3, loudly = true, label = "x"}} {}')
        assert DropSome(keep=0).configured_by(module) == DropSome(0, True, "x")


def test_explain_has_remarks_of_any_topic_and_any_gemm():
    remarks = [(None, "note", "a"), (0, "a_very_long_topic", "b"), (0, "shape", "2x2"), (3, "fused", "c")]
    assert describe_gemms([Remark(*each) for each in (*remarks, (None, "unfused", "d"))]) == [
        *["GEMM 0: 2x2", "  a_very_long_topic b", "GEMM 3", "  fused        c"],
        *["outside the GEMMs", "  kernels      d", "  note         a"],
    ]


@pytest.mark.parametrize("has_gemm", [False, True])
def test_a_kernels_remark_about_no_gemm_is_outside_them(has_gemm, monkeypatch):
    def run(self, module, original=Vectorize.run):
        if "@layer" not in str(module):
            remark(None, "lanes", "from a kernel")
        original(self, module)

    monkeypatch.setenv("GEMMC_CACHE", "0")
    monkeypatch.setattr(Vectorize, "run", run)
    graph = gemmc.Graph()
    x = graph.input("x", (4, 4))
    graph.output(x @ x if has_gemm else ops.relu(x))
    assert "lanes        from a kernel" in gemmc.compile(graph).explain().partition("outside the GEMMs")[2]


def test_opt_prints_the_remarks_that_are_asked_for(tmp_path, capsys):
    (path := tmp_path / "f.mlir").write_text(MATMUL)
    shown = []
    for flags in [], ["--remarks-filter=^shape"], ["--remarks"]:
        assert main([str(path), "--gemmc-pipeline=until=select-instruction", *flags]) == 0
        shown.append(capsys.readouterr().err.count("remark: [select-instruction] GEMM 0: "))
    assert shown == [0, 1, 3]


def test_opt_lists_dialects_and_the_slowest_pass_first(tmp_path, capsys):
    assert main(["--show-dialects"]) == 0
    assert {"linalg", "ml_program"} <= set(capsys.readouterr().out.split()[-1].split(","))
    (path := tmp_path / "f.mlir").write_text(MATMUL)
    assert main([str(path), "--gemmc-pipeline=until=fuse", "--mlir-timing", "--mlir-timing-display=list"]) == 0
    times = [float(line.split()[0]) for line in capsys.readouterr().err.splitlines() if "%)" in line][:-1]
    assert len(times) > 3 and times == sorted(times, reverse=True)
