"""Has each result computed straight into the caller's memory.

    func.func @layer(%x) -> tensor                 func.func @layer(%x, %out {output}) -> tensor
      %buffer = tensor.empty()               ->      %y = linalg.generic ins(%x) outs(%out)
      %y = linalg.generic ins(%x) outs(%buffer)

It also notes on each output the inputs that may be the very same memory, as in `c += a @ b`.

A piece of a concatenation goes straight to its place, and a result that `gemmc.updates` an input is written over it.

In a loop over time, a result goes straight to its slice of the sequence, and over the old state if it reads that only
element by element. Any other state is read whole while the next is computed, so the step ends by copying that over it.
"""

from ..dialect.base import Op
from ..dialect.gemm import Gemm
from ..dialect.ops import GemmOp
from ..ir.annotations import Notes, argument_notes, result_notes, retype
from ..ir.base import Pass, erase_dead_ops
from ..ir.index import Span, dims
from ..ir.mlir import (
    before,
    body_of,
    func,
    functions,
    ir,
    linalg,
    name_of,
    refuse,
    scf,
    tensor,
    terminator,
    users,
)
from ..ir.ordering import blocks_of, move_up
from ..ir.reshapes import behind_reshapes, cast_tensor, is_reshape, reshaped_like
from ..ir.structured import indexing_maps, is_elementwise, slice_arguments
from .pieces import destination_of, has_empty_destination, place_of, write_pieces_in_place

_WRITERS = linalg.GenericOp | Op | scf.ForOp | tensor.InsertSliceOp


class PassDestinations(Pass):
    """Give the function an argument for each result, and write the result into it."""

    def run(self, module: ir.Module) -> None:
        for function in functions(module):
            if not any(notes.get("role") == "output" for notes in argument_notes(function)):
                for block in blocks_of(function)[1:]:
                    _update_in_place(block)
                write_pieces_in_place(function)
                _add_outputs(function)
        erase_dead_ops(module)


def _update_in_place(body: ir.Block) -> None:
    end = terminator(body.owner)
    for position, (old, new) in enumerate(zip(list(body.arguments)[1:], end.operands, strict=True)):
        if not isinstance(old.type, ir.RankedTensorType) or new == old:
            continue
        if isinstance(new.owner, tensor.InsertSliceOp) and new.owner.dest == old:
            _write_into_slice(new.owner)
        elif has_empty_destination(new, body) and new.type == old.type and _is_read_only_by(new, old):
            _write_over(new, old)
        else:
            with before(end):
                whole = slice_arguments(list(map(Span.whole, dims(old))))
                source = cast_tensor(new, ir.RankedTensorType.get(whole[4], old.type.element_type))
                end.operands[position] = tensor.InsertSliceOp(source, old, *whole).result


def _write_into_slice(insert: tensor.InsertSliceOp) -> None:
    source, (_, whole, *place) = insert.source, insert.operands
    if not has_empty_destination(source, insert.operation.block) or len(users(whole)) > 1:
        return
    kernel = source.owner
    for each in place:
        move_up(each, kernel)
    with before(kernel):
        part = tensor.extract_slice(source.type, whole, *place_of(insert))
    kernel.operands[destination_of(source)] = part


def _is_read_only_by(result: ir.Value, state: ir.Value) -> bool:
    return _may_share(state, result) and not any(map(is_reshape, users(state)))


def _write_over(result: ir.Value, state: ir.Value) -> None:
    """Writes the result over the state. The kernel reads that as its destination, so each tile owns its part."""
    kernel = result.owner
    position, block = destination_of(result), list(kernel.regions)[-1].blocks[0]
    own = block.arguments[position - len(kernel.operands)]
    for number, (scalar, _) in _element_reads(kernel).items():
        if kernel.operands[number] == state:
            scalar.replace_all_uses_with(own)
    kernel.operands[position] = state


