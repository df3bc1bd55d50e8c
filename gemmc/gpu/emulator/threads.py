"""The threads of a few blocks, which run in step.

Every value is an array of `[blocks, threads, elements]`, or one that broadcasts to that. A scalar has one element.
"""

import numpy as np

from ...arrays.conversion import Array
from ...passes.core.errors import Error


class Fault(Error):
    """What a GPU would get wrong, or crash on."""


class Threads:
    def __init__(self, blocks: range, threads: int, lanes: int) -> None:
        self.block, self.thread = np.array(blocks).reshape(-1, 1, 1), np.arange(threads).reshape(1, -1, 1)
        self.shape, self.lanes = (len(blocks), threads), lanes
        self.active = np.ones((1, 1, 1), bool)  # those that have taken the branches that lead here

    def spread(self, value: Array) -> Array:
        return np.broadcast_to(value, (*self.shape, value.shape[-1]))

    def require(self, holds: Array, fault: str, *details: Array) -> None:
        """Raises a `Fault` unless `holds` is true for each active thread.

        `fault` has a `{}` for each of the details.
        """
        if holds.all() or not (fails := ~holds & self.active).any():
            return
        block, thread, element = np.argwhere(self.spread(fails))[0]
        shown = (self.spread(each)[block, thread, element % each.shape[-1]] for each in details)
        raise Fault(f"thread {thread} of block {self.block.flat[block]} {fault.format(*shown)}")

    def together(self, count: int, what: str) -> Array:
        """Requires each group of `count` threads to be all active or all inactive. Returns which groups are active."""
        groups = self.spread(self.active).reshape(self.shape[0], -1, count)
        self.require(np.repeat(groups.all(2), count, 1)[..., None], f"reaches {what} without the others")
        return groups[..., 0]
