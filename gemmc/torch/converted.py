"""What every converted module has in common: weights that are packed, and yet can be read, saved and replaced."""

import copy
from collections.abc import Callable, Collection, Mapping
from typing import Any, ClassVar, Generic, Protocol, Self, TypeVar

import torch
from torch import Tensor, get_num_threads, is_grad_enabled, nn
from torch._C import _get_tracing_state, _len_torch_dispatch_stack
from torch.compiler import is_compiling

from ..dtypes import dtype_name
from ..passes.support.errors import Error
from ..passes.support.sizes import spell
from ..stored import FORMAT, State, reading
from ..weights import QuantizedWeight
from . import operators
from .read_only import ReadOnly
from .scheme import Scheme, Weights
from .stamps import stamp_of
from .state import load_quantized, quantized_keys, store_quantized
from .tensors import DTYPES, FLOAT_DTYPES, NAMES, to_array, to_tensor


class _Kernels(Protocol):
    dtype: torch.dtype
    has_bias: bool
    threads: int

    @property
    def nbytes(self) -> int: ...

    def weights(self) -> dict[str, Weights]: ...


Kernels = TypeVar("Kernels", bound=_Kernels)

_OWN = ("_scheme", "_error", "_dtype", "_is_transposed", "_packed", "_unopened", "_stamps", "_key", "_shapes")


