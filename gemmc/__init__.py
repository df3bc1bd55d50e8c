"""gemmc compiles GEMM layers to machine code for the CPU at hand.

graph = gemmc.Graph()
x = graph.input("x", ("M", 768), "f32")
graph.output(ops.gelu(ops.linear(x, w, bias)))
layer = gemmc.compile(graph)
"""

from . import ops
from .compiler import compile
from .evaluate import reference
from .exporter import export
from .graph import Graph, Value
from .layer import Layer
from .options import Blocking
from .passes.support.errors import Error
from .rounding import quantize_weight
from .weights import QuantizedWeight

__all__ = [
    "Blocking",
    "Error",
    "Graph",
    "Layer",
    "QuantizedWeight",
    "Value",
    "compile",
    "export",
    "ops",
    "quantize_weight",
    "reference",
]
__version__ = "0.1.0"
