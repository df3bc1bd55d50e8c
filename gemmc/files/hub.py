"""Fetches a model's files from the Hugging Face hub. It asks by name, since not every mirror can list a repository."""

from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from huggingface_hub import hf_hub_download
from huggingface_hub.errors import EntryNotFoundError

from ..passes.support.errors import Error
from .contents import parts_of, read_json

_SETTINGS = "config.json", "generation_config.json", "quantize_config.json", "quant_config.json"

Fetch = Callable[[str], Path]


def download(name: str, file: str | None, revision: str | None) -> Path:
    """The folder that then holds `file`, or by default the safetensors and their settings."""

    def fetch(file: str) -> Path:
        return Path(hf_hub_download(name, file, revision=revision))

    try:
        return _with_other_parts(fetch, file) if file else _safetensors(fetch)
    except Exception as error:  # the hub's client raises its own errors, and its HTTP library's
        reason = next(iter(str(error).strip().splitlines()), type(error).__name__)
        raise Error(f"{name!r} is not a file here, and cannot be fetched from the Hugging Face hub: {reason}") from None


def _with_other_parts(fetch: Fetch, file: str) -> Path:
    folder = fetch(file).parents[file.count("/")]
    for part in parts_of(file):
        if part != file:
            fetch(part)
    return folder


def _safetensors(fetch: Fetch) -> Path:
    def optional(file: str) -> Path | None:
        with suppress(EntryNotFoundError):
            return fetch(file)
        return None

    settings = {file: read_json(path) for file in _SETTINGS if (path := optional(file))}
    if whole := optional("model.safetensors"):
        return whole.parent
    if index := optional("model.safetensors.index.json"):
        for shard in dict.fromkeys(read_json(index).get("weight_map", {}).values()):
            fetch(shard)
        return index.parent
    if gptq := settings.get("quantize_config.json"):
        usual = f"gptq_model-{gptq.get('bits')}bit-{gptq.get('group_size')}g"
        return fetch(f"{gptq.get('model_file_base_name') or usual}.safetensors").parent
    return fetch("model.safetensors").parent  # for the hub's own reason why there is none
