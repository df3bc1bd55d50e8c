"""Finds the GEMMs that read the same activations, and marks them to be tiled as one kernel.

    %a = gemm(%x, %gate), then silu                %a = gemm(%x, %gate) {gemmc.group = 0}, then silu
    %r = relu(%a)                          ->      %y = gemm(%x, %up) {gemmc.group = 0}, then times %a
    %y = gemm(%x, %up), then times %a              %r = relu(%a)

The threads are then woken once, and each block of rows is read, and decoded, once for them all.
Each GEMM keeps its own weights, scales and epilogue, so neither widths nor formats need agree.

One may depend on another only as above: its epilogue reads the other's result element by element.
The two must then be of one format, so that they get the same panels.
"""

from ..dialect.gemm import Gemm
from ..ir.base import Pass, erase_dead_ops, option, remark
from ..ir.mlir import func, functions, ir, refuse, users
from ..ir.ordering import blocks_of, constant_values, inputs_of, operations_of, sink_early_readers
from ..ir.reshapes import behind_reshapes

_MOST_MEMBERS = 8  # all their results are alive at once

Groups = dict[ir.OpView, list[Gemm]]  # the group of each GEMM


class GroupGemms(Pass):
    """Group the GEMMs that share their activations, such as Q, K and V, or gate and up."""

    most: int | None = option(f"the most GEMMs in a group (default {_MOST_MEMBERS}); 1 groups none", least=1)

    def run(self, module: ir.Module) -> None:
        for function in functions(module):
            groups = self._groups(function)
            for members in groups:
                _join(members)
            erase_dead_ops(module)  # the reshapes between members
            for number, members in enumerate(groups):
                ops = [gemm.op for gemm in members]
                for gemm in members:
                    readers = map(users, gemm.op.results)
                    transient = (at for at, each in enumerate(readers) if each and all(op in ops for op in each))
                    gemm.update(group=number, transient=tuple(transient))
            together = {gemm.op: [each.op for each in members] for members in groups for gemm in members}
            for block in blocks_of(function) if groups else ():
                sink_early_readers(block, together)

    def _groups(self, function: func.FuncOp) -> list[list[Gemm]]:
        groups: Groups = {}
        sharing: dict[object, list[list[Gemm]]] = {}
        constants, times = constant_values(function), {op: time for time, op in enumerate(operations_of(function))}
        for gemm in Gemm.all_in(function):
            if gemm.epilogue is None or gemm.plan or not len(gemm.op.results):
                raise refuse(gemm.op, "is not as fuse leaves it; run that just before")
            if not gemm.is_one_fixed_matrix or gemm.lhs in constants or gemm.adds or gemm.is_winograd:
                continue
            choices = (
                (behind_reshapes(gemm.choices), gemm.choices.type, gemm.rhs.type.shape[0])
                if gemm.choices is not None
                else None
            )
            key = behind_reshapes(gemm.lhs), gemm.lhs.type, gemm.loops.lhs, choices, gemm.op.operation.block
            candidates = sharing.setdefault(key, [])
            has_room = (members for members in candidates if len(members) < (self.most or _MOST_MEMBERS))
            members = next((members for members in has_room if _may_join(gemm, members, groups, times)), [])
            if not members:
                candidates.append(members)
            members.append(gemm)
            groups[gemm.op] = members
        return [members for candidates in sharing.values() for members in candidates if len(members) > 1]


def _links(gemm: Gemm, members: list[Gemm]) -> dict[int, ir.Value]:
    """Finds the results of `members` that `gemm`'s epilogue can take a block at a time, by operand number."""

    def kind(each: Gemm) -> object:
        return each.activations, each.encoding, each.block, each.shape

    alike = [each.op for each in members if kind(each) == kind(gemm)]
    reads = ((position, behind_reshapes(value), map) for position, (value, map) in gemm.numbered_inputs())
    whole = {position: source for position, source, map in reads if map == ir.AffineMap.get_identity(2)}
    return {at: each for at, each in whole.items() if isinstance(each.owner, ir.OpView) and each.owner in alike}


def _may_join(gemm: Gemm, members: list[Gemm], groups: Groups, times: dict[ir.OpView, int]) -> bool:
    """Unless it needs their results in some other way. A group that it depends on counts as a whole."""
    # An op that stands before them can wait for them only through a group that has a member after them.
    earliest = times[members[0].op]
    for op in reversed(groups):
        if times[op] < earliest:
            break
        earliest = min(earliest, times[groups[op][0].op])
    links = _links(gemm, members)
    pending = [value for position, value in enumerate(inputs_of(gemm.op)) if position not in links]
    seen: set[ir.OpView] = set()
    while pending:
        op = pending.pop().owner
        if isinstance(op, ir.Block) or op in seen or times[op] < earliest:
            continue
        if groups.get(op) is members:
            return False
        whole = [each.op for each in groups.get(op, [])] or [op]
        seen.update(whole)
        pending += (value for each in whole for value in inputs_of(each))
    return True


def _join(members: list[Gemm]) -> None:
    """Makes the members read the very same values, with no reshape between."""
    for gemm in members:
        gemm.op.operands[0] = members[0].lhs
        links = _links(gemm, members)
        for position, result in links.items():
            gemm.op.operands[position] = result
        others = ", ".join(str(each.id) for each in members if each is not gemm)
        remark(gemm.id, "grouped", f"one kernel with GEMM {others}, which reads the activations once")
        for source in (each for each in members if any(result.owner == each.op for result in links.values())):
            remark(gemm.id, "grouped", f"its epilogue takes the result of GEMM {source.id} a block at a time")
