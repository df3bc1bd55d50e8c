"""A folder's quantization settings, and which of GPTQ's and AWQ's change what the tensors mean."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ..passes.core.errors import Error, require_count
from ..passes.core.integers import ceildiv
from ..passes.core.limits import MAX_DIMENSION
from .contents import read_json

QUANTIZERS_FILES = "quantize_config.json", "quant_config.json"
FORMAT_KEYS = "checkpoint_format", "format", "version"

_SYNONYMS = {"w_bit": "bits", "wbits": "bits", "q_group_size": "group_size", "method": "quant_method"}
_MUST_AGREE = {"quant_method", "bits", "group_size", *FORMAT_KEYS}
_OBEYED = {*_MUST_AGREE, "is_marlin_format", "desc_act", "zero_point", "dynamic", "meta", "autoround_version"}
_HARMLESS = {
    # Which layers are packed, and round what zero point. The tensors show both.
    "sym", "lm_head", "modules_to_not_convert", "modules_in_block_to_quantize", "block_name_to_quantize",
    "quant_block_list", "to_quant_block_names", "supported_types", "scale_dtype",
    # How AutoGPTQ, GPTQModel and Optimum chose the codes.
    "damp_percent", "damp_auto_increment", "true_sequential", "static_groups", "act_group_aware", "mse", "hessian",
    "gptaq", "foem", "fallback", "smooth", "smoother", "pack_impl", "dataset", "tokenizer", "batch_size",
    "pad_token_id", "model_seqlen", "module_name_preceding_first_block", "cache_block_outputs", "model_name_or_path",
    "model_file_base_name",
    # How AutoRound did. The act_ keys apply only if act_bits is below 16.
    "provider", "iters", "lr", "minmax_lr", "nsamples", "seqlen", "train_bs", "gradient_accumulate_steps", "amp",
    "low_gpu_mem_usage", "enable_minmax_tuning", "enable_quanted_input", "use_quant_input", "enable_norm_bias_tuning",
    "act_data_type", "act_group_size", "act_sym", "act_dynamic", "static_attention_granularity",
    "static_kv_granularity",
    # Which kernels Transformers runs.
    "use_exllama", "disable_exllama", "exllama_config", "use_cuda_fp16", "max_input_length", "do_fuse",
    "fuse_max_seq_len", "modules_to_fuse",
}  # fmt: skip
# Keys that are harmless with these values alone.
_NEUTRAL: dict[str, tuple[Any, ...]] = {
    "pack_dtype": ("int32", "torch.int32"),
    "data_type": ("int", "int_sym", "int_asym"),
    "act_bits": (16, 32),
    "rotation": (False,),
    "adapter": ({},),
}
_FOR_ONE_LAYER = {"bits", "group_size", "desc_act"}


def quantization_settings(folder: Path) -> dict[str, Any]:
    """Returns what config.json and the quantizers' own files say, as one dict. It is empty for a model in floats.

    Older files name no `quant_method`. It is filled in where their keys or their file's name show it.
    """
    config = read_json(described := folder / "config.json")
    inner = text if isinstance(text := config.get("text_config"), dict) else {}
    stated = config.get("quantization_config") or inner.get("quantization_config") or config.get("compression_config")
    if not isinstance(stated := stated or {}, dict):
        raise Error(f"quantization_config in {described} is not a JSON object")
    if stated.get("quant_method") == "gemmc":
        return stated
    sources = {"config.json": stated} | {name: read_json(folder / name) for name in QUANTIZERS_FILES}
    settings = _merged(sources, folder)
    method = settings.get("quant_method") or _implied_method(sources)
    return settings | ({"quant_method": str(method).lower()} if method else {})


def _merged(sources: dict[str, dict[str, Any]], folder: Path) -> dict[str, Any]:
    """Merges the settings of several files. The first to give a key decides it, and nulls are ignored."""
    settings, origins = dict[str, Any](), dict[str, str]()
    for file, source in sources.items():
        for spelling, value in ((spelling, value) for spelling, value in source.items() if value is not None):
            key = _SYNONYMS.get(spelling.lower(), spelling.lower())
            first, origin = settings.setdefault(key, value), origins.setdefault(key, file)
            if key in {*_MUST_AGREE, *_NEUTRAL} and _plain(value) != _plain(first):
                raise Error(f"{folder / file} has {spelling} {value!r:.60}, but {origin} {first!r:.60}")
    return settings


def _plain(value: Any) -> Any:
    return value.lower().removeprefix("torch.") if isinstance(value, str) else value


def _implied_method(sources: dict[str, dict[str, Any]]) -> str | None:
    keys = {key for source in sources.values() for key in source}
    if keys & {"load_in_4bit", "load_in_8bit"}:
        return "bitsandbytes"
    if keys & {"w_bit", "zero_point"}:
        return "awq"
    return "gptq" if "desc_act" in keys or sources["quantize_config.json"] else None


def require_understood(settings: dict[str, Any]) -> None:
    """Refuses any key of a GPTQ or AWQ configuration that is neither obeyed nor known to be harmless."""
    if _plain(settings.get("backend")) == "llm-awq":  # any other names a kernel, not a layout
        raise Error("its backend is 'llm-awq', which has a layout of its own; gemmc reads AWQ's gemm layout")
    require_known(settings, {*_OBEYED, *_HARMLESS, "backend"}, _NEUTRAL, "its quantization config")
    for pattern, override in _overrides(settings).items():
        require_known(override, _FOR_ONE_LAYER | _HARMLESS, _NEUTRAL, f"the dynamic setting {pattern!r:.80}")


def require_known(settings: dict[str, Any], known: set[str], only: Mapping[str, tuple[Any, ...]], where: str) -> None:
    """Refuses any key that is not null, unless it is `known` or has one of the values that `only` gives it."""
    for key, value in settings.items():
        if value is None or key in known or value in only.get(key, ()):
            continue
        reason = "which gemmc cannot obey" if key in only else "a key that gemmc does not know"
        advice = "" if key in only else "; remove it if it does not change what the model computes"
        raise Error(f"{where} sets {key:.80} to {value!r:.60}, {reason}{advice}")


def _overrides(settings: dict[str, Any]) -> dict[str, dict[str, Any]]:
    """Returns GPTQModel's settings by pattern of layer names, less the `-:` patterns, which leave layers in floats."""
    if not isinstance(dynamic := settings.get("dynamic") or {}, dict):
        raise Error(f"its dynamic is {dynamic!r:.60}, not a JSON object")
    overrides = {pattern: override or {} for pattern, override in dynamic.items() if not pattern.startswith("-:")}
    if not all(isinstance(override, dict) for override in overrides.values()):
        raise Error("its dynamic must give a JSON object for each pattern")
    return overrides


