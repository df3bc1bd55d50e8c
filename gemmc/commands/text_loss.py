"""`gemmc bench --text`: what a scheme costs a language model on the user's text."""

import argparse
import os
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from ..passes.core.errors import Error, require_count
from ..passes.core.limits import MAX_DIMENSION
from ..process.progress import progress_bar
from ..process.tables import aligned
from .subjects import is_shape

DEFAULT_TOKENS = 4096


def losses_on_text(arguments: argparse.Namespace, threads: int) -> list[dict[str, Any]]:
    """Returns each subject's loss, or none if the command names no text."""
    if arguments.text is None:
        if arguments.tokens is not None:
            raise Error("--tokens needs --text")
        return []
    if not arguments.weights and arguments.dtype in (None, "f32"):
        raise Error("--text compares a scheme with f32, so it needs --weights, or --dtype bf16 or f16")
    if shape := next(filter(is_shape, arguments.subjects), None):
        raise Error(f"--text needs a language model, but {shape} is a shape")
    most = require_count("--tokens", DEFAULT_TOKENS if arguments.tokens is None else arguments.tokens, MAX_DIMENSION)
    text = _read(arguments.text)
    if missing := [name for name in ("torch", "transformers") if not find_spec(name)]:
        raise Error(f"--text needs the package {missing[0]}; pip install 'gemmc[transformers]'")
    import torch

    earlier = torch.get_num_threads()
    torch.set_num_threads(threads)
    try:
        return [_loss(subject, text, most, arguments) for subject in arguments.subjects]
    finally:
        torch.set_num_threads(earlier)


def _read(path: str) -> str:
    advice = f"{path} is not text in UTF-8; save it in that encoding"
    try:
        text = Path(path).read_text("utf-8-sig")
    except UnicodeDecodeError:
        raise Error(advice) from None
    if "\0" in text:  # as in UTF-16 with no byte order mark
        raise Error(advice)
    return text


def _loss(subject: str, text: str, most: int, arguments: argparse.Namespace) -> dict[str, Any]:
    from ..torch import from_pretrained
    from ..torch.models.closeness import closeness, windows_of
    from ..torch.models.summary import bytes_of

    original = _original(subject)
    if not (windows := windows_of(text, _tokenizer(subject), original.config, most)):
        raise Error(f"fewer than two tokens of {arguments.text} were taken, so there is nothing to predict")
    scheme = {"weights": arguments.weights, "activations": arguments.activations, "group_size": arguments.group}
    model = from_pretrained(subject, **scheme, dtype=arguments.dtype)
    found = closeness(model, original, progress_bar(windows, subject, unit="window"))
    return {"model": subject, "text": arguments.text, "bytes": bytes_of(model), **found._asdict()}


def _original(subject: str) -> Any:
    from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

    from ..torch import from_pretrained
    from ..torch.converted import Converted

    model = from_pretrained(subject, dtype="f32")
    if type(model).__name__ not in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.values():
        raise Error(f"--text needs a model that predicts the next token, but {subject} is a {type(model).__name__}")
    if any(isinstance(each, Converted) and each._scheme_in_use().weights for each in model.modules()):
        raise Error(f"{subject} is rounded already, so --text has no f32 to compare with; name the original model")
    return model


def _tokenizer(subject: str) -> Any:
    from transformers import AutoTokenizer

    path = Path(os.path.expanduser(subject))
    options = {"gguf_file": path.name} if path.is_file() and path.suffix.lower() == ".gguf" else {}
    place = path.parent if path.is_file() else path if path.is_dir() else subject
    try:
        tokenizer = AutoTokenizer.from_pretrained(place, **options, trust_remote_code=False)
    except Exception as error:  # a tokenizer's class raises anything
        raise Error(f"--text needs the tokenizer of {subject}: {' '.join(str(error).split()):.300}") from None
    if len(tokenizer) <= len(tokenizer.all_special_ids):  # which is what a folder with no tokenizer may give
        raise Error(f"--text needs the tokenizer of {subject}, which has none")
    return tokenizer


def table_of_losses(losses: list[dict[str, Any]]) -> list[str]:
    rows = [["model", "MiB", "tokens", "perplexity", "in f32", "KL divergence", "same top token"]]
    for each in losses:
        perplexities = (f"{each[key]:.2f}" for key in ("perplexity", "original_perplexity"))
        size, divergence = f"{each['bytes'] / 2**20:.1f}", f"{each['kl_divergence']:.4f}"
        rows.append(
            [each["model"], size, str(each["tokens"]), *perplexities, divergence, f"{each['same_top_token']:.1%}"]
        )
    return [
        *aligned(rows, "<>>>>>>"),
        f"That is the whole model on {losses[0]['text']}. The divergence is from f32, in nats for each token.",
    ]
