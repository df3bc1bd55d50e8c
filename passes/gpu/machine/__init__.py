"""The GPUs, their instances and the model that ranks those. It loads without MLIR."""
