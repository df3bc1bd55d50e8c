"""The attention of ONNX Runtime's optimizer. ONNX's own is a function, which `recognize-attention` finds again."""

from collections.abc import Sequence
from typing import Any

from ... import ops
from ...graph.values import Value, constant_array
from ...ops.operands import constant
from ...passes.core.errors import Error
from ...passes.core.sizes import Size
from .. import layers, movement
from ..arithmetic import add, apply, converted, met, subtract, where
from ..contents import listed
from ..facts import facts
from ..movement import positions, reshaped, swapped
from .layers import product
from .quantized import real_product
from .rounding import Round
from .table import contrib


def _in_heads(x: Value, heads: int) -> Value:
    return x if len(x.shape) == 4 else swapped(reshaped(x, (*x.shape[:2], heads, -1)), 1, 2)


def _joined(x: Value) -> Value:
    return reshaped(swapped(x, 1, 2), (x.shape[0], x.shape[2], -1))


def _after(past: Value | None, new: Value) -> Value:
    return new if past is None else movement.concatenated([past, new], 2)


def _columns(whole: Value, sizes: Sequence[int]) -> list[Value]:
    """Splits weights or their parameters into those of Q, K and V. Constants are cut now, and so stay constants."""
    if all(size == 1 for size in whole.shape):
        return [whole] * len(sizes)
    parts = movement.split(whole, -1, sizes)
    if whole._op != "constant":
        return parts
    return [constant(constant_array(whole)[..., sum(sizes[:at]) :][..., :size]) for at, size in enumerate(sizes)]


def _padding(mask: Value | None, q: Value, k: Value, filler: float) -> Value | None:
    """Returns what to add to the scores, for a mask of ones and zeros, of lengths, or of ends and then starts."""
    if mask is None:
        return None
    if len(mask.shape) == 1:
        places, has_starts = positions((1, k.shape[2]), 1), mask.shape[0] == 2 * q.shape[0]
        ends, *starts = (
            movement.unsqueezed(each, 1) for each in movement.split(mask, 0, [q.shape[0]] * (1 + has_starts))
        )
        mask = apply("less", places, ends)
        for each in starts:
            mask = apply("logical_and", mask, apply("greater_equal", places, each))
    if len(mask.shape) > 3:
        raise Error("gemmc does not take a mask of four axes")
    return where(apply("greater", movement.unsqueezed(mask, *range(1, 5 - len(mask.shape))), 0), 0.0, filler)


def _attended(
    q: Value, k: Value, v: Value, mask: Value | None, bias: Value | None, is_causal: int, scale: float, filler: float
) -> Value:
    y = layers.attention(q, k, v, _padding(mask, q, k, filler), bias, causal=bool(is_causal), scale=scale or None)
    return _joined(y)


def _with_past(projected: Sequence[Value], heads: int, past: Value | None, *rest: Any) -> list[Value]:
    q, k, v = (_in_heads(each, heads) for each in projected)
    k, v = (k, v) if past is None else (_after(past[0], k), _after(past[1], v))
    present = movement.concatenated([each[None] for each in (k, v)], 0) if k.shape == v.shape else None
    return [_attended(q, k, v, *rest), present]  # type: ignore[list-item]


