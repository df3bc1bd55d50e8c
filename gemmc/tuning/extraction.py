"""Cuts each group of GEMMs out of a graph, as a function of its own that can be compiled and timed."""

from ..graph.values import Graph
from ..lowering import stages as lowering
from ..machine.options import Options
from ..passes.core.signature import LAYER
from ..passes.core.size_text import parse_size
from ..passes.dialect.gemm import ID, Gemm, K, N, formats_of
from ..passes.dialect.groups import Group
from ..passes.fusion.fuse import Fuse
from ..passes.ir.annotations import retype, shape_note
from ..passes.ir.index import dim
from ..passes.ir.mlir import DYNAMIC, context, func, functions, ir, to_attribute
from ..passes.ir.ordering import constant_values
from ..passes.ir.scalars import element_of
from ..passes.ir.structured import empty, tile, zeros
from ..passes.machine.choices import Schedule
from ..passes.normalize.infer_signature import InferSignature
from ..passes.pipeline import PIPELINE, passes_until, run_passes
from ..passes.plan.select_instruction import SelectInstruction
from ..passes.tile.batches import products_in
from ..runtime.program import Program
from .problem import Problem, Site, Weights


def sites_of(graph: Graph | str, options: Options) -> list[Site[Problem]]:
    source = lowering.source_of(graph, options.target, options.settings)
    with context():
        module = ir.Module.parse(source)
        run_passes(module, passes_until(SelectInstruction.name))
        constants = constant_values(functions(module)[0])
        at_run_time = (group for group in Group.all_in(module) if group.last.results[0] not in constants)
        return [_site(group, constants) for group in at_run_time]


def lower_probe(probe: str, options: Options, schedule: Schedule, gemms: int) -> Program:
    with context():
        module = ir.Module.parse(probe)
        lowering.configure(module, options.target, options.settings, dict.fromkeys(range(gemms), schedule))
        run_passes(module, [InferSignature(), *PIPELINE[PIPELINE.index(Fuse()) :]])
        return lowering.program_of(module)


def _site(group: Group, constants: set[ir.Value]) -> Site[Problem]:
    leader, numbers = group.leader, tuple(gemm.id or 0 for gemm in group.members)
    is_static = all(operand.type.has_static_shape for operand in leader.contraction.operands)
    if not is_static and not leader.is_one_fixed_matrix:
        return Site(numbers, None, "")

    def weights(gemm: Gemm) -> Weights:
        plan, is_constant = gemm.require_plan(), gemm.contraction.operands[1] in constants
        given_as = "" if is_constant else "N x K" if gemm.rhs_axes[-1] == K else "K x N"
        format = formats_of(gemm.contraction)[1].name
        return Weights(gemm.shape[N] or 0, format, gemm.block, given_as, plan.instruction.name, plan.tile)

    (m, _, k), activations = leader.shape, formats_of(leader.contraction)[0].name
    products, is_transposed = products_in(leader).static or 1, leader.lhs_axes[-1] != K
    problem = Problem(products, m, k or 0, activations, is_transposed, tuple(map(weights, group.members)))
    return Site(numbers, problem, _probe(group, constants))


def _probe(group: Group, constants: set[ir.Value]) -> str:
    """It returns the sums. Whatever is dynamic in it is M."""
    ops = list(dict.fromkeys(op for gemm in group.members for op in (gemm.contraction, gemm.summing)))
    operands = list(dict.fromkeys(value for op in ops for value in op.inputs if value.owner not in ops))
    module = ir.Module.create()
    with ir.InsertionPoint(module.body):
        function = func.FuncOp(LAYER, ([operand.type for operand in operands], []))
    with ir.InsertionPoint(function.add_entry_block()):
        copies = dict(zip(operands, function.arguments, strict=True))
        lhs = function.arguments[0]
        for op in ops:
            shape = [
                dim(lhs, lhs.type.shape.index(DYNAMIC)) if size == DYNAMIC else size for size in op.result.type.shape
            ]
            start = zeros(empty(shape, element_of(op.result)))
            copies[op.result] = tile(op, [], dict(enumerate([*map(copies.__getitem__, op.inputs), start]))).result
        for number, gemm in enumerate(group.members):
            copies[gemm.contraction.result].owner.attributes[ID] = to_attribute(number)
        func.ReturnOp([copies[gemm.summing.result] for gemm in group.members])
    notes = [
        {"role": "constant"}
        if position and operand in constants
        else shape_note(tuple(parse_size("M") if size == DYNAMIC else size for size in operand.type.shape))
        for position, operand in enumerate(operands)
    ]
    retype(function, notes)
    return str(module)
