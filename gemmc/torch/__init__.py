"""gemmc for PyTorch models. `torch.compile(model, backend="gemmc")` needs no import.

model = gemmc.torch.optimize(model, weights="int8", activations="int8-block")
print(gemmc.torch.report(model))
"""

from .blocks import new_block as _new_block  # noqa: F401  (pickles name the private names)
from .conversion import optimize
from .converted import new_layer as _new_layer  # noqa: F401
from .convolution import Conv
from .linear import Linear
from .parameter import new_weight as _new_weight  # noqa: F401
from .pretrained import from_pretrained
from .recurrent import LSTM
from .scaled import ScaledActivation as _ScaledActivation  # noqa: F401
from .summary import report

__all__ = ["LSTM", "Conv", "Linear", "from_pretrained", "optimize", "report"]
