"""A small GAN for 8 by 8 digits: `prepare` exports it, and `sample` draws from trained weights."""

import argparse
from pathlib import Path

import roundpen
import torch
from safetensors.torch import load_file, save_file
from sklearn.datasets import load_digits
from torch import nn
from torch.nn import functional as F

DATA = Path(__file__).parent / "data"
NOISE, PIXELS, HIDDEN = 16, 64, 128


def perceptron(inputs: int, outputs: int) -> nn.Module:
    return nn.Sequential(
        nn.Linear(inputs, HIDDEN),
        nn.LeakyReLU(0.2),
        nn.Linear(HIDDEN, HIDDEN),
        nn.LeakyReLU(0.2),
        nn.Linear(HIDDEN, outputs),
    )


class Gan(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.generator = perceptron(NOISE, PIXELS)
        self.discriminator = perceptron(PIXELS, 1)

    def draw(self, rows: int) -> torch.Tensor:
        return self.generator(torch.randn(rows, NOISE)).sigmoid()

    def forward(self, x: torch.Tensor) -> dict[str, torch.Tensor]:
        # Each optimizer takes the gradient of its own loss for its own parameters, so nothing needs
        # detaching.
        real, fake = self.discriminator(x), self.discriminator(self.draw(x.shape[0]))
        return {
            "discriminator_loss": F.softplus(-real).mean() + F.softplus(fake).mean(),
            "generator_loss": F.softplus(-fake).mean(),
        }


def prepare() -> None:
    torch.manual_seed(0)
    digits = {"x": torch.tensor(load_digits().data / 16, dtype=torch.float32).contiguous()}
    print("wrote", roundpen.export(Gan(), {"x": digits["x"][:1]}, DATA / "model.pt2"))
    save_file(digits, DATA / "digits.safetensors")


def sample(weights: Path) -> None:
    gan = Gan()
    gan.load_state_dict(load_file(weights))
    shades = (gan.draw(5) * 4).round().long().view(-1, 8, 8)
    for row in shades.transpose(0, 1).tolist():
        print("  ".join("".join(" ░▒▓█"[shade] * 2 for shade in digit) for digit in row))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("prepare")
    commands.add_parser("sample").add_argument("weights", type=Path)
    arguments = parser.parse_args()
    if arguments.command == "prepare":
        prepare()
    else:
        sample(arguments.weights)
