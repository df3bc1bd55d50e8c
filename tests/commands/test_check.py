"""`gemmc check`."""

import inspect
import re

import pytest
from gpus import need_opencl
from matrix import IS_WHOLE_MATRIX

from gemmc import ops
from gemmc.commands import check, check_cases, check_gpu, modes
from gemmc.commands.main import main
from gemmc.gpu import timing
from gemmc.weights.kinds import schemes


def test_there_is_a_case_for_every_op_and_scheme():
    assert set(ops.__all__) <= set(re.findall(r"ops\.(\w+)", inspect.getsource(check_cases)))
    assert set(schemes()) <= {case.name.split()[0] for case in check_cases.cases("f32")}


def test_every_case_makes_a_graph_that_its_inputs_fit():
    for case in check_cases.cases("f32"):
        graph, inputs_for = case.build()
        assert check.reference(graph, *inputs_for(2)) is not None


def test_a_report(capsys, monkeypatch):
    monkeypatch.setattr(check, "_SHAPES", ("2x64x64",))
    monkeypatch.setattr(check, "_ROUNDS", 1)
    monkeypatch.setattr(check, "MODES", {"f32": modes.MODES["f32"]})
    assert main(["check", "--threads", "2", *([] if IS_WHOLE_MATRIX else ["--only", "Q4_K"])]) == 0
    report = capsys.readouterr().out
    assert re.search(r"Q4_K weights, int8-block +\de-0[6-9]  ok +\w+", report)
    assert re.search(r"f32 +2x64x64 +[\d.]+ +\d+% of \w+ +[\d.]+ +[\d.]+ \w+", report)
    assert report.endswith("Nothing failed.\n")


def test_a_wrong_number_fails_it(capsys, monkeypatch):
    reference = check.reference
    monkeypatch.setattr(check, "reference", lambda *given: reference(*given) * 1.001)
    assert main(["check", "--only", "tables", "--no-speed"]) == 1
    assert capsys.readouterr().out.endswith("1 FAILED: tables\n")


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--only", "nothing"], "no case has 'nothing'"),
        (["--target", "opencl", "--threads", "2"], "is for CPU targets"),
    ],
)
def test_bad_options(words, message, capsys):
    assert main(["check", *words]) == 1
    assert message in capsys.readouterr().err


def test_a_gpu_lists_what_it_refuses_and_is_timed(capsys, monkeypatch):
    need_opencl()
    monkeypatch.setattr(check_gpu, "_SHAPES", ((4, 128, 128),))
    monkeypatch.setattr(timing, "_ROTATING_BYTES", 1 << 16)
    assert main(["check", "--target", "opencl", "--only", "rotations"]) == 0
    report = capsys.readouterr().out
    assert re.search("rotations +not for this target", report) and len(re.findall(r"4x128x128 +\d", report)) == 3
