"""The systems that gemmc runs on. Importing this on any other raises an error that says so."""

import os
import platform
import sys

from ..passes.core.errors import Error

_ARCHITECTURES = "x86_64", "amd64", "aarch64", "arm64"


class UnsupportedSystem(Error, ImportError):
    """Raised on a system that gemmc cannot run on. As an `ImportError`, it lets a program go on without gemmc."""


def why_unsupported() -> str | None:
    """Describes this system if gemmc does not run on it."""
    if sys.platform in ("win32", "cygwin"):
        return "Windows (use WSL 2)"
    if sys.platform not in ("linux", "darwin"):
        return sys.platform
    if not hasattr(os, "register_at_fork"):
        return "a system without fork"
    if sys.implementation.name != "cpython":
        return f"the interpreter {sys.implementation.name}"
    if platform.machine().lower() not in _ARCHITECTURES:
        return f"the architecture {platform.machine() or 'that this one has'}"
    return "a 32-bit Python" if sys.maxsize < 2**32 else None


if _reason := why_unsupported():
    raise UnsupportedSystem(
        f"{_reason} is not supported: gemmc needs Linux or macOS, on x86-64 or AArch64, with a 64-bit CPython"
    )
