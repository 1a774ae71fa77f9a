"""Optimizers of `torch.optim`. The host reduces and clips the gradients, and they make the update."""

import copy
from typing import Any

import torch
import torch.distributed as dist

from roundpen._errors import SettingsError
from roundpen._training import seeds
from roundpen._training.context import Values, dump
from roundpen._training.model import Model

_ELEMENTWISE = [
    "SGD",
    "Adam",
    "AdamW",
    "NAdam",
    "RAdam",
    "Adamax",
    "Adagrad",
    "Adadelta",
    "RMSprop",
    "Rprop",
    "ASGD",
]


class Optimizer:
    def __init__(self, optimizer: torch.optim.Optimizer, name: str, model: Model) -> None:
        self.optimizer, self.name, self.model = optimizer, name, model
        self.kind = type(optimizer).__name__
        if model.shards is not None:
            _point_at_shards(optimizer, model)
        self.parameters = [p for group in optimizer.param_groups for p in group["params"]]
        names = {id(model.tensor_of(p)[0]): name for name, p in model.module.named_parameters()}
        if unknown := [p for p in self.parameters if id(p) not in names]:
            raise SettingsError(
                f"the {self.kind} optimizer has a tensor of shape {list(unknown[0].shape)} that "
                "is no parameter of the model; make it from this model's parameters, and put a "
                "loss that has parameters inside the model"
            )
        self.names = names
        if optimizer.state:
            # This moves the state to where the parameters now are.
            optimizer.load_state_dict(optimizer.state_dict())
        self.at_start = [_hyperparameters(group) for group in optimizer.param_groups]
        self.known = self.read()

    def groups(self) -> list[tuple[str, Values, list[str]]]:
        return [
            (
                str(group.get("name") or (f"{self.name}-{n}" if n else self.name)),
                self.known[n],
                [self.names[id(parameter)] for parameter in group["params"]],
            )
            for n, group in enumerate(self.optimizer.param_groups)
        ]

    def read(self) -> list[Values]:
        def values(group: dict[str, Any]) -> Values:
            momentum = group["betas"][0] if "betas" in group else group.get("momentum")
            found = {
                "lr": group.get("lr"),
                "momentum": momentum,
                "weight_decay": group.get("weight_decay"),
            }
            return {key: float(value) for key, value in found.items() if value is not None}

        return [values(group) for group in self.optimizer.param_groups]

    def write(self, values: list[Values]) -> None:
        """Sets what schedulers have changed, and leaves what other code has."""
        if values == self.known:
            return
        for group, new, old in zip(self.optimizer.param_groups, values, self.known, strict=True):
            for key, value in new.items() - old.items():
                if key == "momentum" and "betas" in group:
                    group["betas"] = (value, *group["betas"][1:])
                elif isinstance(group[key], torch.Tensor):
                    group[key].fill_(value)
                else:
                    group[key] = value
        self.known = [old | new for old, new in zip(self.known, values, strict=True)]

    def step(self, values: list[Values]) -> None:
        self.write(values)
        self.update()

    def prepare_gradients(self) -> None:
        """Gives the gradients the form that the optimizer takes."""

    def update(self) -> None:
        self.prepare_gradients()
        self.optimizer.step()

    def save(self) -> tuple[dict[str, torch.Tensor], bytes]:
        """The tensors, under the names that the fused optimizers use, and all the rest."""
        state, tensors, places = self.optimizer.state_dict(), {}, {}
        state["state"] = {index: dict(entries) for index, entries in state["state"].items()}
        for index, entries in state["state"].items():
            for key, value in list(entries.items()):
                if type(value) is torch.Tensor and not value.is_sparse and isinstance(index, int):
                    name = f"{self.names[id(self.parameters[index])]}.{key}"
                    tensors[name], places[name] = entries.pop(key).detach(), (index, key)
        # The model may be accumulating gradients from one step to the next.
        for index, parameter in enumerate(self.parameters if self.model.manual else []):
            if parameter.grad is not None:
                name = f"{self.names[id(parameter)]}.grad"
                tensors[name], places[name] = parameter.grad.detach().to_dense(), (index, None)
        rest = {"state": state, "places": places, "at_start": self.at_start, "known": self.known}
        return tensors, dump(rest)

    def tensor_names(self, rest: bytes) -> list[str]:
        return list(self.model.context.load(rest)["places"])

    def restore(self, tensors: dict[str, torch.Tensor], rest: bytes) -> None:
        saved = self.model.context.load(rest)
        for name, (index, key) in saved["places"].items():
            tensor, parameter = tensors[name], self.parameters[index]
            # Fused kernels assume that the state is laid out like its parameter.
            like = parameter if tensor.shape == parameter.shape else tensor
            laid_out = torch.empty_like(like, dtype=tensor.dtype, device="cpu").copy_(tensor)
            if key is not None:
                saved["state"]["state"][index][key] = laid_out
            elif self.model.manual is not None:
                parameter.grad = laid_out.to(parameter.device)
        self.optimizer.load_state_dict(saved["state"])
        self.known = saved["known"]
        # A setting that the program has changed since takes effect.
        both = zip(self.optimizer.param_groups, self.at_start, saved["at_start"], strict=True)
        for group, new, old in both:
            group.update(
                {key: value for key, value in new.items() if repr(old.get(key)) != repr(value)}
            )


