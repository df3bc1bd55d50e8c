"""Tells whether a tensor may have been written to, so that a packed copy of it is never stale.

A tensor's version counter misses writes through `.data`, so its memory is marked instead (see `marks.py`). Whoever
took the memory's address before that can still write unseen. So while there may be such an owner (see `owners.py`),
the tensor is compared with a snapshot.
"""

import warnings
from dataclasses import dataclass, field
from weakref import WeakKeyDictionary

import torch
from torch import nn

from .marks import is_marked, mark
from .owners import has_aliases, shared_by_tensors_alone

_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_MATCHES_BEFORE_SEARCH, _MATCHES_BEFORE_WARNING = 5, 20


@dataclass
class _Snapshot:
    bits: torch.Tensor
    token: object = field(default_factory=object)
    matches: int = 0
    is_searched: bool = False


_tokens: WeakKeyDictionary[torch.UntypedStorage, object] = WeakKeyDictionary()  # a new one with each mark
_snapshots: WeakKeyDictionary[torch.UntypedStorage, dict[object, _Snapshot]] = WeakKeyDictionary()


def stamp_of(tensor: torch.Tensor) -> object:
    """Returns a stamp, which equals an earlier one only if the tensor holds what it held then."""
    storage = tensor.untyped_storage()
    place = tensor.const_data_ptr(), tensor.shape, tensor.stride(), tensor.dtype
    if not (storage in _tokens and is_marked(storage)):
        if not has_aliases(tensor):
            _start_watching(storage)
        elif isinstance(tensor, nn.Parameter) and storage not in _tokens and storage not in _snapshots:
            _watch_aliased_memory()
        if not (storage in _tokens and is_marked(storage)):
            return _by_comparing(tensor, place, _snapshots.setdefault(storage, {}))
    return _tokens[storage], place


def _start_watching(storage: torch.UntypedStorage) -> None:
    if mark(storage):
        _tokens[storage] = object()
        _snapshots.pop(storage, None)


def _watch_aliased_memory() -> None:
    """Starts to watch memory that only tensors share, as they do after `state_dict`.

    One search serves every weight, and is not repeated for those that it rules out.
    """
    for storage, is_harmless in shared_by_tensors_alone().items():
        _snapshots.setdefault(storage, {})
        if is_harmless:
            _start_watching(storage)
    for snapshot in [each for known in _snapshots.values() for each in known.values()]:
        snapshot.is_searched = True


def _by_comparing(tensor: torch.Tensor, place: object, known: dict[object, _Snapshot]) -> object:
    snapshot = known.get(place)
    if snapshot is None or not torch.equal(snapshot.bits, _bits_of(tensor)):
        snapshot = known[place] = _Snapshot(_bits_of(tensor).clone())
    snapshot.matches += 1
    if snapshot.matches >= _MATCHES_BEFORE_SEARCH and not snapshot.is_searched:
        _watch_aliased_memory()
    if snapshot.matches == _MATCHES_BEFORE_WARNING:
        warnings.warn(
            "gemmc compares a weight with a snapshot at each call, which is slow, since NumPy, DLPack or another "
            "process can reach its memory; let go of the array, or set `weight.data = weight.data.clone()`",
            stacklevel=1,
        )
    return snapshot.token


def _bits_of(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.detach().resolve_neg().view(_INTEGERS[tensor.itemsize])
