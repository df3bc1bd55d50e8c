"""Lowers the decoding of a panel to the vector code that the micro-kernel would otherwise run for each row tile.

    gemmc.decode(%codes : memref<1x96x64x1xi32>, %wide : memref<1x384x64x2xbf16>)

    scf.for %step = 0 to 96 { 4 loads, 16 shifts and lookups, 16 stores }

If it applies scales too, a loop over their blocks goes round that one, and loads them.
"""

from ..dialect.micro_kernel import PanelDecode
from ..ir.annotations import target_of
from ..ir.base import Pass
from ..ir.buffers import merge_inner_axes
from ..ir.index import Index, Span, blocks, dim, loop, values
from ..ir.mlir import instead_of, ir, vector
from ..machine.instruction import Instruction
from .decoding import decode_step
from .rescaling import Rescaler


class LowerDecode(Pass, needs_target=True):
    """Lower the decoding of packed weights into a buffer to vector loads, conversions and stores."""

    def run(self, module: ir.Module) -> None:
        for decode in PanelDecode.all_in(module):
            with instead_of(decode.op):
                _Decoder(decode, target_of(module).as_run(decode.plan.instruction)).emit()


class _Decoder:
    def __init__(self, decode: PanelDecode, instruction: Instruction) -> None:
        assert decode.encoding.layout is not None
        self.decode, self.instruction, self.group = decode, instruction, decode.encoding.layout.group
        self.codes, self.wide = merge_inner_axes(decode.panel), merge_inner_axes(decode.wide)
        self.rescaler = Rescaler(decode.op.decode, decode.parameters, instruction.lanes) if decode.block else None

    def emit(self) -> None:
        depth, block = dim(self.decode.panel, 1), self.decode.block
        if not block:
            self._steps(Span.whole(depth), Index(0), slice(None))
            return
        steps, in_a_step = max(block // self.group, 1), max(self.group // block, 1)
        with blocks(depth, steps) as span:
            for number in range(in_a_step):
                self._steps(
                    span, span.offset // steps * in_a_step + number, slice(number * block, (number + 1) * block)
                )

    def _steps(self, span: Span, block: Index, part: slice) -> None:
        """Decodes that part of each of the stored steps, which is all in one block."""
        instruction, rescaler = self.instruction, self.rescaler
        steps, columns = self.group // instruction.group, range(0, self.decode.plan.tile[1], instruction.lanes)
        scales = rescaler.by_column(block, columns) if rescaler else {}
        with loop(span.offset, span.offset + span.size) as stored:
            decoded = decode_step(self.codes, stored.index, self.decode.encoding, instruction, part)
            for step, vectors in enumerate(decoded, (part.start or 0) // instruction.group):
                known = dict(scales)
                for column, weights in zip(columns, vectors, strict=True):
                    weights = rescaler.apply(block, (0, column), weights, None, known) if rescaler else weights
                    place = [0, stored.index * steps + step, column * instruction.group]
                    vector.store(weights, self.wide, values(place))
