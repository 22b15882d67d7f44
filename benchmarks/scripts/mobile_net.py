"""Trains a network of depthwise-separable convolutions with batch norm, in float32."""

import torch
from torch import nn


def unit(inputs, outputs, window, **options):
    convolution = nn.Conv2d(inputs, outputs, window, padding=window // 2, bias=False, **options)
    return [convolution, nn.BatchNorm2d(outputs), nn.ReLU()]


torch.manual_seed(0)
layers, channels = unit(3, 32, 3, stride=2), 32
for width, stride in [(64, 1), (128, 2), (128, 1), (256, 2)]:
    layers += unit(channels, channels, 3, stride=stride, groups=channels) + unit(channels, width, 1)
    channels = width
network = nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(channels, 10))
optimizer = torch.optim.SGD(network.parameters(), lr=0.01)
images, labels = torch.randn(16, 3, 64, 64), torch.randint(10, (16,))
for _ in range(100):
    optimizer.zero_grad()
    loss = nn.functional.cross_entropy(network(images), labels)
    loss.backward()
    optimizer.step()
print(f"{loss.item():.2f}")
