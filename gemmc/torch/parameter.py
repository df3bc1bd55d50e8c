"""`PackedWeight`: a converted layer's weight, a parameter whose values are held packed."""

import copy
import pickle
from collections.abc import Callable, Sequence
from functools import partial
from multiprocessing.reduction import ForkingPickler
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map, tree_map_only

from ..storage.stored import State
from ..weights.joining import concatenated, stacked
from ..weights.quantized import QuantizedWeight
from .calls import outside_graphs
from .changes import Announcing
from .keys import new_key, rebind
from .marks import forbid_access
from .matrix import TensorForm, WeightMatrix
from .store import Store
from .tensors import FLOAT_DTYPES, ordinary_tensors

aten = torch.ops.aten

# These reach a tensor's memory with no operator, so they are given the floats.
_ON_MEMORY = {
    getattr(Tensor, name)
    for name in (
        *("numpy", "__array__", "__dlpack__", "tolist", "apply_", "map_", "map2_", "share_memory_", "is_shared"),
        *("data_ptr", "const_data_ptr", "untyped_storage", "storage", "is_set_to"),
    )
}
_OWN = "store", "key"
IS_LOADING = "_gemmc_is_loading"  # on a file's codes until they have their place, which a loader may join with others

_CPU = torch.device("cpu")


