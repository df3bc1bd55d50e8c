"""Who holds a tensor's memory. Other tensors ask PyTorch before they write; an array or a DLPack capsule does not."""

import gc
from collections import Counter
from contextlib import suppress

import torch
from torch import Tensor, UntypedStorage

from .calls import PLAIN


def has_aliases(tensor: Tensor) -> bool:
    """Whether anything else holds its memory."""
    return tensor._use_count() > 1 or _count_owners(tensor.untyped_storage()) > 1


def shared_by_tensors_alone() -> dict[UntypedStorage, bool]:
    """Returns, for each storage that has aliases, whether only tensors share it.

    It is slow, since it searches all of Python's objects.
    """
    aliases = [each for each in gc.get_objects() if type(each) in PLAIN and _is_alias(each)]
    views, referred = Counter(id(each._base) for each in aliases), _in_dicts(aliases)
    harmless = Counter[UntypedStorage]()
    for tensor in aliases:
        storage = tensor.untyped_storage()
        # A capsule holds its tensor from C++. An array, which ends resizing, has one of its own.
        is_in_capsule = tensor._use_count() > 1 + views[id(tensor)]
        is_in_array = not storage.resizable() and id(tensor) not in referred and not views[id(tensor)]
        harmless[storage] += not is_in_capsule and not is_in_array
    return {storage: count == _count_owners(storage) for storage, count in harmless.items()}


def _is_alias(tensor: Tensor) -> bool:
    with suppress(RuntimeError):  # it has no storage
        return bool(tensor.is_cpu and _count_owners(tensor.untyped_storage()) > 1)
    return False


def _in_dicts(tensors: list[Tensor]) -> set[int]:
    """Returns the ids of the tensors that a dict holds, as a module, a state dict or a script's globals do."""
    dicts = [each for each in gc.get_objects() if issubclass(type(each), dict)]
    return set(map(id, tensors)).intersection(map(id, gc.get_referents(*dicts)))


def _count_owners(storage: UntypedStorage) -> int:
    """Counts a storage's owners, apart from its own Python object."""
    return torch._C._storage_Use_Count(storage._cdata) - 1
