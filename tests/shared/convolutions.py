"""Random convolutions, with PyTorch's result in float64."""

import numpy as np
from helpers import optional

from gemmc import ops

torch = optional("torch")


def last(array):
    return np.ascontiguousarray(np.moveaxis(array, 1, -1))


def by_pytorch(op, x, w, bias=None, channels_last=False, **settings):
    function = getattr(torch.nn.functional, f"{op}{x.ndim - 2}d")
    x = np.moveaxis(x, -1, 1) if channels_last else x
    y = function(
        *(each if each is None else torch.tensor(each.astype(np.float64)) for each in (x, w, bias)), **settings
    )
    return last(y.numpy()) if channels_last else y.numpy()


class RandomConvolution:
    """Its geometry, layout and groups, and which of its sizes are dynamic."""

    def __init__(self, rng, op):
        def several(low, high):
            return tuple(int(rng.integers(low, high + 1)) if rng.integers(3) else low for _ in range(count))

        count, self.rng, self.op = int(rng.choice([1, 2, 2, 3])), rng, op
        self.taps, self.is_last = tuple(map(int, rng.integers(1, 7 - count, count))), bool(rng.integers(2))
        self.settings = {"stride": several(1, 3), "padding": several(0, 3), "dilation": several(1, 3)}
        if op == "conv_transpose":
            steps = zip(self.settings["stride"], self.settings["dilation"], strict=True)
            self.settings["output_padding"] = tuple(int(rng.integers(max(each))) for each in steps)
        kinds = (1, rng.integers(1, 40), rng.integers(1, 40)), rng.integers((2, 1, 1), (5, 12, 20))
        kinds += (
            (1, 3, 16),
            (rng.integers(2, 40), 1, rng.integers(1, 3)),
            (rng.integers(2, 20), *[2 << rng.integers(3)] * 2),
        )
        groups, channels, filters = map(int, kinds[rng.choice([0, 0, 1, 2, 3, 4])])
        self.settings |= {"groups": groups, "channels_last": self.is_last}
        self.channels, self.filters = groups * channels, groups * filters
        self.w_shape = (self.filters, channels, *self.taps) if op == "conv" else (self.channels, filters, *self.taps)
        self.depth = channels * np.prod(self.taps)
        self.declared = [name if rng.integers(2) else size for name, size in zip("NDHW", self._sizes(), strict=False)]

    def _sizes(self):
        sizes = [int(self.rng.integers(1, 4))]
        axes = zip(self.taps, *(self.settings[name] for name in ("stride", "padding", "dilation")), strict=True)
        for taps, stride, padding, dilation in axes:
            spare = (taps - 1) * dilation + 1 - 2 * padding
            least = max(spare, 1) if self.op == "conv" else max(-((spare - 1) // stride), 0) + 1
            sizes.append(least + int(self.rng.integers(24 // len(self.taps) ** 2 + 2)))
        return sizes

    def _shape(self, batch, *sizes):
        return (batch, *sizes, self.channels) if self.is_last else (batch, self.channels, *sizes)

    @property
    def x_shape(self):
        return self._shape(*self.declared)

    def a_shape(self):
        sizes = zip(self.declared, self._sizes(), strict=True)
        return self._shape(*(size if isinstance(name, str) else name for name, size in sizes))

    def apply(self, *operands):
        return getattr(ops, self.op)(*operands, **self.settings)

    def expected(self, *operands):
        return by_pytorch(self.op, *operands, **self.settings)

    def __repr__(self):
        return f"{self.op}({self.x_shape}, {self.w_shape}, {self.settings})"
