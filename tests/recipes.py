"""Training recipes, each with the plain PyTorch loop that it must equal."""

import dataclasses
from collections.abc import Callable

import eager_loop
import roundpen
import torch
from eager_loop import EPOCHS, LR, assert_close, points
from python_models import Plain, Wgan
from safetensors.torch import load_file
from torch import nn
from torch.nn import functional as F
from torch.optim import swa_utils
from torch.utils.data import TensorDataset

SAMPLES, SPLIT = 13, 3
ADAMW = {"kind": "adamw", "lr": LR, "weight_decay": 0.5}
WITH_GROUP = {**ADAMW, "group": {"name": "backbone", "params": "first.*"}}


def batches(data):
    """With 13 samples, a second rank has none in each epoch's last batch."""
    return [data[rows] for rows in torch.arange(len(data)).split(4)] * EPOCHS


def by_hand(model, optimizers, before=lambda step: None, after=lambda step: None, **arguments):
    for step, batch in enumerate(batches(points(SAMPLES))):
        before(step)
        model.zero_grad()
        model(*batch, **{name: value(step) for name, value in arguments.items()})["loss"].backward()
        for optimizer in optimizers:
            optimizer.step()
        after(step + 1)
    return model


def adamw(model):
    return torch.optim.AdamW(model.parameters(), LR, weight_decay=0.5)


def averaged(model, start=0):
    average = swa_utils.AveragedModel(model, multi_avg_fn=swa_utils.get_ema_multi_avg_fn(0.8))
    update = lambda step: step >= start and average.update_parameters(model)
    by_hand(model, [adamw(model)], after=update)
    return average.module


def frozen_in(steps):
    def reference(model):
        freeze = lambda step: model.first.requires_grad_(step not in steps)
        return by_hand(model, [adamw(model)], freeze)

    return reference


def with_muon(model):
    matrices = [p for p in model.parameters() if p.dim() == 2]
    others = [p for p in model.parameters() if p.dim() != 2]
    muon = torch.optim.Muon(matrices, 0.01, momentum=0.9, adjust_lr_fn="match_rms_adamw")
    return by_hand(model, [muon, torch.optim.AdamW(others, 0.01, eps=1e-3)])


class Penalized(Plain):
    def forward(self, x, y, penalty):
        outputs = super().forward(x, y)
        return {"loss": outputs["loss"] + penalty * outputs["logits"].square().mean()}


class ReadsPenalty(Penalized):
    def forward(self, x, y, penalty_of_reference=None):
        penalty = roundpen.current().values.get("penalty", penalty_of_reference)
        return super().forward(x, y, penalty)


def scheduled(penalty, argument="penalty"):
    def reference(model):
        optimizer = adamw(model)
        decay = lambda step: optimizer.param_groups[0].update(weight_decay=0.5 * 0.5**step)
        return by_hand(model, [optimizer], decay, **{argument: penalty})

    return reference


def exponential(target, gamma):
    return {
        "use": "torch-lr",
        "target": target,
        "config": {"kind": "ExponentialLR", "gamma": gamma},
    }


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.cell, self.last = nn.GRU(2, 5, batch_first=True), nn.Linear(5, 1)

    def forward(self, x, y, hiddens=None):
        outputs, last = self.cell(x, None if hiddens is None else hiddens[None].contiguous())
        return {"loss": F.mse_loss(self.last(outputs)[..., 0], y), "hiddens": last[0]}


def sequences(samples=SAMPLES):
    x = torch.randn(samples, 8, 2, generator=torch.Generator().manual_seed(0))
    return TensorDataset(x, x[..., 0].cumsum(1))


