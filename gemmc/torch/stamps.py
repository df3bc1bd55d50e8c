"""Tells whether a tensor may have been written to, so that a packed copy of it is never stale.

A tensor's version counter misses writes through `.data`. So its storage is marked copy-on-write instead: whatever
asks PyTorch for writable memory clears the mark, and with no other owner nothing is copied. Memory that PyTorch shares
with NumPy or another process can change behind its back, and is compared with a snapshot.
"""

import re
import sys
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

import torch

_PRIVATE_FILE = re.compile(rb"^(\w+)-(\w+) rw-p \S+ \S+ [1-9]", re.MULTILINE)  # a line of /proc/self/maps with an inode

_tokens: WeakKeyDictionary[torch.UntypedStorage, object] = WeakKeyDictionary()  # replaced at each change
_snapshots: WeakKeyDictionary[torch.UntypedStorage, dict[object, Any]] = WeakKeyDictionary()
_former_memory: WeakKeyDictionary[torch.UntypedStorage, torch.UntypedStorage] = WeakKeyDictionary()


def stamp_of(tensor: torch.Tensor) -> object:
    """Equal to an earlier stamp only if the tensor holds what it held then."""
    storage = tensor.untyped_storage()
    if not (torch._C._is_cow_tensor(tensor) and storage.resizable() and storage in _tokens):
        if storage not in _snapshots and is_mapped_from_file(tensor):
            # Only PyTorch's own memory can be marked. The mapping is kept, since an array may still point into it.
            storage._swap_data_ptr_(_former_memory.setdefault(storage, storage.clone()))
        if not storage.resizable() or storage.is_shared():
            return _by_comparing(tensor, _snapshots.setdefault(storage, {}))
        tensor.detach()._lazy_clone()
        _tokens[storage] = object()
    return _tokens[storage], _place_of(tensor)


def is_mapped_from_file(tensor: torch.Tensor) -> bool:
    """Privately, as safetensors and `torch.load(mmap=True)` leave it. Only Linux tells."""
    if tensor.untyped_storage().resizable() or sys.platform != "linux":
        return False
    address, mappings = tensor.const_data_ptr(), _PRIVATE_FILE.findall(Path("/proc/self/maps").read_bytes())
    return any(int(start, 16) <= address < int(end, 16) for start, end in mappings)


def _place_of(tensor: torch.Tensor) -> object:
    return tensor.const_data_ptr(), tensor.shape, tensor.stride(), tensor.dtype


def _by_comparing(tensor: torch.Tensor, known: dict[object, Any]) -> object:
    bits = tensor.detach().view({1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}[tensor.itemsize])
    if (place := _place_of(tensor)) not in known or not torch.equal(known[place][1], bits):
        known[place] = object(), bits.clone()
    return known[place][0]
