"""Training and evaluation mode, and the parts of a model that stay in evaluation mode."""

from collections.abc import Iterator

from torch import nn

from roundpen._caveats import Caveats


class Modes:
    """Switches a model's mode. A part that the user put in evaluation mode stays so in training if
    it is frozen or a single layer, such as a batch norm."""

    def __init__(self, model: nn.Module) -> None:
        self.model = model
        self.flags = {module: module.training for module in model.modules()}
        self.parts = dict(_parts_in_evaluation(model, ""))
        self.held = [
            part
            for part in self.parts.values()
            if part is not model and (_is_frozen(part) or not any(True for _ in part.children()))
        ]

    def set(self, training: bool) -> None:
        self.model.train(training)
        for part in self.held if training else []:
            part.eval()
            for module in part.modules():
                module.training = self.flags.get(module, False)

    def restore(self) -> None:
        # A model's own `train` may do more than set flags, such as merge weights.
        self.model.train(self.flags[self.model])
        for module, flag in self.flags.items():
            module.training = flag

    def report_doubts(self, caveats: Caveats) -> None:
        """In training mode: notes the parts that the user may have meant to stay in evaluation."""
        for name, part in self.parts.items():
            if part in self.held:
                continue
            # Models are loaded and validated in evaluation mode, so there the mode shows no intent.
            is_deliberate = part is not self.model and not hasattr(part, "from_pretrained")
            layers = [(n, m) for n, m in part.named_modules(prefix=name) if m.training]
            if is_deliberate and any(_has_statistics(m) or _drops(m) for _, m in layers):
                caveats.add_plain(
                    f'"{name}" is in evaluation mode but has parameters that train, so it is '
                    "exported for training with its dropout on and its statistics moving. If that is "
                    "right, call model.train() first. If not, freeze it with requires_grad_(False), "
                    "or call eval() on those layers alone."
                )
            elif frozen := [n for n, m in layers if _has_statistics(m) and _is_frozen_layer(m)]:
                caveats.add_plain(
                    f'"{frozen[0]}" is frozen, but is in evaluation mode only as all around it is, so '
                    "its statistics will move in training. If that is right, call model.train() "
                    "first. If not, call model.train() and then eval() on the frozen part."
                )


def _parts_in_evaluation(module: nn.Module, name: str) -> Iterator[tuple[str, nn.Module]]:
    """The outermost modules that are in evaluation mode."""
    if not module.training:
        yield name, module
        return
    for child_name, child in module.named_children():
        yield from _parts_in_evaluation(child, f"{name}.{child_name}".lstrip("."))


def _is_frozen(module: nn.Module) -> bool:
    return not any(weight.requires_grad for weight in module.parameters())


def _is_frozen_layer(module: nn.Module) -> bool:
    return _is_frozen(module) and any(True for _ in module.parameters())


def _has_statistics(module: nn.Module) -> bool:
    return bool(getattr(module, "track_running_stats", False))


def _drops(module: nn.Module) -> bool:
    rate = getattr(module, "p" if "Dropout" in type(module).__name__ else "dropout", 0)
    return isinstance(rate, float) and rate > 0
