"""The names and shapes that PyTorch gives an LSTM's weights."""

from collections.abc import Mapping
from typing import Any


def weight_shapes(settings: Mapping[str, Any]) -> dict[str, tuple[int, ...]]:
    """Returns the shape of each weight by its name, given the attributes of an `nn.LSTM`."""
    shapes, width, directions = dict[str, tuple[int, ...]](), settings["hidden_size"], 1 + settings["bidirectional"]
    for number in range(settings["num_layers"] * directions):
        features, suffix = (
            settings["input_size"] if number < directions else width * directions,
            name_suffix(number, directions),
        )
        shapes |= {f"weight_ih{suffix}": (4 * width, features), f"weight_hh{suffix}": (4 * width, width)}
    return shapes


def name_suffix(number: int, directions: int) -> str:
    return f"_l{number // directions}" + "_reverse" * (number % directions)
