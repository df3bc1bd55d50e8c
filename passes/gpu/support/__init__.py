"""What the GPU passes share. Those about machines and instances are plain data, and need no MLIR."""
