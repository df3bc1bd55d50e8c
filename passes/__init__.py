"""gemmc's passes, one to a file. `pipeline` puts them in order; `support` holds what they share.

This file imports nothing, so that the plain-Python parts of `support` load without MLIR.
"""
