"""The blocks of well-known transformers, each run as two graphs with the attention between them.

Once its linear layers are converted, a block spends most of its time on small ops: norms, rotations, activations, and
the Python round each. `families.py` says what each kind of block computes, and `stage.py` makes a graph of that.
`recipe.py` calls the graphs, `probe.py` checks them against Transformers' own code, and `watch.py` notices a change.
"""

from .fused import Fused, fuse, is_block, new_block, unfuse, why_not_fused

__all__ = ["Fused", "fuse", "is_block", "new_block", "unfuse", "why_not_fused"]
