"""One run's Python objects. The host calls its methods in the order in which they stand here."""

import contextlib
import json
from collections.abc import Mapping
from typing import Any

import torch
from torch.utils import data

from roundpen._current import Current, set_current
from roundpen._errors import SettingsError
from roundpen._native import warn
from roundpen._training import distributed, factories, lightning, optimizers, process, schedulers
from roundpen._training.batches import Collate
from roundpen._training.context import Context, Seat
from roundpen._training.lightning import LightningModel
from roundpen._training.loading import loading_of
from roundpen._training.map_source import MapSource
from roundpen._training.model import Model, uncompiled
from roundpen._training.source import Source
from roundpen._training.stream_source import StreamSource

_SPLITS = {
    "fit": ("train", "val", "test"),
    "validate": ("val",),
    "test": ("test",),
    "predict": ("test",),
}
_DEFAULT_BATCH_SIZE = 64
_HOST_OPTIMIZER_KEYS = {"kind", "name", "loss", "frequency"}
"""The keys of `[optimizer]` that also apply to an optimizer in Python."""


class Job(contextlib.ExitStack):
    """What the program does not give comes from the settings."""

    def __init__(
        self,
        stage: str | None = None,
        given: Mapping[str, Any] | None = None,
        collate: Collate | None = None,
        owns_process: bool = False,
    ) -> None:
        super().__init__()
        self.stage, self.collate, self.owns_process = stage, collate, owns_process
        self.given = {key: value for key, value in (given or {}).items() if value is not None}
        self.peers: Any = None
        self.model: Model | None = None
        self.train: Source | None = None
        self.val: list[tuple[str, Source]] = []
        self.test: Source | None = None
        self.optimizers: list[optimizers.Optimizer] = []
        self.schedulers: list[schedulers.Scheduler] = []

    def take_seat(self, seat: dict[str, Any], trains: bool) -> None:
        self.seat, self.trains = Seat(**seat), trains

    def load(self, settings: Any) -> str:
        """Makes the model and the datasets, and gives the settings as they change them."""
        seat, self.timeout = self.seat, settings.timeout()
        tables = json.loads(settings.json())
        current = Current(seat.rank, seat.ranks, values=tables.get("values", {}))
        self.context = Context(seat, tables, current, self.peers)
        set_current(current)
        self.callback(set_current, None)
        if not self.owns_process:
            self.enter_context(process.borrowed(self.context))
        if self.context.is_sharded:
            self.enter_context(distributed.connected(self.context, self.timeout))
        self._load_model()
        self._load_data()
        return json.dumps(self.context.settings)

    def _load_model(self) -> None:
        table, module = self.context.settings["model"], self.given.get("model")
        if module is not None:
            kind = type(uncompiled(module))
            # fully_shard gives a module a class of its own.
            kind = kind.__bases__[-1] if kind.__name__.startswith("FSDP") else kind
            name = f"{kind.__module__}:{kind.__qualname__}"
            table.update(python=name, args=None, file=None, mlp=None)
        elif table["python"]:
            with (
                self.context.on_all_ranks() if self.context.is_sharded else contextlib.nullcontext()
            ):
                module = factories.make(table, "model", self.context.seed)
        elif self.context.is_sharded:
            raise SettingsError(
                'trainer.strategy = "fsdp" needs a model in Python, and cannot shard an exported or '
                "built-in one; pass the module, or use trainer.shard_optimizer"
            )
        else:
            return
        adapter = LightningModel if lightning.is_lightning(module, "LightningModule") else Model
        self.model = adapter(module, self.context, self.stage or ("fit" if self.trains else "test"))
        self.callback(self.model.close)

    def _load_data(self) -> None:
        tables = self.context.settings["data"]
        tables.setdefault("val", [])
        splits = _SPLITS[self.stage or "fit"]
        if self.model is not None and not self.trains and self.stage is None:
            splits = ("val", "test") if (tables["train"] or {}).get("python") else splits
        self._ask_lightning(splits)
        for split in ("train", "val", "test"):
            listed = tables[split] if split == "val" else [tables[split]] if tables[split] else []
            sets: list[tuple[str, Any]] = []
            if split in self.given:
                sets = (
                    _named_sets(self.given[split]) if split == "val" else [("", self.given[split])]
                )
            elif split in splits:
                made = [table for table in listed if table["python"]]
                key, seed = f"data.{split}", self.context.seed
                sets = [(table["name"] or "", factories.make(table, key, seed)) for table in made]
            # A training file stays, since it gives the other files their columns and classes.
            is_unused = split not in splits and not (split == "train" and self._has_files(splits))
            if split in self.given or is_unused:
                tables[split] = [] if split == "val" else None
            sources = [(name, self._open(dataset, split)) for name, dataset in sets]
            if split == "val":
                self.val = sources
            elif sources:
                setattr(self, split, sources[0][1])
        if self.stage not in (None, "fit") and not (
            self.val or self.test or self._has_files(splits)
        ):
            raise SettingsError(
                f"{self.stage} has no data; pass a dataset, or add [data.{splits[0]}]"
            )

    def _has_files(self, splits: tuple[str, ...]) -> bool:
        tables = self.context.settings["data"]
        listed = {"val": tables["val"], "test": [tables["test"]]}
        wanted = [
            entry for split in splits if split not in self.given for entry in listed.get(split, [])
        ]
        return any(table and not table["python"] for table in wanted)

    def _ask_lightning(self, splits: tuple[str, ...]) -> None:
        """Takes the DataLoaders of a LightningDataModule, or of the LightningModule itself."""
        owner: Any = self.given.get(splits[0])
        stage = self.stage or "fit"
        if lightning.is_lightning(owner, "LightningDataModule"):
            hooks = {f"{split}_dataloader" for split in ("train", "val", "test", "predict")}
            lightning.set_up(owner, stage, self.context, hooks)
            self.callback(owner.teardown, stage)
            del self.given[splits[0]]
        elif isinstance(self.model, LightningModel):
            owner = self.model.module
        else:
            return
        # As in Lightning, fitting leaves the test set alone.
        for split in splits[:2]:
            method = f"{'predict' if stage == 'predict' else split}_dataloader"
            is_set = split in self.given or self.context.settings["data"][split]
            if not is_set and lightning.overrides(owner, method):
                self.given[split] = getattr(owner, method)()

    def _open(self, dataset: Any, split: str) -> Source:
        context, settings, model = self.context, self.context.settings, self.model
        loading = loading_of(dataset, split, self.collate, context)
        if loading.is_data_loader and split == "train":
            if settings["data"]["batch_size"] not in (_DEFAULT_BATCH_SIZE, loading.batch_size):
                warn(
                    f"the DataLoader's batches, of {loading.batch_size} over all ranks, take the "
                    f"place of data.batch_size = {settings['data']['batch_size']}"
                )
            for key in ("batch_size", "shuffle", "drop_last"):
                settings["data"][key] = getattr(loading, key)
        source = (StreamSource if loading.is_stream else MapSource)(loading, split, context)
        self.callback(source.close)
        has_metrics = split != "train" and bool(settings.get("metric"))
        has_reader = any(hook.get("grant", {}).get("tensors") for hook in settings.get("hook", []))
        source.is_read = model is None or has_metrics or has_reader
        if model is not None:
            source.tuple_names = model.tuple_names()
        if isinstance(model, LightningModel) and self.stage != "predict":
            model.require_step(split)
        return source

    def make_optimizers(self, settings: Any) -> str:
        model, tables = self.model, self.context.settings
        given = self.given.get("optimizer")
        if model is None and given is not None:
            raise SettingsError("optimizer= needs a model in Python; use [optimizer] for this one")
        if model is not None and not self.trains:
            tables["optimizer"] = []
        elif model is not None:
            if given is None and isinstance(model, LightningModel):
                updates = settings.planned_updates(self.train and self.train.length)
                model.trainer.estimated_stepping_batches = updates or float("inf")
                if lightning.overrides(model.module, "configure_optimizers"):
                    given = model.configure_optimizers()
            elif given is None and model.manual and hasattr(model.module, "configure_optimizers"):
                given = model.module.configure_optimizers()
            elif callable(given):
                given = given(model.module.parameters())
            if given is not None:
                tables["optimizer"] = self._adapt_optimizers(model, *schedulers.unpack(given))
            if model.manual is not None:
                if not self.optimizers:
                    raise SettingsError(
                        "a model with automatic_optimization = False steps optimizers of torch.optim; "
                        "pass them as optimizer=, or return them from its configure_optimizers"
                    )
                model.manual.adopt(self.optimizers, self.schedulers)
            if model.shards is not None and len(tables["optimizer"]) > 1:
                raise SettingsError(
                    'trainer.strategy = "fsdp" takes one optimizer; give its groups their own settings'
                )
        return json.dumps(tables)

    def _adapt_optimizers(
        self, model: Model, given: list[torch.optim.Optimizer], entries: list[dict[str, Any]]
    ) -> list[dict[str, Any]]:
        tables = self.context.settings["optimizer"]
        if model.manual is not None and len(tables) == 1 < len(given):
            kind = tables[0]["kind"]
            tables = [tables[0] | {"name": f"{kind}-{number}"} for number in range(len(given))]
        if len(given) != len(tables):
            raise SettingsError(
                f"there are {len(given)} optimizers in Python and {len(tables)} in the settings; "
                'give each an entry there, such as {"name": "critic", "loss": "critic_loss"}'
            )
        kept = []
        for number, (optimizer, table) in enumerate(zip(given, tables, strict=True)):
            if unused := [
                k for k, v in table.items() if v is not None and k not in _HOST_OPTIMIZER_KEYS
            ]:
                keys = ", ".join(f"optimizer.{key}" for key in unused)
                warn(f"the program's {type(optimizer).__name__} takes the place of {keys}")
            name, scheduled = table["name"], self.context.settings.get("scheduler", [])
            is_default = name in (table["kind"], f"{table['kind']}-{number}")
            if is_default and all(plugin["optimizer"] != name for plugin in scheduled):
                name = name.replace(table["kind"], type(optimizer).__name__.lower())
            kept.append(
                {key: table[key] for key in _HOST_OPTIMIZER_KEYS} | {"kind": "python", "name": name}
            )
            self.optimizers.append(optimizers.adapt(optimizer, name, model))
        every = [id(p) for optimizer in self.optimizers for p in optimizer.parameters]
        if len(set(every)) < len(every):
            raise SettingsError("a parameter is in two optimizers, or twice in one; give it to one")
        self.schedulers = [
            schedulers.Scheduler(entry, number, self.optimizers)
            for number, entry in enumerate([] if self._sweeps() else entries)
        ]
        return kept

    def _sweeps(self) -> bool:
        """Whether the run looks for a learning rate, which the program's schedulers must then leave alone."""
        return any(
            plugin["use"] == "lr-sweep" for plugin in self.context.settings.get("scheduler", [])
        )

    def connect(self, peers: Any) -> None:
        self.context.peers = peers
        if (self.model is not None or self.seat.ranks > 1) and not self.context.is_sharded:
            self.enter_context(distributed.connected(self.context, self.timeout))


def _named_sets(given: Any) -> list[tuple[str, Any]]:
    """Several validation sets are a mapping by name, or a list."""
    if isinstance(given, Mapping):
        return [(str(name), dataset) for name, dataset in given.items()]
    kinds = data.Dataset | data.DataLoader
    if (
        isinstance(given, list | tuple)
        and given
        and all(isinstance(dataset, kinds) for dataset in given)
    ):
        return [(str(number) if number else "", dataset) for number, dataset in enumerate(given)]
    return [("", given)]
