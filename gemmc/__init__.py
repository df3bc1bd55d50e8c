"""gemmc compiles GEMM layers to machine code for the CPU at hand, or for a GPU.

graph = gemmc.Graph()
x = graph.input("x", ("M", 768), "f32")
graph.output(ops.gelu(ops.linear(x, w, bias)))
layer = gemmc.compile(graph)
"""

from importlib import import_module
from types import ModuleType

from .process import system  # noqa: F401 - first, since the rest would fail less clearly

# isort: split
from .process import forks  # noqa: F401 - it has to watch the other imports

# isort: split
from . import ops, transformers_hook
from .driver.compiler import compile
from .driver.layer import Layer
from .driver.reference import reference
from .exporting.exporter import export
from .files import load_weights
from .graph.graph import Graph
from .graph.values import Value
from .importing.onnx import from_onnx
from .machine.options import Blocking
from .passes.core.errors import Error
from .profiling.report import profile
from .version import __version__ as __version__
from .weights.quantized import QuantizedWeight
from .weights.rounding import quantize_weight

__all__ = [
    "Blocking",
    "Error",
    "Graph",
    "Layer",
    "QuantizedWeight",
    "Value",
    "compile",
    "export",
    "from_onnx",
    "load_weights",
    "ops",
    "profile",
    "quantize_weight",
    "reference",
]


def __getattr__(name: str) -> ModuleType:
    """Imports `gemmc.torch` on first use, since that imports PyTorch."""
    if name != "torch":
        raise AttributeError(f"module 'gemmc' has no attribute {name!r}")
    return import_module("gemmc.torch")


transformers_hook.install()
