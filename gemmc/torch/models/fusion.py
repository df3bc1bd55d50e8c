"""The lines of a report that say what ran as native calls, and what was left to PyTorch."""

from collections import Counter
from collections.abc import Iterator

from torch import nn

from ..converted import Converted
from ..kinds import layers_of
from ..tracing import fused_call_of
from ..tracing.bindings import Binding
from .choice import LEFT_ALONE


def about_fusion(model: nn.Module) -> Iterator[str]:
    """Describes each fused module's last call, from the outermost in, and then counts the blocks."""
    covered, pending, lines = set[nn.Module](), set[nn.Module](), dict[tuple[str, str], list[str]]()
    for name, module in model.named_modules():
        if module in covered or module in pending:
            continue
        if (fused := fused_call_of(module)) and isinstance(fused.outcome, Binding):
            covered.update(module.modules())
            line = _about_call(fused.outcome)
        elif fused and fused.outcome is None:
            if any(getattr(fused_call_of(each), "outcome", None) for each in module.modules()):
                continue
            pending.update(module.modules())
            line = "will be traced at its first call"
        elif reason := fused.outcome if fused else _why_skipped(module):
            line = f"is not fused: {reason}"
        else:
            continue
        lines.setdefault((type(module).__name__, line), []).append(name or "The model")
    for (_, line), (first, *others) in lines.items():
        yield f"{first} {line}." + f" So too for {len(others)} more." * bool(others)
    # Transformers names each model's blocks, as the modules that must stay on one device.
    kinds = {kind for each in model.modules() for kind in getattr(each, "_no_split_modules", None) or ()}
    if blocks := [
        each
        for each in model.modules()
        if type(each).__name__ in kinds and any(isinstance(layer, Converted) for layer in each.modules())
    ]:
        yield f"{sum(each in covered or each in pending for each in blocks)} of {len(blocks)} blocks are fused."


def _about_call(binding: Binding) -> str:
    program = binding.program
    calls, left = (
        sum(map(bool, program.segments)),
        Counter(
            f"{node.name} ({node.why_not})" for stage in program.stages for node in stage.by_pytorch if node.why_not
        ),
    )
    ops = ", ".join(f"{count} times {what}" if count > 1 else what for what, count in left.items())
    return (
        "is one native call" if calls == 1 else f"is {calls} native calls"
    ) + f", and leaves to PyTorch {ops}" * bool(ops)


def _why_skipped(module: nn.Module) -> str | None:
    if type(module).forward is nn.Module.forward or not module._modules or not any(layers_of(module)):
        return None
    reasons = (vars(each).get(LEFT_ALONE, "") for each in module.modules())
    return next((each for each in reasons if each.startswith(("skipped", "it was not"))), None)
