"""A block's two graphs, and the call of the attention between them."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn, strided
from torch.nn.functional import scaled_dot_product_attention

from ...graph.values import Value
from ...passes.core.errors import Error
from ...passes.core.sizes import factors, spell
from ..linear import Linear
from .caches import extend
from .families import BlockFamily
from .stage import Builder, Stage

CACHES = "cache", "past_key_values"  # one argument, as versions of Transformers name it
# The arguments of a block that are used here, or that make no difference without cross-attention.
ARGUMENTS = {
    *CACHES,
    *("hidden_states", "attention_mask", "position_embeddings", "position_ids", "cache_position", "use_cache"),
    *("encoder_hidden_states", "encoder_attention_mask", "kwargs"),
}


class Recipe:
    """A block compiled as two graphs with the attention between them. It does not follow changes to the block."""

    def __init__(self, block: nn.Module, family: BlockFamily) -> None:
        from transformers import DynamicCache, DynamicLayer
        from transformers.integrations.sdpa_attention import sdpa_attention_forward
        from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

        self._cache_type, self._layer_type = DynamicCache, DynamicLayer
        self._attentions, self._usual_sdpa = ALL_ATTENTION_FUNCTIONS, sdpa_attention_forward
        self._family, self._attention = family, block.get_submodule(family.attention)
        first = next(each for each in self._attention.modules() if isinstance(each, Linear))
        self._dtype, self._width = first._current().dtype, first._current().k
        self._head_size = size = getattr(self._attention, family.head_size)

        def before(graph: Builder) -> Sequence[Value]:
            x = graph.input("x", self._width)
            return family.before(graph, block, x, *(graph.input(name, size) for name in family.angles))

        def after(graph: Builder) -> Sequence[Value]:
            return [family.after(graph, block, graph.input("x", self._width), graph.input("attended", self._attended))]

        self.before = Stage(self._dtype, before)
        self._heads = [factors(heads)[0] for _, heads, _ in self.before.shapes]
        self._attended = self._heads[0] * size // (3 if family.is_joined else 1)
        self.after = Stage(self._dtype, after)

    def __call__(self, x: Tensor, arguments: dict[str, Any]) -> Tensor | None:
        """Computes the block's output, or returns None for arguments that it cannot handle."""
        cache = arguments.get("cache", arguments.get("past_key_values"))
        is_known = cache is None or type(cache) is self._cache_type
        shape = self._shape_of(x, self._width)
        if not is_known or arguments.get("encoder_hidden_states") is not None or not shape:
            return None
        (batch, tokens, _), size = shape, self._head_size
        inputs = [x := x.contiguous()]
        angles = arguments.get("position_embeddings") if self._family.angles else ()
        if not isinstance(angles, tuple | list) or len(angles) != len(self._family.angles):
            return None
        for angle in angles:
            if self._shape_of(angle, size) not in ((batch, tokens, size), (1, tokens, size)):
                return None
            inputs.append((angle if batch == 1 else angle.expand(batch, -1, -1)).contiguous())

        projected = [  # with the heads first, as the attention takes them, but a token's heads together in memory
            x.new_empty_strided((batch, heads, tokens, size), (tokens * heads * size, size, heads * size, 1))
            for heads in self._heads
        ]
        self.before(inputs, projected, batch * tokens)
        q, k, v = projected[0].chunk(3, 1) if self._family.is_joined else projected
        if cache is not None:
            k, v = self._with_earlier(cache, k, v)
        attended = self._attend_to(q, k, v, arguments).contiguous()
        if attended.numel() != batch * tokens * self._attended or attended.dtype is not self._dtype:
            raise Error(f"the attention gave {attended.dtype} of shape {spell(attended.shape)} for {spell(x.shape)}")
        self.after([x, attended], [y := torch.empty_like(x)], batch * tokens)
        return y

    def _shape_of(self, x: Any, width: int) -> torch.Size | None:
        """Returns x's shape, or None unless the graphs can take x."""
        is_plain = type(x) is Tensor and x.dtype is self._dtype and x.is_cpu and x.layout is strided
        if not is_plain or x.is_nested or x.is_neg():
            return None
        return shape if len(shape := x.shape) == 3 and shape[2] == width and 0 not in shape else None

    def _with_earlier(self, cache: Any, k: Tensor, v: Tensor) -> Any:
        layers, index = cache.layers, self._attention.layer_idx
        if index < len(layers) and type(layer := layers[index]) is self._layer_type and extend(layer, k, v):
            return layer.keys, layer.values
        return cache.update(k, v, index)

    def _attend_to(self, q: Tensor, k: Tensor, v: Tensor, arguments: dict[str, Any]) -> Tensor:
        (batch, _, tokens, size), mask, scale = q.shape, arguments.get("attention_mask"), self._attention.scaling
        attend = self._attentions["sdpa"]
        if tokens == 1 and mask is None and attend is self._usual_sdpa:
            # The heads that share their keys become the rows of one query, so that the keys are read once.
            return scaled_dot_product_attention(q.view(batch, k.shape[1], -1, size), k, v, scale=scale)
        rest = {name: arguments[name] for name in arguments.keys() - ARGUMENTS}
        return attend(self._attention, q, k, v, mask, scaling=scale, **rest)[0]
