"""Small models of well-known kinds, each with data, for comparing training with eager PyTorch."""

from dataclasses import dataclass

import torch
from torch import nn
from torch.nn import functional as F

ROWS, LENGTH, WORDS = 40, 12, 50


@dataclass
class Case:
    model: nn.Module
    data: dict
    dynamic: object = None


def tokens():
    """Rows of different lengths, padded on the right."""
    ids = torch.randint(1, WORDS, (ROWS, LENGTH))
    mask = (torch.arange(LENGTH) < torch.randint(3, LENGTH + 1, (ROWS, 1))).long()
    return {"input_ids": ids * mask, "attention_mask": mask}


def language_model(model):
    data = tokens()
    data["labels"] = data["input_ids"].masked_fill(data["attention_mask"] == 0, -100)
    return Case(model, data, dynamic=1)


def gpt2():
    from transformers import GPT2Config, GPT2LMHeadModel

    no_dropout = {"resid_pdrop": 0, "embd_pdrop": 0, "attn_pdrop": 0}
    sizes = {"vocab_size": WORDS, "n_positions": 32, "n_embd": 16, "n_layer": 1, "n_head": 2}
    config = GPT2Config(**sizes, **no_dropout, bos_token_id=0, eos_token_id=0)
    return language_model(GPT2LMHeadModel(config))


TRANSFORMER = {
    "vocab_size": WORDS,
    "hidden_size": 16,
    "intermediate_size": 32,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "max_position_embeddings": 32,
}


def llama():
    from transformers import LlamaConfig, LlamaForCausalLM

    return language_model(LlamaForCausalLM(LlamaConfig(**TRANSFORMER, num_key_value_heads=1)))


def bert():
    from transformers import BertConfig, BertForSequenceClassification

    no_dropout = {"hidden_dropout_prob": 0, "attention_probs_dropout_prob": 0}
    model = BertForSequenceClassification(BertConfig(**TRANSFORMER, **no_dropout, num_labels=3))
    data = tokens()
    data["labels"] = data["input_ids"][:, 0] % 3
    return Case(model, data, dynamic={"input_ids": 1, "attention_mask": [1]})


def resnet():
    from transformers import ResNetConfig, ResNetForImageClassification

    sizes = {"embedding_size": 4, "hidden_sizes": [4, 8], "depths": [1, 1]}
    model = ResNetForImageClassification(ResNetConfig(**sizes, layer_type="basic", num_labels=3))
    data = {"pixel_values": torch.randn(ROWS, 3, 16, 16), "labels": torch.randint(3, (ROWS,))}
    return Case(model, data)


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(WORDS, 8)
        self.projection = nn.Linear(8, 8)
        self.lstm = nn.LSTM(8, 6, num_layers=2, batch_first=True, bidirectional=True)
        self.gru = nn.GRU(12, 5, batch_first=True)
        self.head = nn.Linear(5, 3)

    def forward(self, x, y):
        _, state = self.gru(self.lstm(self.projection(self.embedding(x)))[0])
        logits = self.head(state[-1])
        return {"loss": F.cross_entropy(logits, y), "acc": (logits.argmax(1) == y).float().mean()}


def lstm():
    x = torch.randint(WORDS, (ROWS, LENGTH))
    return Case(Recurrent(), {"x": x, "y": x[:, -1] % 3}, dynamic={"x": {1: "length"}})


class Oddities(nn.Module):
    """One of each thing that a graph can hold besides plain operators."""

    def __init__(self):
        super().__init__()
        self.first = nn.Linear(4, 4)
        self.tied = nn.Linear(4, 4)
        self.tied.weight = self.first.weight
        self.frozen = nn.Linear(4, 4).requires_grad_(False)
        self.teacher = nn.Linear(4, 4)
        self.unused = nn.Linear(2, 2)
        self.shift = torch.tensor([0.5, -1.0, 2.0, 0.0])
        self.register_buffer("scale", torch.tensor([1.0, 2.0, 0.5, 1.5]))
        self.register_buffer("seen", torch.zeros(2))
        self.register_buffer("calls", torch.zeros(()), persistent=False)

    def forward(self, x, y):
        rows = x.shape[0]
        if self.training:
            self.seen[1] += rows
            self.calls += 1
        h = self.tied(self.frozen(self.first(x)).tanh()) * self.scale + self.shift
        with torch.no_grad():
            target = self.teacher(x)
        with torch.autocast("cpu", enabled=False):
            exact = x.float() @ self.first.weight
        with torch.autocast("cpu", dtype=torch.bfloat16):
            coarse = x @ torch.full((4, 4), 1 / 3, device="cpu")
        h = h + 0.1 * target + exact + coarse.float() + torch.arange(4, device=x.device) / 8
        left, right = h.reshape(rows * 2, 2).view(rows, -1).split([1, 3], dim=1)
        right = right.masked_fill(right > 50, float("-inf")).clamp(min=-9)
        logits = right - left.max(dim=1, keepdim=True).values + torch.tensor([0.0, 0.1, 0.2])
        logits = torch.cond(y.sum() >= 0, lambda t: t * 0.5, lambda t: t * 9.0, (logits,))
        loss = F.cross_entropy(logits, y, reduction="sum") / rows + 0.01 * self.calls
        loss = loss - 0.01 * torch.distributions.Normal(h, 2.0).log_prob(x).mean()
        return {
            "loss": loss,
            "weight": rows,
            "rounding": (exact - x.double() @ self.first.weight.double()).abs().max(),
            "positive": x[x > 0].sum() / rows,
            "note": None,
        }


def oddities():
    x = torch.randn(ROWS, 4)
    return Case(Oddities(), {"x": x, "y": x[:, :3].argmax(1)})


def build(name):
    """The same weights and data at each call."""
    torch.manual_seed(0)
    return globals()[name]()
