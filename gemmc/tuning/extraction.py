"""Cuts each group of GEMMs out of a graph, as a function of its own that can be compiled and timed."""

from dataclasses import replace

from ..graph.source import Source
from ..lowering import stages
from ..lowering.translating import program_of
from ..machine.options import Options
from ..passes.core.signature import LAYER
from ..passes.core.size_text import parse_size
from ..passes.dialect.base import K, M, N, Operand
from ..passes.dialect.gemm import Gemm
from ..passes.dialect.groups import in_groups
from ..passes.fusion.fuse import Fuse
from ..passes.ir.annotations import retype, shape_note
from ..passes.ir.index import Index, dim
from ..passes.ir.mlir import DYNAMIC, context, func, functions, ir
from ..passes.ir.ordering import constant_values
from ..passes.ir.structured import empty
from ..passes.machine.choices import Schedule
from ..passes.normalize.infer_signature import InferSignature
from ..passes.pipeline import PIPELINE, passes_until, run_passes
from ..passes.plan.select_instruction import SelectInstruction
from ..runtime.program import Program
from .problem import MemberWeights, Problem, Site


def sites_of(graph: Source, options: Options) -> list[Site[Problem]]:
    source = stages.source_of(graph, options.target, options.settings)
    with context():
        module = ir.Module.parse(source)
        run_passes(module, passes_until(SelectInstruction.name))
        constants = constant_values(functions(module)[0])
        at_run_time = (group for group in in_groups(Gemm.all_in(module)) if group[-1].op.results[0] not in constants)
        return [_site(group, constants) for group in at_run_time]


def lower_probe(probe: str, options: Options, schedule: Schedule, gemms: int) -> Program:
    with context():
        module = ir.Module.parse(probe)
        stages.configure(module, options.target, options.settings, dict.fromkeys(range(gemms), schedule))
        run_passes(module, [InferSignature(), *PIPELINE[PIPELINE.index(Fuse()) :]])
        return program_of(module)


def _site(group: list[Gemm], constants: set[ir.Value]) -> Site[Problem]:
    leader, numbers = group[0], tuple(gemm.id for gemm in group)
    is_dynamic = any(size.static is None for size in leader.sizes) and not leader.is_one_fixed_matrix
    if leader.chooses or leader.is_winograd or is_dynamic:
        return Site(numbers, None, "")

    def weights(gemm: Gemm) -> MemberWeights:
        plan = gemm.require_plan()
        given_as = "" if gemm.rhs in constants else "N x K" if gemm.loops.rhs[-1] == K else "K x N"
        return MemberWeights(gemm.shape[N] or 0, gemm.encoding, gemm.block, given_as, plan.instruction.name, plan.tile)

    (m, _, k), products, is_transposed = leader.shape, leader.products.static or 1, leader.loops.lhs[-1] != K
    problem = Problem(products, m, k or 0, leader.activations.name, is_transposed, tuple(map(weights, group)))
    return Site(numbers, problem, _probe(group, constants))


def _probe(group: list[Gemm], constants: set[ir.Value]) -> str:
    """Returns a function that gives the group's sums. Whatever is dynamic in it is M."""
    operands = list(
        dict.fromkeys(
            value for gemm in group for value in (gemm.lhs, gemm.rhs, *(each.value for each in gemm.parameters))
        )
    )
    module = ir.Module.create()
    with ir.InsertionPoint(module.body):
        function = func.FuncOp(LAYER, ([operand.type for operand in operands], []))
    with ir.InsertionPoint(function.add_entry_block()):
        copies, sums = dict(zip(operands, function.arguments, strict=True)), []
        for number, gemm in enumerate(group):
            rows = dim(copies[gemm.lhs], gemm.loops.lhs.index(M))
            sizes = tuple(rows if size.static is None else size for size in gemm.sizes)
            bare = replace(
                gemm.only_sums(empty(gemm.loops.matrix(sizes, Index.product), gemm.total)),
                lhs=copies[gemm.lhs],
                rhs=copies[gemm.rhs],
                parameters=tuple(Operand(copies[value], map) for value, map in gemm.parameters),
                sizes=sizes,
                id=number,
                plan=None,
                group=None,
            )
            sums += bare.emit().results
        func.ReturnOp(sums)
    notes = [
        {"role": "constant"}
        if position and operand in constants
        else shape_note(tuple(parse_size("M") if size == DYNAMIC else size for size in operand.type.shape))
        for position, operand in enumerate(operands)
    ]
    retype(function, notes)
    return str(module)