class Converted(nn.Module, Generic[Kernels]):
    """Each weight is held as an `[N, K]` matrix. A subclass says how, and what to compile.

    A weight that another module shares stays a parameter of this one, and is packed again when it changes.
    """

    _quantizes_activations: ClassVar[bool] = False

    _scheme: Scheme
    _error: float | None  # of the weights, if it is known what they were rounded from
    _dtype: torch.dtype  # of the activations
    _is_transposed: bool  # whether a weight has its inputs first
    _packed: Kernels | None
    _unopened: dict[str, Tensor]  # from a pickle, whose tensors may be filled only once all of it is read
    _stamps: dict[str, object]  # of the weights that are still parameters, when they were packed
    _shapes: dict[str, tuple[int, ...]]  # of each weight, in floats

    def __init__(self, *_: Any, **__: Any) -> None:
        raise Error("gemmc.torch.optimize makes these, out of PyTorch's own layers")

    def _adopt(self, module: Any) -> bool:
        """Sets the attributes that the class needs beyond the module's, and says whether its weights are transposed."""
        raise NotImplementedError

    def _weight_shapes(self) -> dict[str, tuple[int, ...]]:
        raise NotImplementedError

    def _compile(self, matrices: dict[str, Weights], scheme: Scheme) -> Kernels:
        raise NotImplementedError

    def _matrix_of(self, floats: Tensor) -> Tensor:
        return floats.T if self._is_transposed else floats

    def _floats_of(self, matrix: Tensor) -> Tensor:
        return matrix.T if self._is_transposed else matrix

    @classmethod
    def take_over(
        cls,
        module: nn.Module,
        scheme: Scheme,
        dtype: torch.dtype,
        tied: Collection[str],
        codes: Mapping[str, QuantizedWeight],
    ) -> None:
        """The module itself becomes one, so that its hooks, and every reference to it, still hold.

        `codes` stand in for the weights of their names. If anything fails, the module is as it was.
        """
        self = cls.__new__(cls)
        self.__dict__.update(vars(module))
        self._start(scheme, None, dtype, self._adopt(module), {})
        self._load({name: codes.get(name) or module._parameters[name] for name in self._shapes})
        self._stamps = {name: stamp_of(module._parameters[name]) for name in tied}
        for name in self._shapes.keys() - tied:
            del module._parameters[name]
        module.__class__, module.__dict__ = cls, vars(self)
        module._key = operators.new_key(module)

    def _start(
        self,
        scheme: Scheme,
        error: float | None,
        dtype: torch.dtype,
        is_transposed: bool,
        unopened: dict[str, Tensor],
    ) -> None:
        own = scheme, error, dtype, is_transposed, None, unopened, dict[str, object](), operators.new_key(self)
        self.__dict__.update(zip(_OWN, own, strict=False))
        self._shapes = self._weight_shapes()

    def _current(self) -> Kernels:
        packed, parameters = self._packed, self._parameters
        for name in self._shapes:
            if name in parameters or packed is None:
                packed = self._refreshed()
                break
        assert packed is not None
        is_same = packed.dtype is self._dtype and packed.has_bias == (parameters.get("bias") is not None)
        return packed if is_same and packed.threads >= get_num_threads() else self._pack(packed.weights())

    def _refreshed(self) -> Kernels | None:
        parameters = self._parameters
        stamps = {name: stamp_of(parameters[name]) for name in self._shapes if name in parameters}
        if stamps != self._stamps or self._packed is None:
            self._load({name: parameters[name] for name in stamps}, self._error if self._unopened else None)
            self._stamps = stamps
        return self._packed

    def _pack(self, matrices: dict[str, Weights]) -> Kernels:
        scheme = self._scheme.fitted_to(max(matrices.values(), key=lambda each: each.shape[1]))
        scheme = scheme if self._quantizes_activations else scheme._replace(activations=None)
        for name, each in matrices.items() if scheme.weights is None else ():
            if not isinstance(each, QuantizedWeight) and dtype_name(each.dtype) != NAMES[self._dtype]:
                matrices[name] = to_array(to_tensor(each).to(self._dtype))
        self._packed, self._scheme, self._unopened = self._compile(matrices, scheme), scheme, {}
        return self._packed

    def _load(self, tensors: Mapping[str, Any], error: float | None = None) -> None:
        """From floats, which it rounds as it did the first ones, or from codes. It keeps any that is not given."""
        matrices, errors, kept = dict[str, Weights](), [], None
        for name in self._shapes:
            source = tensors if tensors.keys() & {name, *quantized_keys(name)} else self._unopened
            if name in source and not isinstance(source[name], QuantizedWeight):
                matrices[name], rounding = self._scheme.apply(self._matrix_of(self._checked(name, source[name])))
                errors.append(rounding)
            elif source is tensors or self._packed is None:
                matrices[name] = source.get(name) or load_quantized(source, name)
                expected = self._matrix_of(torch.empty(self._shapes[name], device="meta")).shape
                if matrices[name].shape != expected:
                    raise Error(
                        f"the {name}'s codes have shape {spell(matrices[name].shape)}; expected {spell(expected)}"
                    )
            else:
                matrices[name] = (kept := kept or self._packed.weights())[name]
        self._pack(matrices)
        self._error = error or max(errors, default=error)

    def _checked(self, name: str, floats: Any) -> Tensor:
        if not isinstance(floats, Tensor) or not floats.is_floating_point() or floats.is_meta:
            raise Error(f"the {name} must be a tensor of floats, with values")
        if floats.shape != self._shapes[name]:
            raise Error(f"the {name} has shape {spell(floats.shape)}; expected {spell(self._shapes[name])}")
        return floats.detach().to("cpu", floats.dtype if floats.dtype in FLOAT_DTYPES else self._dtype)

    def _floats(self, weights: Weights) -> Tensor:
        matrix = to_tensor(weights.dequantize() if isinstance(weights, QuantizedWeight) else weights)
        return self._floats_of(matrix).contiguous()

    def _weight(self, name: str) -> Tensor:
        if name in self._parameters:
            return self._parameters[name]
        return ReadOnly(
            lambda: self._floats(self._current().weights()[name]).to(self._dtype), self._shapes[name], self._dtype
        )

    def __setattr__(self, name: str, value: Any) -> None:
        if name not in vars(self).get("_shapes", ()):
            super().__setattr__(name, value)
        elif isinstance(value, nn.Parameter) and value.ndim == len(self._shapes[name]):
            self._parameters[name], self._stamps = value, {}
        else:
            kind = "a matrix" if len(self._shapes[name]) == 2 else f"a tensor of {len(self._shapes[name])} axes"
            raise Error(f"a converted layer's {name} can be replaced only by {kind} that is an nn.Parameter")

    def _apply(self, function: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """What `to`, `cuda`, `half` and the like come to."""
        moved = function(torch.empty(0, dtype=self._dtype, device="cpu"))
        if not moved.is_cpu:
            raise Error(f"a layer that gemmc has converted runs only on the CPU, and cannot move to {moved.device}")
        if moved.dtype not in FLOAT_DTYPES:
            raise Error(f"a layer that gemmc has converted takes float32, bfloat16 or float16, not {moved.dtype}")
        self._dtype = moved.dtype
        return super()._apply(function, recurse)

    def _stored(self) -> dict[str, Tensor]:
        stored: dict[str, Tensor] = {}
        for name, each in self._current().weights().items() if self._shapes.keys() - self._parameters.keys() else ():
            if name not in self._parameters:
                stored |= (
                    store_quantized(each, name) if isinstance(each, QuantizedWeight) else {name: self._floats(each)}
                )
        return stored

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        destination.update({prefix + key: tensor for key, tensor in self._stored().items()})
        super()._save_to_state_dict(destination, prefix, keep_vars)

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *rest: Any) -> None:
        *_, missing, _, errors = rest
        given: dict[str, dict[str, Tensor]] = {}
        for name in self._shapes:
            keys = quantized_keys(name) if name in self._parameters else (name, *quantized_keys(name))
            if tensors := {key: state.pop(prefix + key) for key in keys if prefix + key in state}:
                given[name] = tensors
            elif name in keys:
                missing.append(prefix + name)
        try:
            if given:
                tied = {
                    name: self._parameters[name] for name in self._shapes.keys() - given if name in self._parameters
                }
                self._load(tied | {key: tensor for tensors in given.values() for key, tensor in tensors.items()})
            for name in given:
                self._parameters.pop(name, None)  # codes are not what another module holds
        except Error as error:
            errors.append(f"{prefix}{' or '.join(given)} cannot be loaded: {error}")
        super()._load_from_state_dict(state, prefix, *rest)

    def __getstate__(self) -> State:
        module = {name: value for name, value in super().__getstate__().items() if name not in _OWN}
        described = {"scheme": tuple(self._scheme), "dtype": NAMES[self._dtype], "transposed": self._is_transposed}
        return {"format": FORMAT, "module": module, "weights": self._stored(), "error": self._error, **described}

    def __setstate__(self, state: State) -> None:
        with reading(state, f"the pickled gemmc.torch.{type(self).__name__}"):
            super().__setstate__(state["module"])
            scheme, dtype = Scheme(*state["scheme"]), DTYPES[state["dtype"]]
            self._start(scheme, state["error"], dtype, state["transposed"], state["weights"])

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        """The two share their packed weights, until either is given others."""
        memo[id(self)] = twin = type(self).__new__(type(self))
        twin.__dict__.update(
            copy.deepcopy(super().__getstate__() | {"_stamps": {}}, memo), _key=operators.new_key(twin)
        )
        return twin

    def _description(self) -> str:
        return str(self._scheme._replace(weights=self._scheme.weights or NAMES[self._dtype]))


def is_traced(input: Any) -> bool:
    """By `torch.compile`, autograd, `torch.jit.trace`, or a dispatch mode such as a profiler's."""
    if is_compiling() or type(input) is not Tensor:
        return True
    return bool(is_grad_enabled() or _get_tracing_state() or _len_torch_dispatch_stack())
