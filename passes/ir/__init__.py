"""Reads and builds the ops of upstream's dialects. Only `mlir.py` imports the bindings."""
