"""Writes walkthrough.md: one small GEMM after each pass. `make docs` runs it, and a test checks the result."""

import difflib
import re
from pathlib import Path

import numpy as np

import gemmc
from gemmc import ops
from gemmc.lowering import stages
from gemmc.machine.cpus import TARGETS
from gemmc.machine.host import Host
from gemmc.machine.targets import resolve_target
from gemmc.passes.pipeline import PIPELINE

WHOLE = {"fuse", "extract-kernels", "tile-registers"}
MOST_LINES = 30

INTRODUCTION = """\
# One GEMM, pass by pass

`make docs` generates this page from the compiler's own output. [Architecture](architecture.md) says why the passes
are what they are.

The layer is `relu(linear(x, w, bias))` in f16, with M dynamic, N = 12 and K = 8, for `avx2`. Its blocks are forced to
be tiny, so that every level shows in a few lines: `Blocking(threads=(2, 1, 1), cache=(4, 16, 8), register=(2, 8))`.

The main stages are shown whole. For the others there are the lines that change, or a sample of them;
`layer.ir(after=...)` prints the rest.
"""


def render() -> str:
    graph = gemmc.Graph()
    x = graph.input("x", ("M", 8), "f16")
    graph.output(ops.relu(ops.linear(x, np.zeros((12, 8), np.float16), np.zeros(12, np.float32))))
    blocking = gemmc.Blocking(threads=(2, 1, 1), cache=(4, 16, 8), register=(2, 8))
    # A made-up machine, so that the page is the same wherever it is generated.
    target = resolve_target("avx2", 2, Host("any", "amd", frozenset(TARGETS["avx2"]), {2: 1 << 20}))
    source = stages.source_of(graph, target, blocking._settings())

    previous = stages.print_after(source, None).splitlines()
    sections = [INTRODUCTION, section("The front end's output", "This is `layer.ir()`.", "mlir", previous)]
    for step in PIPELINE:
        current = stages.print_after(source, step.name).splitlines()
        language, lines = ("mlir", current) if step.name in WHOLE else ("diff", changes(previous, current))
        sections.append(section(f"`{step.name}`", str(step.__doc__), language, lines))
        previous = current
    return "\n".join(sections)


def changes(old: list[str], new: list[str]) -> list[str]:
    """The lines that differ in more than the numbering of their values; if they are many, the longest run."""
    plain = ([re.sub(r"[%#][\w#]+", "%", line).strip() for line in lines] for lines in (old, new))
    hunks = [
        ["-" + line for line in old[a:b]] + ["+" + line for line in new[c:d]]
        for kind, a, b, c, d in difflib.SequenceMatcher(None, *plain, autojunk=False).get_opcodes()
        if kind != "equal"
    ]
    if sum(map(len, hunks)) <= MOST_LINES:
        return [line for hunk in hunks for line in (*hunk, "")][:-1]
    longest = max(hunks, key=len)
    removed, added = ([line for line in longest if line[0] == sign][: MOST_LINES // 2] for sign in "-+")
    return [*removed, *added, f"... and {sum(map(len, hunks)) - len(removed + added)} more changed lines"]


def section(title: str, summary: str, language: str, lines: list[str]) -> str:
    if not lines:
        return f"## {title}\n\n{summary} This layer's printed form does not change.\n"
    listing = "\n".join([f"```{language}", *lines, "```"])
    return f"## {title}\n\n{summary}\n\n{listing}\n"


if __name__ == "__main__":
    Path(__file__).with_suffix(".md").write_text(render(), encoding="utf-8")
