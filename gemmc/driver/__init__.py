"""`gemmc.compile`, the layer that it returns, and `gemmc.reference`, which checks a layer's numbers."""
