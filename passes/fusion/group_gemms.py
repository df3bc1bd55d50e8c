"""Finds the GEMMs that read the same activations, and marks them to be tiled as one kernel.

    %a = gemm(%x, %gate), then silu                %a = gemm(%x, %gate) {gemmc.group = 0}, then silu
    %r = relu(%a)                          ->      %y = gemm(%x, %up) {gemmc.group = 0}, then times %a
    %y = gemm(%x, %up), then times %a              %r = relu(%a)

The threads are then woken once, and each block of rows is read, and decoded, once for them all.
Each GEMM keeps its own weights, scales and epilogue, so neither widths nor formats need agree.

One may depend on another only as above: its epilogue reads the other's result element by element.
The two must then be of one format, so that they get the same panels.
"""

from dataclasses import dataclass

from ..dialect.gemm import Gemm, formats_of
from ..dialect.groups import GROUP
from ..ir.base import Pass, option, remark
from ..ir.mlir import erase_dead_ops, func, functions, ir, refuse, to_attribute
from ..ir.ordering import blocks_of, constant_values, inputs_of, operations_of, sink_early_readers
from ..ir.reshapes import behind_reshapes
from ..ir.structured import indexing_maps

_MOST_MEMBERS = 8  # all their results are alive at once

Groups = dict[ir.OpView, list[Gemm]]  # the group of each epilogue


@dataclass(frozen=True)
class GroupGemms(Pass):
    """Group the GEMMs that share their activations, such as Q, K and V, or gate and up."""

    most: int | None = option(f"the most GEMMs in a group (default {_MOST_MEMBERS}); 1 groups none")

    def run(self, module: ir.Module) -> None:
        for function in functions(module):
            groups = self._groups(function)
            for block in blocks_of(function):
                _mark(
                    block, {number: each for number, each in enumerate(groups) if each[0].last.operation.block == block}
                )
        erase_dead_ops(module)

    def _groups(self, function: func.FuncOp) -> list[list[Gemm]]:
        groups: Groups = {}
        sharing: dict[object, list[list[Gemm]]] = {}
        constants, gemms = constant_values(function), {gemm.last: gemm for gemm in Gemm.all_in(function)}
        blocks = blocks_of(function)
        for gemm in gemms.values():
            if gemm.epilogue is None or gemm.layout or gemm.last.operation.block not in blocks:
                raise refuse(gemm.contraction, "is not as fuse leaves it; run that just before")
        for gemm in (gemms[op] for op in operations_of(function) if op in gemms):
            lhs = gemm.contraction.operands[0]
            if not gemm.is_one_fixed_matrix or lhs in constants:
                continue
            key = behind_reshapes(lhs), lhs.type, tuple(gemm.lhs_axes), gemm.last.operation.block
            candidates = sharing.setdefault(key, [])
            has_room = (members for members in candidates if len(members) < (self.most or _MOST_MEMBERS))
            members = next((members for members in has_room if _may_join(gemm, members, groups)), [])
            if not members:
                candidates.append(members)
            members.append(gemm)
            groups[gemm.last] = members
        return [members for candidates in sharing.values() for members in candidates if len(members) > 1]


def _links(gemm: Gemm, members: list[Gemm]) -> dict[int, ir.Value]:
    """The results of `members` that the epilogue of `gemm` can take a block at a time, by operand."""
    kind = formats_of(gemm.contraction), gemm.block, gemm.shape
    alike = [each.last for each in members if (formats_of(each.contraction), each.block, each.shape) == kind]
    reads = zip(map(behind_reshapes, gemm.last.inputs), indexing_maps(gemm.last), strict=False)
    return {
        position: source
        for position, (source, map) in enumerate(reads)
        if isinstance(source.owner, ir.OpView) and source.owner in alike and map == ir.AffineMap.get_identity(2)
    }


def _may_join(gemm: Gemm, members: list[Gemm], groups: Groups) -> bool:
    """Unless it needs their results in some other way. A group that it depends on counts as a whole."""
    links = _links(gemm, members)
    pending = [value for position, value in enumerate(inputs_of(gemm.last)) if position not in links]
    seen: set[ir.OpView] = set()
    while pending:
        op = pending.pop().owner
        if isinstance(op, ir.Block) or op in seen:
            continue
        if groups.get(op) is members:
            return False
        whole = [each.last for each in groups.get(op, [])] or [op]
        seen.update(whole)
        pending += (value for each in whole for value in inputs_of(each))
    return True


def _mark(block: ir.Block, groups: dict[int, list[Gemm]]) -> None:
    together = {}
    for number, members in groups.items():
        for gemm in members:
            gemm.contraction.attributes[GROUP] = to_attribute(number)
            gemm.contraction.operands[0] = members[0].contraction.operands[0]
            links = _links(gemm, members)
            for position, result in links.items():
                gemm.last.operands[position] = result
            others = ", ".join(str(each.id) for each in members if each is not gemm)
            remark(gemm.id, "grouped", f"one kernel with GEMM {others}, which reads the activations once")
            for source in (each for each in members if any(result.owner == each.last for result in links.values())):
                remark(gemm.id, "grouped", f"its epilogue takes the result of GEMM {source.id} a block at a time")
        ops = list(dict.fromkeys(op for gemm in members for op in (gemm.contraction, gemm.summing, gemm.last)))
        together.update(dict.fromkeys(ops, ops))
    if together:
        sink_early_readers(block, together)