def _element_reads(kernel: ir.OpView) -> dict[int, tuple[ir.Value, ir.AffineMap]]:
    """Returns the scalar and the map of each input of an elementwise op or an epilogue, by its number."""
    if isinstance(kernel, GemmOp) and len(kernel.epilogue.blocks) and not Gemm.of(kernel).chooses:
        scalars = list(kernel.epilogue.blocks[0].arguments)[3:]
        inputs = zip(Gemm.of(kernel).numbered_inputs(), scalars, strict=False)
        return {number: (scalar, map) for (number, (_, map)), scalar in inputs}
    if not is_elementwise(kernel):
        return {}
    return dict(enumerate(zip(body_of(kernel).arguments, indexing_maps(kernel), strict=True)))


def _add_outputs(function: func.FuncOp) -> None:
    if len(function.body.blocks) != 1 or not all(isinstance(t, ir.RankedTensorType) for t in function.type.results):
        raise refuse(function, "must return ranked tensors, from a body of one block")
    inputs = dict(zip(function.arguments, argument_notes(function), strict=True))
    outputs: list[Notes] = []
    end, named = terminator(function), {notes.get("name"): notes for notes in inputs.values()}
    results = list(zip(end.operands, result_notes(function), strict=True))
    updates = {notes["updates"]: value for value, notes in results if "updates" in notes}
    results = [each for each in results if "updates" not in each[1]]
    # The updates come last, in the order of their inputs.
    for position, value in enumerate(
        [value for value, _ in results] + [updates[name] for name in named if name in updates]
    ):
        end.operands[position] = value
    for name in updates:
        named[name]["updated"] = 1
    for returned, notes in results:
        output = function.entry_block.add_argument(returned.type, returned.location)
        outputs.append({"role": "output", **notes})
        computed = behind_reshapes(returned)
        # Anything else, such as a returned argument, is copied by `bufferize`.
        if isinstance(computed.owner, _WRITERS) and _redirect(computed, output, computed != returned):
            read = dict.fromkeys(behind_reshapes(each) for each in computed.owner.operands)
            given = (each for each in read if "name" in inputs.get(each, {}) and "updated" not in inputs[each])
            shared = [inputs[each]["name"] for each in given if _may_share(each, computed)]
            outputs[-1] |= {"in_place": shared} if shared else {}
    retype(function, [*inputs.values(), *outputs])


def _redirect(computed: ir.Value, output: ir.Value, is_reshaped: bool) -> bool:
    if isinstance(writer := computed.owner, tensor.InsertSliceOp):
        while isinstance(writer.dest.owner, tensor.InsertSliceOp):
            writer = writer.dest.owner
        if is_fresh := isinstance(writer.dest.owner, tensor.EmptyOp) and _is_only_cut(writer.dest):
            with ir.InsertionPoint.after(writer.dest.owner):
                writer.dest.replace_all_uses_with(reshaped_like(output, writer.dest) if is_reshaped else output)
        return is_fresh
    position = destination_of(computed)
    if isinstance(writer.operands[position].owner, linalg.FillOp):
        writer, position = writer.operands[position].owner, 1
    buffer = writer.operands[position]
    if not isinstance(buffer.owner, tensor.EmptyOp):
        return False
    with before(writer):
        writer.operands[position] = reshaped_like(output, buffer) if is_reshaped else output
    return True


def _is_only_cut(whole: ir.Value) -> bool:
    """Whether one piece is put in it, and at most read from it first."""
    return sorted(map(name_of, users(whole)))[::-1] in (
        ["tensor.insert_slice"],
        ["tensor.insert_slice", "tensor.extract_slice"],
    )


def _may_share(argument: ir.Value, result: ir.Value) -> bool:
    """Whether each element of `argument` is read only by the iteration that overwrites it."""
    kernel = result.owner
    if not (reads := _element_reads(kernel)) or argument.type.element_type != result.type.element_type:
        return False
    written = ir.AffineMap.get_identity(2) if isinstance(kernel, GemmOp) else indexing_maps(kernel)[-1]
    in_step = {number for number, (_, map) in reads.items() if map == written}
    pending, is_read = [argument], False
    while pending:
        for use in pending.pop().uses:
            reader = use.owner.opview
            if is_reshape(reader):
                pending.append(reader.result)
            elif reader == kernel and use.operand_number in in_step:
                is_read = True
            elif not isinstance(reader, tensor.DimOp):
                return False
    return is_read
