"""Runs a list of PyTorch's ops with as few native calls as there can be, for traced modules and for the backend."""
