"""How the ops of a graph are named to the user."""

import re
from collections.abc import Iterable

import torch
from torch.fx import Node

from .nodes import short_name

_PLAINER = {"_to_copy": "cast", "_native_batch_norm_legit_no_training": "batch norm"}


def label_of(node: Node) -> str:
    """Names a node by its module, its op and its result, as in "layers.0.mlp.up (mm, float32 [s0, 48])"."""
    value = node.meta.get("val")
    result = value[0] if isinstance(value, list | tuple) and value else value
    details = [node.args[0] if short_name(node) == "gemmc.recurrent" else _name_of(node)]
    if isinstance(result, torch.Tensor):
        details.append(f"{str(result.dtype).removeprefix('torch.')} {list(result.shape)}")
    return f"{module} ({', '.join(details)})" if (module := _module_of(node)) else " ".join(details)


def block_of(node: Node) -> str:
    """Returns the name of the outermost module with a number, such as "layers.3", that a node came from, or ""."""
    found = re.match(r"(.*?\b\d+)(\.|$)", _module_of(node))
    return found[1] if found else ""


def names_of(ops: Iterable[str]) -> list[str]:
    return list(dict.fromkeys(_PLAINER.get(name, name.removeprefix("quantized_decomposed.")) for name in ops))


def _name_of(node: Node) -> str:
    name = (
        short_name(node)
        if isinstance(node.target, torch._ops.OpOverload)
        else getattr(node.target, "__name__", "a function")
    )
    return _PLAINER.get(name, name)


def _module_of(node: Node) -> str:
    """Returns the dotted name of the module that a node came from.

    Dynamo gives an expression, such as `L['self']._modules['layers']._modules['0'].up`.
    """
    stack = list((node.meta.get("nn_module_stack") or {}).values())
    path = stack[-1][0] if stack else ""
    names = (each for each in re.findall(r"\w+", path) if each not in ("L", "G", "getattr", "_modules", "_orig_mod"))
    return re.sub(r"^(self|fn|args\.0)(\.|$)", "", ".".join(names))
