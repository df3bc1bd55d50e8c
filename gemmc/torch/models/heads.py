"""Finds a language model's head, and how much each of its columns matters."""

import copy
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

Peek = Callable[[str], Tensor | None]  # gives a parameter by its name in the model, if the files have it


def vocabulary_of(model: nn.Module) -> int:
    """Returns the rows of the table that a Transformers model names for tokens, or else of the largest, or 0."""
    named = _named_by(model, "get_input_embeddings")
    tables = [named] if isinstance(named, nn.Embedding) else model.modules()
    return max((each.num_embeddings for each in tables if isinstance(each, nn.Embedding)), default=0)


def head_of(model: nn.Module) -> nn.Linear | None:
    """Returns the head that a Transformers model names, or else the last outer layer with an output for each token."""
    if isinstance(named := _named_by(model, "get_output_embeddings"), nn.Linear):
        return named
    outer, tokens = reversed(_outside_blocks(model).values()), vocabulary_of(model)
    return next((each for each in outer if isinstance(each, nn.Linear) and each.out_features == tokens), None)


def importance_for(head: nn.Linear, model: nn.Module, peek: Peek | None) -> tuple[float, ...] | None:
    """Returns the mean square of each of the head's inputs, as the last norm gives them for inputs of one size.

    The gains of a few may be many times the others'. It returns None if the model shows no such norm.
    """
    norms = [
        (name, each)
        for name, each in _outside_blocks(model).items()
        if "norm" in type(each).__name__.lower() and "emb" not in name.lower()
        if getattr(each._parameters.get("weight"), "shape", None) == (head.in_features,)
    ]
    if not norms or not (norm := _in_f32(*norms[-1], peek)):
        return None
    # A call finds the gain wherever it is kept: Gemma's norm adds 1 to its weight.
    signs = 1 - torch.arange(head.in_features, dtype=torch.float32, device="cpu") % 2 * 2
    try:
        with torch.no_grad():
            squares = norm.forward(torch.stack([signs, -signs])[None])[0].square().mean(0)
    except (TypeError, ValueError, RuntimeError):  # it takes other inputs than a last norm does
        return None
    is_sound = squares.shape == signs.shape and squares.isfinite().all() and squares.any()
    return tuple(squares.tolist()) if is_sound else None


def _named_by(model: nn.Module, method: str) -> object:
    try:
        return getattr(model, method)()
    except (NotImplementedError, AttributeError):
        return None


def _outside_blocks(model: nn.Module) -> dict[str, nn.Module]:
    lists = (each for each in model.modules() if isinstance(each, nn.ModuleList))
    inner = {part for each in lists for part in each.modules()}
    return {name: each for name, each in model.named_modules() if each not in inner}


def _in_f32(name: str, norm: nn.Module, peek: Peek | None) -> Any:
    """Returns a copy of a norm with its parameters' values in f32, or None if they cannot be had."""
    parameters = dict[str, Tensor | None](norm._parameters)
    for key, parameter in norm.named_parameters(recurse=False):
        values = peek(f"{name}.{key}") if peek and parameter.is_meta else parameter
        if values is None or not values.is_cpu or values.shape != parameter.shape or norm._buffers:
            return None
        parameters[key] = values.detach().to(parameter.dtype).float()
    twin = copy.copy(norm)
    vars(twin)["_parameters"] = parameters
    return twin
