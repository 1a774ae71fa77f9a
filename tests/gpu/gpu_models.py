"""Small models with their data, one for each family of GPU kernels.

Their activations are smooth: with ReLU or max pooling, one rounding can switch a gradient on or
off, and the comparisons would need wider tolerances.
"""

import importlib.util
from dataclasses import dataclass
from pathlib import Path

import pytest
import roundpen
import torch
from torch import nn
from torch.nn import functional as F

from bench.gpu.tensor_files import save_tensors

BATCH_SIZE, SAMPLES, LENGTH, VOCABULARY = 16, 64, 24, 48


def classified(logits, y):
    """The loss, and how many significant bits the logits have, which shows their type."""
    values = logits.detach().float()
    fits_bfloat16, fits_float16 = (
        (values.to(dtype).float() == values).all() for dtype in [torch.bfloat16, torch.float16]
    )
    bits = torch.where(fits_bfloat16, 8.0, torch.where(fits_float16, 11.0, 24.0))
    return {"loss": F.cross_entropy(logits, y), "significant_bits": bits}


class Cnn(nn.Module):
    def __init__(self, dropout):
        super().__init__()
        self.first = nn.Conv2d(3, 16, 3, padding=1, bias=False)
        self.rest = nn.Sequential(
            nn.BatchNorm2d(16),
            nn.SiLU(),
            nn.Conv2d(16, 16, 3, stride=2, padding=1, bias=False),
            nn.BatchNorm2d(16),
            nn.SiLU(),
            nn.AvgPool2d(2),
        )
        self.head = nn.Sequential(nn.Dropout(dropout), nn.Linear(16 * 3 * 3, 4))

    def forward(self, x, y):
        features = self.first(x)
        second_in_memory = features.detach().as_strided((2,), (1,))[1]
        is_channels_last = (second_in_memory == features[0, 1, 0, 0]).float()
        # This copies under `channels_last` only, so a trace does not see it.
        logits = self.head(self.rest(features).contiguous().view(x.shape[0], -1))
        return {**classified(logits, y), "is_channels_last": is_channels_last}


def cnn(dropout):
    y = torch.randint(4, (SAMPLES,))
    x = torch.randn(SAMPLES, 3, 12, 12) + 0.3 * torch.randn(4, 3, 12, 12)[y]
    return Cnn(dropout), {"x": x, "y": y}


class Attention(nn.Module):
    """Attends causally, as FlashAttention can, and then with a padding mask, as it cannot."""

    def __init__(self, dropout):
        super().__init__()
        self.dropout = dropout
        self.embedding = nn.Embedding(VOCABULARY, 64)
        self.qkv = nn.Linear(64, 3 * 64)
        self.encoder = nn.TransformerEncoderLayer(64, 2, 64, dropout, "gelu", batch_first=True)
        self.head = nn.Linear(64, VOCABULARY)

    def forward(self, x, y):
        hidden = self.embedding(x)
        q, k, v = self.qkv(hidden).unflatten(2, (3, 2, 32)).permute(2, 0, 3, 1, 4).unbind()
        dropout = self.dropout if self.training else 0.0
        attended = F.scaled_dot_product_attention(q, k, v, dropout_p=dropout, is_causal=True)
        # Kernels differ in the layout of their result, so this copies on some devices only.
        hidden = hidden + attended.transpose(1, 2).contiguous().view(hidden.shape)
        hidden = self.encoder(hidden, src_key_padding_mask=x == 0)
        return classified(self.head(hidden).flatten(0, 1), y.flatten())


