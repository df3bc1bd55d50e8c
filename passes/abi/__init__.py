"""Turns each function into a plain C function, in the LLVM dialect."""
