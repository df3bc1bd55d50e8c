"""Checks the input, names its sizes, and turns each contraction into a GEMM."""
