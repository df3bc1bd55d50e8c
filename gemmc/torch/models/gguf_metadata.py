"""A GGUF model's metadata, read so that no key goes unnoticed."""

import math
from collections.abc import Mapping
from typing import Any

from ...files.contents import Entry
from ...passes.core.errors import Error, require_count
from ...passes.core.limits import MAX_DIMENSION

# These describe the file, its origin and its tokenizer.
_DESCRIPTIVE = "GGUF.", "general.", "tokenizer.", "split.", "quantize.", "imatrix.", "training.", "mradermacher."
# Keys that take no effect in an architecture that has not taken them.
_HARMLESS = {
    "rope.scaling.finetuned", "rope.freq_base_swa", "attention.layer_norm_epsilon",
    "attention.layer_norm_rms_epsilon", "use_parallel_residual",
}  # fmt: skip
# Keys that are harmless with these values alone. In llama.cpp a scale of 0 is no scale.
_NEUTRAL: dict[str, tuple[Any, ...]] = {
    "attention.causal": (True,),
    "attention.rope_pattern": (True,),
    "tensor_data_layout": ("reference", "Meta AI original pth"),
    **dict.fromkeys(("logit_scale", "embedding_scale", "residual_scale", "expert_weights_scale"), (0, 1)),
    **dict.fromkeys(
        (
            "pooling_type", "nextn_predict_layers", "attn_logit_softcapping",
            "final_logit_softcapping", "attention.clamp_kqv", "attention.max_alibi_bias", "rope.scaling.alpha",
            "expert_group_count", "expert_group_used_count",
        ),
        (0,),
    ),
}  # fmt: skip
_MOST_LAYERS = 1 << 16


class Hyperparameters:
    """The keys under the architecture's prefix. Taking one marks it as obeyed, and `finish` refuses the rest."""

    def __init__(self, metadata: Mapping[str, Any], architecture: str) -> None:
        self._prefix = f"{architecture}."
        self._left = {key: value for key, value in metadata.items() if not key.startswith(_DESCRIPTIVE)}
        self.layers = 0  # until it is known, no array is taken
        self.layers = require_count("block_count", self.count("block_count"), _MOST_LAYERS)

    def take(self, key: str, default: Any = None) -> Any:
        """Returns a key's value, and marks the key as read.

        A key with no default is required. An array must hold the same number for each layer.
        """
        if (value := self._left.pop(self._prefix + key, default)) is None:
            raise Error(f"it lacks {self._prefix}{key}")
        if not isinstance(value, Entry):
            return value
        first, *others = self._numbers(key, value)
        if any(each != first for each in others):
            raise Error(f"its {self._prefix}{key} differs from layer to layer, which from_pretrained cannot obey")
        return first

    def for_each_layer(self, key: str) -> list[Any] | None:
        """Takes a key if it is an array, in which the layers may differ."""
        if not isinstance(self._left.get(self._prefix + key), Entry):
            return None
        return self._numbers(key, self._left.pop(self._prefix + key))

    def _numbers(self, key: str, array: Entry) -> list[Any]:
        if array.kind == "strings" or array.shape != (self.layers,) or not self.layers:
            raise Error(f"its {self._prefix}{key} is an array, but not of a number for each layer")
        return array.read().tolist()

    def count(self, key: str, default: int | None = None) -> int:
        return require_count(self._prefix + key, self.take(key, default), MAX_DIMENSION)

    def real(self, key: str, default: float | None = None) -> float:
        """Takes a key whose value must be a finite number that is not negative."""
        if isinstance(value := self.take(key, default), str | bool) or not 0 <= value < math.inf:
            raise Error(f"{self._prefix}{key} must be a finite number that is not negative, not {value!r:.60}")
        return float(value)

    def require(self, key: str, *allowed: Any) -> None:
        """Refuses the file unless the key is absent, or has one of these values as near as f32 holds it."""
        value = self.take(key, allowed[0])
        if isinstance(value, float):
            value = next(
                (each for each in allowed if type(each) is float and math.isclose(value, each, rel_tol=1e-6)), value
            )
        if value not in allowed:
            self.refuse(key, value, f"takes only {' or '.join(map(repr, allowed))}")

    def refuse(self, key: str, value: Any, limit: str) -> None:
        raise Error(f"its {self._prefix}{key} is {value!r:.60}; from_pretrained {limit}")

    def ignore(self, *keys: str) -> None:
        for key in keys:
            self._left.pop(self._prefix + key, None)

    def finish(self) -> None:
        self.ignore(*_HARMLESS)
        for key, allowed in _NEUTRAL.items():
            self.require(key, *allowed)
        if self._left:
            raise Error(
                f"its metadata has {', '.join(self._left):.200}, which from_pretrained does not know; if that does not "
                "change what the model computes, drop it with gguf-new-metadata --remove-metadata"
            )
