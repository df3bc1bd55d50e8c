"""Has a gather from a table of codes read them packed, so that a layer keeps one copy, in as few bits as they have.

    linalg.generic { tensor.extract %table[row, k] }       %packed = pack(%table)
    gemmc.gemm(%x, pack(%table))                      ->   linalg.generic { code k of tensor.extract %packed[...] }
                                                           gemmc.gemm(%x, %packed)

A GEMM that multiplies by the table, as a tied head does, has chosen the layout, and the table's scales are read from
that GEMM's too. Otherwise it is the one that the caller holds the codes in, if any, or else plain rows of words.
"""

from ..dialect.gemm import Gemm
from ..ir.base import Pass, erase_dead_ops
from ..ir.index import Index
from ..ir.lookups import ravel
from ..ir.mlir import ancestors, arith, before, find_all, func, functions, ir, replace, tensor
from ..ir.ordering import constant_values, move_up
from ..ir.packed import Packed, known_packing, packing_of
from ..ir.packing import code_in, flipped, into_panels, packed_maps, packed_words
from ..ir.reshapes import behind_reshapes, collapse
from ..ir.scalars import constant, element_of, widen
from ..ir.structured import indices_at

Copies = dict[ir.Value, tuple[ir.Value, Packed]]  # for each constant, its packed copy and how that was made


class GatherPacked(Pass):
    """Read the rows of quantized tables from their packed copies."""

    def run(self, module: ir.Module) -> None:
        for function in functions(module):
            reads = [read for read in find_all(function, tensor.ExtractOp) if _is_of_a_matrix(read)]
            if any(known_packing(read.tensor) for read in reads):
                _redirect(function, reads)
                erase_dead_ops(module)


def _is_of_a_matrix(read: tensor.ExtractOp) -> bool:
    table = behind_reshapes(read.tensor)
    return isinstance(table.owner, ir.Block) and (table.type.rank, len(read.indices)) == (2, 1)


def _redirect(function: func.FuncOp, reads: list[tensor.ExtractOp]) -> None:
    constants, copies = constant_values(function), Copies()
    for gemm in (gemm for gemm in Gemm.all_in(function) if gemm.op.operation.block == function.entry_block):
        for packed in (each for each in (gemm.rhs, *(each.value for each in gemm.parameters)) if each in constants):
            if (found := packing_of(packed)) and list(found.shape) == found.source.type.shape:
                known = known_packing(found.source)
                if not found.encoding.is_sub_byte or (known and known.encoding.bits == found.encoding.bits):
                    copies.setdefault(found.source, (packed, found))
    for read in reads:
        table = behind_reshapes(read.tensor)
        outermost = next(op for op in (read, *ancestors(read)) if op.operation.block == function.entry_block)
        with before(outermost):
            if table not in copies and table in constants and (known := known_packing(table)):
                copies |= _own_copy(known)
            if table not in copies:
                continue
            packed, how = copies[table]
            move_up(packed, outermost)
            flat = collapse(packed, [range(4)])
        with before(read):
            replace(read, [_element(flat, packed.type.shape, how, Index(read.indices[0]))])


def _own_copy(known: Packed) -> Copies:
    if not known.encoding.layout:
        known = known._replace(encoding=known.encoding.packed(1, 1))
    layout = known.encoding.layout
    assert layout is not None
    if known.shape[-1] % layout.group or layout == (1, 1, 0):
        return {}
    codes = flipped(known.source, known.encoding.codes) if known.is_flipped else known.source
    return {
        known.source: (
            packed_words(codes, known.encoding) if layout.fields else into_panels(codes, [0, 1], layout),
            known,
        )
    }


def _element(flat: ir.Value, shape: list[int], how: Packed, number: Index) -> ir.Value:
    """Emits the table's element with that number, from its packed copy."""
    position, encoding, element = _row_and_column(number, how.shape[-1]), how.encoding, element_of(how.source)
    words = [tensor.extract(flat, [ravel(indices_at(map, position), shape).value]) for map in packed_maps(encoding, 2)]
    code = code_in(words, position[1], encoding) if encoding.is_sub_byte else words[0]
    code = arith.xori(code, constant(code.type, -(1 << encoding.bits - 1))) if how.is_flipped else code
    known = known_packing(how.source)
    return widen(code, known.encoding.codes, element) if known and encoding.is_sub_byte else code


def _row_and_column(number: Index, width: int) -> list[Index]:
    """Undoes `row * width + column`, as `guard-bodies` writes a read, which saves a division in every lane."""
    total = number.value.owner
    if (
        isinstance(total, arith.AddIOp)
        and isinstance(rows := total.lhs.owner, arith.MulIOp)
        and Index(rows.rhs).static == width
    ):
        return [Index(rows.lhs), Index(total.rhs)]
    return [number // width, number % width]
