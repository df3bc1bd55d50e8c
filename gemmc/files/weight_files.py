"""Which safetensors file a model's folder or repository says holds its weights."""

from typing import Any

from ..passes.core.errors import Error


class NoSafetensors(Error):
    """Raised when a folder or a repository has no safetensors, though it may have weights in another format."""


def named_weights(config: dict[str, Any]) -> str | None:
    """Returns the file or index that config.json names, if any. It is preferred to the usual names."""
    named = config.get("transformers_weights")
    if named is None or (isinstance(named, str) and named.endswith((".safetensors", ".safetensors.index.json"))):
        return named
    raise Error(f"transformers_weights in config.json is {named!r:.200}, not a .safetensors file or an index of such")