def layer_settings(settings: dict[str, Any]) -> list[dict[str, Any]]:
    """Returns each distinct `bits`, `group_size` and `desc_act` that some layer may have.

    A layer's shapes choose among them. The patterns are never run, since matching one can take any time.
    """
    changed = (settings | override for override in ({}, *_overrides(settings).values()))
    choices = ({key: each.get(key) for key in _FOR_ONE_LAYER} for each in changed)
    return list({repr(choice): choice for choice in choices}.values())


def group_size(choices: list[dict[str, Any]], k: int, groups: int, has_index: bool = False) -> int | None:
    """Returns the configuration's group size that fits a layer, if it states one.

    Without g_idx, nothing else can tell that the last group is short.
    """
    stated = [choice["group_size"] for choice in choices]
    sizes = {
        k if size == -1 else min(k, require_count("the configuration's group_size", size, MAX_DIMENSION))
        for size in stated
        if size is not None
    }
    fitting = sorted(size for size in sizes if ceildiv(k, size) == groups)
    if not fitting and None not in stated:
        spelled = " or ".join(map(str, dict.fromkeys(stated)))
        raise Error(f"the configuration's group_size is {spelled:.60}, but the layer has {groups} groups for K = {k}")
    if len(fitting) > 1 and not has_index:
        raise Error(f"its dynamic settings allow a group_size of {fitting[0]} or {fitting[1]}, and it has no g_idx")
    return fitting[0] if len(fitting) == 1 else None
