"""The parts of the benchmarks that no timing is needed to check."""

from importlib.util import find_spec

import pytest

from benchmarks import compare, page
from gemmc.commands.measure import Measurement
from gemmc.commands.modes import MODES
from gemmc.profiling import limits


def test_the_page_names_benchmarks_that_exist_and_each_replaces_only_its_own_part():
    text = page.PAGE.read_text("utf-8")
    first, *others = parts = page.parts_in(text)
    assert others and all(find_spec(f"benchmarks.{name}") for name in parts)
    changed = page.with_part(text, first, "\\1 new\n")
    assert page.parts_in(changed)[first] == (parts[first].options, "\\1 new\n")
    assert changed.partition("<!-- end -->")[2] == text.partition("<!-- end -->")[2]


def test_the_summary_has_the_pages_columns_and_names_the_worst_shape():
    peers = {"1x14336x4096": 8.0, "512x1024x1024": 0.5}
    results = {
        ("f32", shape): Measurement(None, 0, {"gemmc": 1, "numpy": time, "torch": 9}, {}, {"limit": 0.75})
        for shape, time in peers.items()
    }
    header, _, row = compare.summary(["f32"], list(peers), results).splitlines()
    assert header in page.parts_in(page.PAGE.read_text("utf-8"))["compare"].text
    assert row == "| f32 | 2.00 | 0.50 | 512x1024x1024, numpy | 75% | 75% |"


@pytest.mark.parametrize("operands", sorted({mode.operands for mode in MODES.values()}))
def test_each_mode_has_a_limit_on_this_cpu(operands):
    probe = limits.arithmetic(instruction := limits.instruction_for(*operands), threads=2)
    probe.run()
    assert probe.amount == 2 * limits.arithmetic(instruction, threads=1).amount > 0
