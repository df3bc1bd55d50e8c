"""`gemmc.torch.from_pretrained`."""

import os
from collections.abc import Iterable
from typing import Any

import torch

from ...passes.core.errors import Error
from ...weights.precision import Precision, checked_patterns
from ..tensors import DTYPES, FLOAT_DTYPES


def from_pretrained(
    name_or_path: str | os.PathLike[str],
    *,
    weights: str | None = None,
    activations: str | None = None,
    group_size: int | None = None,
    skip: str | Iterable[str] = (),
    dtype: torch.dtype | str | None = None,
    model_class: type | None = None,
    gguf_file: str | None = None,
    **options: Any,
) -> Any:
    """Loads a Transformers model, and converts each layer as it is read.

    `name_or_path` is a folder, a .gguf file or a name on the Hugging Face hub. `gguf_file` picks a file from a folder
    or the hub. Weights that come quantized keep their codes; for the others, the first four options are those of
    `optimize`. A folder that a converted model saved needs no options. `dtype` is that of the activations, and of the
    tensors that are not converted. `model_class` and the other options are Transformers' own.
    """
    scheme = Precision.checked(weights, activations, group_size, has_codes=True)  # before any download
    chosen = DTYPES.get(dtype, getattr(torch, dtype, dtype)) if isinstance(dtype, str) else dtype
    if chosen not in (None, "auto", *FLOAT_DTYPES):
        raise Error(f"dtype must be 'auto', torch.float32, torch.bfloat16 or torch.float16, not {dtype!r:.60}")
    try:
        from .opening import Request, open_model
    except ModuleNotFoundError as error:
        raise Error(f"from_pretrained needs the package {error.name}; pip install 'gemmc[transformers]'") from None
    request = Request(scheme, checked_patterns(skip), chosen, model_class, gguf_file, options)
    return open_model(name_or_path, request).eval().requires_grad_(False)
