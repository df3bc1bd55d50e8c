"""Has each kernel tell a profile when it ran, and how much work it had.

    func.func private @gemm_5be1(%x, %w, %y) {      %start = func.call @gemmc_kernel_begins()
      gemmc.gemm(%x, %w) outs(%y)            ->     gemmc.gemm(%x, %w) outs(%y)
    }                                               func.call @gemmc_kernel_ends(0x5be1, %start, M * N * K, bytes, %w)

The work is multiply-accumulates, and the bytes that have to be read: a GEMM's weights, attention's keys and values, and
any other op's operands. While no profile is open, both calls return at once.
"""

from collections.abc import Iterator
from typing import NamedTuple

from ..core.signature import KERNEL
from ..dialect.attention import Attention
from ..dialect.gemm import Gemm
from ..ir.attributes import is_marked
from ..ir.base import Pass, option
from ..ir.buffers import root_of
from ..ir.index import Index, dims, values
from ..ir.mlir import before, find_all, func, functions, ir, linalg, memref, terminator
from ..ir.scalars import bytes_of, element_of


class TimeKernels(Pass):
    """Call the runtime's profiler at both ends of each kernel."""

    enabled: bool | None = option("whether to; `compile` sets it, and an exported layer has no such calls")

    def run(self, module: ir.Module) -> None:
        kernels = [each for each in functions(module) if is_marked(each, KERNEL) and self.enabled]
        if not kernels:
            return
        index = ir.IndexType.get()
        with before(kernels[0]):
            begins = func.FuncOp("gemmc_kernel_begins", ([], [index]), visibility="private")
            ends = func.FuncOp("gemmc_kernel_ends", ([index] * 5, []), visibility="private")
        for kernel in kernels:
            with ir.InsertionPoint.at_block_begin(kernel.entry_block), kernel.location:
                start = func.CallOp(begins, []).result
            with before(terminator(kernel)):
                parts = list(_products(kernel)) or list(_operands(kernel))
                products, size = (sum((each[field] for each in parts), Index(0)) for field in range(2))
                address = memref.extract_aligned_pointer_as_index(parts[0].source) if parts else 0
                func.CallOp(ends, values([number_of(kernel.sym_name.value), start, products, size, address]))


def number_of(kernel: str) -> int:
    """Returns the hash in a kernel's name."""
    return int(kernel.rpartition("_")[2], 16)


class _Work(NamedTuple):
    products: Index
    size: Index
    source: ir.Value  # of those bytes


def _bytes_in(buffer: ir.Value) -> Index:
    return Index.product(dims(buffer)) * bytes_of(element_of(buffer))


def _products(kernel: func.FuncOp) -> Iterator[_Work]:
    for gemm in Gemm.all_in(kernel):
        *rows, _, k = gemm.sizes
        scales = dict.fromkeys(each.value for each in gemm.parameters if each.value.type.rank > 2)
        size = sum(map(_bytes_in, scales), _bytes_in(gemm.rhs))
        if gemm.choices is not None:  # each is a row, and reads at most one matrix
            rows = [Index.product(dims(gemm.choices))]
            size = size // (stack := gemm.rhs.type.shape[0]) * rows[-1].min(stack)
        yield _Work(Index.product(rows) * gemm.place.columns * k // (4 if gemm.is_winograd else 1), size, gemm.rhs)
    for op in Attention.all_in(kernel):
        pairs, keys, band = op.queries * op.keys, op.keys, op.band
        if band:
            keys = keys.less(band.first_key(Index(0), op.queries, op.keys))
            last = op.queries.less(1), op.queries, op.keys
            seen = band.stop_key(*last).less(band.first_key(*last))  # by the last query, and a triangle is left out
            corner = seen.less(band.stop_key(Index(0), op.queries, op.keys))
            pairs = (op.queries * seen).less(corner * corner // 2)
        row = Index.product(op.heads) * (op.depth + op.width)
        yield _Work(row * op.group * pairs, row * keys * bytes_of(element_of(op.k.flat)), op.k.flat)


def _operands(kernel: func.FuncOp) -> Iterator[_Work]:
    buffers = (each for op in find_all(kernel, linalg.GenericOp) for each in op.operands)
    for buffer in dict.fromkeys(each for each in buffers if isinstance(each.type, ir.MemRefType)):
        if isinstance(root_of(buffer).owner, ir.Block):
            yield _Work(Index(0), _bytes_in(buffer), buffer)
