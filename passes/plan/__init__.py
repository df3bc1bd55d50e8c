"""Chooses instructions and layouts, places every tensor in memory, and outlines the kernels."""
