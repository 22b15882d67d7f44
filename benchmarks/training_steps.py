"""Times the training steps of several CNNs in float32, under PyTorch alone and under the switch.

    python benchmarks/training_steps.py [NETWORK ...] [--seed 0] [--steps 100]

The seed draws each network's width and batch. Each way of running it has a process of its own.
"All" is the gain over all the steps, planning included, and "late" that on the median step of the
last fifth. Run it twice, since the first run fills the kernel cache.
"""

import argparse
import json
import random
import subprocess
import sys
from contextlib import nullcontext
from statistics import median
from time import perf_counter

WAYS = ("python", "accelerate", "fast")
# Each has its images' channels and side, and its usual width and batch.
NETWORKS = {
    "le_net": (3, 32, 8, 64),
    "plain": (3, 32, 32, 32),
    "digits": (1, 28, 32, 48),
    "mobile_net": (3, 64, 32, 16),
    "small_res_net": (3, 32, 16, 32),
    "res_net": (3, 96, 48, 8),
}


def layers_of(name: str, width: int) -> list:
    from torch import nn

    def pooled(inputs, outputs, window, padding=0):
        return [nn.Conv2d(inputs, outputs, window, padding=padding), nn.ReLU(), nn.MaxPool2d(2)]

    def normed(inputs, outputs, window, stride=1, groups=1):
        layer = nn.Conv2d(inputs, outputs, window, stride, window // 2, groups=groups, bias=False)
        return [layer, nn.BatchNorm2d(outputs), nn.ReLU()]

    class Residual(nn.Module):
        def __init__(self, inputs, outputs):
            super().__init__()
            stride = outputs // inputs
            body = normed(inputs, outputs, 3, stride) + normed(outputs, outputs, 3)
            self.body = nn.Sequential(*body[:-1])
            self.skip = nn.Sequential(*normed(inputs, outputs, 1, stride)[: 2 * (stride > 1)])

        def forward(self, x):
            return (self.body(x) + self.skip(x)).relu()

    def stages(count):
        return [Residual(width << max(0, at - 1), width << at) for at in range(count)]

    def separable(inputs, outputs, stride):
        return normed(inputs, inputs, 3, stride, inputs) + normed(inputs, outputs, 1)

    w, mean, hidden = width, nn.AdaptiveAvgPool2d(1), [nn.Flatten(), nn.LazyLinear(120), nn.ReLU()]
    if name == "le_net":
        return [*pooled(3, w, 5), *pooled(w, 2 * w, 5), *hidden]
    if name == "plain":
        return [*pooled(3, w, 3, 1), *pooled(w, 2 * w, 3, 1), *pooled(2 * w, 4 * w, 3, 1)]
    if name == "digits":
        return [nn.Conv2d(1, w, 3), nn.ReLU(), *pooled(w, 2 * w, 3), nn.Dropout(0.25), *hidden]
    if name == "mobile_net":
        units = [(w, 2 * w, 1), (2 * w, 4 * w, 2), (4 * w, 4 * w, 1), (4 * w, 8 * w, 2)]
        return [*normed(3, w, 3, 2), *(x for unit in units for x in separable(*unit)), mean]
    if name == "small_res_net":
        return [*normed(3, w, 3), *stages(3), mean]
    return [*normed(3, w, 7, 2), nn.MaxPool2d(3, 2, 1), *stages(4), mean]


def step_seconds(name: str, way: str, seed: int, steps: int) -> list[float]:
    import torch

    import einsmith

    channels, side, *usual = NETWORKS[name]
    draw = random.Random(f"{name} {seed}")
    width, batch = (round(x * draw.uniform(0.75, 1.25)) for x in usual)
    torch.manual_seed(seed)
    head = torch.nn.Flatten(), torch.nn.LazyLinear(10)
    network = torch.nn.Sequential(*layers_of(name, max(8, width // 8 * 8)), *head)
    images, labels = torch.randn(batch, channels, side, side), torch.randint(10, (batch,))
    network(images)
    optimizer, seconds = torch.optim.SGD(network.parameters(), lr=0.001), []
    precision = "fast" if way == "fast" else None
    with nullcontext() if way == "python" else einsmith.accelerate(precision=precision):
        for _ in range(steps):
            start = perf_counter()
            optimizer.zero_grad()
            torch.nn.functional.cross_entropy(network(images), labels).backward()
            optimizer.step()
            seconds.append(perf_counter() - start)
    return seconds


def compare(name: str, seed: int, steps: int) -> None:
    command = [sys.executable, __file__, name, f"--seed={seed}", f"--steps={steps}", "--way"]
    theirs, *ours = (json.loads(subprocess.check_output([*command, way])) for way in WAYS)
    late = slice(-max(1, steps // 5), None)
    gains = (
        f"{sum(theirs) / sum(own):8.2f} {median(theirs[late]) / median(own[late]):6.2f}"
        for own in ours
    )
    print(f"{name:<14} {median(theirs[late]) * 1e3:7.1f}", *gains, flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("networks", nargs="*", help=", ".join(NETWORKS))
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--way", choices=WAYS, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if unknown := set(options.networks) - NETWORKS.keys():
        parser.error(f"there is no network {min(unknown)!r}")
    if options.way:
        print(step_seconds(*options.networks, options.way, options.seed, options.steps))
    else:
        print("Network        Step ms      All   Late Fast: all  late")
        for each in options.networks or NETWORKS:
            compare(each, options.seed, options.steps)
