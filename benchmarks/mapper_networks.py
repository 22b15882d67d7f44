"""Exports networks for the mapper's benchmarks, as ONNX files without their weights.

python benchmarks/mapper_networks.py FOLDER

They are ResNet-50 (He et al., 2016), MobileNetV2 (Sandler et al., 2018), a block of BERT-base
(Devlin et al., 2019), and a causal block in the style of Llama with grouped-query attention.
"""

import warnings
from pathlib import Path

import onnx
import torch
import typer
from torch import nn
from torch.nn import functional


class Residual(nn.Module):
    def __init__(self, branch: nn.Module, shortcut: nn.Module | None = None) -> None:
        super().__init__()
        self.branch, self.shortcut = branch, shortcut or nn.Identity()

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.branch(x) + self.shortcut(x)


def conv(inputs: int, filters: int, window: int, stride: int = 1, groups: int = 1) -> nn.Module:
    return nn.Conv2d(inputs, filters, window, stride, window // 2, groups=groups)


def classifier(layers: list[nn.Module], width: int) -> nn.Module:
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(width, 1000))


def resnet50() -> nn.Module:
    layers, width = [conv(3, 64, 7, 2), nn.ReLU(), nn.MaxPool2d(3, 2, 1)], 64
    for narrow, blocks in ((64, 3), (128, 4), (256, 6), (512, 3)):
        for block in range(blocks):
            stride = 2 if block == 0 and narrow > 64 else 1
            branch = [conv(width, narrow, 1), nn.ReLU(), conv(narrow, narrow, 3, stride), nn.ReLU()]
            branch.append(conv(narrow, 4 * narrow, 1))
            shortcut = None if block else conv(width, 4 * narrow, 1, stride)
            layers += [Residual(nn.Sequential(*branch), shortcut), nn.ReLU()]
            width = 4 * narrow
    return classifier(layers, width)


def mobilenet_v2() -> nn.Module:
    stages = [(1, 16, 1, 1), (6, 24, 2, 2), (6, 32, 3, 2), (6, 64, 4, 2), (6, 96, 3, 1)]
    layers, width = [conv(3, 32, 3, 2), nn.ReLU6()], 32
    for expansion, filters, blocks, first_stride in [*stages, (6, 160, 3, 2), (6, 320, 1, 1)]:
        for block in range(blocks):
            wide = expansion * width
            steps = [conv(width, wide, 1), nn.ReLU6()] if expansion > 1 else []
            steps += [conv(wide, wide, 3, 1 if block else first_stride, wide), nn.ReLU6()]
            branch = nn.Sequential(*steps, conv(wide, filters, 1))
            layers.append(Residual(branch) if block else branch)
            width = filters
    return classifier([*layers, conv(width, 1280, 1), nn.ReLU6()], 1280)


class Attention(nn.Module):
    """With fewer heads of keys than of queries, it is causal and has rotary embeddings."""

    def __init__(self, width: int, heads: int, key_heads: int) -> None:
        super().__init__()
        self.depth, self.repeats = width // heads, heads // key_heads
        self.q, self.out = nn.Linear(width, width), nn.Linear(width, width)
        self.k, self.v = (nn.Linear(width, key_heads * self.depth) for _ in "kv")

    def rotated(self, x: torch.Tensor) -> torch.Tensor:
        half = self.depth // 2
        angles = torch.arange(x.shape[2])[:, None] * 1e4 ** (torch.arange(2 * half) % half / -half)
        return x * angles.cos() + torch.cat([-x[..., half:], x[..., :half]], -1) * angles.sin()

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        layers = (self.q, self.k, self.v)
        q, k, v = (f(x).view(*x.shape[:2], -1, self.depth).transpose(1, 2) for f in layers)
        if is_causal := self.repeats > 1:
            q, k = self.rotated(q), self.rotated(k)
            k, v = (
                y[:, :, None].expand(-1, -1, self.repeats, -1, -1).flatten(1, 2) for y in (k, v)
            )
        mixed = functional.scaled_dot_product_attention(q, k, v, is_causal=is_causal)
        return self.out(mixed.transpose(1, 2).flatten(2))


class GatedUnit(nn.Module):
    def __init__(self, width: int, hidden: int) -> None:
        super().__init__()
        self.gate, self.up = nn.Linear(width, hidden), nn.Linear(width, hidden)
        self.down = nn.Linear(hidden, width)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.down(functional.silu(self.gate(x)) * self.up(x))


def bert_block() -> nn.Module:
    feed_forward = nn.Sequential(nn.Linear(768, 3072), nn.GELU(), nn.Linear(3072, 768))
    halves = (Attention(768, 12, 12), feed_forward)
    return nn.Sequential(*(y for x in halves for y in (Residual(x), nn.LayerNorm(768))))


def llama_block() -> nn.Module:
    halves = (Attention(1024, 16, 4), GatedUnit(1024, 2816))
    return nn.Sequential(*(Residual(nn.Sequential(nn.LayerNorm(1024), x)) for x in halves))


def main(folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    image = (1, 3, 224, 224)
    shapes = {resnet50: image, mobilenet_v2: image, bert_block: (1, 512, 768)}
    for build, shape in (shapes | {llama_block: (1, 1024, 1024)}).items():
        path = folder / f"{build.__name__}.onnx"
        with warnings.catch_warnings(action="ignore"):
            torch.onnx.export(build().eval(), (torch.zeros(shape),), path, dynamo=False)
        model = onnx.load(path)
        for weights in model.graph.initializer:
            if len(weights.raw_data) > 1024:
                onnx.external_data_helper.set_external_data(weights, "absent")
                weights.ClearField("raw_data")
        path.write_bytes(model.SerializeToString())


if __name__ == "__main__":
    typer.run(main)
