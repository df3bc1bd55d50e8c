"""Moves an image's channels in memory, several times as fast as PyTorch's own copy does."""

import functools

import torch

from .. import ops
from ..graph.graph import Graph
from .tensor_layer import TensorLayer
from .tensors import NAMES

_WORTH_A_CALL = 1 << 13  # elements


def row_major(tensor: torch.Tensor) -> torch.Tensor:
    """Returns the tensor with row-major strides, even on axes of size 1.

    PyTorch's next op may choose its own memory format from those.
    """
    return tensor.contiguous().flatten().view(tensor.shape)


def with_channels_last(image: torch.Tensor) -> torch.Tensor:
    """Turns `[N, C, sizes...]` into `[N, sizes..., C]`."""
    moved = image.movedim(1, -1)
    return _turned(image.flatten(2)).view(moved.shape) if _is_to_be_turned(image, moved) else moved


def with_channels_first(image: torch.Tensor) -> torch.Tensor:
    """Returns `[N, C, sizes...]` as `row_major` does, but faster if its memory has the channels last."""
    moved = image.movedim(1, -1)
    return _turned(moved.flatten(1, -2)).view(image.shape) if _is_to_be_turned(moved, image) else row_major(image)


def _is_to_be_turned(source: torch.Tensor, wanted: torch.Tensor) -> bool:
    is_large = source.numel() >= _WORTH_A_CALL and source.dtype in NAMES and source.is_cpu
    return bool(is_large and not wanted.is_contiguous() and source.is_contiguous())


def _turned(matrices: torch.Tensor) -> torch.Tensor:
    return _transposer(matrices.dtype, torch.get_num_threads())(matrices)[0]


@functools.cache
def _transposer(dtype: torch.dtype, threads: int) -> TensorLayer:
    graph = Graph()
    graph.output(ops.transpose(graph.input("input", ("N", "rows", "columns"), NAMES[dtype]), (0, 2, 1)))
    return TensorLayer(graph)
