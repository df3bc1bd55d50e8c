"""The class that a block is given. Its modules stay, and its own `forward` runs whenever the graphs cannot."""

import functools
import inspect
from typing import Any, ClassVar

from torch import get_num_threads, nn
from torch.compiler import is_compiling

from ...passes.core.errors import Error, InternalError
from ..calls import is_intercepted
from ..linear import Linear
from ..parameter import PackedWeight
from . import probe
from .families import BlockFamily, family_of
from .recipe import Recipe
from .watch import Code, Watch


class Fused:
    _original: ClassVar[type]
    _family: ClassVar[BlockFamily]
    _plan: "_Prepared | None" = None

    def _current_plan(self) -> "_Prepared":
        if (plan := self._plan) is None or plan.threads < get_num_threads() or plan.watch.has_changed():
            plan = vars(self)["_plan"] = _Prepared(self)
        return plan

    def _load_from_state_dict(self, state: dict[str, Any], *rest: Any) -> None:
        if state:  # the plan would keep the old weights in memory until the next call
            vars(self).pop("_plan", None)
        super()._load_from_state_dict(state, *rest)  # type: ignore[misc]

    def __reduce_ex__(self, _: Any) -> Any:
        state: Any = self.__getstate__()
        return new_block, (self._original,), {name: each for name, each in state.items() if name != "_plan"}


class _Prepared:
    def __init__(self, block: Any) -> None:
        config = getattr(dict(block.named_modules()).get(block._family.attention), "config", None)
        code = Code(block, block._original)
        self.threads, self.recipe, self._unfit = get_num_threads(), None, None
        try:
            self.recipe = _recipe_for(block, config, code)
        except InternalError:
            raise
        except Error as error:
            self._unfit = str(error)
        self.watch = Watch(block, config, code)

    def why_not(self) -> str | None:
        return self._unfit or self.watch.obstacle()


def _recipe_for(block: Any, config: Any, code: Code) -> Recipe:
    if (attention := getattr(config, "_attn_implementation", None)) != "sdpa":
        raise Error(f"its attention is {attention or 'not the usual one'}, and not sdpa")
    probe.check(block, block._original, config, code, block._family)
    for name, each in block.named_modules():
        if isinstance(each, Linear) and not (each._is_usual() and type(each.weight) is PackedWeight):
            raise Error(f"its {name} has a weight or bias that is shared or was replaced")
    return Recipe(block, block._family)


@functools.cache
def _fused_class(original: Any) -> Any:
    _, *parameters = inspect.signature(original.forward).parameters.values()
    positional = [each.name for each in parameters if each.kind is each.POSITIONAL_OR_KEYWORD]

    @functools.wraps(original.forward)
    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        if not (is_compiling() or is_intercepted()) and len(args) <= len(positional):
            plan, arguments = self._current_plan(), dict(zip(positional, args, strict=False), **kwargs)
            x = arguments.get("hidden_states")
            if plan.recipe and not plan.watch.obstacle() and (y := plan.recipe(x, arguments)) is not None:
                return y
        return original.forward(self, *args, **kwargs)

    # Transformers finds its blocks by their class's name.
    fused = type(original.__name__, (Fused, original), {"_original": original, "_family": family_of(original)})
    fused.forward = forward  # type: ignore[attr-defined]  # afterwards, or Transformers would wrap it a second time
    return fused


def new_block(original: Any) -> Any:
    """Creates an empty block for a pickle to fill, of the fused class if `original` has one."""
    return object.__new__(_fused_class(original) if family_of(original) else original)


new_block.__module__, new_block.__qualname__ = "gemmc.torch", "_new_block"


def is_block(module: nn.Module) -> bool:
    """Whether the module is a block of a kind that can be fused."""
    return isinstance(module, Fused) or family_of(type(module)) is not None


def fuse(block: nn.Module) -> None:
    if not isinstance(block, Fused):
        block.__class__ = _fused_class(block.__class__)
    block._current_plan()


def unfuse(block: nn.Module) -> None:
    if isinstance(block, Fused):
        vars(block).pop("_plan", None)
        block.__class__ = block._original


def why_not_fused(block: Fused) -> str | None:
    return block._current_plan().why_not()
