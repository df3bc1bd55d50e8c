"""Has Transformers' own loader open the folders that converted models save, whichever of the two is imported first.

Transformers has no entry point for a quantization method, and importing it here would take seconds.
"""

from contextlib import suppress

from .process.imports import after_import


def _register() -> None:
    # A version that gemmc does not support must still import. It then refuses such a folder, as it does without gemmc.
    with suppress(ImportError, AttributeError):
        from .torch.models import quantizer  # noqa: F401 - which registers itself


def install() -> None:
    after_import("transformers.modeling_utils", _register)
