"""Quantized weights, in NumPy alone."""
