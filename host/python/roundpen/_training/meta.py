"""Gives memory and first values to a model that was made on the meta device."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import nn

from roundpen._errors import SettingsError
from roundpen._training import seeds
from roundpen._training.context import Context


class Materializer:
    """Each module is initialized under a seed of its own, so the result depends neither on the rank
    nor on the order of the parts."""

    def __init__(self, root: nn.Module, context: Context) -> None:
        self.root, self.seed, table = root, context.seed, context.settings["model"]
        self.loads_all = bool(table["weights"]) and not table["partial_weights"]
        self.names = {module: name for name, module in root.named_modules()}
        self.on_meta = {id(tensor) for _, tensor in _tensors(root) if tensor.is_meta}
        self.done: set[nn.Module] = set()

    def fill(self, part: nn.Module) -> None:
        """Materializes the modules in `part` that an earlier call has not."""
        modules = [module for module in _children_first(part) if module not in self.done]
        self.done.update(modules)
        if not self.on_meta:
            return
        for module in modules:
            for _, tensor in _tensors(module, recurse=False):
                if tensor.is_meta:
                    _allocate(tensor)
        for module in modules:
            self._initialize(module)

    def _initialize(self, module: nn.Module) -> None:
        on_meta = [name for name, t in _tensors(module, recurse=False) if id(t) in self.on_meta]
        needed = [
            name
            for name in on_meta
            if not self.loads_all or name in module._non_persistent_buffers_set
        ]
        if not needed:
            return
        path, method = self.names[module], self._method_for(module)
        # Initializing would overwrite the parameters that already have values.
        has_values = any(
            id(parameter) not in self.on_meta for parameter in module.parameters(False)
        )
        if method is None or has_values:
            raise SettingsError(
                f"{f'{path}.{needed[0]}'.lstrip('.')} is on the meta device, and nothing gives it "
                f"values; give {type(module).__name__} a reset_parameters method, or set model.weights"
            )
        seeds.seed_all(seeds.derive("initialize", self.seed, path))
        with torch.no_grad():
            method()

    def _method_for(self, module: nn.Module) -> Callable[[], Any] | None:
        """A `transformers` model initializes all its modules, and others each their own."""
        path = self.names[module].split(".") if module is not self.root else []
        for depth in range(len(path), -1, -1):
            owner = self.root.get_submodule(".".join(path[:depth]))
            if hasattr(owner, "_init_weights") and hasattr(owner, "from_pretrained"):
                return lambda: owner._init_weights(module)
        return getattr(module, "reset_parameters", getattr(module, "_reset_parameters", None))


def check_filled(named: Iterable[tuple[str, torch.Tensor]]) -> None:
    """Once all is loaded: refuses a tensor that has got no values."""
    for name, tensor in named:
        if tensor.is_floating_point() and tensor.isnan().any():
            raise SettingsError(
                f"{name} was on the meta device, and neither model.weights nor its module's "
                "reset_parameters has given it values"
            )


def _allocate(tensor: torch.Tensor) -> None:
    """It stays the same object, so ties and optimizers still hold it."""
    new = torch.empty_like(tensor, device="cpu").fill_(
        torch.nan if tensor.is_floating_point() else 0
    )
    new = nn.Parameter(new, tensor.requires_grad) if isinstance(tensor, nn.Parameter) else new
    torch.utils.swap_tensors(tensor, new)


def _tensors(module: nn.Module, recurse: bool = True) -> list[tuple[str, torch.Tensor]]:
    return [*module.named_parameters(recurse=recurse), *module.named_buffers(recurse=recurse)]


def _children_first(module: nn.Module) -> Iterator[nn.Module]:
    for child in module.children():
        yield from _children_first(child)
    yield module
