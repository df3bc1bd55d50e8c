"""A converted `nn.LSTM`."""

import itertools
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence

from .. import ops
from ..graph.graph import Graph
from ..graph.values import Value
from ..passes.core.errors import Error
from ..passes.core.sizes import spell
from . import operators
from .calls import is_traced, needs_pytorch, outside_graphs
from .converted import Converted, autocast
from .lstm_weights import name_suffix, weight_shapes
from .matrix import WeightMatrix
from .tensor_layer import TensorLayer
from .tensors import NAMES

Cell = Callable[[int, Tensor, Tensor, Tensor], Sequence[Tensor]]  # one layer in one direction, by its number


class PackedLSTM:
    def __init__(self, matrices: Sequence[Value], directions: int, dtype: torch.dtype, has_biases: bool) -> None:
        """Compiles a cell for each layer and direction. `matrices` are in PyTorch's order."""
        self._cells, given = list[TensorLayer](), iter(matrices)
        for w_ih, w_hh in zip(given, given, strict=True):
            graph, (gates, width), name = Graph(), w_hh.shape, NAMES[dtype]
            x = graph.input("input", ("T", "B", w_ih.shape[1]), name)
            h0, c0 = (graph.input(state, ("B", width), name) for state in ("h0", "c0"))
            bias = (
                graph.input("bias_ih", (gates,), name) + graph.input("bias_hh", (gates,), name) if has_biases else None
            )
            graph.output(*ops.lstm(x, h0, c0, w_ih, w_hh, bias, reverse=len(self._cells) % directions == 1))
            self._cells.append(TensorLayer(graph))
        self.layers = [cell.layer for cell in self._cells]

    def __call__(self, number: int, x: Tensor, h: Tensor, c: Tensor, biases: Sequence[Tensor]) -> list[Tensor]:
        return self._cells[number](x, h, c, *biases)


def run_stack(
    cell: Cell, x: Tensor, h0: Tensor, c0: Tensor, directions: int, dropout: float = 0
) -> tuple[Tensor, Tensor, Tensor]:
    """Runs every layer and direction on x, which has time first. Returns y, and the last h and c of each."""
    hs, cs = [], []
    for first in range(0, len(h0), directions):
        x = nn.functional.dropout(x, dropout) if first and dropout else x
        results = [cell(number, x, h0[number], c0[number]) for number in range(first, first + directions)]
        x = results[0][0] if directions == 1 else torch.cat([y for y, _, _ in results], -1)
        hs += [h for _, h, _ in results]
        cs += [c for _, _, c in results]
    return x, torch.stack(hs), torch.stack(cs)


