"""GPT-2 and ResNet-50 in plain PyTorch, so that the benchmark downloads and installs nothing."""

import torch
from torch import nn
from torch.nn import functional as F

Outputs = dict[str, torch.Tensor]


class TransformerBlock(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.qkv = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width))
        self.projection = nn.Linear(width, width)
        self.mlp = nn.Sequential(
            nn.LayerNorm(width),
            nn.Linear(width, 4 * width),
            nn.GELU("tanh"),
            nn.Linear(4 * width, width),
        )

    def forward(self, hidden: torch.Tensor) -> torch.Tensor:
        parts = self.qkv(hidden).chunk(3, dim=2)
        q, k, v = (part.unflatten(2, (self.heads, -1)).transpose(1, 2) for part in parts)
        attended = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        hidden = hidden + self.projection(attended.transpose(1, 2).flatten(2))
        return hidden + self.mlp(hidden)


class Gpt2(nn.Module):
    """Has no dropout, so that the trainers' losses can be compared."""

    def __init__(self, vocabulary: int, length: int, width: int, heads: int, layers: int) -> None:
        super().__init__()
        self.tokens = nn.Parameter(0.02 * torch.randn(vocabulary, width))
        self.positions = nn.Parameter(0.02 * torch.randn(length, width))
        blocks = [TransformerBlock(width, heads) for _ in range(layers)]
        self.blocks = nn.Sequential(*blocks, nn.LayerNorm(width))

    def forward(self, x: torch.Tensor, y: torch.Tensor) -> Outputs:
        hidden = self.blocks(F.embedding(x, self.tokens) + self.positions)
        logits = F.linear(hidden, self.tokens)
        return {"loss": F.cross_entropy(logits.flatten(0, 1), y.flatten())}


def normalized_convolution(inputs: int, outputs: int, size: int, stride: int = 1) -> nn.Module:
    convolution = nn.Conv2d(inputs, outputs, size, stride, padding=size // 2, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(outputs))


class Bottleneck(nn.Module):
    def __init__(self, inputs: int, width: int, stride: int) -> None:
        super().__init__()
        self.residual = nn.Sequential(
            normalized_convolution(inputs, width, 1),
            nn.ReLU(inplace=True),
            normalized_convolution(width, width, 3, stride),
            nn.ReLU(inplace=True),
            normalized_convolution(width, 4 * width, 1),
        )
        keeps_shape = stride == 1 and inputs == 4 * width
        self.shortcut = (
            nn.Identity() if keeps_shape else normalized_convolution(inputs, 4 * width, 1, stride)
        )

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return (self.residual(x) + self.shortcut(x)).relu_()


class ResNet(nn.Module):
    """Takes images as bytes, which are a quarter as much to upload as floats."""

    def __init__(self, width: int, depths: list[int]) -> None:
        super().__init__()
        layers = [normalized_convolution(3, width, 7, 2), nn.ReLU(True), nn.MaxPool2d(3, 2, 1)]
        channels = width
        for stage, depth in enumerate(depths):
            for block in range(depth):
                stride = 2 if stage > 0 and block == 0 else 1
                layers.append(Bottleneck(channels, width << stage, stride))
                channels = 4 * (width << stage)
        self.layers = nn.Sequential(*layers)
        self.head = nn.Linear(channels, 1000)

    def forward(self, x: torch.Tensor, y: torch.Tensor) -> Outputs:
        features = self.layers(x / 255).mean((2, 3))
        return {"loss": F.cross_entropy(self.head(features), y)}