@contrib("Attention")
def _attention(
    x: Value,
    w: Value,
    bias: Value | None = None,
    mask: Value | None = None,
    past: Value | None = None,
    added: Value | None = None,
    *,
    num_heads: int,
    unidirectional: int = 0,
    qkv_hidden_sizes: list[int] | None = None,
    scale: float = 0,
    mask_filter_value: float = -10000.0,
    do_rotary: int = 0,
    past_present_share_buffer: int = 0,
    rounding: Round,
) -> list[Value]:
    _refuse_any(do_rotary=do_rotary, past_present_share_buffer=past_present_share_buffer)
    sizes = qkv_hidden_sizes or [facts().fixed(w.shape[1]) // 3] * 3
    projected = [product(x, each, rounding) for each in _columns(w, sizes)]
    projected = projected if bias is None else list(map(add, projected, _columns(bias, sizes)))
    return _with_past(projected, num_heads, past, mask, added, unidirectional, scale, mask_filter_value)


@contrib("QAttention")
def _q_attention(
    x: Value,
    w: Value,
    bias: Value,
    x_scale: Value,
    w_scale: Value,
    mask: Value | None = None,
    x_zero: Value | None = None,
    w_zero: Value | None = None,
    past: Value | None = None,
    *,
    num_heads: int,
    unidirectional: int = 0,
    scale: float = 0,
    mask_filter_value: float = -10000.0,
    do_rotary: int = 0,
    past_present_share_buffer: int = 0,
) -> list[Value]:
    _refuse_any(do_rotary=do_rotary, past_present_share_buffer=past_present_share_buffer)
    sizes = [facts().fixed(w.shape[1]) // 3] * 3
    zeros = [None] * 3 if w_zero is None else _columns(w_zero, sizes)
    parts = zip(_columns(w, sizes), _columns(w_scale, sizes), zeros, _columns(bias, sizes), strict=True)
    projected = [add(real_product(x, x_scale, x_zero, codes, scales, zero), own) for codes, scales, zero, own in parts]
    return _with_past(projected, num_heads, past, mask, None, unidirectional, scale, mask_filter_value)


@contrib("MultiHeadAttention")
def _multi_head_attention(
    q: Value,
    k: Value,
    v: Value,
    bias: Value | None = None,
    mask: Value | None = None,
    added: Value | None = None,
    past_k: Value | None = None,
    past_v: Value | None = None,
    *,
    num_heads: int,
    unidirectional: int = 0,
    scale: float = 0,
    mask_filter_value: float = -10000.0,
) -> list[Value]:
    if bias is not None:
        widths = [facts().fixed(each.shape[-1] * (num_heads if len(each.shape) == 4 else 1)) for each in (q, k, v)]
        q, k, v = (
            each if len(each.shape) == 4 else add(each, own)
            for each, own in zip((q, k, v), _columns(bias, widths), strict=True)
        )
    q, k, v = (_in_heads(each, num_heads) for each in (q, k, v))
    if unidirectional:
        facts().equate(q.shape[2], k.shape[2])
    k, v = _after(past_k, k), _after(past_v, v)
    return [_attended(q, k, v, mask, added, unidirectional, scale, mask_filter_value), k, v]


@contrib("GroupQueryAttention")
def _group_query_attention(
    q: Value,
    k: Value | None,
    v: Value | None,
    past_k: Value | None,
    past_v: Value | None,
    last_places: Value,
    total: Value,
    cos: Value | None = None,
    sin: Value | None = None,
    position_ids: Value | None = None,
    added: Value | None = None,
    *,
    num_heads: int,
    kv_num_heads: int,
    scale: float = 0,
    softcap: float = 0,
    local_window_size: int = -1,
    do_rotary: int = 0,
    rotary_interleaved: int = 0,
    smooth_softmax: int = 0,
) -> list[Value]:
    """Each sequence has its own length, and its new keys follow its own last one. The caches grow by the new ones."""
    _refuse_any(smooth_softmax=smooth_softmax > 0)
    if k is None or v is None:
        heads = [num_heads, kv_num_heads, kv_num_heads]
        q, k, v = movement.split(_in_heads(q, sum(heads)), 1, heads)
    q, k, v = _in_heads(q, num_heads), _in_heads(k, kv_num_heads), _in_heads(v, kv_num_heads)
    batch, count, past = q.shape[0], q.shape[2], 0 if past_k is None else past_k.shape[2]
    [length] = listed(total, "total_sequence_length")
    facts().equate(length, past + count)
    ends = add(reshaped(last_places, (batch, 1)), 1)
    starts = apply("minimum", apply("maximum", subtract(ends, count), 0), past)
    places, keys = add(starts, positions((1, count), 1)), positions((1, past + count), 1)
    if do_rotary and cos is not None and sin is not None:
        turns = places if position_ids is None else position_ids
        q, k = (_rotated(each, turns, cos, sin, rotary_interleaved) for each in (q, k))
    if past_k is not None and past_v is not None:
        k, v = (_with_gap_closed(_after(old, new), starts, past) for old, new in ((past_k, k), (past_v, v)))
    ages = subtract(places[:, None, :, None], keys)
    is_seen = apply("logical_and", apply("greater_equal", ages, 0), apply("less", keys, ends[:, None, None]))
    if local_window_size > 0:
        is_seen = apply("logical_and", is_seen, apply("less", ages, local_window_size))
    return [_joined(layers.attention(q, k, v, is_seen, added, scale=scale or None, soft_cap=softcap or None)), k, v]


def _with_gap_closed(cache: Value, starts: Value, past: Size) -> Value:
    """Moves the rows after the first `past` to where each sequence's own end. Zeros follow them."""
    own, starts = [positions(cache.shape[:3], axis) for axis in range(3)], starts[:, None]
    rows = where(apply("less", own[2], starts), own[2], add(subtract(own[2], starts), past))
    is_inside = apply("less", rows, cache.shape[2])
    return where(is_inside[..., None], movement.picked(cache, [*own[:2], where(is_inside, rows, 0)]), 0)


@contrib("RotaryEmbedding")
def _rotary_embedding(
    x: Value,
    places: Value,
    cos: Value,
    sin: Value,
    *,
    interleaved: int = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
    scale: float = 1,
    is_packed_batching: int = 0,
) -> Value:
    _refuse_any(scale=scale != 1, is_packed_batching=is_packed_batching)
    heads = _in_heads(x, num_heads or facts().fixed(x.shape[-1]) // (2 * facts().fixed(cos.shape[-1])))
    if len(places.shape) < 2:  # the first one's
        places = add(positions((1, heads.shape[2]), 1), reshaped(places, ()))
    half = (rotary_embedding_dim or facts().fixed(heads.shape[-1])) // 2
    y = _rotated(heads, places, cos[:, :half], sin[:, :half], interleaved)
    return y if len(x.shape) == 4 else _joined(y)


def _rotated(x: Value, places: Value, cos: Value, sin: Value, is_interleaved: int) -> Value:
    rows, half = movement.never_negative(places, cos.shape[0]), facts().fixed(cos.shape[-1])
    cos, sin = (movement.unsqueezed(ops.take(each, rows), 1) for each in (cos, sin))
    met(x.shape[:-1], cos.shape[:-1])
    a, b = (
        (x[..., 0 : 2 * half : 2], x[..., 1 : 2 * half : 2])
        if is_interleaved
        else (x[..., :half], x[..., half : 2 * half])
    )
    turned = [a * cos - b * sin, b * cos + a * sin]
    if is_interleaved:
        turned = [reshaped(ops.concatenate([each[..., None] for each in turned], -1), (*x.shape[:-1], -1))]
    return converted(
        movement.concatenated(turned + ([x[..., 2 * half :]] if x.shape[-1] != 2 * half else []), -1), x.dtype
    )


def _refuse_any(**options: int) -> None:
    for name in (name for name, is_set in options.items() if is_set):
        raise Error(f"gemmc does not take its {name}")
