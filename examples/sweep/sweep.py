"""Searches for a learning rate and a width with Optuna, and prunes trials that fall behind."""

import sys

import optuna
import roundpen
import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.nn import functional as F
from torch.utils.data import TensorDataset, random_split


class Classifier(nn.Module):
    def __init__(self, trial: optuna.Trial) -> None:
        super().__init__()
        self.trial, width = trial, trial.suggest_int("width", 8, 128, log=True)
        self.net = nn.Sequential(nn.Linear(64, width), nn.ReLU(), nn.Linear(width, 10))

    def forward(self, x: torch.Tensor, y: torch.Tensor) -> dict[str, torch.Tensor]:
        logits = self.net(x)
        return {"loss": F.cross_entropy(logits, y), "acc": (logits.argmax(1) == y).float().mean()}

    def after_validation(self, metrics: dict[str, float]) -> None:
        self.trial.report(metrics["val/acc"], roundpen.current().epoch)
        if self.trial.should_prune():
            raise optuna.TrialPruned


def objective(trial: optuna.Trial) -> float:
    settings = {
        "out": f"{sys.argv[1]}/trial-{trial.number}",
        "trainer": {"max_epochs": 8, "ranks": 1},
        "optimizer": {"kind": "adamw", "lr": trial.suggest_float("lr", 1e-4, 0.1, log=True)},
    }
    return roundpen.Trainer(settings).fit(Classifier(trial), train, val)["metrics"]["val/acc"]


torch.manual_seed(0)
pixels, digits = load_digits(return_X_y=True)
everything = TensorDataset(torch.tensor(pixels).float() / 16, torch.tensor(digits))
train, val = random_split(everything, [0.8, 0.2])
study = optuna.create_study(direction="maximize", sampler=optuna.samplers.TPESampler(seed=0))
study.optimize(objective, n_trials=12)
print(f"best accuracy {study.best_value:.3f}, with {study.best_params}")