def truncated(samples, carries):
    def reference(model):
        optimizer, hiddens = torch.optim.SGD(model.parameters(), LR), None
        for number, (x, y) in enumerate(batches(sequences(samples))):
            hiddens = hiddens if carries and number % (samples // 4) else None
            for part in zip(x.split(SPLIT, 1), y.split(SPLIT, 1), strict=True):
                outputs = model(*part, hiddens)
                optimizer.zero_grad()
                outputs["loss"].backward()
                optimizer.step()
                hiddens = outputs["hiddens"].detach()
        return model

    return reference


class Manual:
    """Its step takes the optimizers, the schedulers and `backward` from the run, or as arguments."""

    automatic_optimization = False

    def forward(self, x, y):
        if not self.training:
            # A gradient penalty needs gradients in validation too.
            with torch.enable_grad():
                return super().forward(x, y)
        run = roundpen.current()
        return self.step(x, y, run.batch, run.optimizers, run.schedulers, run.backward)


class ManualGan(Manual, Wgan):
    def configure_optimizers(self):
        return self.optimizers()

    def step(self, x, y, number, optimizers, schedulers, backward):
        for optimizer, name in zip(optimizers, ["critic_loss", "generator_loss"], strict=True):
            loss = Wgan.forward(self, x, y)[name]
            optimizer.zero_grad()
            backward(loss)
            optimizer.step()
        return {"loss": loss}


class Sam(Manual, Plain):
    """Sharpness-aware minimization, whose scheduler moves after every second batch."""

    def configure_optimizers(self):
        optimizer = torch.optim.SGD(self.parameters(), LR, momentum=0.9)
        return [optimizer, torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)]

    def step(self, x, y, number, optimizers, schedulers, backward):
        optimizers[0].zero_grad()
        backward(Plain.forward(self, x, y)["loss"])
        norm = torch.stack([p.grad.norm() for p in self.parameters()]).norm()
        moves = [(p, 0.1 * p.grad / norm) for p in self.parameters()]
        for sign in [1, -1]:
            for parameter, move in moves:
                parameter.data += sign * move
            if sign == 1:
                optimizers[0].zero_grad()
                backward(Plain.forward(self, x, y)["loss"])
        optimizers[0].step()
        if number % 2:
            schedulers[0].step()


class Accumulating(Sam):
    """Gradients wait across checkpoints, and a plugin is its scheduler."""

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), LR, momentum=0.9)

    def step(self, x, y, number, optimizers, schedulers, backward):
        backward(Plain.forward(self, x, y)["loss"])
        if number % 2:
            optimizers[0].step()
            optimizers[0].zero_grad()
            schedulers[0].step()


def manually(model):
    made = model.configure_optimizers()
    made = made if isinstance(made, list) else [made]
    optimizers = [own for own in made if isinstance(own, torch.optim.Optimizer)]
    schedulers = made[len(optimizers) :] or [torch.optim.lr_scheduler.ExponentialLR(made[0], 0.5)]
    for number, (x, y) in enumerate(batches(points(SAMPLES))):
        model.step(x, y, number % 4, optimizers, schedulers, torch.Tensor.backward)
    return model


@dataclasses.dataclass
class Recipe:
    model: type
    tables: dict
    reference: Callable
    data: TensorDataset = points(SAMPLES)  # noqa: RUF009 (nothing changes it)
    result: str = "model.safetensors"
    exports: bool = True
    tolerance: float = 1e-5
    steps: int = 8


