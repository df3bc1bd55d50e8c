"""Recognizes dequantized operands, so that a GEMM multiplies their codes."""
