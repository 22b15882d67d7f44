"""Trains one small network with PyTorch's operators, with einsmith's, and with those compiled.

The task is to tell which of four directions the stripes of a noisy image run in.

    python examples/train_network.py
"""

import torch
from torch.nn import functional

import einsmith as es

CLASSES, SIDE, BATCH, STEPS = 4, 16, 64, 60


class Network(torch.nn.Module):
    def __init__(self, conv, einsum):
        super().__init__()
        self.conv, self.einsum = conv, einsum
        self.first = torch.nn.Parameter(torch.randn(8, 1, 3, 3) / 3)
        self.bias = torch.nn.Parameter(torch.zeros(8))
        self.second = torch.nn.Parameter(torch.randn(16, 8, 3, 3) / 8)
        # The last layer is factored: one weight for each place, times one for each channel.
        self.places = torch.nn.Parameter(torch.ones(SIDE // 2, SIDE // 2) / SIDE**2 * 4)
        self.classes = torch.nn.Parameter(torch.randn(CLASSES, 16) / 4)

    def forward(self, images):
        x = functional.gelu(self.conv(images, self.first, self.bias, padding=1))
        x = functional.gelu(self.conv(x, self.second, stride=2, padding=1))
        return self.einsum("nchw,hw,kc->nk", x, self.places, self.classes)


def stripes():
    labels = torch.randint(CLASSES, (BATCH,))
    angles, phases = labels * torch.pi / CLASSES, torch.rand(BATCH, 1, 1) * 2 * torch.pi
    rows, columns = torch.arange(SIDE)[:, None], torch.arange(SIDE)
    along = angles.cos()[:, None, None] * rows + angles.sin()[:, None, None] * columns
    images = torch.sin(along + phases) + torch.randn(BATCH, SIDE, SIDE)
    return images[:, None], labels


def train(conv, einsum, compiled=False):
    """The loss at each step. Every run has the same first weights and the same images."""
    torch.manual_seed(0)
    network = Network(conv, einsum)
    if compiled:
        network.compile(fullgraph=True)
    optimizer = torch.optim.SGD(network.parameters(), lr=0.02, momentum=0.9)
    losses = []
    for _ in range(STEPS):
        images, labels = stripes()
        loss = functional.cross_entropy(network(images), labels)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return losses


def main():
    runs = {
        "PyTorch": (functional.conv2d, torch.einsum),
        "einsmith": (es.conv, es.einsum),
        "einsmith, compiled": (es.conv, es.einsum, True),
    }
    print(f"{'operators':20}{'first loss':>12}{'last loss':>12}")
    for name, arguments in runs.items():
        losses = train(*arguments)
        print(f"{name:20}{losses[0]:12.6f}{losses[-1]:12.6f}")


if __name__ == "__main__":
    main()