def recipes(hook="", scheduler=""):
    """`hook` and `scheduler` are the components of tests/plugins/{steering-hook,values-scheduler}."""
    ema = {"optimizer": ADAMW, "ema": {"decay": 0.8}}
    unfreeze = lambda **config: {
        "optimizer": WITH_GROUP,
        "hook": {"use": "unfreeze", "config": config},
    }
    window = {"use": str(hook), "config": {"freeze": ["backbone", 2, 5]}}
    group = {"kind": "adamw", "params": "*.bias", "eps": 1e-3}
    muon = {"kind": "muon", "lr": 0.01, "momentum": 0.9, "adjust_lr_fn": "match_rms_adamw"}
    values = {"optimizer": ADAMW, "values": {"penalty": 1}}
    targets = values | {
        "scheduler": [exponential("weight_decay", 0.5), exponential("penalty", 0.7)]
    }
    splits = {"truncated_bptt_steps": SPLIT}
    manual = {"reference": manually, "exports": False}
    return {
        "ema": Recipe(Plain, ema, averaged, result="ema.safetensors"),
        "late ema": Recipe(
            Plain,
            ema | {"ema": {"decay": 0.8, "start_step": 3}},
            lambda model: averaged(model, 3),
            result="ema.safetensors",
        ),
        "unfreeze by step": Recipe(Plain, unfreeze(at_step={"backbone": 3}), frozen_in(range(3))),
        "unfreeze by epoch": Recipe(Plain, unfreeze(at_epoch={"backbone": 1}), frozen_in(range(4))),
        "freeze": Recipe(Plain, {"optimizer": WITH_GROUP, "hook": window}, frozen_in(range(2, 5))),
        # One last bit of a gradient can change how its direction is rounded to bfloat16.
        "muon": Recipe(Plain, {"optimizer": muon | {"group": group}}, with_muon, tolerance=2e-3),
        "targets": Recipe(Penalized, targets, scheduled(lambda step: 0.7**step)),
        "current values": Recipe(
            ReadsPenalty,
            targets,
            scheduled(lambda step: 0.7**step, "penalty_of_reference"),
            exports=False,
        ),
        "all values": Recipe(
            Penalized,
            values | {"scheduler": {"use": str(scheduler)}},
            scheduled(lambda step: 1 - step / 4),
        ),
        "truncated": Recipe(
            Recurrent, {"trainer": splits}, truncated(SAMPLES, False), sequences(), steps=24
        ),
        "carried": Recipe(
            Recurrent,
            {"trainer": splits | {"carry_state": True}},
            truncated(12, True),
            sequences(12),
            steps=18,
        ),
        "gan": Recipe(ManualGan, {"optimizer": None}, **manual),
        "sam": Recipe(Sam, {"optimizer": None}, **manual),
        "accumulating": Recipe(
            Accumulating, {"optimizer": None, "scheduler": exponential(None, 0.5)}, **manual
        ),
    }


def export(model, file):
    x, y = (sequences() if model is Recurrent else points())[:4]
    example, options = {"x": x, "y": y}, {}
    if model is Recurrent:
        example["hiddens"], options["dynamic"] = torch.zeros(4, 5), {"x": 1, "y": 1}
    if model is Penalized:
        options["values"] = {"penalty": 0.5}
    return roundpen.export(model(), example, file, **options)


def train(recipe, folder, file=None, ranks=1):
    """The weights of a straight run, and then of a resume from each of its checkpoints. With `file`,
    the model is that archive."""

    def fit(name, resume=False):
        tables = {**recipe.tables, "checkpoint": {"every_n_steps": 1, "keep": -1}}
        tables["trainer"] = {**tables.get("trainer", {}), "ranks": ranks}
        tables |= {"model": {"file": file}} if file else {}
        if resume:
            tables["checkpoint"] = {"every_n_steps": 1000}
        trainer = roundpen.Trainer(eager_loop.settings(folder / name, **tables))
        trainer.fit(None if file else recipe.model(), recipe.data, val=recipe.data, resume=resume)
        return load_file(folder / name / recipe.result)

    straight = fit("straight")
    checkpoints = sorted((folder / "straight" / "checkpoints").glob("step-*"))
    return [straight, *(fit(own.name, own) for own in checkpoints)]


def check(recipe, results):
    """Asserts that what `train` gave equals PyTorch, and that every step's resume is exact."""
    straight, *resumed = results
    assert_close(straight, recipe.reference(recipe.model()), recipe.tolerance)
    assert len(resumed) == recipe.steps, len(resumed)
    for weights in resumed:
        assert_close(weights, straight, 0)
