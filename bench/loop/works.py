"""The models and data that every trainer in the benchmark gets."""

from pathlib import Path

import torch
from safetensors.torch import load_model, save_file, save_model
from torch import nn
from torch.nn import functional as F

Batch = dict[str, torch.Tensor]


class Mlp(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.hidden, self.head = nn.Linear(784, 128), nn.Linear(128, 10)

    def forward(self, x: torch.Tensor, y: torch.Tensor) -> Batch:
        return {"loss": F.cross_entropy(self.head(self.hidden(x).relu()), y)}


class Cnn(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        layers: list[nn.Module] = []
        for inputs, outputs in [(1, 16), (16, 32)]:
            layers += [nn.Conv2d(inputs, outputs, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2)]
        self.layers = nn.Sequential(*layers, nn.Flatten(), nn.Linear(32 * 7 * 7, 10))

    def forward(self, x: torch.Tensor, y: torch.Tensor) -> Batch:
        return {"loss": F.cross_entropy(self.layers(x), y)}


def build(name: str) -> nn.Module:
    if name != "distilgpt2":
        return Mlp() if name == "mlp" else Cnn()
    from transformers import AutoModelForCausalLM

    # Without dropout, so that the losses can be compared.
    quiet = {"attn_pdrop": 0.0, "embd_pdrop": 0.0, "resid_pdrop": 0.0, "use_cache": False}
    return AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2", **quiet).train()


def load(name: str, folder: Path) -> nn.Module:
    """The model with the weights that `prepare` exported."""
    model = build(name)
    if name != "distilgpt2":
        load_model(model, folder / "weights.safetensors")
    return model


def make_data(name: str, rows: int) -> Batch:
    random = torch.Generator().manual_seed(0)
    if name == "distilgpt2":
        tokens = torch.randint(1000, (rows, 64), generator=random)
        return {"input_ids": tokens, "labels": tokens.clone()}
    # A faint signal in much noise keeps the loss well above rounding.
    x = torch.randn(rows, 784, generator=random)
    y = torch.randint(10, (rows,), generator=random)
    x += F.one_hot(torch.where(torch.arange(rows) % 5 > 0, y, 0), 784)
    return {"x": x if name == "mlp" else x.view(rows, 1, 28, 28), "y": y}


def prepare(name: str, rows: int, folder: Path) -> None:
    """Writes the data, the starting weights and the exported model."""
    import roundpen

    folder.mkdir()
    torch.manual_seed(0)
    model, data = build(name), make_data(name, rows)
    save_file(data, folder / "data.safetensors")
    if name != "distilgpt2":
        save_model(model, str(folder / "weights.safetensors"))
    roundpen.export(
        model, {key: value[:2] for key, value in data.items()}, folder / "model.pt2", outputs=[]
    )
