"""How closely a converted language model follows the original on a text."""

import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from ...passes.core.errors import Error

WINDOW = 512  # tokens, unless the model has fewer positions


class Closeness(NamedTuple):
    """Means over the tokens that were predicted."""

    tokens: int
    perplexity: float
    original_perplexity: float
    kl_divergence: float  # in nats, of the model's prediction from the original's
    same_top_token: float  # the share of the tokens


def windows_of(text: str, tokenizer: Any, config: Any, most: int) -> list[Tensor]:
    """Cuts the first `most` tokens of a text into windows. Each starts as the tokenizer starts a text."""
    config = config.get_text_config()
    start = [each for each in tokenizer("").input_ids[:1] if each == tokenizer.bos_token_id]
    tokens = tokenizer(text, add_special_tokens=False, verbose=False).input_ids[:most]
    if (highest := max(start + tokens, default=0)) >= config.vocab_size:
        raise Error(f"the tokenizer gives the token {highest}, but the model has only {config.vocab_size}")
    positions = getattr(config, "max_position_embeddings", None) or 0
    step = (min(positions, WINDOW) if positions > 1 else WINDOW) - len(start)
    windows = [start + tokens[first : first + step] for first in range(0, len(tokens), step)]
    return [torch.tensor(each) for each in windows if len(each) > 1]


def closeness(model: Any, original: Any, windows: Iterable[Tensor]) -> Closeness:
    """Has both models predict each token of a window but the first, from those before it."""
    count, sums = 0, torch.zeros(4, dtype=torch.float64)
    for window in windows:
        ours, theirs = (_predictions(each, window) for each in (model, original))
        each_token: Sequence[Tensor] = (
            *(functional.nll_loss(each, window[1:], reduction="none") for each in (ours, theirs)),
            (theirs.exp() * (theirs - ours)).masked_fill_(theirs.isneginf(), 0).sum(-1),
            ours.argmax(-1) == theirs.argmax(-1),
        )
        count += len(window) - 1
        sums += torch.stack([each.double().sum() for each in each_token])
    means = sums / count
    if not math.isfinite(means.sum()):
        raise Error("the model's logits on this text are not finite")
    return Closeness(count, *means[:2].exp().tolist(), *means[2:].tolist())


def _predictions(model: Any, window: Tensor) -> Tensor:
    with torch.no_grad():
        logits: Tensor = model(window[None], use_cache=False).logits
    return logits[0, :-1].float().log_softmax(-1)
