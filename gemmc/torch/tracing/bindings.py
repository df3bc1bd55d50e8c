"""A trace, compiled for one module's weights and watching that module's state."""

import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ...passes.core.errors import Error
from ...passes.core.sizes import Dynamic, Size
from .. import changes
from ..calls import Untraceable
from ..operators import announces_changes, kernels_for
from ..programs.converted_sources import LAYER
from ..programs.nodes import Source
from ..programs.program import Program
from ..programs.segment import Sizes, function_of_sizes
from ..table import PRODUCTS
from .appending import appending_of
from .arguments import Arguments
from .survey import Survey
from .traces import Trace


class Fit:
    """Tells whether a trace holds for a call's sizes and ints."""

    def __init__(self, trace: Trace) -> None:
        self._counters = list(trace.counters)
        self._expected: list[Size] = [size for shape in trace.shapes for size in shape] + [
            *trace.counters.values(),
            *trace.ints,
        ]
        named = {str(size): at for at, size in reversed(list(enumerate(self._expected))) if isinstance(size, Dynamic)}
        self._names, self._places = list(named), list(named.values())
        self._fixed = {name: hint for name, hint in trace.facts.hints.items() if name not in named}
        tests = [f"{left} {relation} {right}" for left, relation, right in trace.facts.conditions]
        tests += [f"{name} >= 0" for name in named]
        self._holds = function_of_sizes(f"all([{', '.join(tests)}]) and {self._expected}", trace.facts.hints)

    def sizes_for(self, arguments: Arguments) -> Sizes | None:
        given = arguments.extents + [arguments.tensors[at].item() for at in self._counters]
        given += [holder[key] for holder, key in arguments.ints]
        sizes = dict(zip(self._names, map(given.__getitem__, self._places), strict=True), **self._fixed)
        return sizes if self._holds(sizes) == given else None


class Binding:
    def __init__(self, trace: Trace, survey: Survey, arguments: Arguments, forget: Callable[[Any], None]) -> None:
        """Compiles a trace for the call that was surveyed. `forget` is called when one of its weights is gone."""
        self.trace, self.watch, self.threads = trace, survey.watch, torch.get_num_threads()
        self._own, self._objects = ([survey.objects[at] for at in each] for each in (trace.tensors, trace.objects))
        inputs = [None] * len(trace.shapes) + self._own
        roots = dict.fromkeys(node.sources[LAYER].roots for node in trace.nodes if node.sources)
        self._layers = [(inputs[layer], inputs[weight]) for layer, weight in roots]
        if not any(node.name in PRODUCTS and node.why_not is None for node in trace.nodes):
            raise Untraceable("it has no product that gemmc can compute")

        def made(source: Source) -> Any:
            return source.make(*map(inputs.__getitem__, source.roots))()

        self.program = Program(trace.nodes, trace.outputs, trace.effects, trace.facts, made)
        self._appending = appending_of(self.program, trace.script, arguments)
        # A call would otherwise count references to hundreds of tensors that are in no cache.
        self._own = [
            each if at in self.program.inputs else None for at, each in enumerate(self._own, len(trace.shapes))
        ]
        matrices = [kernels_for(*each).matrix for each in self._layers]
        self._matrices = [weakref.ref(each, forget) for each in matrices]
        self._epoch: object = None  # in which all the matrices were found the same
        self._unannounced: list[int] = []
        self._written = [at for at, _ in trace.writes] + [
            node.args[0].args[0] for node in trace.effects if node.name == "write_cache"
        ]

    def has_lost_a_weight(self) -> bool:
        return any(each() is None for each in self._matrices)

    def is_stale(self) -> bool:
        if self.threads < torch.get_num_threads() or self.watch.has_changed():
            return True
        epoch = changes.epoch
        for at in self._unannounced if epoch is self._epoch else range(len(self._layers)):
            if kernels_for(*self._layers[at]).matrix is not self._matrices[at]():
                return True
        if epoch is not self._epoch:
            self._unannounced = [at for at, (_, weight) in enumerate(self._layers) if not announces_changes(weight)]
            self._epoch = epoch
        return False

    def __call__(self, arguments: Arguments, sizes: Sizes) -> Any:
        tensors, appending = arguments.tensors, self._appending
        if not appending:
            arguments.open_seal()
        if self._written:
            memories = [each.untyped_storage() for each in tensors]
            if len(set(memories)) < len(memories) and any(memories.count(memories[at]) > 1 for at in self._written):
                raise Error("it writes to an argument that shares its memory with another")
        outputs = (
            appending.run(arguments, self._own, sizes) if appending else self.program.run(tensors + self._own, sizes)
        )
        for argument, output in self.trace.writes:
            (Tensor.fill_ if type(outputs[output]) is int else Tensor.copy_)(tensors[argument], outputs[output])
        return (appending or self.trace).script.play(arguments.holders, outputs, self._objects)
