"""Writes walkthrough.md: one small GEMM after each pass. `make docs` runs it, and a test checks the result."""

import difflib
from pathlib import Path

import numpy as np

import gemmc
from gemmc import lowering, ops
from gemmc.host import Host
from gemmc.passes.pipeline import PIPELINE
from gemmc.targets import TARGETS, resolve_target

INTRODUCTION = """\
# One GEMM, pass by pass

`make docs` generates this page from the compiler's own output. [Architecture](architecture.md) says why the passes
are what they are.

The layer is `relu(linear(x, w, bias))` in f16, with M dynamic, N = 12 and K = 8, for `avx2`. Its blocks are forced to
be tiny, so that every level shows in a few lines: `Blocking(threads=(2, 1, 1), cache=(4, 16, 8), register=(2, 8))`.

A pass that changes little is shown as a diff. One that rewrites most of the module is shown whole.
"""


def render() -> str:
    graph = gemmc.Graph()
    x = graph.input("x", ("M", 8), "f16")
    graph.output(ops.relu(ops.linear(x, np.zeros((12, 8), np.float16), np.zeros(12, np.float32))))
    blocking = gemmc.Blocking(threads=(2, 1, 1), cache=(4, 16, 8), register=(2, 8))
    # A made-up machine, so that the page is the same wherever it is generated.
    target = resolve_target("avx2", 2, Host("any", "amd", frozenset(TARGETS["avx2"]), {2: 1 << 20}))
    source, _ = lowering.source_of(graph, target, blocking._settings())

    previous = lowering.print_after(source, None).splitlines()
    sections = [INTRODUCTION, section("The front end's output", "This is `layer.ir()`.", "mlir", previous)]
    for step in PIPELINE:
        current = lowering.print_after(source, step.name).splitlines()
        diff = list(difflib.unified_diff(previous, current, lineterm="", n=2))[2:]
        language, lines = ("diff", diff) if len(diff) < 0.7 * len(current) else ("mlir", current)
        sections.append(section(f"`{step.name}`", str(step.__doc__), language, lines))
        previous = current
    return "\n".join(sections)


def section(title: str, summary: str, language: str, lines: list[str]) -> str:
    if not lines:
        return f"## {title}\n\n{summary} This layer's printed form does not change.\n"
    listing = "\n".join([f"```{language}", *lines, "```"])
    if len(lines) > 110:
        listing = f"<details><summary>{len(lines)} lines</summary>\n\n{listing}\n\n</details>"
    return f"## {title}\n\n{summary}\n\n{listing}\n"


if __name__ == "__main__":
    Path(__file__).with_suffix(".md").write_text(render(), encoding="utf-8")
