"""The package as users get it, and the docs' examples."""

import re
import runpy
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
from helpers import optional, run_python

ROOT = Path(__file__).parents[1]
PAGES_WITH_EXAMPLES = (
    "onnx",
    "attention",
    "convolutions",
    "gpus",
    "interface",
    "model-files",
    "pytorch",
    "quantization",
    "storage",
    "targets",
    "torch-compile",
    "transformers",
    "tuning",
)


def test_mlir_is_imported_only_by_one_module_and_its_loader():
    sources = [path for folder in ("gemmc", "passes") for path in (ROOT / folder).rglob("*.py")]
    assert {path.name for path in sources if re.search("(from|import) torch_mlir", path.read_text())} == {
        "mlir.py",
        "loading.py",
    }


@pytest.mark.parametrize("page", ["README.md", *(f"docs/{name}.md" for name in PAGES_WITH_EXAMPLES)])
def test_the_examples_in_the_docs_run(page, empty_cache):
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)
    assert blocks
    if any("import torch" in block for block in blocks):
        optional("torch")
    exec("\n".join(blocks), {})


def test_the_example_program_runs(capsys):
    runpy.run_path(ROOT / "examples" / "feed_forward.py")
    errors = re.findall(r"at most (\S+) from", capsys.readouterr().out)
    assert len(errors) == 2 and all(float(error) < 1e-4 for error in errors)


def test_the_walkthrough_is_up_to_date():
    render = runpy.run_path(ROOT / "docs" / "walkthrough.py")["render"]
    assert (ROOT / "docs" / "walkthrough.md").read_text() == render(), "run `make docs`"


@pytest.mark.slow
def test_a_wheel_built_from_the_sdist_works_outside_the_checkout(tmp_path):
    source = tmp_path / "source"
    shutil.copytree(
        ROOT, source, symlinks=True, ignore=shutil.ignore_patterns(".*", "*.egg-info", "__pycache__", "build")
    )
    subprocess.run(
        [sys.executable, "-m", "build", "--no-isolation", source, "-o", tmp_path], check=True, capture_output=True
    )
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        assert {name.split("/")[0].split("-")[0] for name in wheel.namelist()} == {"gemmc"}
        wheel.extractall(tmp_path / "site")
    script = """
import numpy as np, gemmc
graph = gemmc.Graph()
graph.output(gemmc.ops.linear(graph.input("x", (1, 3)), np.ones((1, 3), np.float32)))
print(gemmc.compile(graph)(np.ones((1, 3), np.float32)).item(), gemmc.passes.__file__)
"""
    assert run_python(script, cwd=tmp_path / "site") == f"3.0 {tmp_path}/site/gemmc/passes/__init__.py\n"


@pytest.mark.parametrize("page", sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]), ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for link in re.findall(r"\]\((?!http)([^) ]+)\)", page.read_text()):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        assert target.exists(), link
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings], link
