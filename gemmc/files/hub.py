"""Fetches a model's files from the Hugging Face hub. It asks by name, since not every mirror can list a repository."""

from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from huggingface_hub import hf_hub_download
from huggingface_hub.errors import EntryNotFoundError

from ..passes.core.errors import Error
from .contents import parts_of, read_json
from .quantization_config import QUANTIZERS_FILES
from .weight_files import NoSafetensors, named_weights

_SETTINGS = "config.json", "generation_config.json", *QUANTIZERS_FILES

Fetch = Callable[[str], Path]


def download(name: str, file: str | None, subfolder: Path, revision: str | None = None, **options: Any) -> Path:
    """Fetches `file`, or the safetensors and their settings, from `subfolder`.

    Returns the repository's local folder.
    """
    roots = set()

    def fetch(file: str) -> Path:
        remote = subfolder / file
        local = Path(hf_hub_download(name, remote.as_posix(), revision=revision, **options))
        roots.add(local.parents[len(remote.parts) - 1])
        return local

    try:
        if file:
            for part in dict.fromkeys([file, *parts_of(str(file))]):
                fetch(part)
        else:
            _fetch_safetensors(fetch)
    except Exception as error:  # the hub's client raises its own errors, and its HTTP library's
        reason = next(iter(str(error).strip().splitlines()), type(error).__name__)
        kind = NoSafetensors if isinstance(error, EntryNotFoundError) and not file else Error
        raise kind(f"{name!r} is not a file here, and cannot be fetched from the Hugging Face hub: {reason}") from None
    if len(roots) > 1:
        raise Error(f"{name!r} changed on the Hugging Face hub while it was fetched; try again, or give a revision")
    return roots.pop()


def _fetch_safetensors(fetch: Fetch) -> None:
    def optional(file: str) -> Path | None:
        with suppress(EntryNotFoundError):
            return fetch(file)
        return None

    settings = {file: read_json(path) for file in _SETTINGS if (path := optional(file))}
    if named := named_weights(settings.get("config.json", {})):
        weights = fetch(named)
    else:
        gptq = settings.get("quantize_config.json", {})
        stem = gptq.get("model_file_base_name") or f"gptq_model-{gptq.get('bits')}bit-{gptq.get('group_size')}g"
        # Asking again for the usual name gives the hub's own reason why there is none.
        last = f"{stem if gptq else 'model'}.safetensors"
        weights = optional("model.safetensors") or optional("model.safetensors.index.json") or fetch(last)
    if weights.suffix == ".json":
        for shard in dict.fromkeys(read_json(weights).get("weight_map", {}).values()):
            fetch(shard)
