"""One native call, which runs the graphs of a stage in turn."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable
from typing import Any

import torch
from torch import Tensor

from ...importing.facts import facts
from ...passes.core.errors import Error
from ...passes.core.signature import SIZE
from ...passes.core.sizes import Shape, names_in
from ...runtime.arguments import require_floor
from ...runtime.chains import Link, chain_entry
from ...runtime.executable import Executable
from ..hosting import addresses_of
from .nodes import Made, Node
from .pieces import Input, Piece, inverse
from .rooms import Rooms, in_its_room
from .stages import Stage

Sizes = dict[str, int]
# Among a call's sizes if its caller has taken the `Rooms`, and gives their buffers for the tensors that grow.
PITCH = "_pitch"


def function_of_sizes(expression: str, names: Iterable[str]) -> Callable[[Sizes], Any]:
    """Compiles an expression of dynamic sizes. Their names are gemmc's own, and their spelling is Python's."""
    reads = "".join(f"    {name} = _sizes[{name!r}]\n" for name in dict.fromkeys(names))
    exec(f"def evaluate(_sizes):\n{reads}    return {expression}", namespace := dict[str, Any]())
    return namespace["evaluate"]


class Segment:
    def __init__(self, stage: Stage, caches: Collection[Node], made: Made) -> None:
        """Compiles a stage. `caches` are the nodes that attention reads as keys or values."""
        own = {node: number for number, run in enumerate(stage.runs) for node in run.outputs}
        read = (
            (each, number)
            for number, run in enumerate(stage.runs)
            for node in run.nodes
            for each in node.operands(True)
        )
        inner = {node for node, number in read if own.get(node, number) != number}
        pieces = [Piece(run, caches, inner, made) for run in stage.runs]
        self.layers = [piece.layer for piece in pieces]
        # What a call is given, and then what it allocates. A cache that is written to stays its input's.
        written = {node: input for piece in pieces for node, input in piece.in_place.items() if not input.room}
        given = list(dict.fromkeys(each for piece in pieces for each in piece.inputs if each.node not in own))
        new = [node for piece in pieces for node in piece.outputs if node in stage.outputs]
        slots = {each: at for at, each in enumerate([*given, *map(Input, new)])}
        slots |= {Input(node): slots[input] for piece in pieces for node, input in piece.in_place.items()}
        self.inputs, self._results = [each.node for each in given], [slots[Input(node)] for node in stage.outputs]
        self._written = [slots[each] for each in written.values()]
        self._turned = [
            (at, order) for at, each in enumerate(given) if not each.room and (order := _order_of(each.node))
        ]
        self._roomy = [at for at, each in enumerate(given) if each.room and each.growth is None]
        alike = defaultdict[tuple[Any, ...], list[int]](list)
        for at, (node, _, growth) in enumerate(given):
            if growth is not None and node.kind:
                alike[growth, *map(facts().simplest, node.kind.shape)].append(at)
        self._grown = list(alike.values())
        longer = {input: node for piece in pieces for node, input in piece.in_place.items()}
        # For each group of tensors that grow alike: by how many rows, and each one's node before and after.
        self.appends = [(key[0], {given[at].node: longer[given[at]] for at in own}) for key, own in alike.items()]
        self._dense = [at for at, each in enumerate(given) if not each.room]
        self._new = [(node.kind.dtype, (order := _order_of(node)) and inverse(order)) for node in new if node.kind]
        self._link(pieces, slots, new, [growth for growth, *_ in alike])

    def _link(self, pieces: list[Piece], slots: dict[Input, int], new: list[Node], growths: list[Any]) -> None:
        links, shapes, tests, self._floors = list[Link](), dict[Node, Shape](), list[str](), list[Any]()
        rooms = {at: f"_room{at}" for at in self._roomy} | {at: f"_room{own[0]}" for own in self._grown for at in own}
        for piece in pieces:
            signature, executable = piece.layer._program.layer, piece.layer._executable
            assert isinstance(executable, Executable)
            renamed = {each.room: rooms[slots[each]] for each in piece.inputs if each.room}
            shapes.update(zip(piece.outputs, (each.shape for each in signature.with_role("output")), strict=False))
            nulls = [None] * sum(each.dtype == SIZE for each in signature.arguments)
            inputs, outputs = (
                [slots.get(each, each) for each in own] for own in (piece.inputs, map(Input, piece.outputs))
            )
            sizes = [renamed.get(name, name) for name in signature.sizes]
            unread: list[Any] = [piece]  # names the output of a piece that only writes to caches
            links.append(Link(executable, [*inputs, *nulls, *(outputs or unread)], sizes))
            # A room is long enough by its making.
            floors = (floor for each in signature.arguments for floor in each.floors)
            self._floors += [floor for floor in floors if renamed.keys().isdisjoint(names_in(floor.size))]
            tests += [f"{size} <= {most}" for each in signature.arguments for size, most in each.limits]
        self._names = list(dict.fromkeys(name for link in links for name in link.sizes if name not in rooms.values()))
        self._enter = chain_entry(links, len(self.inputs) + len(new), [*self._names, *dict.fromkeys(rooms.values())])
        tests += [f"{size} >= {least}" for size, least, _ in self._floors]
        fits, names = " and ".join(dict.fromkeys(tests)) or True, ", ".join(self._names)
        self._evaluate = function_of_sizes(
            f"{fits}, {[shapes[node] for node in new]}, {growths}, [{names}]", self._names
        )

    def __call__(self, sizes: Sizes, tensors: list[Tensor]) -> list[Tensor]:
        """Takes tensors of the kinds of `inputs`, in a list that it changes, and returns the stage's outputs."""
        fits, shapes, growths, values = self._evaluate(sizes)
        if not fits:
            for floor in self._floors:
                require_floor(floor, sizes)
            raise Error("its integer sums could overflow")
        for at, order in self._turned:
            tensors[at] = tensors[at].permute(order)
        for at in self._written:
            if not tensors[at].is_contiguous():
                raise Error("a cache is not contiguous")
            tensors[at].data_ptr()  # which tells whatever watches its memory
        if not all(map(Tensor.is_contiguous, map(tensors.__getitem__, self._dense))):
            for at in self._dense:
                tensors[at] = tensors[at].contiguous()
        for at in self._roomy:
            tensors[at], room = in_its_room(tensors[at])
            values.append(room)
        for places, count in zip(self._grown, growths, strict=True):
            values.append(sizes.get(PITCH) or _grow(tensors, places, count))
        new = [
            torch.empty(size=shape, dtype=dtype, device="cpu")
            for shape, (dtype, _) in zip(shapes, self._new, strict=True)
        ]
        self._enter(*addresses_of(tensors + new), *values)
        tensors += [each.permute(back).data if back else each for each, (_, back) in zip(new, self._new, strict=True)]
        return [tensors[at] for at in self._results]


def _grow(tensors: list[Tensor], places: list[int], count: int) -> int:
    """Gives the tensors at those places `count` more rows, not yet written. Returns their pitch."""
    (rooms := Rooms([tensors[at] for at in places], count)).add(count)
    for at, tensor in zip(places, rooms.close(), strict=True):
        tensors[at] = tensor
    return int(rooms.pitch)


def _order_of(node: Node) -> tuple[int, ...]:
    """Returns the order of a tensor's axes in memory, or () if that is the usual one."""
    return () if not node.kind or list(node.kind.order) == sorted(node.kind.order) else node.kind.order
