"""The kernel for small layers in inference, beside PyTorch's convolution and ReLU, on one core. They take turns."""

import statistics
from functools import partial

import torch
from measure import seconds

from capsnet.cli.process import tune_allocator
from capsnet.ops.convolution.frozen import FrozenConvolution

LAYERS = [  # batch, channels in and out, kernel and side: a detector's trunk, and the pose model's glimpses
    *[(1, 16, 32, 4, 256), (1, 32, 32, 3, 128), (1, 32, 64, 4, 128), (1, 64, 64, 3, 64), (1, 32, 48, 3, 128)],
    *[(40, 32, 32, 3, 16), (40, 64, 128, 4, 8), (40, 128, 128, 3, 4)],
]


def main() -> None:
    tune_allocator()
    torch.set_num_threads(1)
    for batch, channels, outputs, kernel, side in LAYERS:
        weight = torch.randn(outputs, channels, kernel, kernel) / (kernel * channels**0.5)
        layer = FrozenConvolution(weight, torch.randn(outputs), 2 - kernel % 2)
        x = torch.randn(batch, side, side, channels).permute(0, 3, 1, 2)
        error = (layer(x) - layer.reference(x)).abs().max()
        rounds = [[seconds(partial(version, x)) for version in (layer.reference, layer)] for _ in range(30)]
        plain, ours = map(statistics.median, zip(*rounds, strict=True))
        name = f"{batch}×{channels}×{side}×{side} to {outputs}, {kernel}×{kernel}"
        print(f"{name:<32}{1e3 * plain:6.2f} ms{1e3 * ours:6.2f} ms{plain / ours:6.1f} times, within {error:.0e}")


if __name__ == "__main__":
    main()
