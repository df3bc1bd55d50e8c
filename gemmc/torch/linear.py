"""The module that a converted `nn.Linear` or `Conv1D` becomes."""

import copy
from collections.abc import Callable
from typing import Any, Self

import torch
from torch import nn

from ..passes.support.errors import Error
from ..passes.support.sizes import spell
from ..stored import FORMAT, State, reading
from ..weights import QuantizedWeight
from . import operators
from .packed import Packed
from .read_only import ReadOnly
from .scheme import Scheme, Weights
from .stamps import stamp_of
from .state import QUANTIZED_KEYS, load_quantized, store_quantized
from .tensors import DTYPES, FLOAT_DTYPES, NAMES, to_array, to_tensor

_OWN = ("_scheme", "_error", "_dtype", "_is_transposed", "_packed", "_unopened", "_stamp", "_key")


class Linear(nn.Module):
    """A linear layer with packed weights, for inference. `gemmc.torch.optimize` makes them.

    A weight that another module shares stays a parameter of this one, and is packed again when it changes.
    """

    __module__ = "gemmc.torch"  # which is all that a pickle names

    _scheme: Scheme
    _error: float | None  # of the weights, if it is known what they were rounded from
    _dtype: torch.dtype  # of the activations
    _stamp: object  # of a weight that is still a parameter, when it was packed
    _is_transposed: bool  # whether `weight` is [K, N], as Conv1D's is
    _packed: Packed | None
    _unopened: dict[str, torch.Tensor]  # from a pickle, whose tensors may be filled only once all of it is read

    def __init__(self, *_: Any, **__: Any) -> None:
        raise Error("gemmc.torch.optimize makes these, out of an nn.Linear")

    @classmethod
    def take_over(
        cls, module: nn.Module, scheme: Scheme, weights: Weights, error: float | None, dtype: torch.dtype, is_tied: bool
    ) -> None:
        """The module itself becomes one, so that its hooks, and every reference to it, still hold."""
        scheme = scheme.fitted_to(weights)
        packed, stamp = Packed(weights, scheme.activations, dtype, module.bias is not None), None
        if is_tied:
            stamp = stamp_of(module.weight)
        else:
            del module.weight
        is_transposed, unopened = not isinstance(module, nn.Linear), dict[str, torch.Tensor]()
        own = scheme, error, dtype, is_transposed, packed, unopened, stamp, operators.new_key(module)
        vars(module).update(zip(_OWN, own, strict=True), in_features=packed.k, out_features=packed.n)
        module.__class__ = cls

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        if torch.is_autocast_enabled("cpu"):
            input = input.to(self._dtype)
        if torch.compiler.is_compiling() or type(input) is not torch.Tensor or _is_recorded():
            rows = operators.linear(input.reshape(-1, input.shape[-1]), self._key, self.bias, self.out_features)
            return rows.view(input.shape[:-1] + (self.out_features,))  # noqa: RUF005  (a tracer cannot unpack a shape)
        return self._current()(input, self._parameters.get("bias"))

    def _current(self) -> Packed:
        packed, parameters = self._packed, self._parameters
        if "weight" in parameters:
            if (stamp := stamp_of(parameters["weight"])) != self._stamp or packed is None:
                packed, self._stamp = self._load({"weight": parameters["weight"]}), stamp
        elif packed is None:
            packed, self._unopened = self._load(self._unopened, self._error), {}
        is_same = packed.dtype is self._dtype and packed.has_bias == (parameters.get("bias") is not None)
        return packed if is_same and packed.threads >= torch.get_num_threads() else self._pack(packed.weights())

    def _pack(self, weights: Weights) -> Packed:
        scheme, has_bias = self._scheme.fitted_to(weights), self._parameters.get("bias") is not None
        if not isinstance(weights, QuantizedWeight) and scheme.weights is None:
            weights = to_array(to_tensor(weights).to(self._dtype))
        self._packed, self._scheme = Packed(weights, scheme.activations, self._dtype, has_bias), scheme
        return self._packed

    def _load(self, tensors: dict[str, torch.Tensor], error: float | None = None) -> Packed:
        """From floats, which it rounds as it did the first ones, or from codes."""
        weights: Weights
        if (floats := tensors.get("weight")) is None:
            weights = load_quantized(tensors, "the stored weight")
        elif (
            not isinstance(floats, torch.Tensor) or not floats.is_floating_point() or floats.is_meta or floats.ndim != 2
        ):
            raise Error("the weight must be a matrix of floats, with values")
        else:
            floats = floats.detach().to("cpu", floats.dtype if floats.dtype in FLOAT_DTYPES else self._dtype)
            weights, rounding = self._scheme.apply(floats.T if self._is_transposed else floats)
            error = error or rounding
        if weights.shape != (self.out_features, self.in_features):
            given = weights.shape[:: -1 if self._is_transposed else 1]
            raise Error(f"the weight has shape {spell(given)}; expected {spell(self._weight_shape)}")
        packed, self._error = self._pack(weights), error
        return packed

    @property
    def _weight_shape(self) -> tuple[int, ...]:
        return (self.out_features, self.in_features)[:: -1 if self._is_transposed else 1]

    def _floats(self, weights: Weights) -> torch.Tensor:
        floats = weights.dequantize() if isinstance(weights, QuantizedWeight) else weights
        return to_tensor(floats.T if self._is_transposed else floats)

    @property
    def weight(self) -> torch.Tensor:
        if "weight" in self._parameters:
            return self._parameters["weight"]
        return ReadOnly(
            lambda: self._floats(self._current().weights()).to(self._dtype), self._weight_shape, self._dtype
        )

    def __setattr__(self, name: str, value: Any) -> None:
        if name != "weight":
            super().__setattr__(name, value)
        elif isinstance(value, nn.Parameter) and value.ndim == 2:
            self._parameters["weight"], self._packed = value, None
            self.out_features, self.in_features = value.shape[:: -1 if self._is_transposed else 1]
        else:
            raise Error("a converted layer's weight can be replaced only by a matrix that is an nn.Parameter")

    def _apply(self, function: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> Self:
        """What `to`, `cuda`, `half` and the like come to."""
        moved = function(torch.empty(0, dtype=self._dtype, device="cpu"))
        if not moved.is_cpu:
            raise Error(f"a layer that gemmc has converted runs only on the CPU, and cannot move to {moved.device}")
        if moved.dtype not in FLOAT_DTYPES:
            raise Error(f"a layer that gemmc has converted takes float32, bfloat16 or float16, not {moved.dtype}")
        self._dtype = moved.dtype
        return super()._apply(function, recurse)

    def _stored(self) -> dict[str, torch.Tensor]:
        if "weight" in self._parameters:
            return {}
        weights = self._current().weights()
        return store_quantized(weights) if isinstance(weights, QuantizedWeight) else {"weight": self._floats(weights)}

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        destination.update({prefix + key: tensor for key, tensor in self._stored().items()})
        super()._save_to_state_dict(destination, prefix, keep_vars)

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *rest: Any) -> None:
        *_, missing, _, errors = rest
        keys = QUANTIZED_KEYS if "weight" in self._parameters else ("weight", *QUANTIZED_KEYS)
        try:
            if tensors := {key: state.pop(prefix + key) for key in keys if prefix + key in state}:
                self._load(tensors)
                self._parameters.pop("weight", None)  # codes are not what another module holds
            elif "weight" in keys:
                missing.append(prefix + "weight")
        except Error as error:
            errors.append(f"{prefix}weight cannot be loaded: {error}")
        super()._load_from_state_dict(state, prefix, *rest)

    def __getstate__(self) -> State:
        module = {name: value for name, value in super().__getstate__().items() if name not in _OWN}
        described = {"scheme": tuple(self._scheme), "dtype": NAMES[self._dtype], "transposed": self._is_transposed}
        return {"format": FORMAT, "module": module, "weights": self._stored(), "error": self._error, **described}

    def __setstate__(self, state: State) -> None:
        with reading(state, "the pickled gemmc.torch.Linear"):
            super().__setstate__(state["module"])
            described = Scheme(*state["scheme"]), state["error"], DTYPES[state["dtype"]], state["transposed"]
            own = *described, None, state["weights"], None, operators.new_key(self)
            self.__dict__.update(zip(_OWN, own, strict=True))

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        """The two share their packed weights, until either is given others."""
        memo[id(self)] = twin = type(self).__new__(type(self))
        twin.__dict__.update(
            copy.deepcopy(super().__getstate__() | {"_stamp": None}, memo), _key=operators.new_key(twin)
        )
        return twin

    def _description(self) -> str:
        return str(self._scheme._replace(weights=self._scheme.weights or NAMES[self._dtype]))

    def extra_repr(self) -> str:
        sizes = f"in_features={self.in_features}, out_features={self.out_features}"
        return f"{sizes}, bias={self.bias is not None}, gemmc={self._description()!r}"


def _is_recorded() -> bool:
    """By autograd, by `torch.jit.trace`, or by a dispatch mode such as a profiler's or a tracer's."""
    return bool(torch.is_grad_enabled() or torch._C._get_tracing_state() or torch._C._len_torch_dispatch_stack())
