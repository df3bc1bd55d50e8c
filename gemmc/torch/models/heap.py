"""What glibc does with the memory of freed tensors."""

import ctypes

import numpy as np

_trim = getattr(ctypes.CDLL(None), "malloc_trim", None)  # only glibc has it
_LARGEST_ON_THE_HEAP = 31 << 20  # bytes


def return_freed_memory() -> None:
    """Makes glibc give its free pages back to the system.

    Freed weights leave holes between the packed ones, which glibc neither reuses for tensors nor gives back.
    """
    if _trim is not None:
        _trim(ctypes.c_size_t(0))


def reuse_freed_activations() -> None:
    """Makes glibc keep freed activations, by allocating and freeing one large block.

    glibc keeps twice as much free memory as the largest block that it has unmapped. Otherwise it gives an encoder's
    activations back after each block, and a fifth of the time goes into page faults.
    """
    np.empty(_LARGEST_ON_THE_HEAP, np.uint8)
