"""Takes down each of PyTorch's ops as a node, and gives the code tensors that have no data."""

import math
import operator
import sys
import weakref
from collections.abc import Container
from dataclasses import dataclass
from types import FunctionType
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode, redispatch_function

from ...graph.values import Value
from ...importing.arithmetic import full
from ...importing.contents import number_in
from ...importing.facts import until_settled
from ...passes.core.errors import Error, InternalError
from ...passes.core.sizes import Dynamic, Shape, Size, product
from ..calls import PLAIN, Traced, Untraceable
from ..parameter import PackedWeight
from ..programs.converted_sources import CONVERTED, LAYER, WEIGHT, sources_of_layer
from ..programs.nodes import (
    INPUT,
    ITEM,
    Kind,
    Node,
    Source,
    as_traced,
    leaves_of,
    mapped,
    may_be_view,
    needed_for,
    oddity_of,
    order_of,
    stand_in,
    translated,
)
from ..table import PRODUCTS
from .calling import OnCopy, cast_of, expect, is_in_place, keywords, name_in_table, name_of, repeatable
from .metas import Boxed, Meta, Outcome, guessed_shapes, meta_of, outcome_of
from .sizes import TracedFacts, TracedSize, as_traced_int
from .survey import PLAIN_DATA

PAST = "past"  # the name for the length of a cache, empty or not

# What a tensor with no data can say for itself.
_QUERIES = {
    *("dtype", "device", "ndim", "dim", "ndimension", "layout", "requires_grad", "grad_fn", "is_leaf", "element_size"),
    *("itemsize", "is_contiguous", "is_floating_point", "is_complex", "is_signed", "is_neg", "is_conj", "is_inference"),
    *("is_cpu", "is_cuda", "is_meta", "is_mps", "is_xpu", "is_xla", "is_nested", "is_sparse", "is_quantized", "type"),
    *("get_device", "result_type", "promote_types", "can_cast", "_set_grad_enabled", "_parse_to"),
    *("__hash__", "__dir__"),
}
_READS_DATA = {"__bool__", "is_nonzero", "equal", "allclose", "item", "__int__", "__index__", "tolist"}
_NEEDS_MEMORY = {
    *("stride", "storage_offset", "as_strided", "data_ptr", "untyped_storage", "numpy", "resize_", "set_", "_base"),
    *("__set__", "__float__", "__array__", "__repr__", "__format__", "__deepcopy__", "__reduce_ex__"),
}
_WHOLE = "__repr__", "__format__", "__deepcopy__", "__len__", "__iter__"  # in Python, but not to be followed


@dataclass(eq=False)
class _Memory:
    """What some tensors share."""

    owner: Node | None = None  # an input
    writes: int = 0


@dataclass(eq=False)
class _Cell:
    """What a tensor holds now."""

    node: Node
    meta: Meta
    memory: _Memory
    writes: int = 0  # to its memory, that `node` accounts for
    taken_from: "tuple[Tensor, Any] | None" = None  # the tensor and the index that it is a view of


