"""`gemmc.compile`, and the layer that it returns."""
