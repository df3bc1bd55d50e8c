"""An array that several graphs use as a constant, and that is kept only in the form in which they have packed it."""

from collections.abc import Callable
from typing import Any
from weakref import WeakValueDictionary

import numpy as np

from .conversion import Array


class HeldArray:
    """Its values never change. Once a layer has packed them they are read back from there, and others share that."""

    def __init__(self, shape: tuple[int, ...], dtype: np.dtype[Any], read: Callable[[], Array], nbytes: int) -> None:
        self.shape, self.dtype, self._read, self._nbytes = shape, dtype, read, nbytes
        self.encoding = ""  # of codes
        self.packed: WeakValueDictionary[object, Array] = WeakValueDictionary()  # what was made of it, by how
        self.token = object()  # stands for it in the keys of others, and keeps nothing alive
        self.is_packed = False
        self._runs: list[HeldArray] = []

    @classmethod
    def of(cls, array: Array) -> "HeldArray":
        return cls(array.shape, array.dtype, lambda: array, array.nbytes)

    @property
    def nbytes(self) -> int:
        return sum(each.nbytes for each in self._runs) or self._nbytes

    def read(self) -> Array:
        """Returns the values, which the caller must not change."""
        return np.concatenate([each.read() for each in self._runs]) if self._runs else self._read()

    def keep_only(self, packed: Array, unpack: Callable[[Array], Array]) -> None:
        """Lets go of the values, since `unpack` gives them back from that array."""
        self._read, self._nbytes, self._runs, self.is_packed = lambda: unpack(packed), packed.nbytes, [], True

    def in_runs(self, rows: int) -> list["HeldArray"]:
        """Returns it cut into runs of so many rows, which hold its values from now on."""
        if not self._runs or self._runs[0].shape[0] != rows:
            self._runs = [HeldArray.of(each.copy()) for each in np.split(self.read(), self.shape[0] // rows)]
            self._read, self.is_packed = self._runs[0].read, False
            for each in self._runs:
                each.encoding = self.encoding
        return self._runs
