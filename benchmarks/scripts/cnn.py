"""Trains a small convolutional network on random images, in float32."""

import torch
from torch import nn

torch.manual_seed(0)
layers, channels = [], 3
for width in (32, 64, 128):
    layers += [nn.Conv2d(channels, width, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2)]
    channels = width
network = nn.Sequential(*layers, nn.Flatten(), nn.Linear(channels * 16, 10))
optimizer = torch.optim.SGD(network.parameters(), lr=0.01)
images, labels = torch.randn(32, 3, 32, 32), torch.randint(10, (32,))
for _ in range(300):
    optimizer.zero_grad()
    loss = nn.functional.cross_entropy(network(images), labels)
    loss.backward()
    optimizer.step()
print(f"{loss.item():.3f}")