class Recorder(TorchFunctionMode):
    def __init__(self, facts: TracedFacts, state: Container[int]) -> None:
        """`state` has the ids of the tensors that a later survey can find again."""
        super().__init__()
        self.facts, self._state = facts, state
        self.nodes: list[Node] = []
        self.inputs: list[Tensor] = []  # the arguments, and then the module's own tensors
        self.effects: list[Node] = []  # checks, and ops that may do more than give their results
        self.written: dict[Node, _Cell] = {}  # the arguments that the code writes to
        self.failure: Untraceable | None = None
        self._arguments: set[Node] = set()
        self._cells: dict[int, tuple[Tensor, _Cell]] = {}
        self._values: dict[Node, Any] = {}
        self._outcomes: dict[object, Outcome] = {}
        self._read: set[Node] = set()
        self._part = 0
        self._entered: FunctionType | None = None

    def next_part(self) -> None:
        self._part += 1

    def add_argument(self, tensor: Tensor, shape: Shape, content: Size | None) -> None:
        """Declares an argument. `content` is the size that stands for the number in it, if it is a counter."""
        cell = self._add_input(tensor, shape)
        self._arguments.add(cell.node)
        if content is not None:
            cell.node = self._add(Node("tensor", torch.tensor, (content,), kind=cell.node.kind, why_not=None))
            self._values[cell.node] = full((), content, "s64")

    def node_of(self, tensor: Tensor) -> Node:
        """Returns the node to give out for a tensor. An input is given out as itself, whatever was written to it."""
        cell = self._cell(tensor)
        if type(tensor) is Traced and cell.memory.owner in self.written and cell.node.name != "write_cache":
            raise Untraceable("it gives out a view of an argument that it writes to")
        return cell.node if type(tensor) is Traced or not cell.memory.owner else cell.memory.owner

    def number_in(self, node: Node) -> Size | None:
        value = self._values.get(node)
        if isinstance(value, Value) and not value.shape and value.dtype in ("s64", "bool"):
            return number_in(value)
        return None

    def release(self) -> list[weakref.ref[Tensor]]:
        """Lets go of the tensors that it made, and returns a way to tell whether anything else has kept one."""
        made = [weakref.ref(tensor) for tensor, _ in self._cells.values() if type(tensor) is Traced]
        for _, cell in self._cells.values():
            cell.taken_from = None
        self._cells.clear()
        return made

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        # A method that calls `super()`, as `unflatten` does, comes here a second time, and is then the op itself.
        if type(function) is FunctionType and function.__name__ not in _WHOLE and function is not self._entered:
            outer, self._entered = self._entered, function
            try:
                with self:  # it is written in Python, in terms of other ops
                    return redispatch_function(function, types, args, kwargs)
            finally:
                self._entered = outer
        observer = sys.getprofile()
        sys.setprofile(None)
        try:
            return self._answer(function, name_of(function), args, kwargs or {})
        except Untraceable as failure:
            self.failure = failure
            raise
        except Exception as error:  # the code must not take another branch for it
            self.failure = Untraceable(
                f"{name_of(function)} cannot be traced: {(str(error) or repr(error)).splitlines()[0]:.200}"
            )
            raise self.failure from error
        finally:
            sys.setprofile(observer)

    def _answer(self, function: Any, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if args and isinstance(args[0], Tensor) and (cast := cast_of(name, args, kwargs)):
            dtype, options = cast
            is_needed = dtype is not args[0].dtype or options
            return self._record(Tensor.to, "to", args[:1], {"dtype": dtype, **options}) if is_needed else args[0]
        if name in _QUERIES:
            return function(*args, **kwargs)
        if name in ("shape", "size", "numel", "nelement", "__len__"):
            shape = tuple(map(self.facts.simplest, self._kind_of(args[0]).shape))
            if name in ("numel", "nelement"):
                return as_traced_int(product(shape))
            axis = 0 if name == "__len__" else next(iter((*args[1:], *kwargs.values())), None)
            return torch.Size(map(as_traced_int, shape)) if axis is None else as_traced_int(shape[axis])
        if name == "__iter__":
            return iter(self._record(Tensor.unbind, "unbind", args, {}))
        if name in _NEEDS_MEMORY:
            raise Untraceable(f"it asks for a tensor's {name.strip('_')}")
        if name in _READS_DATA:
            return self._data(function, name, args, kwargs)
        if torch.is_grad_enabled() or torch.is_autocast_enabled("cpu"):
            raise Untraceable("it turns gradients or autocast on")
        if name in ("as_tensor", "asarray") and isinstance(args[0], Tensor):
            return self._answer(Tensor.to, "to", args[:1], {"dtype": kwargs.get("dtype") or next(iter(args[1:]), None)})
        if "input" in kwargs and not args:
            args, kwargs = (kwargs["input"],), {key: each for key, each in kwargs.items() if key != "input"}
        function, kwargs = repeatable(function, name), keywords(kwargs)
        if is_in_place(name):
            return self._write(function, name, args, kwargs)
        if name == "dropout" and not all((*args[1:], *kwargs.values())):
            return args[0]
        if name == "view" and not any(isinstance(each, torch.dtype) for each in (*args, *kwargs.values())):
            function = Tensor.reshape  # since a kernel's result may lie otherwise than PyTorch's
        if name == "cat" and (joined := self._after_nothing(*args, **kwargs)) is not None:
            return joined
        return self._record(function, name_in_table(name), args, kwargs)

    def _after_nothing(self, tensors: Any, dim: int = 0) -> Tensor | None:
        """Takes a cache that starts empty for one that has grown, so that a prompt's graph is a token's."""
        if len(tensors) != 2 or self._kind_of(tensors[0]).shape != (0,) or tensors[1].ndim != 4 or dim not in (2, -2):
            return None
        (batch, heads, _, size), dtype = self._kind_of(tensors[1]).shape, torch.result_type(*tensors)
        shape = batch, heads, self.facts.with_hint("nothing" if self.facts.hints.get(PAST) else PAST, 0), size
        node = Node("empty", torch.empty, (shape,), {"dtype": dtype}, Kind(shape, dtype, (0, 1, 2, 3)), why_not="")
        empty = self._tensor(
            self._add(node), meta_of(torch.empty(list(map(self.facts.hint, shape)), dtype=dtype)), _Memory()
        )
        return self._record(torch.cat, "cat", ([empty, tensors[1]],), {"dim": dim})

    def _record(self, function: Any, name: str, args: Any, kwargs: dict[str, Any]) -> Any:
        node = Node(name, function, *mapped(self._operand, (args, kwargs)))
        sample = mapped(self._sample, (args, kwargs))
        if (outcome := self._outcomes.get(key := (function, repr(sample)))) is None:
            outcome = self._outcomes[key] = outcome_of(function, *sample)
        if name in CONVERTED and node.args[WEIGHT].name == INPUT:
            node.sources = sources_of_layer(node.args[LAYER].args[0], node.args[WEIGHT].args[0])
        node.is_view = may_be_view(name, node.args)
        values, shapes = until_settled(lambda: self._results(node, outcome))
        self._read.update(node.operands())
        self._values[self._add(node)] = values if outcome.packing or values is None else values[0]
        if node.why_not and not any(math.prod(each.shape) for each in outcome.results):
            node.why_not = ""
        if node.why_not and all(each.dtype is torch.int64 or each.dtype is torch.int32 for each in outcome.results):
            self._bring_forward(node)
        self.effects += [node] * bool(node.why_not and not outcome.is_alias)
        first = next((each for each in leaves_of(args) if isinstance(each, Tensor)), None)
        memory = self._cell(first).memory if first is not None and (outcome.is_alias or node.is_view) else None
        tensors = []
        for at, (meta, shape) in enumerate(zip(outcome.results, shapes, strict=True)):
            own = node
            if outcome.packing:
                own = self._add(
                    Node(ITEM, operator.getitem, (node, at), is_view=node.is_view, why_not=node.why_not and "")
                )
                self._values[own] = values and values[at]
            like = torch.empty(0, dtype=meta.dtype, device="meta")
            own.kind = Kind(shape, meta.dtype, order_of(meta.shape, meta.strides), oddity_of(like, shape))
            tensors.append(self._tensor(own, meta, memory or _Memory()))
        if name == "getitem" and node.is_view:
            self._cell(tensors[0]).taken_from = args[0], args[1]
        return outcome.packing(tensors) if outcome.packing else tensors[0]

    def _bring_forward(self, node: Node) -> None:
        """Lets PyTorch compute all that an op on indices needs, which saves a native call for that alone."""
        needed = needed_for(
            [node], lambda each: () if each.kind and each.kind.dtype.is_floating_point else each.operands()
        )
        if not any(each.kind and each.kind.dtype.is_floating_point for each in needed):
            for each in needed:
                each.is_early = True

    def _results(self, node: Node, outcome: Outcome) -> tuple[list[Value] | None, list[Shape]]:
        """Returns the values of an op's results, or None if it stays PyTorch's, and their shapes."""
        try:
            found = translated(node, self._value_of, self._made)
            found = found if isinstance(found, list) else [found]
            if len(found) != len(outcome.results):
                raise Error("gemmc would give other results")
            values = [as_traced(each, meta.dtype) for each, meta in zip(found, outcome.results, strict=True)]
            if [tuple(map(self.facts.hint, each.shape)) for each in values] != [each.shape for each in outcome.results]:
                raise Error("gemmc would give another shape")
        except InternalError:
            raise
        except Error as error:
            node.why_not = str(error)
            return None, guessed_shapes(node, outcome, self.facts)
        node.why_not = None
        return values, [each.shape for each in values]

    def _value_of(self, node: Node) -> Value:
        if self._values.get(node) is None:
            self._values[node] = stand_in(node)
        return self.facts.refreshed(self._values[node])

    def _made(self, source: Source) -> Any:
        return source.make(*(self.inputs[at] for at in source.roots))()

    def _write(self, function: Any, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Records an op that works in place as one that gives a new result, which the tensor then holds."""
        cell = self._cell(target := args[0])
        owner = cell.memory.owner
        if owner is not None and owner not in self._arguments:
            raise Untraceable("it writes to a parameter or a buffer")
        if name == "index_copy_" and cell.node is owner and owner not in self._read:
            result = self._cell(self._record(torch.index_copy, "write_cache", args, kwargs))
            if result.node.why_not is not None:
                raise Untraceable(f"it writes to an argument, and {result.node.why_not}")
            self.effects.append(result.node)
        else:
            result = self._cell(self._record(OnCopy(function), name_in_table(name), args, kwargs))
        if result.meta.shape != cell.meta.shape or (cell.node.name == "write_cache" and owner):
            raise Untraceable(f"it changes a tensor's shape, or a cache twice, with {name}")
        if owner and type(target) is Traced and not cell.taken_from:
            raise Untraceable("it writes to an argument through a view")
        writes, cell.node = cell.memory.writes + 1, result.node
        if cell.taken_from:
            whole, key = cell.taken_from
            self._write(
                Tensor.__setitem__, "__setitem__", (whole, key, self._tensor(cell.node, cell.meta, _Memory())), {}
            )
        elif owner:
            self.written[owner] = cell
        cell.writes = cell.memory.writes = writes
        return None if name == "__setitem__" else target

    def _data(self, function: Any, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Answers a question about a tensor's data, if the answer is a size, or a truth that the arguments decide."""
        nodes = [self._operand(each) for each in args]
        if len(args) == 1 and (number := self.number_in(nodes[0])) is not None:
            is_truth = name in ("__bool__", "is_nonzero") or args[0].dtype is torch.bool
            return bool(as_traced_int(number)) if is_truth else as_traced_int(number)
        needed = needed_for([each for each in nodes if isinstance(each, Node)], Node.operands)
        is_truth = name in ("__bool__", "is_nonzero", "equal") or (name == "item" and args[0].dtype is torch.bool)
        is_late = any(
            each.name in (*PRODUCTS, "write_cache") or (each.why_not and not each.is_early) or "rand" in each.name
            for each in needed
        )
        if not is_truth or is_late or kwargs:
            raise Untraceable("its Python code reads a tensor's data")
        known: dict[Node, Any] = {}

        def real(leaf: Any) -> Any:
            return (
                known[leaf] if isinstance(leaf, Node) else self.facts.hint(leaf) if isinstance(leaf, Dynamic) else leaf
            )

        for node in filter(needed.__contains__, self.nodes):
            if node.name == INPUT:
                known[node] = self.inputs[node.args[0]]
                continue
            known[node] = node.function(*mapped(real, node.args), **mapped(real, node.kwargs))
            node.is_early = True
        answer = function(*map(real, nodes))
        self.effects.append(self._add(Node("expect", expect, (answer, function, *nodes), why_not="")))
        return answer

    def _operand(self, leaf: Any) -> Any:
        if isinstance(leaf, Tensor):
            cell = self._cell(leaf)
            if cell.writes != cell.memory.writes:
                raise Untraceable("it reads a tensor that it has written to through another view")
            return cell.node
        if type(leaf) is TracedSize:
            return leaf.size
        if (
            type(leaf) not in PLAIN_DATA
            and leaf is not ...
            and not any(leaf is each for each in (int, float, bool))
            and not isinstance(leaf, np.number)
        ):
            raise Untraceable(f"it gives an op a {type(leaf).__name__}")
        return leaf.item() if isinstance(leaf, np.number) else leaf

    def _sample(self, leaf: Any) -> Any:
        return (
            Boxed(self._cell(leaf).meta)
            if isinstance(leaf, Tensor)
            else self.facts.hint(leaf.size)
            if type(leaf) is TracedSize
            else leaf
        )

    def _kind_of(self, tensor: Tensor) -> Kind:
        kind = self._cell(tensor).node.kind
        assert kind is not None
        return kind

    def _cell(self, tensor: Tensor) -> _Cell:
        if id(tensor) in self._cells:
            return self._cells[id(tensor)][1]
        if id(tensor) not in self._state or not tensor.is_cpu or tensor.layout is not torch.strided or tensor.is_nested:
            raise Untraceable("it reads a tensor that is not dense and on the CPU, or that gemmc cannot find again")
        if type(tensor) not in (*PLAIN, PackedWeight):
            raise Untraceable(f"it reads a {type(tensor).__name__}")
        return self._add_input(tensor, tuple(tensor.shape))

    def _add_input(self, tensor: Tensor, shape: Shape) -> _Cell:
        meta, oddity = meta_of(tensor), oddity_of(tensor, shape) if type(tensor) in PLAIN else "is a packed weight"
        node = Node(
            INPUT,
            args=(len(self.inputs),),
            kind=Kind(shape, meta.dtype, order_of(meta.shape, meta.strides), oddity),
            why_not="",
        )
        self.inputs.append(tensor)
        self._cells[id(tensor)] = tensor, _Cell(self._add(node), meta, _Memory(node))
        return self._cells[id(tensor)][1]

    def _add(self, node: Node) -> Node:
        node.part = self._part
        self.nodes.append(node)
        return node

    def _tensor(self, node: Node, meta: Meta, memory: _Memory) -> Tensor:
        tensor = Tensor._make_wrapper_subclass(Traced, meta.shape, meta.strides, dtype=meta.dtype, device="cpu")
        self._cells[id(tensor)] = tensor, _Cell(node, meta, memory, memory.writes)
        return tensor