class LSTM(Converted[PackedLSTM]):
    """What an LSTM also is once `gemmc.torch.optimize` has converted it."""

    __module__ = "gemmc.torch"  # as pickles of format 1 name it

    @staticmethod
    def converts(base: type) -> bool:
        return base is torch.nn.LSTM

    def forward(self, input: Any, hx: tuple[Tensor, Tensor] | None = None) -> tuple[Any, tuple[Tensor, Tensor]]:
        biases = [name for name in self._flat_weights_names if name.startswith("bias")]
        tensors = input.data if isinstance(input, PackedSequence) else input, *(hx or ())
        if any(needs_pytorch(each) for each in tensors) or not self._is_usual(self.weight_names(self), biases):
            return self._by_pytorch(input, hx)
        if isinstance(input, PackedSequence):
            return self._on_sequences(input, hx)
        if input.ndim not in (2, 3):
            raise Error(f"a converted LSTM's input has shape {spell(input.shape)}; expected 2 or 3 axes")
        if input.ndim == 2:
            y, h, c = self._run(self._cell, input.unsqueeze(1), 1, hx and (hx[0].unsqueeze(1), hx[1].unsqueeze(1)))
            return y.squeeze(1), (h.squeeze(1), c.squeeze(1))
        x = input.transpose(0, 1) if self.batch_first else input
        y, h, c = self._run(self._cell, x, x.shape[1], hx)
        return y.transpose(0, 1) if self.batch_first else y, (h, c)

    def _on_sequences(self, input: PackedSequence, hx: Any) -> tuple[PackedSequence, tuple[Tensor, Tensor]]:
        def reordered(states: Any, order: Tensor | None) -> Any:
            return states if states is None or order is None else tuple(each.index_select(1, order) for each in states)

        runs = [(len(list(steps)), batch) for batch, steps in itertools.groupby(input.batch_sizes.tolist())]
        y, h, c = self._run(partial(self._in_runs, runs), input.data, runs[0][1], reordered(hx, input.sorted_indices))
        return input._replace(data=y), reordered((h, c), input.unsorted_indices)

    def _in_runs(self, runs: list[tuple[int, int]], number: int, data: Tensor, h: Tensor, c: Tensor) -> list[Tensor]:
        """Runs one cell on packed sequences, with a call for each run of steps that the same sequences last through."""
        parts, order = (
            list(data.split([steps * batch for steps, batch in runs])),
            -1 if number % self._directions else 1,
        )
        for position, (steps, batch) in list(enumerate(runs))[::order]:
            y, new_h, new_c = self._cell(number, parts[position].unflatten(0, (steps, batch)), h[:batch], c[:batch])
            parts[position], h, c = y.flatten(0, 1), torch.cat([new_h, h[batch:]]), torch.cat([new_c, c[batch:]])
        return [torch.cat(parts), h, c]

    def _run(self, cell: Cell, x: Tensor, batch: int, hx: Any) -> tuple[Tensor, Tensor, Tensor]:
        shape = self.num_layers * self._directions, batch, self.hidden_size
        h0, c0 = (x.new_zeros(shape),) * 2 if hx is None else hx
        if h0.shape != shape or c0.shape != shape:
            raise Error(
                f"a converted LSTM's h0 and c0 are {spell(h0.shape)} and {spell(c0.shape)}; expected {spell(shape)}"
            )
        run = partial(run_stack, cell, directions=self._directions, dropout=self.dropout * self.training)
        return autocast(run, self.weight_ih_l0.dtype, x, h0, c0) if torch.is_autocast_enabled("cpu") else run(x, h0, c0)

    def _cell(self, number: int, x: Tensor, h: Tensor, c: Tensor) -> Sequence[Tensor]:
        suffix = name_suffix(number, self._directions)
        biases = [self._parameters[f"bias_ih{suffix}"], self._parameters[f"bias_hh{suffix}"]] if self.bias else []
        if not is_traced():
            return self._by_kernel(number, x, h, c, biases)
        weights = [self._parameters[name] for name in self.weight_names(self)]
        operands = [operators.operand(each) for each in weights]
        return operators.lstm(x, h, c, operands, biases, self._key, operators.trained(*weights), number)

    @outside_graphs
    def _by_kernel(self, number: int, x: Tensor, h: Tensor, c: Tensor, biases: list[Tensor]) -> Sequence[Tensor]:
        """Runs one cell's kernel.

        Dynamo may skip an LSTM's own methods, and yet would trace the code below them that handles addresses.
        """
        return self._current()(number, x, h, c, biases)

    @property
    def _directions(self) -> int:
        return 2 if self.bidirectional else 1

    @staticmethod
    def weight_names(module: Any) -> list[str]:
        return [name for name in module._flat_weights_names if name.startswith("weight")]

    def _settings(self) -> object:
        return self.input_size, self.hidden_size, self.num_layers, self.bidirectional, self.bias, self.proj_size

    def _compile(self, matrices: list[WeightMatrix]) -> PackedLSTM:
        named, dtype = dict(zip(self.weight_names(self), matrices, strict=True)), matrices[0].layout.dtype
        found = {name: (each.layout.shape, each.layout.dtype) for name, each in named.items()}
        expected = {name: (shape, dtype) for name, shape in weight_shapes(vars(self)).items()}
        if found != expected or self.proj_size or bool(self.bias) != ("bias_ih_l0" in self._parameters):
            raise Error("a converted LSTM's weights no longer fit its settings or each other; make a new LSTM")
        return PackedLSTM([each.held().value() for each in matrices], self._directions, dtype, self.bias)
