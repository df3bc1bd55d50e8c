"""`--run-reproducer`: the flags that a reproducer asks for.

`mlir-opt` ends its reproducers with a resource, and gemmc starts its own with a command:

    {-# external_resources: { mlir_reproducer: { pipeline: "builtin.module(cse)", verify_each: true } } #-}
    // RUN: gemmc-opt %s --gemmc-pipeline --emit=asm
"""

import re
import shlex

from ..passes.core.errors import Error
from ..passes.core.literals import literals_in
from ..passes.ir.mlir import ir

RESOURCE = "mlir_reproducer"

_COMMAND = re.compile(r"// RUN: gemmc-opt %s (.*)")


def flags_of_reproducer(text: str) -> list[str]:
    """Returns them. The resource's other keys, `disable_threading` and `verify_each`, are always on here."""
    encoded = text.encode()
    try:
        for each in literals_in(encoded):
            if (each.group, each.key) == (RESOURCE, "pipeline"):
                return [f"--pass-pipeline={ir.Attribute.parse(encoded[each.start : each.end].decode()).value}"]
        if found := _COMMAND.match(text):
            return shlex.split(found[1])
    except (ir.MLIRError, ValueError) as error:
        raise Error(f"cannot read the reproducer's passes: {error!s:.200}") from None
    raise Error(f"--run-reproducer needs text with a pipeline in its {RESOURCE} resource, or a file that gemmc saved")
