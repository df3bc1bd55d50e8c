"""What the GPU passes share. `machines`, `instances`, `catalogue` and `costs` are plain data, and need no MLIR."""
