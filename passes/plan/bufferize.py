"""Turns tensors into memrefs, by upstream's one-shot bufferization.

    func.func @layer(%x: tensor, %out: tensor {output}) -> tensor

    func.func @layer(%x: memref, %out: memref {output})

Only outputs and updated inputs may be written. Temporaries become `memref.alloc`, which `plan-workspace` removes.

Upstream can bufferize only ops that are defined in C++. So while it runs, each of gemmc's own lies in the body of a
`linalg.generic` that reads and writes the same tensors.
"""

from ..dialect.attention import AttentionOp
from ..dialect.base import Op
from ..dialect.ops import GemmOp
from ..ir.annotations import argument_notes, retype
from ..ir.attributes import is_marked, to_attribute
from ..ir.base import Pass, erase_dead_ops, run_upstream
from ..ir.buffers import root_of, strides_of
from ..ir.index import Index, dim
from ..ir.mlir import before, body_of, find_all, func, functions, instead_of, ir, linalg, memref, replace, terminator
from ..ir.structured import UNTUNED, copy, generic, projection
from ..ir.untuned import leave_untuned
from .pass_destinations import PassDestinations


class Bufferize(Pass):
    """Bufferize in place, with results written into output arguments."""

    def run(self, module: ir.Module) -> None:
        PassDestinations().run(module)
        notes = [argument_notes(function) for function in functions(module)]
        for function, arguments in zip(functions(module), notes, strict=True):
            writable = [
                ir.BoolAttr.get(argument.get("role") == "output" or "updated" in argument) for argument in arguments
            ]
            function.arg_attrs = to_attribute([{"bufferization.writable": flag} for flag in writable])
        for op in find_all(module, GemmOp, AttentionOp):
            _wrap(op)
        options = "bufferize-function-boundaries function-boundary-type-conversion=identity-layout-map"
        run_upstream(module, f"one-shot-bufferize{{{options}}}")
        for op in find_all(module, GemmOp, AttentionOp):
            _unwrap(op)
        # Together these fold the copies of each slice onto itself.
        run_upstream(module, *("cse", "canonicalize") * (2 if find_all(module, memref.CopyOp) else 1))
        for function, arguments in zip(functions(module), notes, strict=True):
            end = terminator(function)
            noted = list(zip(function.arguments, arguments, strict=True))
            outputs = [value for value, note in noted if note.get("role") == "output"]
            outputs += [value for value, note in noted if "updated" in note]
            with before(end):
                for result, output in zip(end.operands, outputs, strict=False):
                    if root_of(result) != output:
                        memref.copy(result, output)
                func.ReturnOp([])
            replace(end, [])
            retype(function, arguments)
        run_upstream(module, "canonicalize")
        for op in (op for op in find_all(module, memref.DimOp) if isinstance(op.source.owner, ir.OpView)):
            with before(op):  # of a view, which upstream leaves. `plan-workspace` needs it in the arguments' sizes.
                replace(op, [dim(op.source, Index(op.index).static or 0).value])
        for op in find_all(module, memref.CopyOp):
            _lower_copy(op)
        erase_dead_ops(module)
        for op in find_all(module, linalg.GenericOp) if find_all(module, memref.SubViewOp) else ():
            buffers = (each for each in op.operands if isinstance(each.type, ir.MemRefType))
            if any(strides_of(each)[-1:] not in ([], [1]) for each in buffers) and not is_marked(op, UNTUNED):
                leave_untuned(op, "it reads or writes a slice whose neighbours lie apart")


def _lower_copy(op: memref.CopyOp) -> None:
    """Upstream lowers a contiguous copy to memcpy, but any other to a runtime library that is not here."""
    source = op.source
    while source != op.target and isinstance(
        source.owner, memref.CollapseShapeOp | memref.ExpandShapeOp | memref.CastOp
    ):
        source = source.owner.operands[0]
    if source == op.target:
        op.erase()
    elif any(isinstance(buffer.type.layout, ir.StridedLayoutAttr) for buffer in op.operands):
        with instead_of(op):
            copy(op.source, op.target)


def _wrap(op: Op) -> None:
    if not len(op.results):
        return
    outputs = list(op.outputs)
    inputs = [x for x in dict.fromkeys(op.operands) if isinstance(x.type, ir.ShapedType) and x not in outputs]
    # With these maps upstream takes no access to be elementwise, and so never lets an output overwrite an input.
    maps = [projection(0, [None] * each.type.rank) for each in (*inputs, *outputs)]
    with before(op):
        wrapper = generic(inputs, outputs, maps, lambda *scalars: scalars[len(inputs) :])
    scalars = dict(zip((*inputs, *outputs), body_of(wrapper).arguments, strict=True))
    for position, operand in enumerate(op.operands):
        op.operands[position] = scalars.get(operand, operand)
    for result, new in zip(op.results, wrapper.results, strict=True):
        result.replace_all_uses_with(new)
        result.set_type(new.type.element_type)
    op.move_before(terminator(wrapper))


def _unwrap(op: Op) -> None:
    if not len(op.results):
        return
    wrapper = op.operation.parent.opview
    buffers = dict(zip(body_of(wrapper).arguments, wrapper.operands, strict=True))
    attributes = {name: op.attributes[name] for name in op.attributes}
    with before(wrapper):
        operands = [buffers.get(each, each) for each in op.operands]
        new = ir.Operation.create(op.OPERATION_NAME, [], operands, attributes, regions=len(op.REGIONS))
    for old, region in zip(op.regions, new.regions, strict=True):
        for block in list(old.blocks):
            block.append_to(region)
    wrapper.erase()
