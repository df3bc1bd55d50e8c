"""An array that several graphs use as a constant, and that is kept only in the form in which they have packed it."""

from collections.abc import Callable
from typing import NamedTuple
from weakref import WeakValueDictionary

import numpy as np

from ..arrays.conversion import Array
from .placed import PlacedCodes


class ReadBack(NamedTuple):
    """Values that are had by undoing a layer's packing."""

    read: Callable[[], Array]
    nbytes: int


class HeldArray:
    """Its values never change. Once a layer has packed them they are read back from there, and others share that."""

    def __init__(self, values: Array | PlacedCodes) -> None:
        self.shape, self.dtype = values.shape, values.dtype
        self.encoding = values.encoding if isinstance(values, PlacedCodes) else None
        self.packed: WeakValueDictionary[object, Array] = WeakValueDictionary()  # what was made of it, by how
        self.token = object()  # stands for it in the keys of others, and keeps nothing alive
        self.is_packed = False
        self._values: Array | PlacedCodes | ReadBack | list[HeldArray] = values

    @property
    def nbytes(self) -> int:
        return sum(each.nbytes for each in values) if isinstance(values := self._values, list) else values.nbytes

    @property
    def placed(self) -> PlacedCodes | None:
        """Its codes, if they can be had where they lie."""
        return self._values if isinstance(self._values, PlacedCodes) else None

    def read(self) -> Array:
        """Returns the values, which the caller must not change."""
        if isinstance(values := self._values, PlacedCodes | ReadBack):
            return values.read()
        return np.concatenate([each.read() for each in values]) if isinstance(values, list) else values

    def codes(self) -> PlacedCodes:
        assert self.encoding is not None
        return self.placed or PlacedCodes.of(self.read(), self.encoding)

    def keep_only(self, packed: PlacedCodes | ReadBack) -> None:
        """Lets go of the values, since a packed copy gives them back."""
        self._values, self.is_packed = packed, True

    def in_runs(self, rows: int) -> list["HeldArray"]:
        """Returns it cut into runs of so many rows, which hold its values from now on."""
        if not isinstance(runs := self._values, list) or runs[0].shape[0] != rows:
            parts = np.split(self.read(), self.shape[0] // rows)
            runs = [HeldArray(PlacedCodes.of(each, self.encoding) if self.encoding else each.copy()) for each in parts]
            self._values, self.is_packed = runs, False
        return runs
