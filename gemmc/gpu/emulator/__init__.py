"""A GPU in NumPy. It runs the kernels' own MLIR, as `outline-kernels` leaves it, and reports what would be a fault."""
