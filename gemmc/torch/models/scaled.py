"""AWQ's scaled activation."""

import torch
from torch import nn


class ScaledActivation(nn.Module):
    """Divides an activation by the factors that AWQ multiplied into the columns of the next layer's weight."""

    __module__, __qualname__ = "gemmc.torch", "_ScaledActivation"  # as pickles name it

    def __init__(self, activation: nn.Module, width: int) -> None:
        super().__init__()
        self.act, self.scales = activation, nn.Parameter(torch.empty(width))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.act(x) / self.scales
