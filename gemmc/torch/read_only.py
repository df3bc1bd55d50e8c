"""What a converted layer gives as its `weight`. Models ask it for its dtype or shape, which must cost nothing."""

import warnings
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from ..passes.support.errors import Error

_PRODUCTS = {"linear", "matmul", "mm", "addmm", "bmm", "mv"}


class ReadOnly(torch.Tensor):
    """Its values are computed when they are read. A write, to it or to a view of it, would be lost, and is refused."""

    _load: Callable[[], torch.Tensor]

    def __new__(cls, load: Callable[[], torch.Tensor], shape: Sequence[int], dtype: torch.dtype) -> "ReadOnly":
        self = torch.Tensor._make_wrapper_subclass(cls, shape, dtype=dtype, device="cpu")
        self._load = load
        return self

    @classmethod
    def __torch_function__(cls, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        """That there is one also keeps `nn.TransformerEncoderLayer` off a path that bypasses its linears."""
        with torch._C.DisableTorchFunctionSubclass():
            if function in (torch.Tensor.numpy, torch.Tensor.__array__, torch.Tensor.tolist, torch.Tensor.__repr__):
                args = args[0]._load(), *args[1:]
            return function(*args, **kwargs or {})

    @classmethod
    def __torch_dispatch__(cls, op: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        given = dict(zip((each.name for each in op._schema.arguments), args, strict=False)) | (kwargs or {})
        written = [given.get(each.name) for each in op._schema.arguments if each.is_write]
        if any(isinstance(each, cls) for each in tree_leaves(written)):
            raise Error("a converted layer's weight cannot be changed in place; give it new ones by load_state_dict")
        if op.overloadpacket.__name__ in _PRODUCTS:
            advice = "call the layer itself, or name it in optimize's `skip`"
            warnings.warn(f"a converted layer's weight is unpacked for each product with it; {advice}", stacklevel=3)
        args, kwargs = tree_map_only(cls, lambda each: each._load(), (args, kwargs or {}))
        results = op(*args, **kwargs)
        if not op.is_view:
            return results
        return tree_map_only(torch.Tensor, lambda view: cls(view.contiguous, view.shape, view.dtype), results)
