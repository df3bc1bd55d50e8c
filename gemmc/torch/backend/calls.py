"""A graph at run time: compiled when it first sees some weights, and again when they have changed."""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import fx

from ...passes.core.errors import Error
from .. import changes
from ..operators import announces_changes, stamp_of_operand
from ..programs.converted_sources import CONVERTED
from ..programs.nodes import ITEM, Node, Source
from ..programs.program import Program
from ..stamps import stamp_of
from ..table import PRODUCTS
from .accounts import Account
from .labels import label_of, names_of
from .nodes import short_name
from .packings import Compiled, took
from .reading import Reading
from .recurrences import LSTMCall, require_lstm
from .sources import sources_of


class GraphCall:
    def __init__(self, module: fx.GraphModule, account: Account) -> None:
        self._module, self._account, graph = module, account, module.graph
        given, held = graph.find_nodes(op="placeholder"), [each for each in graph.nodes if each.op == "get_attr"]
        self._inputs = {node: position for position, node in enumerate((*given, *held))}
        self._held = [operator.attrgetter(node.target)(module) for node in held]
        parameters = {*_parameters_among(given), *held}
        self._first = next((self._inputs[each] for each in given if each in parameters), None)
        self._sources, self._calls = dict[fx.Node, dict[int, Source] | Error](), dict[fx.Node, Any]()
        stamps = dict[int, Callable[[torch.Tensor], object]]()
        for node in graph.find_nodes(op="call_function", target=torch.ops.gemmc.recurrent.default):
            try:
                require_lstm(node)
                self._calls[node] = LSTMCall(account.take(label_of(node)))
            except Error as error:
                self._sources[node] = error.with_traceback(None)
        for node in (each for each in graph.nodes if short_name(each) in PRODUCTS):
            try:
                self._sources[node] = found = sources_of(node, parameters, self._inputs)
            except Error as error:
                self._sources[node], found = error.with_traceback(None), {}
            stamp = stamp_of_operand if short_name(node) in CONVERTED else stamp_of
            stamps |= {root: stamp for each in found.values() for root in each.roots}
        self._roots, self._stamps, self._programs = list(stamps), list(stamps.values()), account.take("all of it")
        self._settled: tuple[object, list[int], list[object], list[int]] = None, [], [], []

    def run(self, *given: Any) -> Any:
        inputs = [*given, *self._held]
        weights = list(map(inputs.__getitem__, self._roots))
        if not weights and self._first is not None:
            self._account.runs_on(given[self._first])
        if compiled := self._programs.get(weights, self._stamps_of(weights), functools.partial(self._compile, inputs)):
            program, sources = compiled
            try:
                return program.run(
                    inputs,
                    {name: inputs[at] if axis is None else inputs[at].shape[axis] for name, (at, axis) in sources},
                )
            except Error as error:
                self._programs.note_refused_call(weights, error)
        return self._module.forward(*given)

    def _stamps_of(self, weights: Sequence[torch.Tensor]) -> list[object]:
        """Stamps the weights. Those of converted layers need no new look within an epoch."""
        (epoch, ids, stamps, others), now = self._settled, changes.epoch
        if epoch is now and ids == list(map(id, weights)):
            stamps = list(stamps)
            for at in others:
                stamps[at] = self._stamps[at](weights[at])
            return stamps
        stamps = [stamp(each) for stamp, each in zip(self._stamps, weights, strict=True)]
        others = [at for at, each in enumerate(weights) if self._stamps[at] is stamp_of or not announces_changes(each)]
        self._settled = now, list(map(id, weights)), stamps, others
        return stamps

    def _compile(self, inputs: Sequence[Any]) -> Compiled[tuple[Program, list[Any]]]:
        thunks = functools.cache(lambda source: source.make(*map(inputs.__getitem__, source.roots)))
        try:
            reading = Reading(self._module.graph, self._inputs, self._sources, self._calls, lambda each: thunks(each)())
            has_product = any(node.name in PRODUCTS and node.why_not is None for node in reading.nodes)
            for node in () if has_product else (node for node in reading.nodes if node.why_not is None):
                node.why_not = ""
            program = Program(
                reading.nodes, reading.outputs, reading.effects, reading.facts, lambda each: thunks(each)()
            )
        finally:
            thunks.cache_clear()
        lines, layers = [], [layer for segment in program.segments if segment for layer in segment.layers]
        for stage, segment in zip(program.stages, program.segments, strict=True):
            if segment:
                products = [node.label for node in stage.native if node.name in PRODUCTS]
                fused = names_of(node.name for node in stage.native if _is_worth_naming(node))
                lines.append(took(products, fused, segment.layers))
        left = (node for stage in program.stages for node in stage.by_pytorch if node.why_not)
        lines += [f"left {node.label} to PyTorch: {node.why_not}" for node in left]
        return Compiled((program, list(reading.sizes.items())) if has_product or self._calls else None, layers, lines)


def _is_worth_naming(node: Node) -> bool:
    return node.name not in (*PRODUCTS, ITEM, "clone") and not node.is_view


def _parameters_among(inputs: Sequence[fx.Node]) -> list[fx.Node]:
    """Returns the model's tensors, less those that the graph writes to, which would be packed again in every call."""
    known = torch._guards.TracingContext.get().fw_metadata
    positions = set(known.static_input_indices)
    if len(known.input_info) == len(inputs):  # otherwise tensor subclasses have been taken apart since
        positions -= {position for position, each in enumerate(known.input_info) if each.mutates_data}
    return [
        each
        for position, each in enumerate(inputs)
        if position in positions and isinstance(each.meta.get("val"), torch.Tensor)
    ]
