"""A function that runs traced nodes: native calls, with what is left to PyTorch between them."""

import re
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...importing.facts import Facts, Learned
from ...passes.core.errors import Error
from ...passes.core.sizes import Dynamic, factors, names_in
from ..calls import PLAIN
from .nodes import INPUT, Made, Node, leaves_of
from .segment import Segment, Sizes, function_of_sizes
from .stages import Stage, keys_and_values, stages_of


class Appends(NamedTuple):
    """Inputs of one shape that are read only to be returned with more rows."""

    outputs: dict[int, int]  # by the positions of the inputs
    count: Callable[[Sizes], int]


class Program:
    run: Callable[[Sequence[Any], Sizes], list[Any]]  # takes the inputs and the sizes that those give
    inputs: set[int]  # the positions of those that it reads
    appends: Appends | None  # if nothing else grows

    def __init__(
        self, nodes: Sequence[Node], outputs: Sequence[Any], effects: Sequence[Node], facts: Facts, made: Made
    ) -> None:
        """Compiles the nodes that give `outputs`, which are nodes, sizes and constants, and those in `effects`."""
        results = [each for each in leaves_of(outputs) if isinstance(each, Node)]
        self.stages, caches = stages_of(nodes, [*results, *effects]), keys_and_values(nodes)
        try:
            with facts.in_use():
                facts.forget_values()
                self.segments = [Segment(each, caches, made) if each.outputs else None for each in self.stages]
                self.run = (writer := _Writer(facts)).function(self.stages, self.segments, outputs)
                self.inputs, self.appends = writer.inputs, self._appends(list(outputs), writer.reads(), facts)
        except Learned:
            raise Error("its sizes do not fit its layers") from None
        finally:
            facts.forget_values()

    def _appends(self, outputs: list[Any], reads: Counter[Node], facts: Facts) -> Appends | None:
        groups = [group for segment in self.segments if segment for group in segment.appends]
        if len(groups) != 1:
            return None
        [(count, longer)] = groups
        are_apart = all(old.name == INPUT and reads[old] == reads[new] == 1 for old, new in longer.items())
        if not are_apart or not set(longer.values()).issubset(outputs) or facts.from_data:
            return None
        positions = {old.args[0]: outputs.index(new) for old, new in longer.items()}
        return Appends(positions, function_of_sizes(str(count), names_in(count)))


class _Writer:
    """Writes the function as Python. Every name in it is made up here, and all else comes from its namespace."""

    def __init__(self, facts: Facts) -> None:
        self._facts, self._names, self._namespace = facts, dict[Node, str](), dict[str, Any](checked=_checked)
        self._lines: list[tuple[str, list[Node]]] = []  # each with the nodes that it reads
        self.inputs: set[int] = set()

    def function(self, stages: Sequence[Stage], segments: Sequence[Segment | None], outputs: Sequence[Any]) -> Any:
        read_natively = {node for segment in segments if segment for node in segment.inputs}
        for stage, segment in zip(stages, segments, strict=True):
            for node in stage.by_pytorch:
                self._by_pytorch(node, node in read_natively)
            if segment:
                call = f"{self._text(segment)}(sizes, {self._text(segment.inputs)})"
                self._lines.append((f"[{', '.join(map(self._name, stage.outputs))}] = {call}", segment.inputs))
        self._lines.append(
            (f"return {self._text(list(outputs))}", [each for each in leaves_of(outputs) if isinstance(each, Node)])
        )
        lines, later = list[str](), set[Node]()
        for line, read in reversed(self._lines):
            last = [self._names[node] for node in dict.fromkeys(read) if node not in later and node in self._names]
            lines[:0] = [line, f"del {', '.join(last)}"] if last and lines else [line]
            later.update(read)
        exec(compile("\n    ".join(["def run(inputs, sizes):", *lines]), "<gemmc's program>", "exec"), self._namespace)
        return self._namespace.pop("run")

    def reads(self) -> Counter[Node]:
        return Counter(node for _, read in self._lines for node in read)

    def _by_pytorch(self, node: Node, is_read_natively: bool) -> None:
        arguments = [*map(self._text, node.args), *[f"**{self._text(node.kwargs)}"] * bool(node.kwargs)]
        call = f"{self._text(node.function)}({', '.join(arguments)})"
        self._lines.append((f"{self._name(node)} = {call}", node.operands()))
        for axis, size in enumerate(node.kind.shape if node.kind else ()):
            match factors(size):
                case 1, (str(name),) if name in self._facts.from_data:
                    self._lines.append((f"sizes.setdefault({name!r}, {self._name(node)}.shape[{axis}])", [node]))
        if node.kind and (is_read_natively or (node.why_not and self._facts.are_guesses)):
            expected = f"{self._text(node.kind.shape)}, {self._text(node.kind.dtype)}"
            self._lines.append((f"checked({self._name(node)}, {expected}, {is_read_natively})", [node]))

    def _name(self, node: Node) -> str:
        return self._names.setdefault(node, f"v{len(self._names)}")

    def _text(self, tree: Any) -> str:
        if isinstance(tree, Node) and tree.name == INPUT:
            self.inputs.add(tree.args[0])
            return f"inputs[{tree.args[0]:d}]"
        if isinstance(tree, Node):
            return self._names[tree]
        if isinstance(tree, Dynamic):
            size = self._facts.simplest(tree)
            return re.sub(r"[A-Za-z_]\w*", lambda name: f"sizes[{name[0]!r}]", str(size))
        if not any(isinstance(each, Node | Dynamic) for each in leaves_of(tree)):
            self._namespace[name := f"c{len(self._namespace)}"] = tree
            return f"list({name})" if type(tree) is list else name
        if isinstance(tree, dict):
            return "{" + ", ".join(f"{self._text(key)}: {self._text(part)}" for key, part in tree.items()) + "}"
        if isinstance(tree, slice):
            return f"slice{self._text((tree.start, tree.stop, tree.step))}"
        parts = "".join(f"{self._text(part)}, " for part in tree)
        return f"[{parts}]" if isinstance(tree, list) else f"({parts})"


def _checked(tensor: Any, shape: tuple[int, ...], dtype: torch.dtype, must_be_plain: bool) -> None:
    """Checks a result of PyTorch's, since a kernel checks nothing."""
    if not isinstance(tensor, Tensor) or tensor.shape != shape or tensor.dtype is not dtype:
        raise Error("one of PyTorch's ops gave another shape or dtype than it did when it was traced")
    if must_be_plain and not (
        type(tensor) in PLAIN and tensor.is_cpu and tensor.layout is torch.strided and not tensor.is_neg()
    ):
        raise Error("one of PyTorch's ops gave a tensor that is not plain")
