"""The parts of the benchmarks that no timing is needed to check."""

from importlib.util import find_spec

import pytest

from benchmarks import limits, page
from benchmarks.modes import MODES


def test_the_page_names_benchmarks_that_exist_and_each_replaces_only_its_own_part():
    text = page.PAGE.read_text("utf-8")
    first, *others = names = page.names_in(text)
    assert others and all(find_spec(f"benchmarks.{name}") for name in names)
    changed = page.with_part(text, first, "\\1 new\n")
    assert f"<!-- benchmarks.{first} -->\n\\1 new\n<!-- end -->" in changed
    assert changed.partition("<!-- end -->")[2] == text.partition("<!-- end -->")[2]


@pytest.mark.parametrize("operands", sorted({mode.operands for mode in MODES.values()}))
def test_each_mode_has_a_limit_on_this_cpu(operands):
    probe = limits.arithmetic(*operands, threads=2)
    probe.run()
    assert probe.amount == 2 * limits.arithmetic(*operands, threads=1).amount > 0
