"""The map of the source. Imports run one way, from later folders to earlier ones, and no modules form a cycle.

An import counts wherever it stands: inside a function, under `TYPE_CHECKING`, or as a call of `import_module`.
"""

import ast
import graphlib
from importlib.util import resolve_name
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]

# Lowest first. A file belongs to its own entry if it has one, and otherwise to that of the folder that it lies in.
ORDER = [
    "passes/__init__.py",
    "passes/core",  # errors, sizes and signatures, without MLIR
    "passes/machine",  # instructions, formats and blocking rules, without MLIR
    "passes/ir",  # reading and building upstream's IR
    "passes/dialect",  # the fused GEMM and the micro-kernel
    "passes/quantize",  # products of dequantized operands, as products of codes
    "passes/conv",  # convolutions, as products
    "passes/normalize",  # any input, as a few kinds of op
    "passes/fusion",  # epilogues, and groups of GEMMs
    "passes/plan",  # instructions, layouts and constants
    "passes/tile",  # the loop nest
    "passes/experts",  # rows that choose their weights
    "passes/attention",  # a softmax between two products
    "passes/vector",  # vector code
    "passes/amx",  # Intel's tile instructions
    "passes/abi",  # a C function in the LLVM dialect
    "passes/pipeline.py",  # the order of the passes
    "passes/gpu/machine",  # GPUs, their instances and their costs
    "passes/gpu/ir",  # reading and building a GPU's IR
    "passes/gpu/warps",  # the parts of one warp's program
    "passes/gpu",  # the passes for GPUs
    "gemmc/version.py",
    "gemmc/process",  # the system, forks and the terminal
    "gemmc/arrays",  # NumPy arrays and their dtypes
    "gemmc/storage",  # the cache, and the versions of stored formats
    "gemmc/machine",  # this CPU, the named targets, and the options that choose one
    "gemmc/weights",  # quantized weights, in NumPy
    "gemmc/files",  # weights from safetensors, GGUF and ONNX
    "gemmc/graph",  # values, graphs and their stored form
    "gemmc/ops",  # the operations that build a graph
    "gemmc/frontend",  # a graph, as linalg
    "gemmc/runtime",  # loading and calling machine code
    "gemmc/lowering",  # running the passes
    "gemmc/profiling",  # `profile`, and the machine's limits
    "gemmc/tuning",  # the autotuner
    "gemmc/gpu/emulator",  # a GPU in NumPy
    "gemmc/gpu",  # lowering, drivers, calls and tuning for GPUs
    "gemmc/driver",  # `compile`, `Layer` and `reference`
    "gemmc/exporting",  # a layer as an object file and a C header
    "gemmc/importing",  # the frameworks' operations, in terms of gemmc's
    "gemmc/importing/onnx",  # `from_onnx`
    "gemmc/torch",  # PyTorch's layers, converted
    "gemmc/torch/table",  # PyTorch's ops, in terms of gemmc's
    "gemmc/torch/programs",  # native calls, with PyTorch's ops between them
    "gemmc/torch/tracing",  # modules, fused by tracing their own code
    "gemmc/torch/models",  # whole models: converting, loading and saving
    "gemmc/torch/backend",  # the backend of `torch.compile`
    "gemmc/torch/__init__.py",  # the public names for PyTorch
    "gemmc/transformers_hook.py",  # registers gemmc when Transformers is imported
    "gemmc/__init__.py",  # the public names
    "gemmc/commands",  # `gemmc` and `gemmc-opt`
]


def module_name(path):
    """`passes/` is imported as `gemmc.passes`."""
    name = ".".join(path.with_suffix("").parts).removesuffix(".__init__")
    return name if path.parts[0] == "gemmc" else f"gemmc.{name}"


SOURCES = sorted(path.relative_to(ROOT) for top in ("gemmc", "passes") for path in (ROOT / top).rglob("*.py"))
PATHS = {module_name(path): path for path in SOURCES if path.parts[:2] != ("gemmc", "passes")}


def imported_by(path):
    """Yields the paths of the project's modules that a file imports."""
    package = module_name(path.with_name("__init__.py"))
    for node in ast.walk(ast.parse((ROOT / path).read_text("utf-8"))):
        names = []
        if isinstance(node, ast.Import):
            names = [each.name for each in node.names]
        elif isinstance(node, ast.ImportFrom):
            source = resolve_name("." * node.level + (node.module or ""), package)
            names = [inner if (inner := f"{source}.{each.name}") in PATHS else source for each in node.names]
        elif isinstance(node, ast.Call) and ast.unparse(node.func).endswith(("import_module", "__import__")):
            assert isinstance(node.args[0], ast.Constant), f"{path}:{node.lineno} computes the name that it imports"
            names = [resolve_name(node.args[0].value, package)]
        yield from (PATHS[name] for name in names if name.partition(".")[0] == "gemmc")


def entry_of(path):
    return path.as_posix() if path.as_posix() in ORDER else path.parent.as_posix()


def test_the_map_lists_every_folder_once():
    assert sorted(ORDER) == sorted(set(map(entry_of, PATHS.values())))


@pytest.mark.parametrize("entry", ORDER)
def test_a_folder_imports_none_that_comes_after_it(entry):
    later, files = ORDER[ORDER.index(entry) + 1 :], [path for path in PATHS.values() if entry_of(path) == entry]
    assert [f"{path} imports {each}" for path in files for each in imported_by(path) if entry_of(each) in later] == []


def test_no_modules_import_each_other_in_a_cycle():
    """The sorter raises a `CycleError` that lists one."""
    imports = {path: set(imported_by(path)) for path in PATHS.values()}
    assert set(graphlib.TopologicalSorter(imports).static_order()) == imports.keys()
