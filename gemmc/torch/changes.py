"""Tells in one step that no settled store, packed weight or layer's scheme has changed, in any model.

A model checks hundreds of weights for each token. Whoever has found its own in order keeps the `epoch` from before it
looked, and need not look again while that is still the one here.
"""

from typing import Any, ClassVar

epoch, _UNSET = object(), object()


def announce() -> None:
    """Starts a new epoch.

    Call it before a change, which may be interrupted, and after it, since another thread may look meanwhile.
    """
    global epoch
    epoch = object()


class Announcing:
    """A mixin that starts a new epoch whenever one of the attributes in `_announced` gets another value."""

    __slots__ = ()
    _announced: ClassVar[frozenset[str]]

    def __setattr__(self, name: str, value: Any) -> None:
        if is_announced := name in self._announced and getattr(self, name, _UNSET) is not value:
            announce()
        super().__setattr__(name, value)
        if is_announced:
            announce()
