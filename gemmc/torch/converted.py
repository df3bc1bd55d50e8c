"""What a layer gains when it is converted. It keeps its class as a base, and all its attributes and parameters."""

import copy
import functools
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, ClassVar, Generic, NamedTuple, Self, TypeVar

import torch
from torch import Tensor, get_num_threads, nn

from ..passes.core.errors import Error
from ..storage.stored import FORMAT, State, reading
from ..weights.precision import Precision, UnfitWeights
from .calls import PLAIN, outside_graphs
from .changes import announce
from .keys import new_key
from .matrix import TensorForm, WeightMatrix, has_channels_last
from .migration import upgrade_layer
from .parameter import PackedWeight
from .stamps import stamp_of
from .state import NOT_THE_WEIGHT, Parts, codes_of, is_placeholder, parts_of, require_unchanged, take_parts
from .store import Store
from .tensors import FLOAT_DTYPES, NAMES, ordinary_tensors

Kernels = TypeVar("Kernels")

COPIES_ARE_PLAIN = "_gemmc_copies_are_plain"  # on a layer whose copies are to be part of an adapter

_OWN = "_scheme", "_copies", "_compiled", "_key"
_WEIGHTS = PackedWeight, nn.Parameter


class Copy(NamedTuple):
    """gemmc's copy of a weight that stays a plain parameter, as one that another module shares does."""

    matrix: WeightMatrix
    stamp: object = None  # of the parameter, when the two last agreed


class _CachedKernels(NamedTuple):
    kernels: Any
    matrices: list[WeightMatrix]
    settings: object
    threads: int


