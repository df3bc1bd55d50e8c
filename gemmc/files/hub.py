"""Fetches a model's files from the Hugging Face hub. It asks by name, since not every mirror can list a repository."""

import re
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from huggingface_hub import hf_hub_download
from huggingface_hub.errors import EntryNotFoundError

from ..passes.support.errors import Error
from .contents import read_json

_SETTINGS = "config.json", "generation_config.json", "quantize_config.json", "quant_config.json"

Fetch = Callable[[str], Path]


def download(name: str, file: str | None, revision: str | None) -> Path:
    """The folder that then holds `file`, or by default the safetensors and their settings."""

    def fetch(file: str) -> Path:
        return Path(hf_hub_download(name, file, revision=revision))

    try:
        files = _with_other_parts(file) if file else _safetensors(fetch)
        *_, last = map(fetch, files)
    except Exception as error:  # the hub's client raises its own errors, and its HTTP library's
        reason = next(iter(str(error).strip().splitlines()), type(error).__name__)
        raise Error(f"{name!r} is not a file here, and cannot be fetched from the Hugging Face hub: {reason}") from None
    return last.parents[files[-1].count("/")]


def _with_other_parts(file: str) -> list[str]:
    if not (split := re.fullmatch(r"(.*)-\d{5}(-of-(\d{5})\.gguf)", file)):
        return [file]
    return [file, *(f"{split[1]}-{part + 1:05}{split[2]}" for part in range(int(split[3])))]


def _safetensors(fetch: Fetch) -> list[str]:
    """Their names. It fetches the small files that give them."""

    def optional(file: str) -> Path | None:
        with suppress(EntryNotFoundError):
            return fetch(file)
        return None

    settings = {file: read_json(path) for file in _SETTINGS if (path := optional(file))}
    if not optional("model.safetensors"):
        if index := optional("model.safetensors.index.json"):
            return [index.name, *dict.fromkeys(read_json(index).get("weight_map", {}).values())]
        if gptq := settings.get("quantize_config.json"):
            usual = f"gptq_model-{gptq.get('bits')}bit-{gptq.get('group_size')}g"
            return [f"{gptq.get('model_file_base_name') or usual}.safetensors"]
    return ["model.safetensors"]
