"""Puts back what traced code has changed, from the copies that a survey took."""

import operator
from collections import OrderedDict
from collections.abc import Collection, Sequence
from types import CellType, ModuleType
from typing import Any

# Python itself notes warnings among a module's globals, and slots on a class; and a converted layer its kernels.
_NOT_CHANGES = "__warningregistry__", "__slotnames__", "_compiled"


def undo_all(containers: Sequence[tuple[Any, Any]], skipped: Collection[int]) -> str | None:
    """Takes pairs of a container and its copy. Returns what had changed, if anything."""
    changes = [undo(holder, before) for holder, before in reversed(containers) if id(holder) not in skipped]
    return next(filter(None, changes), None)


def undo(holder: Any, before: Any) -> str | None:
    if isinstance(holder, CellType):
        is_same, holder.cell_contents = holder.cell_contents is before, before
        return None if is_same else "a variable of a closure"
    if isinstance(holder, list | set):
        is_same = holder == before if isinstance(holder, set) else all(map(operator.is_, holder, before))
        if is_same and len(holder) == len(before):
            return None
        holder.clear()
        (holder.extend if isinstance(holder, list) else holder.update)(before)
        return f"a {type(holder).__name__}"
    now = dict(vars(holder) if isinstance(holder, type) else dict.items(holder))
    if len(now) == len(before) and all(map(operator.is_, map(now.get, before), before.values())):
        return None
    keys = [key for key in now | before if key not in now or key not in before or now[key] is not before[key]]
    keys = [key for key in keys if key not in _NOT_CHANGES and not isinstance(now.get(key), ModuleType)]
    base: Any = OrderedDict if isinstance(holder, OrderedDict) else dict
    store, remove = (setattr, delattr) if isinstance(holder, type) else (base.__setitem__, base.__delitem__)
    for key in keys:
        if key in before:
            store(holder, key, before[key])
        else:
            remove(holder, key)
    return f"{keys[0]!r:.60}" if keys else None
