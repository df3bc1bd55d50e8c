"""Lowers micro-kernels and linalg to vector code."""