def padded_tokens():
    """Sequences of different lengths, padded on the right with 0."""
    lengths = torch.randint(LENGTH // 2, LENGTH + 1, (SAMPLES, 1))
    return torch.randint(1, VOCABULARY, (SAMPLES, LENGTH)) * (torch.arange(LENGTH) < lengths)


def attention(dropout):
    x = padded_tokens()
    return Attention(dropout), {"x": x, "y": x // 2}


class Rnn(nn.Module):
    def __init__(self, dropout):
        super().__init__()
        self.lstm = nn.LSTM(8, 16, 2, batch_first=True, dropout=dropout, bidirectional=True)
        self.gru = nn.GRU(32, 16, batch_first=True)
        self.head = nn.Linear(16, 4)

    def forward(self, x, y):
        _, state = self.gru(self.lstm(x)[0])
        return classified(self.head(state[-1]), y)


def rnn(dropout):
    x = 2 * torch.randn(SAMPLES, 6, 8)
    return Rnn(dropout), {"x": x, "y": x[:, -1, :4].argmax(1)}


def llama(dropout):
    """Has no padding, so that attention can be causal without a mask."""
    if not importlib.util.find_spec("transformers"):
        pytest.skip("transformers is not installed; run: pip install transformers")
    from transformers import LlamaConfig, LlamaForCausalLM

    config = LlamaConfig(
        vocab_size=VOCABULARY,
        hidden_size=64,
        intermediate_size=64,
        num_hidden_layers=1,
        num_attention_heads=2,
        num_key_value_heads=1,
        attention_dropout=dropout,
        # With the default of 0.02, attention is so even that a wrong mask would hardly show.
        initializer_range=0.1,
    )
    tokens = torch.randint(1, VOCABULARY, (SAMPLES, LENGTH))
    return LlamaForCausalLM(config), {"input_ids": tokens, "labels": tokens.clone()}


def padded_llama(dropout):
    """Pads on the left, where ignoring the mask would change what the other tokens see."""
    model, _ = llama(dropout)
    tokens = padded_tokens().flip(1)
    # A padding token attends to nothing, and kernels differ in what they give for it.
    labels = tokens.masked_fill(tokens.roll(1, dims=1) * tokens == 0, -100)
    return model, {"input_ids": tokens, "attention_mask": (tokens > 0).long(), "labels": labels}


class Tagger(nn.Module):
    """Has a weight that only the GPU knows, a tensor made in `forward` and an unused parameter."""

    def __init__(self, dropout):
        super().__init__()
        self.layers = nn.Sequential(
            nn.Linear(8, 32), nn.GELU(), nn.Dropout(dropout), nn.Linear(32, 3)
        )
        self.unused = nn.Linear(2, 2)

    def forward(self, x, y):
        logits = self.layers(x + torch.arange(8, device=x.device) / 8)
        count = (y >= 0).sum()
        targets = (y[..., None] == torch.arange(3, device=y.device)).float()
        return {"loss": -(F.log_softmax(logits, -1) * targets).sum() / count, "weight": count}


def tagger(dropout):
    x = torch.randn(SAMPLES, 5, 8)
    y = x[..., :3].argmax(-1).masked_fill(torch.rand(SAMPLES, 5) < 0.3, -1)
    # Without shuffling, this leaves the first rank no weight in the first step.
    y[: BATCH_SIZE // 2] = -1
    return Tagger(dropout), {"x": x, "y": y}


class Overflowing(nn.Module):
    """Has gradients so large that float16 holds them only after the loss scale has dropped."""

    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(8, 1)

    def forward(self, x, y):
        return {"loss": F.mse_loss(self.layer(x)[:, 0], y)}


def overflowing(_dropout):
    return Overflowing(), {"x": torch.randn(SAMPLES, 8), "y": torch.full((SAMPLES,), 3.0)}


@dataclass(frozen=True)
class Case:
    """A model with its starting weights, its data, and the folder that has both as files."""

    model: nn.Module
    data: dict
    folder: Path

    @classmethod
    def export(cls, name, dropout, folder):
        torch.manual_seed(0)
        model, data = globals()[name](dropout)
        example = {key: tensor[:2] for key, tensor in data.items()}
        roundpen.export(model, example, folder / "model.pt2")
        save_tensors(data, folder / "data.safetensors")
        return cls(model, data, folder)

    def tables(self, **data):
        """The run file's `[model]` and `[data]`."""
        dataset = {"file": self.folder / "data.safetensors"}
        return {
            "model": {"file": self.folder / "model.pt2"},
            "data": {"batch_size": BATCH_SIZE, "train": dataset, "val": dataset, **data},
        }
