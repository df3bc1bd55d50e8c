"""Finds a GGUF architecture in the tables of the `gguf` package and of Transformers."""

import re
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import gguf
import transformers
from transformers.integrations.ggml import GGUF_CONFIG_DEFAULTS_MAPPING, GGUF_CONFIG_MAPPING
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from ...passes.core.errors import Error


class Conventions(NamedTuple):
    """What llama.cpp or its converter does for an architecture, and neither the file nor a table tells."""

    rotates_neighbours: bool = False  # so the converter reorders the rows of queries and keys
    adds_one_to_norms: bool = False
    interleaves_gates: bool = False  # in Transformers, whose experts are then [E, K, N] too
    window_period: int | None = None  # every so many layers, one has no sliding window. With 0, all have one.
    window: int | None = 0  # if the file names none. With None, it must.
    layers_with_wide_scale: int = 0  # the model of this depth scales its scores by width / heads, not by a head's size
    type_with_experts: str | None = None


_CONVENTIONS = {
    "llama": Conventions(rotates_neighbours=True, type_with_experts="mixtral"),
    "gemma2": Conventions(adds_one_to_norms=True, window_period=2, window=4096, layers_with_wide_scale=46),
    "gemma3": Conventions(adds_one_to_norms=True, window_period=6, layers_with_wide_scale=62),
    "gpt-oss": Conventions(interleaves_gates=True, window_period=2, window=None),
    "phi3": Conventions(window_period=0),
}
_NUMBERS = {name: number for number, name in gguf.MODEL_ARCH_NAMES.items()}
# Keys that Transformers' tables leave out for some architectures. Each applies if the configuration has the setting.
_FURTHER_SETTINGS = {
    "expert_count": "num_local_experts",
    "expert_used_count": "num_experts_per_tok",
    "expert_feed_forward_length": "moe_intermediate_size",
    "expert_shared_feed_forward_length": "shared_expert_intermediate_size",
    "attn_logit_softcapping": "attn_logit_softcapping",
    "final_logit_softcapping": "final_logit_softcapping",
}
_SIZES = "context_length", "block_count", "embedding_length", "feed_forward_length", "attention.head_count_kv"
EPSILONS = "attention.layer_norm_rms_epsilon", "attention.layer_norm_epsilon"


class Architecture(NamedTuple):
    number: gguf.MODEL_ARCH
    conventions: Conventions
    settings: dict[str, str]  # the name in config.json of each key of the metadata
    fixed: dict[str, Any]  # settings that are the same for every file
    usual: Any  # the default configuration, which shows what the model's class can do


def architecture_of(metadata: Mapping[str, Any]) -> Architecture:
    name = metadata.get("general.architecture")
    if not isinstance(name, str) or not (found := _find(name, bool(metadata.get(f"{name}.expert_count")))):
        known = sorted(each for each in _NUMBERS if _find(each, False))
        raise Error(f"its architecture is {name!r:.60}; from_pretrained knows {', '.join(known)}")
    return found


def _find(name: str, has_experts: bool) -> Architecture | None:
    """Returns None unless both libraries know the architecture, and it is a decoder that gemmc can fill."""
    if name not in _NUMBERS or not (listed := _spelled_in(GGUF_CONFIG_MAPPING, name)):
        return None
    conventions, classes = _CONVENTIONS.get(name, Conventions()), MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
    types = conventions.type_with_experts if has_experts else None, f"{listed}_text", listed
    if not (model_type := next((each for each in types if each in classes), None)):
        return None
    usual = transformers.CONFIG_MAPPING[model_type](bos_token_id=None, eos_token_id=None)
    table = _FURTHER_SETTINGS | GGUF_CONFIG_MAPPING[listed]
    settings = {key: setting for key, setting in table.items() if setting and hasattr(usual, setting)}
    is_rotary_decoder = (
        getattr(usual, "rope_parameters", None)
        and all(key in settings for key in _SIZES)
        and any(key in settings for key in EPSILONS)
        and table.get("attention.key_length", "head_dim") == "head_dim"  # and not that of only some layers
    )
    if not is_rotary_decoder or (name not in _CONVENTIONS and _has_changed_tensors(name)):
        return None
    fixed = {"architectures": [classes[model_type]], **GGUF_CONFIG_DEFAULTS_MAPPING.get(listed, {})}
    return Architecture(_NUMBERS[name], conventions, settings, fixed, usual)


def _spelled_in(names: Iterable[str], name: str) -> str | None:
    """Finds llama.cpp's name among Transformers', which has `qwen3_moe` for `qwen3moe` and `gpt_oss` for `gpt-oss`."""
    return {re.sub("[-_]", "", each): each for each in names}.get(re.sub("[-_]", "", name))


def _has_changed_tensors(name: str) -> bool:
    """Whether Transformers knows the converter to do more to the tensors than to rename them and stack experts."""
    from transformers.modeling_gguf_pytorch_utils import TENSOR_PROCESSORS

    return TENSOR_PROCESSORS.get(_spelled_in(TENSOR_PROCESSORS, name)) not in (None, TENSOR_PROCESSORS["qwen3moe"])
