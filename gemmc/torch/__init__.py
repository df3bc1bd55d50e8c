"""gemmc for PyTorch models. `torch.compile(model, backend="gemmc")` needs no import.

model = gemmc.torch.optimize(model, weights="int8", activations="int8-block")
print(gemmc.torch.report(model))
"""

from .blocks import new_block as _new_block  # noqa: F401  (pickles name it)
from .conversion import optimize
from .convolution import Conv
from .linear import Linear
from .pretrained import from_pretrained
from .recurrent import LSTM
from .summary import report

__all__ = ["LSTM", "Conv", "Linear", "from_pretrained", "optimize", "report"]
