"""Quantized weights, and where their codes lie in memory."""