class Converted(nn.Module, Generic[Kernels]):
    """The base of all converted layers.

    Each call checks that its kernels still fit the weights and settings, so any of those may change at any time.
    """

    _original: ClassVar[Any]  # the class that it was converted from
    _unpatched: ClassVar[tuple[object]]  # that class's `forward` as it then was
    _quantizes_activations: ClassVar[bool] = False
    _holds_stacks: ClassVar[bool] = False
    _also_reads: ClassVar[tuple[str, ...]] = ()  # private attributes that a trace must watch, as it does public ones

    _scheme: Precision  # for its activations, and for a weight that is a plain parameter
    _copies: dict[str, Copy]
    _compiled: _CachedKernels | None
    _key: Tensor  # stands for the layer in a traced graph

    def __init__(self, *_: Any, **__: Any) -> None:
        raise Error("gemmc.torch.optimize makes these, out of PyTorch's own layers")

    @staticmethod
    def converts(base: type) -> bool:
        """Whether this kind of layer is for exactly that class of PyTorch's, and so for what derives from it."""
        raise NotImplementedError

    @staticmethod
    def weight_names(module: Any) -> Sequence[str]:
        """Returns the names of the weights in a module of this kind, converted or not."""
        return ("weight",)

    @staticmethod
    def transposed_groups(module: Any) -> int:
        """Returns `TensorForm.transposed_groups` for the module's weights."""
        return 0

    @classmethod
    def form_of(cls, module: Any, weight: Tensor) -> TensorForm:
        """Returns the form of one of a module's weights, converted or not."""
        return TensorForm.of(weight, cls.transposed_groups(module), cls._holds_stacks)

    def _settings(self) -> object:
        """Returns all that the kernels depend on besides the weights."""
        raise NotImplementedError

    def _compile(self, matrices: list[WeightMatrix]) -> Kernels:
        raise NotImplementedError

    def _start(self, scheme: Precision, copies: dict[str, Copy]) -> None:
        scheme = scheme if self._quantizes_activations else scheme._replace(activations=None)
        self.__dict__.update(_scheme=scheme, _copies=copies, _compiled=None, _key=new_key(self))
        announce()

    def _is_usual(self, weights: Sequence[str] = ("weight",), biases: Sequence[str] = ("bias",)) -> bool:
        """Whether the kernels may run: not if the class is patched, or a weight is computed or lent for one call."""
        parameters = self._parameters
        for name in weights:
            # For `type` of a packed weight, Dynamo would make a guard that runs Python at each call.
            if not isinstance(weight := parameters.get(name), PackedWeight) and type(weight) is not nn.Parameter:
                return False
        for name in biases:
            if name not in parameters or not ((bias := parameters[name]) is None or type(bias) in PLAIN):
                return False
        return self._original.forward is self._unpatched[0]

    def _by_pytorch(self, *inputs: Any, forward: Any = None) -> Any:
        if any(is_placeholder(self._parameters.get(name)) for name in self.weight_names(self)):
            raise Error(NOT_THE_WEIGHT)
        return (forward or self._original.forward)(self, *inputs)

    @outside_graphs
    def _current(self, weights: Sequence[Tensor | Store] | None = None) -> Kernels:
        """Returns the kernels for its weights, or for those that an operator was given, and recompiles stale ones."""
        names = self.weight_names(self)
        matrices = list(map(self._matrix_for, names, weights or map(self._parameters.get, names)))
        compiled, settings, threads = self._compiled, self._settings(), get_num_threads()
        if not compiled or compiled.matrices != matrices or compiled.settings != settings or compiled.threads < threads:
            with ordinary_tensors():
                self._compiled = compiled = _CachedKernels(self._compile(matrices), matrices, settings, threads)
        return compiled.kernels

    def _matrix_for(self, name: str, weight: Any) -> WeightMatrix:
        arrangement = self.transposed_groups(self), self._holds_stacks
        if type(store := getattr(weight, "store", weight)) is Store:
            if store.layout.arrangement == arrangement:
                return store.matrix if store.is_settled else store.for_call()
            weight = store.floats()  # it was packed for another kind of layer
        known = self._copies.get(name)
        if known is None or known.matrix.layout.arrangement != arrangement or known.stamp != stamp_of(weight):
            layout, stamp = self.form_of(self, weight), stamp_of(weight)
            matrix = (
                known.matrix.revised(weight, layout) if known else WeightMatrix.rounded(weight, layout, self._scheme)
            )
            known = self._copies[name] = Copy(matrix, stamp)
        return known.matrix

    @outside_graphs
    def _matrices(self) -> dict[str, WeightMatrix]:
        """Returns the matrices of the weights that its kernels take, by name."""
        weights = {name: self._parameters.get(name) for name in self.weight_names(self)}
        return {name: self._matrix_for(name, each) for name, each in weights.items() if type(each) in _WEIGHTS}

    def _scheme_in_use(self) -> Precision:
        """Returns the precision that the weights now have, since loaded ones may have brought another.

        An LSTM's widest weight shows the size of the groups.
        """
        widest = max(self._matrices().values(), key=lambda each: each.layout.matrix_shape[-1], default=None)
        return widest.scheme.with_activations(self._scheme.activations) if widest else self._scheme

    def _apply(self, function: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Implements `to`, `cuda`, `half` and the like. Packed weights follow without being unpacked."""
        weights = {name: self._parameters.get(name) for name in self.weight_names(self)}
        layouts = {
            name: _layout_after(function, self.form_of(self, each))
            for name, each in weights.items()
            if type(each) is PackedWeight or (type(each) is nn.Parameter and each.dtype in FLOAT_DTYPES and each.is_cpu)
        }
        packed = {name: each for name, each in weights.items() if type(each) is PackedWeight}
        for name, weight in packed.items():
            layout, is_shared = layouts[name]
            if layout != weight.store.layout:
                weight.move_to(Store(weight.store.settle().with_layout(layout)))
                self._compiled = None
            elif is_shared:
                weight.store.settle()
                weight.store.is_shared = True
        own = set(map(id, packed.values()))
        return super()._apply(lambda tensor: tensor if id(tensor) in own else function(tensor), recurse)

    @outside_graphs
    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        """Saves the weights as plain tensors, which stand for them as those of any state dict do."""
        super()._save_to_state_dict(destination, prefix, keep_vars)
        for name in self.weight_names(self):
            weight, parts = self._parameters.get(name), Parts()
            if type(weight) is PackedWeight and not keep_vars and weight.store.matrix.scheme.is_quantized:
                destination[prefix + name], parts = weight.store.parts()
            elif type(weight) is PackedWeight and not keep_vars:
                destination[prefix + name] = weight.data
            elif type(weight) is nn.Parameter and name in self._codes_from_files():
                parts = parts_of(self._copies[name].matrix.codes())
            destination.update({f"{prefix}{name}_{part}": tensor for part, tensor in parts.items()})

    def _codes_from_files(self) -> dict[str, WeightMatrix]:
        """Returns the loaded codes of plain parameters, which rounding their floats would not give again."""
        names = [name for name, each in self._copies.items() if each.matrix.error is None]
        plain = [name for name in names if type(self._parameters.get(name)) is nn.Parameter]
        matrices = {name: self._matrix_for(name, self._parameters[name]) for name in plain}
        return {name: each for name, each in matrices.items() if each.error is None}

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *rest: Any) -> None:
        """Loads any codes in the state dict. Floats are loaded as in any layer, by `copy_`."""
        *_, errors = rest
        for name in self.weight_names(self):
            if parts := take_parts(state, prefix + name):
                try:
                    self._load_codes(name, parts, state, prefix + name)
                except Error as error:
                    errors.append(f"{prefix}{name} cannot be loaded: {error}")
                    state[prefix + name] = self._parameters.get(name)
        if state:  # the kernels would keep the old weights in memory until the next call
            self._compiled = None
        super()._load_from_state_dict(state, prefix, *rest)

    def _load_codes(self, name: str, parts: Parts, state: dict[str, Any], key: str) -> None:
        """Loads a weight's codes from a state dict, and leaves under `key` what is still to be copied."""
        if (weight := self._parameters.get(name)) is None:
            raise Error("it is no longer a parameter of the layer")
        if type(weight) is PackedWeight:
            with suppress(UnfitWeights):  # they are about to be replaced
                weight.store.settle()  # since the parts may be its own, which follow any write
        matrix = WeightMatrix.of_codes(codes_of(parts), self.form_of(self, weight))
        if is_placeholder(given := state.get(key)):
            require_unchanged(given)
        elif given is not None:  # floats, which count if the two differ
            self._copies |= {} if type(weight) is PackedWeight else {name: Copy(matrix)}
            return
        if type(weight) is PackedWeight:
            weight.store.replace(matrix)
        else:  # codes are not what another module holds
            setattr(self, name, weight := PackedWeight(Store(matrix), weight.requires_grad))
        state[key] = weight

    def __reduce_ex__(self, _: Any) -> Any:
        copies = {name: PackedWeight(Store(each)) for name, each in self._codes_from_files().items()}
        state = {"format": FORMAT, "module": self._own_state(), "scheme": tuple(self._scheme), "copies": copies}
        return new_layer, (self._original,), state

    def _own_state(self) -> dict[str, Any]:
        return {name: value for name, value in self._original.__getstate__(self).items() if name not in _OWN}

    def __setstate__(self, state: State) -> None:
        with reading(state, f"the pickled gemmc.torch.{type(self).__name__}"):
            if state["format"] == 1:
                kind: Any = type(self)
                original, state = upgrade_layer(kind.__name__, state)
                self.__class__ = converted_class(kind, original)
            self._original.__setstate__(self, state["module"])
            copies = {name: Copy(each.store.matrix) for name, each in state["copies"].items()}
            self._start(Precision(*state["scheme"]), copies)

    def __deepcopy__(self, memo: dict[int, Any]) -> nn.Module:
        """Returns a copy that shares the packed weights, until either layer is given others."""
        twin = memo[id(self)] = object.__new__(type(self))
        self._original.__setstate__(twin, copy.deepcopy(self._own_state(), memo))
        twin._start(self._scheme, dict(self._copies))
        twin._compiled = self._compiled
        if twin.__dict__.pop(COPIES_ARE_PLAIN, False):
            twin._revert()
        return twin

    def _revert(self) -> None:
        """Makes it a plain layer again, with its weights' present values."""
        for name, weight in list(self._parameters.items()):
            if type(weight) is PackedWeight:
                setattr(self, name, nn.Parameter(weight.store.settle().floats(), weight.requires_grad))
        for name in _OWN:
            delattr(self, name)
        self.__class__ = self._original

    def __prepare_scriptable__(self) -> None:
        raise Error("torch.jit.script cannot compile a layer that gemmc has converted; script the original model")

    def extra_repr(self) -> str:
        return ", ".join(filter(None, [super().extra_repr(), f"gemmc={self._description()!r}"]))

    @outside_graphs
    def _description(self) -> str:
        scheme, weight = self._scheme_in_use(), getattr(self, self.weight_names(self)[0])
        return scheme.describe(NAMES.get(weight.dtype, weight.dtype))


def _layout_after(function: Callable[[Tensor], Tensor], layout: TensorForm) -> tuple[TensorForm, bool]:
    """Returns a weight's form after `function`, and whether its memory is then shared between processes.

    It tries the function on a small tensor.
    """
    with ordinary_tensors():
        moved = function(layout._replace(shape=torch.Size([2] * len(layout.shape))).empty())
    if not moved.is_cpu:
        raise Error(f"a layer that gemmc has converted runs only on the CPU, and cannot move to {moved.device}")
    if moved.dtype not in FLOAT_DTYPES:
        raise Error(f"a layer that gemmc has converted takes float32, bfloat16 or float16, not {moved.dtype}")
    return layout._replace(dtype=moved.dtype, has_channels_last=has_channels_last(moved)), moved.is_shared()


def base_of(original: type) -> type | None:
    """Returns the nearest base of a module's class that gemmc converts, such as `nn.Linear`, if it has one."""
    kinds = Converted.__subclasses__()
    return next((base for base in original.__mro__ for kind in kinds if kind.converts(base)), None)


def kind_of_class(original: type) -> type[Converted[Any]]:
    """Returns the kind, such as `Linear`, that a module of that class is converted into."""
    if not (base := base_of(original)):
        raise Error(f"{original.__name__} is not a layer that gemmc converts")
    return next(kind for kind in Converted.__subclasses__() if kind.converts(base))


@functools.cache
def converted_class(kind: Any, original: Any) -> type[Converted[Any]]:
    """Returns the converted subclass of `original`. It has the same name, by which some code finds layers."""
    attributes = {"_original": original, "_unpatched": (original.forward,), "__module__": "gemmc.torch"}
    if issubclass(kind, original):
        return type(original.__name__, (kind,), attributes)
    # A table's subclass comes first, so that its `forward` runs, and reaches the kernel through `super()`.
    return type(original.__name__, (original, kind) if issubclass(kind, nn.Embedding) else (kind, original), attributes)


def new_layer(original: Any) -> nn.Module:
    """Creates an empty converted layer for a pickle to fill."""
    kind: Any = kind_of_class(original)
    return object.__new__(converted_class(kind, original))


new_layer.__module__, new_layer.__qualname__ = "gemmc.torch", "_new_layer"


def autocast(compute: Callable[..., Any], dtype: torch.dtype, *inputs: Tensor) -> Any:
    """Computes in the layer's own dtype, and gives the one that autocast would."""
    with torch.autocast("cpu", enabled=False):
        results = compute(*(each.to(dtype) if each.dtype in FLOAT_DTYPES else each for each in inputs))
    wanted = torch.get_autocast_dtype("cpu")
    return tuple(each.to(wanted) for each in results) if isinstance(results, tuple) else results.to(wanted)
