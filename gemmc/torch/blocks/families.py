"""What each kind of block computes before its attention, and after it."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from ... import ops
from ...graph.values import Value
from .stage import Builder


class BlockFamily(NamedTuple):
    attention: str  # the name of that module
    head_size: str  # the name of its attribute
    before: Callable[..., Sequence[Value]]  # gives Q, K and V as `[M, heads, D]`
    after: Callable[[Builder, Any, Value, Value], Value]
    angles: tuple[str, ...] = ()  # what `before` takes from `position_embeddings`
    is_joined: bool = False  # whether `before` gives one value, with the heads of all three


def _in_heads(x: Value, size: int) -> Value:
    return ops.reshape(x, ("M", -1, size))


def _rotated(x: Value, cos: Value, sin: Value) -> Value:
    half = x.shape[-1] // 2
    return x * cos[:, None] + ops.concatenate([-x[..., half:], x[..., :half]], -1) * sin[:, None]


def _before_llama(graph: Builder, block: Any, x: Value, cos: Value, sin: Value) -> list[Value]:
    own, x = block.self_attn, graph.rms_norm(block.input_layernorm, x)
    q, k, v = (_in_heads(graph.linear(each, x), own.head_dim) for each in (own.q_proj, own.k_proj, own.v_proj))
    if hasattr(own, "q_norm"):
        q, k = (
            ops.reshape(graph.rms_norm(norm, ops.reshape(heads, (-1, own.head_dim))), heads.shape)
            for norm, heads in ((own.q_norm, q), (own.k_norm, k))
        )
    return [_rotated(q, cos, sin), _rotated(k, cos, sin), v]


def _after_llama(graph: Builder, block: Any, x: Value, attended: Value) -> Value:
    mlp, x = block.mlp, x + graph.linear(block.self_attn.o_proj, attended)
    normed = graph.rms_norm(block.post_attention_layernorm, x)
    gate = graph.activation(mlp.config.hidden_act, graph.linear(mlp.gate_proj, normed))
    return x + graph.linear(mlp.down_proj, gate * graph.linear(mlp.up_proj, normed))


def _before_bert(graph: Builder, block: Any, x: Value) -> list[Value]:
    own = block.attention.self
    return [_in_heads(graph.linear(each, x), own.attention_head_size) for each in (own.query, own.key, own.value)]


def _after_bert(graph: Builder, block: Any, x: Value, attended: Value) -> Value:
    first, last = block.attention.output, block.output
    x = graph.layer_norm(first.LayerNorm, x + graph.linear(first.dense, attended))
    hidden = graph.activation(block.attention.self.config.hidden_act, graph.linear(block.intermediate.dense, x))
    return graph.layer_norm(last.LayerNorm, x + graph.linear(last.dense, hidden))


def _before_gpt2(graph: Builder, block: Any, x: Value) -> list[Value]:
    return [_in_heads(graph.linear(block.attn.c_attn, graph.layer_norm(block.ln_1, x)), block.attn.head_dim)]


def _after_gpt2(graph: Builder, block: Any, x: Value, attended: Value) -> Value:
    x = x + graph.linear(block.attn.c_proj, attended)
    hidden = graph.linear(block.mlp.c_fc, graph.layer_norm(block.ln_2, x))
    return x + graph.linear(block.mlp.c_proj, graph.activation(block.attn.config.activation_function, hidden))


_LLAMA = BlockFamily("self_attn", "head_dim", _before_llama, _after_llama, angles=("cos", "sin"))
_BERT = BlockFamily("attention.self", "attention_head_size", _before_bert, _after_bert)
_FAMILIES = {
    **dict.fromkeys(["LlamaDecoderLayer", "MistralDecoderLayer", "Qwen2DecoderLayer", "Qwen3DecoderLayer"], _LLAMA),
    **dict.fromkeys(["BertLayer", "RobertaLayer", "XLMRobertaLayer"], _BERT),
    "GPT2Block": BlockFamily("attn", "head_dim", _before_gpt2, _after_gpt2, is_joined=True),
}


def family_of(kind: type) -> BlockFamily | None:
    """Returns the family of a block's class, or None. It does not import Transformers."""
    return _FAMILIES.get(kind.__name__) if kind.__module__.startswith("transformers.models.") else None
