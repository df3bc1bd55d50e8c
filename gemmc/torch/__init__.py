"""gemmc for PyTorch models. `torch.compile(model, backend="gemmc")` needs no import.

model = gemmc.torch.optimize(model, weights="int8", activations="int8-block")
print(gemmc.torch.report(model))
"""

from .conversion import optimize
from .linear import Linear
from .pretrained import from_pretrained
from .summary import report

__all__ = ["Linear", "from_pretrained", "optimize", "report"]
