"""What the passes know of a CPU: formats, instructions, costs and blocking rules. It loads without MLIR."""
