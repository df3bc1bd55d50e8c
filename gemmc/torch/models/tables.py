"""Which of a model's embedding tables are quantized, and which layers may then share their codes."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import suppress

from torch import nn

from ...weights.precision import Precision
from ..converted import Converted
from ..kinds import kind_of, why_not_convertible


def tables_of(model: nn.Module, of_any_kind: bool = False) -> Iterator[tuple[str, nn.Module]]:
    """Yields the plain tables that are worth quantizing, or all that can be.

    In a Transformers model those are the ones for tokens. Its tables of positions and biases are small, and sensitive.
    """
    inside, for_tokens = set[nn.Module](), set[object]()
    for owner in model.modules():
        if hasattr(type(owner), "base_model_prefix") or type(owner).__module__.startswith("transformers."):
            inside.update(owner.modules())
        with suppress(NotImplementedError, AttributeError):
            for_tokens.add(id(owner.get_input_embeddings().weight))
    for name, table in model.named_modules():
        is_plain = isinstance(table, nn.Embedding) and not (isinstance(table, Converted) or why_not_convertible(table))
        if is_plain and (of_any_kind or table not in inside or id(table.weight) in for_tokens):
            yield name, table


def holders_of(model: nn.Module) -> dict[int, list[nn.Module]]:
    """Returns the modules that have each parameter, by its id."""
    holders = defaultdict(list)
    for module in model.modules():
        for parameter in module._parameters.values():
            holders[id(parameter)].append(module)
    return holders


def share_codes(holders: list[nn.Module], schemes: Mapping[nn.Module, Precision]) -> bool:
    """Whether these are a table and the layers tied to it, which are all converted and read it as the same matrix."""
    if not all(each in schemes for each in holders) or not any(isinstance(each, nn.Embedding) for each in holders):
        return False
    return not any(kind_of(each).transposed_groups(each) for each in holders)