class PackedWeight(nn.Parameter, Announcing):
    """A parameter with no memory of its own. Ops on it run on floats that its store lends, and give plain tensors."""

    _announced = frozenset({"store", "__class__", "__dict__"})  # `swap_tensors` sets the last two

    store: Store
    key: Tensor  # stands for the store in a traced graph

    def __new__(cls, store: Store, requires_grad: bool = False) -> Self:
        self = cls._with_shape_of(store, requires_grad)
        self.store, self.key = store, new_key(store)
        return self

    @classmethod
    def _with_shape_of(cls, store: Store, requires_grad: bool = False) -> Self:
        with ordinary_tensors():
            like = store.layout.empty("meta")
        # An inference tensor could not be written to afterwards.
        with torch.inference_mode(False):
            self = Tensor._make_wrapper_subclass(
                cls, like.shape, like.stride(), dtype=like.dtype, device="cpu", requires_grad=requires_grad
            )
        forbid_access(_as_for_a_tensor(Tensor.untyped_storage, self))
        return self

    # Models ask for these at each call, so they take the short way, which Dynamo can also follow.
    @property
    def shape(self) -> torch.Size:
        return self.store.layout.shape

    @property
    def dtype(self) -> torch.dtype:
        return self.store.layout.dtype

    @property
    def device(self) -> torch.device:
        return _CPU

    @property
    @outside_graphs
    def data(self) -> Tensor:
        floats = self.store.floats()
        with ordinary_tensors():
            return floats.data

    @data.setter
    @outside_graphs
    def data(self, floats: Tensor) -> None:
        if not isinstance(floats, Tensor):
            raise TypeError(f"a weight's data has to be a tensor, not {type(floats).__name__}")
        if type(floats) is PackedWeight and floats.store.layout.arrangement == self.store.layout.arrangement:
            self.move_to(floats.store)
        elif not self.store.lends(floats := floats.data):
            self.move_to(Store(self.store.matrix, floats))

    def move_to(self, store: Store) -> None:
        """Takes that store's values, shape, dtype and strides. Its aliases stay with the old one."""
        self.store = store
        rebind(self.key, store)
        with torch._C._DisableTorchDispatch():
            _as_for_a_tensor(Tensor.data.__set__, self, self._with_shape_of(store))

    @classmethod
    def __torch_function__(cls, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        """Forwards to `_call`. Defining it also keeps `nn.TransformerEncoderLayer` from bypassing its linears."""
        return _call(function, args, kwargs or {})

    @classmethod
    def __torch_dispatch__(cls, op: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        if op is aten.detach.default:
            return cls(args[0].store)
        if op is aten.copy_.default and isinstance(args[0], cls) and args[0]._takes_whole(args[1]):
            return args[0]
        weights: dict[int, PackedWeight] = {}

        def lend(weight: PackedWeight) -> Tensor:
            weights[id(floats := weight.data)] = weight
            return floats

        def take_back(result: Any) -> Any:
            """Gives back the weight for an in-place op's result, with any new shape or memory that the op gave it."""
            if (weight := weights.get(id(result))) is None:
                return result
            weight.data = result
            return weight

        args, kwargs = tree_map_only(cls, lend, (args, kwargs or {}))
        return tree_map(take_back, op(*args, **kwargs))

    def _takes_whole(self, source: Any) -> bool:
        """Rounds a whole new set of values at once, so that loading a model never holds it in floats."""
        store = self.store
        if getattr(source, "store", None) is store:
            return True
        if type(source) not in (Tensor, nn.Parameter) or source.shape != self.shape or source.dtype not in FLOAT_DTYPES:
            return False
        store.replace(store.matrix.revised(source := source.cpu(), store.layout), source)
        return True

    def __deepcopy__(self, memo: dict[int, Any]) -> "PackedWeight":
        """Returns a copy that shares the matrix, until either weight is written to."""
        twin = memo[id(self)] = PackedWeight(Store(self.store.settle()), self.requires_grad)
        twin.__dict__.update(copy.deepcopy(self._attributes(), memo))
        return twin

    def __reduce_ex__(self, _: Any) -> Any:
        return new_weight, (self.store.settle().to_state(), self.requires_grad, self._attributes())

    def _attributes(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name not in _OWN}

    def __repr__(self) -> str:
        return repr(nn.Parameter(self.store.settle().floats(), self.requires_grad))


@outside_graphs
def _call(function: Any, args: Any, kwargs: Any) -> Any:
    if function in _ON_MEMORY:
        args = tree_map_only(PackedWeight, lambda each: each.data.requires_grad_(each.requires_grad), args)
    elif function in (torch.stack, torch.cat) and all(hasattr(each, IS_LOADING) for each in (args or [[None]])[0]):
        return _joined(function, *args, **kwargs)
    elif function is torch._has_compatible_shallow_copy_type:
        return True  # so that `Module.to` sets `data`, and the weight stays one object
    return _as_for_a_tensor(function, *args, **kwargs)


def of_file(codes: QuantizedWeight, dtype: torch.dtype) -> PackedWeight:
    """Returns a file's codes as a tensor for Transformers' loader."""
    layout = TensorForm(torch.Size(codes.shape), dtype, is_stack=len(codes.shape) > 2)
    setattr(weight := PackedWeight(Store(WeightMatrix.of_codes(codes, layout))), IS_LOADING, True)
    return weight


def _joined(function: Any, tensors: Sequence[PackedWeight], dim: int = 0) -> Any:
    """Stacks or concatenates a file's codes as codes, unless that would be along K."""
    rank, parts = len(tensors[0].shape), [each.store.settle().codes() for each in tensors]
    axis, is_new = dim % (rank + (function is torch.stack)), function is torch.stack
    others = {each.shape if is_new else (*each.shape[:axis], *each.shape[axis + 1 :]) for each in parts}
    if (
        (axis or rank > 2 if is_new else axis == rank - 1)
        or len(others) > 1
        or any(each.group_index is not None for each in parts)
    ):
        return _as_for_a_tensor(function, tensors, dim)
    return of_file(stacked(parts) if is_new else concatenated(parts, axis), tensors[0].dtype)


def _as_for_a_tensor(function: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Calls a function as for a plain tensor, without `__torch_function__`."""
    return torch._C._disabled_torch_function_impl(function, (), args, kwargs)


def new_weight(state: State, requires_grad: bool, attributes: dict[str, Any]) -> PackedWeight:
    """Rebuilds a packed weight from a pickle's state."""
    weight = PackedWeight(Store(WeightMatrix.from_state(state)), requires_grad)
    weight.__dict__.update(attributes | vars(weight))
    return weight


new_weight.__module__, new_weight.__qualname__ = "gemmc.torch", "_new_weight"
torch.serialization.add_safe_globals([new_weight])
# PyTorch would send the state's tensors as shared memory, which is gone before a new process can open it.
ForkingPickler.register(PackedWeight, lambda weight: (pickle.loads, (pickle.dumps(weight),)))


def steps_to_swap(weight: nn.Parameter, other: nn.Parameter) -> list[Callable[[], object]]:
    """Returns the steps that give `weight` the class and values of `other`, so its holders keep the layer's weight.

    `torch.utils.swap_tensors` does the same, but refuses a tensor that a view, an LSTM or Dynamo refers to.
    """
    kept = {name: value for name, value in vars(weight).items() if name not in _OWN}
    return [
        partial(object.__setattr__, weight, "__class__", type(other)),
        partial(object.__setattr__, other, "__class__", type(weight)),
        partial(object.__setattr__, weight, "__dict__", kept | vars(other)),
        partial(torch._C._swap_tensor_impl, weight, other),
    ]
