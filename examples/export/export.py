"""Exports an int4 layer for `main.c`.

python export.py build [TARGET]
cc main.c -Ibuild build/layer.o -lm -pthread -o build/main
build/main build/layer.weights
"""

import sys

import numpy as np

import gemmc
from gemmc import ops

w = gemmc.quantize_weight(np.random.default_rng(0).standard_normal((256, 512)) / 16, bits=4, group_size=32)

graph = gemmc.Graph()
x = graph.input("x", ("rows", 512), "f32")
graph.output(ops.gelu(ops.linear(x, w, activations="int8-block")))
gemmc.export(graph, sys.argv[1], target=sys.argv[2] if len(sys.argv) > 2 else "host")

inputs = np.arange(8 * 512, dtype=np.float32).reshape(8, 512) % 7 - 3  # as in main.c
print(f"the outputs should sum to {gemmc.reference(graph, inputs).sum(dtype=np.float64):.1f}")
