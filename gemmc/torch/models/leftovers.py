"""Refuses a checkpoint that does not fill its model exactly, unless what is missing or left over changes no result."""

import inspect
import re
import warnings
from collections.abc import Collection
from pathlib import Path
from typing import Any

import numpy as np

from ...files.contents import ModelWeights
from ...passes.core.errors import Error
from ...passes.core.sizes import spell
from .description import named_modules, short_name

# Buffers that older versions saved.
_NOT_USED = re.compile(
    r"position_ids$|num_batches_tracked$|rotary_emb\.inv_freq$|(attn|attention)\.(masked_|causal_)?(bias|mask)$"
    r"|^pooler\.|^cls\.seq_relationship\."  # BERT's heads for pretraining
)
_ONLY_FOR_TRAINING = "masked_spec_embed"


class MissingHead(Error):
    """The files hold the whole base model, and none of the rest."""


def require_exact_fit(
    model: Any, found: dict[str, Any], file: ModelWeights | None, path: Path, is_chosen: bool
) -> None:
    """Refuses a checkpoint with missing, unused or misshapen tensors that would change the results.

    `found` is Transformers' account of the loading. `is_chosen` if the user chose the class.
    """
    kind = type(model).__name__
    for name, stored, expected in sorted(found["mismatched_keys"]):
        raise Error(f"{name} in {path} has shape {spell(stored)}, but the configuration makes it {spell(expected)}")
    missing = [name for name in _in_order(model, found["missing_keys"]) if not name.endswith(_ONLY_FOR_TRAINING)]
    if missing := _without_pooler(model, missing):
        is_head = model.base_model is not model and all(name == short_name(model, name) for name in missing)
        advice = "; give a model_class that has no such head, as transformers.AutoModel" * is_head
        raise (MissingHead if is_head else Error)(f"{path} lacks {_some(missing)}, which {kind} needs{advice}")
    unused = sorted(name for name in found["unexpected_keys"] if not _is_harmless(model, name, file))
    parts = {name for name, _ in named_modules(model)}
    apart = [name for name in unused if "." in (own := short_name(model, name)) and own.partition(".")[0] not in parts]
    if refused := [name for name in unused if not (is_chosen and name in apart)]:
        advice = f"; if the model does not need that, give model_class=transformers.{kind}" * (unused == apart)
        raise Error(f"{kind} has no place for {_some(refused)} in {path}{advice}")
    if unused:
        warnings.warn(f"{kind} has no use for {_some(unused)} in {path}", stacklevel=6)


def _in_order(model: Any, names: Collection[str]) -> list[str]:
    return [name for name, _ in (*model.named_parameters(), *model.named_buffers()) if name in names]


def _without_pooler(model: Any, missing: list[str]) -> list[str]:
    """Removes an optional pooler that the files lack, so that it gives None. Returns the keys still missing."""
    base, pooler = model.base_model, [name for name in missing if name.startswith("pooler.")]
    if base is model and pooler and "add_pooling_layer" in inspect.signature(type(base).__init__).parameters:
        base.pooler = None
        return [name for name in missing if name not in pooler]
    return missing


def _is_harmless(model: Any, name: str, file: ModelWeights | None) -> bool:
    """Whether an unused tensor changes no result. Older GPTQ files give every layer a bias, of zeros if it had none."""
    if _NOT_USED.search(short_name(model, name)):
        return True
    stored = [
        each for each in file or () if name.endswith(".bias") and short_name(model, each) == short_name(model, name)
    ]
    return file is not None and bool(stored) and not np.asarray(file[stored[0]]).any()


def _some(names: list[str]) -> str:
    return f"{', '.join(names[:3]):.300}" + f" and {len(names) - 3} more" * (len(names) > 3)
