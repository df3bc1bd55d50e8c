"""Fuses a module by tracing its own code, and runs the trace for as long as that code would do the same.

`recorder.py` takes down PyTorch's ops as the code runs on tensors that have no data, and whose sizes are symbols
(`sizes.py`). Meanwhile `observer.py` follows the Python, so that `survey.py` can find all the state that it may have
read or changed. `traces.py` joins these, and `fused.py` chooses a trace for each call.
"""

from .fused import Fused, fuse, fused_call_of, new_block, unfuse

__all__ = ["Fused", "fuse", "fused_call_of", "new_block", "unfuse"]
