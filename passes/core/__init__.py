"""Errors, limits, sizes and signatures, as plain data. It loads without MLIR, as a cached layer must."""
