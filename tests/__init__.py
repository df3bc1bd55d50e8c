"""The tests, in folders named after the source's. `shared/` has their helpers, and is on the import path.

This file keeps pytest from putting `tests/` on that path, where `torch/` would stand in for a missing PyTorch.
"""
