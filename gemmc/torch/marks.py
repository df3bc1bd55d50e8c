"""A mark on a tensor's memory, which PyTorch itself removes before it lets anything write there.

A storage has room for one function, its materializer, which PyTorch calls and then forgets when writable memory is
asked for. Here that function does nothing, so its absence is the only effect. Python can set only copy-on-write's own,
which fails an assertion after `resize_`; so this sets the field itself, once it has checked where the field lies.
"""

import ctypes
import functools
import warnings

import torch


class _StorageImpl(ctypes.Structure):
    """The start of the class in c10/core/StorageImpl.h."""

    _fields_ = (
        ("reference_counting", ctypes.c_void_p * 2),
        ("data", ctypes.c_void_p),
        ("deleter_and_context", ctypes.c_size_t * 2),  # in either order, by the C++ library
        ("device", ctypes.c_void_p),
        ("size", ctypes.c_int64),
        ("other_flags", ctypes.c_bool * 3),
        ("checks_writable_access", ctypes.c_bool),
        ("refuses_writable_access", ctypes.c_bool),
        ("refuses_any_access", ctypes.c_bool),
        ("warns_of_writable_access", ctypes.c_bool),
        ("materializer", ctypes.c_void_p),
    )


_HARMLESS = ctypes.cast(ctypes.CDLL(None).labs, ctypes.c_void_p).value  # takes one word, and is never unloaded


def _fields_of(storage: torch.UntypedStorage) -> _StorageImpl:
    return _StorageImpl.from_address(storage._cdata)


def mark(storage: torch.UntypedStorage) -> bool:
    """Marks a storage, unless something could write to it without asking PyTorch. Returns whether it did."""
    fields, borrowed = _fields_of(storage), _deleter_of_borrowed_memory()
    if borrowed is None or borrowed in fields.deleter_and_context or storage.is_shared() or fields.materializer:
        return False
    fields.materializer, fields.checks_writable_access = _HARMLESS, True
    return True


def is_marked(storage: torch.UntypedStorage) -> bool:
    return _fields_of(storage).materializer == _HARMLESS


def forbid_access(storage: torch.UntypedStorage) -> None:
    """Makes C++ code, such as `torch.jit.save`, raise on a storage with no memory, and not follow a null pointer."""
    if _deleter_of_borrowed_memory() is not None:
        fields = _fields_of(storage)
        fields.refuses_any_access = fields.checks_writable_access = True


@functools.cache
def _deleter_of_borrowed_memory() -> int | None:
    """Returns the deleter that `from_numpy`, `frombuffer` and `from_dlpack` give a storage.

    Warns and returns None if this PyTorch keeps a storage's fields elsewhere.
    """
    with torch._C._DisableTorchDispatch(), torch._C._DisableFuncTorch():
        own = torch.empty(24, dtype=torch.uint8, device="cpu")
        borrowed = [torch.frombuffer(bytearray(1), dtype=torch.uint8) for _ in range(2)]
        fields, states = _fields_of(own.untyped_storage()), []
        for step in own.data_ptr, own._lazy_clone, own.data_ptr:
            step()
            states.append((fields.checks_writable_access, bool(fields.materializer)))
    first, second = (set(_fields_of(each.untyped_storage()).deleter_and_context) for each in borrowed)
    found = fields.data, fields.size, states, len(first & second)
    if found == (own.data_ptr(), 24, [(False, False), (True, True), (False, False)], 1):
        return min(first & second)
    message = f"gemmc cannot watch for writes in PyTorch {torch.__version__}, so it compares weights at each call"
    warnings.warn(f"{message}, which is slow", stacklevel=1)
    return None
