"""PyTorch's fused layers, spelled out before a graph is read, since they would hide their products."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

aten = torch.ops.aten

_PADDING_MASK = 1  # a `mask_type`: it has a row for each sequence, where the others broadcast to the scores


def _multi_head_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    width: int,
    heads: int,
    in_weight: Tensor,
    in_bias: Tensor,
    out_weight: Tensor,
    out_bias: Tensor,
    mask: Tensor | None = None,
    need_weights: bool = True,
    average_weights: bool = True,
    mask_type: int | None = None,
) -> Any:
    """`nn.MultiheadAttention`'s fast path. As there, a mask hides whatever it is not 0 for."""
    if need_weights or query.is_nested:
        return NotImplemented
    projected = (
        functional.linear(x, in_weight[start : start + width], in_bias[start : start + width])
        for start, x in zip(range(0, 3 * width, width), (query, key, value), strict=True)
    )
    q, k, v = (each.unflatten(-1, (heads, width // heads)).transpose(1, 2) for each in projected)
    if mask is not None:
        mask = (mask[:, None, None] if mask_type == _PADDING_MASK else mask) == 0
    attended = functional.scaled_dot_product_attention(q, k, v, mask)
    return functional.linear(attended.transpose(1, 2).flatten(2), out_weight, out_bias), None


def _encoder_layer(x: Tensor, *arguments: Any) -> Any:
    """`nn.TransformerEncoderLayer`'s fast path."""
    if x.is_nested:
        return NotImplemented
    attention, (has_gelu, is_norm_first, eps) = arguments[:6], arguments[6:9]
    *norms, up, down = (arguments[at : at + 2] for at in range(9, 17, 2))
    mask, mask_type, *_ = *arguments[17:], None, None
    options: tuple[Any, ...] = mask, False, False, mask_type

    def attend(x: Tensor) -> Any:
        return _multi_head_attention(x, x, x, *attention, *options)[0]

    def feed_forward(x: Tensor) -> Tensor:
        return functional.linear((functional.gelu if has_gelu else functional.relu)(functional.linear(x, *up)), *down)

    for block, norm in zip((attend, feed_forward), norms, strict=True):
        if is_norm_first:
            x = x + block(functional.layer_norm(x, x.shape[-1:], *norm, eps))
        else:
            x = functional.layer_norm(x + block(x), x.shape[-1:], *norm, eps)
    return x


DECOMPOSITIONS = {
    aten._native_multi_head_attention.default: _multi_head_attention,
    aten._transformer_encoder_layer_fwd.default: _encoder_layer,
}
