"""Freed tensors leave holes between the packed weights, which glibc neither reuses for tensors nor gives back."""

import ctypes

_trim = getattr(ctypes.CDLL(None), "malloc_trim", None)  # only glibc has it


def return_freed_memory() -> None:
    if _trim is not None:
        _trim(ctypes.c_size_t(0))
