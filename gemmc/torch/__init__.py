"""gemmc for PyTorch models. `torch.compile(model, backend="gemmc")` needs no import.

model = gemmc.torch.optimize(model, weights="int8", activations="int8-block")
print(gemmc.torch.report(model))
"""

from . import tied_weights  # noqa: F401  (it patches Dynamo)
from .converted import new_layer as _new_layer  # noqa: F401  (pickles name the private names)
from .convolution import Conv
from .embedding import Embedding
from .experts import Experts
from .linear import Linear
from .models.conversion import optimize
from .models.generation import new_preparer as _new_preparer  # noqa: F401
from .models.pretrained import from_pretrained
from .models.scaled import ScaledActivation as _ScaledActivation  # noqa: F401
from .models.summary import report
from .parameter import new_weight as _new_weight  # noqa: F401
from .recurrent import LSTM
from .tracing import fuse as _fuse  # noqa: F401
from .tracing import new_block as _new_block  # noqa: F401

__all__ = ["LSTM", "Conv", "Embedding", "Experts", "Linear", "from_pretrained", "optimize", "report"]
