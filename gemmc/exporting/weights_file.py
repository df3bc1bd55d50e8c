"""The packed weights of an exported layer: a stamp, then each constant on a boundary of its own."""

import hashlib
import itertools
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from ..arrays.conversion import Array
from ..passes.core.integers import round_up

ALIGNMENT = 128


class WeightsFile:
    def __init__(self, constants: Sequence[Array], code: Sequence[str]) -> None:
        """Lays out the constants. The stamp is a hash of `code`, which is what will read them."""
        self.constants = constants
        self.digest = hashlib.sha256(repr(code).encode()).hexdigest()[:16]
        self.stamp = f"gemmc weights {self.digest}"
        rooms = (round_up(constant.nbytes, ALIGNMENT) for constant in constants)
        *self.offsets, self.size = itertools.accumulate(rooms, initial=ALIGNMENT)

    def write(self, path: Path) -> None:
        with path.open("wb") as file:
            file.write(self.stamp.encode())
            for constant, offset in zip(self.constants, self.offsets, strict=True):
                file.seek(offset)
                file.write(constant.reshape(-1).view(np.uint8).data)
            file.truncate(self.size)
