"""Writes a graph as linalg on tensors."""
