"""The models and data that every trainer in the benchmark gets."""

from collections.abc import Callable
from pathlib import Path

import torch
from safetensors.torch import save_file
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


def llama() -> nn.Module:
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"hidden_size": 256, "intermediate_size": 688, "num_hidden_layers": 4}
    config = LlamaConfig(vocab_size=2000, num_attention_heads=4, use_cache=False, **sizes)
    return LlamaForCausalLM(config)


def distilgpt2() -> nn.Module:
    from transformers import AutoModelForCausalLM

    # Without dropout, so that the losses can be compared.
    quiet = {"attn_pdrop": 0.0, "embd_pdrop": 0.0, "resid_pdrop": 0.0, "use_cache": False}
    return AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2", **quiet)


def lora() -> nn.Module:
    from peft import LoraConfig, get_peft_model
    from transformers import AutoModelForCausalLM

    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    base = AutoModelForCausalLM.from_pretrained(name, dtype="float32", use_cache=False)
    return get_peft_model(base, LoraConfig(task_type="CAUSAL_LM", target_modules="all-linear"))


MODELS: dict[str, Callable[[], nn.Module]] = {
    "mlp": Mlp,
    "cnn": Cnn,
    "llama": llama,
    "distilgpt2": distilgpt2,
    "lora": lora,
}
TOKENS = {"llama": 64, "distilgpt2": 16, "lora": 64}


def build(name: str) -> nn.Module:
    """The model, with the same weights in every process."""
    torch.manual_seed(0)
    return MODELS[name]().train()


def make_data(name: str, samples: int) -> Batch:
    random = torch.Generator().manual_seed(0)
    if name in TOKENS:
        tokens = torch.randint(1000, (samples, TOKENS[name]), generator=random)
        return {"input_ids": tokens, "labels": tokens.clone()}
    # A faint signal in much noise keeps the loss well above rounding.
    x = torch.randn(samples, 784, generator=random)
    y = torch.randint(10, (samples,), generator=random)
    x += F.one_hot(torch.where(torch.arange(samples) % 5 > 0, y, 0), 784)
    return {"x": x if name == "mlp" else x.view(samples, 1, 28, 28), "y": y}


def prepare(name: str, samples: int, folder: Path) -> None:
    """Writes the data, the exported model, and the bare loop's starting weights."""
    import roundpen

    folder.mkdir()
    save_file(data := make_data(name, samples), folder / "data.safetensors")
    if name == "lora":
        return
    model, example = build(name), {key: value[:2] for key, value in data.items()}
    if name == "mlp":
        save_file(model.state_dict(), folder / "weights.safetensors")
    roundpen.export(model, example, folder / "model.pt2", outputs=[], check=False)
