"""microsoft/resnet-50 under PyTorch, channels last: gemmc by both routes, beside eager mode.

python -m benchmarks.resnet [--threads 2] [--batches 1 8]

The logits' error is their relative distance from float64's. Eager's time for a batch of 8 varies by a quarter.
"""

import argparse
import copy
from functools import partial

import torch
import transformers

import gemmc.torch
from gemmc.commands.measure import race
from gemmc.machine.host import host

from . import counted, markdown, without_cache


def main() -> None:
    without_cache()
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--batches", nargs="+", type=int, default=[1, 8])
    parser.add_argument("--rounds", type=int, default=15)
    arguments = parser.parse_args()
    torch.set_num_threads(arguments.threads)
    torch.manual_seed(0)
    eager = transformers.AutoModelForImageClassification.from_pretrained("microsoft/resnet-50").eval()
    eager.to(memory_format=torch.channels_last)
    models = {
        "eager": eager,
        '`backend="gemmc"`': torch.compile(copy.deepcopy(eager), backend="gemmc"),
        "`optimize`": gemmc.torch.optimize(copy.deepcopy(eager)),
    }
    header, rows = ["ResNet-50"], {name: [name] for name in models}
    with torch.inference_mode():
        for batch in arguments.batches:
            x = torch.randn(batch, 3, 224, 224).to(memory_format=torch.channels_last)
            exact = copy.deepcopy(eager).double()(x.double()).logits
            errors = {name: (model(x).logits - exact).norm() / exact.norm() for name, model in models.items()}
            seconds = race({name: partial(model, x) for name, model in models.items()}, arguments.rounds)
            header += f"a batch of {batch}, ms", "speed-up", "logits' error"
            for name, time in seconds.items():
                rows[name] += f"{1e3 * time:.1f}", f"{seconds['eager'] / time:.2f}", f"{errors[name]:.0e}"
    print(f"{host().model}, {counted(arguments.threads)}.\n\n{markdown(header, rows.values())}")


if __name__ == "__main__":
    main()