class _Sparse(Optimizer):
    """The host sums dense gradients."""

    def prepare_gradients(self) -> None:
        for parameter in self.parameters:
            if parameter.grad is not None:
                parameter.grad = parameter.grad.to_sparse(1)


class _Reevaluating(Optimizer):
    """L-BFGS computes the step's loss and gradient again at other weights."""

    def __init__(self, optimizer: torch.optim.Optimizer, name: str, model: Model) -> None:
        super().__init__(optimizer, name, model)
        trainer = model.context.settings["trainer"]
        if trainer["gradient_clip_val"] or trainer["precision"] != "32" or model.passes is not None:
            raise SettingsError(
                "LBFGS must be the only optimizer, and works with neither "
                "trainer.gradient_clip_val nor mixed precision"
            )
        model.passes = []

    def update(self) -> None:
        model, step = self.model, self.model.context.current.step
        passes, model.passes = [saved for saved in model.passes or [] if saved[3][0] == step], None
        try:
            self.optimizer.step(lambda: self._evaluate(passes))
        finally:
            model.passes = []

    def _evaluate(self, passes: list[Any]) -> torch.Tensor:
        model, trained = self.model, [p for p in self.parameters if p.requires_grad]
        totals = torch.zeros(2, dtype=torch.float64, device=model.device)
        for parameter in trained:
            parameter.grad = torch.zeros_like(parameter)
        for batch, samples, seed, progress in passes:
            seeds.seed_all(seed, model.device)
            outputs = model.run(batch, samples, True, seed, progress)
            weight = float(outputs.get("weight", samples)) if samples else 0.0
            (outputs["loss"] * weight).backward()
            totals[0] += outputs["loss"].detach().squeeze() * weight
            totals[1] += weight
        gradients = [p.grad for p in trained if p.grad is not None]
        for tensor in [totals, *gradients] if model.context.seat.ranks > 1 else []:
            dist.all_reduce(tensor)
        for gradient in gradients:
            gradient /= totals[1]
        return totals[0] / totals[1]


def adapt(optimizer: torch.optim.Optimizer, name: str, model: Model) -> Optimizer:
    if isinstance(optimizer, torch.optim.LBFGS) and model.manual is None and model.shards is None:
        return _Reevaluating(optimizer, name, model)
    kind = _Sparse if isinstance(optimizer, torch.optim.SparseAdam) else Optimizer
    return kind(optimizer, name, model)


def _point_at_shards(optimizer: torch.optim.Optimizer, model: Model) -> None:
    """Has it update this rank's shards, which is right only if it treats each element by itself."""
    kind = type(optimizer)
    if kind.__name__ not in _ELEMENTWISE or not kind.__module__.startswith("torch.optim."):
        raise SettingsError(
            f"{kind.__name__} may need whole parameters, so it does not work with trainer.strategy = "
            f'"fsdp"; use one of torch.optim\'s {", ".join(_ELEMENTWISE)}'
        )
    for group in optimizer.param_groups:
        for i, given in enumerate(group["params"]):
            tensor, extent = model.tensor_of(model.replacements.get(id(given), given))
            group["params"][i] = tensor
            if extent is not None and given in optimizer.state:
                rows = slice(extent[0], extent[0] + len(tensor))
                optimizer.state[tensor] = {
                    key: _rows_of(value, rows)
                    if getattr(value, "shape", None) == given.shape
                    else value
                    for key, value in optimizer.state.pop(given).items()
                }


def _rows_of(state: torch.Tensor, rows: slice) -> torch.Tensor:
    return state.to_local() if hasattr(state, "to_local") else state[rows].clone()


def _hyperparameters(group: dict[str, Any]) -> dict[str, Any]:
    return copy.deepcopy({key: value for key, value in group.items() if key != "params"})
