"""A transformer's feed-forward block as one native call: two GEMMs, with everything else fused into them."""

import numpy as np

import gemmc
from gemmc import ops

rng = np.random.default_rng(0)
up, down = (rng.standard_normal(shape, np.float32) / 32 for shape in [(3072, 768), (768, 3072)])
up_bias, down_bias = (rng.standard_normal(size, np.float32) for size in [3072, 768])

graph = gemmc.Graph()
x = graph.input("x", ("batch", "tokens", 768), "f32")
hidden = ops.gelu(ops.linear(x, up, up_bias))
graph.output(ops.linear(hidden, down, down_bias) + x)

layer = gemmc.compile(graph)
print(layer.explain())

for batch, tokens in (1, 1), (2, 77):
    inputs = rng.standard_normal((batch, tokens, 768), np.float32)
    error = np.abs(layer(inputs) - gemmc.reference(graph, inputs)).max()
    print(f"{batch} x {tokens} tokens: at most {error:.1e} from NumPy's float64")
