"""Runs the passes. It needs MLIR, so it is imported only when the cache misses."""
