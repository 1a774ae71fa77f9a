"""Runs that must give the same with `trainer.strategy = "fsdp"` on any ranks as in one process."""

import eager_loop
import lightning as L
import roundpen
import stock_models
import torch
import transformers as T
from eager_loop import points
from python_models import Plain
from torch import nn

ADAMW = {"kind": "adamw", "lr": 0.01, "eps": 1e-3}
FIRST = {"name": "first", "params": "*.layers.0.*"}


def llama(**config):
    torch.manual_seed(0)
    # 33 rows, which neither 2 nor 3 ranks divide evenly along with the other sizes.
    config = T.LlamaConfig(vocab_size=33, **stock_models.ENCODER, **config)
    return T.LlamaForCausalLM(config)


def texts():
    """In batches of 6, the last has one sample. A rank's share of the second has no labels."""
    torch.manual_seed(1)
    samples = [stock_models.text() for _ in range(13)]
    for sample in samples[9:12]:
        sample["labels"] = torch.full_like(sample["labels"], -100)
    return samples


def on_meta(**config):
    with torch.device("meta"):
        return llama(**config)


class Scaled(Plain):
    """It has a parameter that cannot be sharded, and a loss that is 0/0 on a rank without weight."""

    def __init__(self):
        super().__init__()
        self.scale = nn.Parameter(torch.tensor(1.5))

    def forward(self, x, y):
        losses = nn.functional.cross_entropy(
            self.last(self.features(x)) * self.scale, y, reduction="none"
        )
        return {"loss": (losses * (y == 1)).sum() / (y == 1).sum(), "weight": (y == 1).sum()}


class Unused(Plain):
    """Each sample chooses its own branch, so some ranks leave the middle layer out, and at times all do."""

    def features(self, x):
        hidden, chosen = self.first(x), x[:, 0] > 1
        return torch.where(chosen[:, None], self.middle(hidden), hidden) if chosen.any() else hidden


class Lit(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = Plain()

    def forward(self, x, y):
        return self.net(x, y)

    def training_step(self, batch):
        return self(*batch)["loss"] + self.net.last.weight.square().mean()

    def validation_step(self, batch):
        self.log("val_loss", self(*batch)["loss"])

    def test_step(self, batch):
        self.log("test_loss", self(*batch)["loss"])

    def configure_optimizers(self):
        optimizer = torch.optim.NAdam(self.parameters(), 0.01, eps=1e-3)
        return [optimizer], [torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)]


def poisoned():
    data = points(13)
    data.tensors[0][5] = torch.nan
    return data


def cases(weights):
    """Each with its model, data and settings. `weights` is a folder that `save_pretrained` wrote."""
    clipped = {"gradient_clip_val": 0.1, "accumulate_grad_batches": 2}
    steered = {
        "optimizer": ADAMW | {"group": FIRST},
        "hook": [
            {"use": "unfreeze", "config": {"at_step": {"first": 2}}},
            {"use": "best-checkpoint", "config": {"mode": "max"}},
        ],
        "scheduler": {"use": "warmup-decay", "config": {"warmup": 1}},
        "trainer": {"test_weights": "best"},
        "ema": {"decay": 0.5},
    }
    recomputed = {
        "fsdp": {
            "units": ["*.mlp", "LlamaDecoderLayer"],
            "activation_checkpointing": "model.layers.*",
        }
    }
    loaded = {"model": {"weights": weights, "freeze": "*.embed_tokens.*"}}
    trained_only = {"model": {"save_trained_only": True}}
    return {
        "llama": (llama, texts, {}),
        "clipped": (llama, texts, {"trainer": clipped}),
        "tied": (lambda: llama(tie_word_embeddings=True), texts, {}),
        "steered": (llama, texts, steered),
        "recomputed": (llama, texts, recomputed),
        "replicas": (llama, texts, {"fsdp": {"shard_ranks": 1}, "trainer": clipped}),
        "initialized on meta": (on_meta, texts, {}),
        "loaded on meta": (on_meta, texts, loaded),
        "lora": (lambda: stock_models.make("lora")[0], texts, trained_only),
        "scalar": (Scaled, lambda: points(13), {"trainer": {"gradient_clip_val": 0.1}}),
        "unused": (Unused, lambda: points(25), {}),
        "not finite": (
            Plain,
            poisoned,
            {"trainer": {"on_non_finite": "skip"}, "fsdp": {"units": "Linear"}},
        ),
        "lightning": (Lit, lambda: points(13), {"optimizer": None, "fsdp": {"units": "net.first"}}),
    }


def fit(out, case, ranks=None, resume=False, **more):
    """With `ranks` it is sharded by default. Gives the summary's metrics."""
    make, data, tables = case
    tables = {"optimizer": ADAMW, **tables, **more}
    tables["trainer"] = {"ranks": ranks, "strategy": ranks and "fsdp", **tables.get("trainer", {})}
    tables["fsdp"] = tables.get("fsdp") if ranks else None
    tables["checkpoint"] = {"every_n_steps": 1, "keep": -1, **tables.get("checkpoint", {})}
    trainer = roundpen.Trainer(eager_loop.settings(out, batch_size=6, **tables))
    held_out = torch.utils.data.Subset(data(), range(5))
    return trainer.fit(make(), data(), val=held_out, test=held_out, resume=resume)["metrics"]
