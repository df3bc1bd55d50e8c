"""`gemmc.torch.from_pretrained`."""

import os
from collections.abc import Iterable
from typing import Any

import torch

from ..files import open_weights
from ..files.locations import locate
from ..passes.support.errors import Error
from .filling import fill
from .scheme import Scheme
from .tensors import DTYPES, FLOAT_DTYPES


def from_pretrained(
    name_or_path: str | os.PathLike[str],
    *,
    weights: str | None = None,
    activations: str | None = None,
    group_size: int | None = None,
    skip: str | Iterable[str] = (),
    dtype: torch.dtype | str = torch.float32,
    gguf_file: str | None = None,
    revision: str | None = None,
) -> Any:
    """A Transformers model with its linear layers converted, each as it is read.

    `name_or_path` is a folder of safetensors, a .gguf file or a name on the Hugging Face hub. `gguf_file` picks a file
    from a folder or the hub. Weights that come quantized keep their codes; for the others, the first four options are
    those of `optimize`. `dtype` is that of the activations, and of the tensors that are not converted.
    """
    Scheme.checked(weights, activations, group_size, has_codes=True)  # before any download
    chosen = DTYPES.get(dtype, getattr(torch, dtype, None)) if isinstance(dtype, str) else dtype
    if chosen not in FLOAT_DTYPES:
        raise Error(f"dtype must be torch.float32, torch.bfloat16 or torch.float16, not {dtype!r:.60}")
    try:
        from .checkpoints import open_checkpoint
    except ModuleNotFoundError as error:
        raise Error(f"from_pretrained needs the package {error.name}; pip install 'gemmc[transformers]'") from None

    model, tensors = open_checkpoint(open_weights(locate(name_or_path, gguf_file, revision=revision)), chosen)
    has_codes = any(entry.is_quantized for entry in tensors._entries.values())
    fill(model, tensors, Scheme.checked(weights, activations, group_size, has_codes), skip)
    model.name_or_path = model.config.name_or_path = str(name_or_path)
    return model.eval().requires_grad_(False)
