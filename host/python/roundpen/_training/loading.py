"""How a dataset is to be read: as a `DataLoader` says, or else as the run's settings do."""

import dataclasses
import sys
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from torch.utils import data

from roundpen._errors import SettingsError
from roundpen._training.batches import Collate
from roundpen._training.context import Context

_WORKER_SETTINGS = (
    "multiprocessing_context",
    "persistent_workers",
    "pin_memory",
    "prefetch_factor",
    "timeout",
    "worker_init_fn",
)


@dataclasses.dataclass
class Loading:
    dataset: Any
    is_stream: bool
    collate: Collate | None
    """None for `default_collate`."""
    batch_size: int
    """Over all ranks."""
    workers: int
    drop_last: bool = False
    shuffle: bool = False
    """Whether the host shuffles."""
    sampler: Any = None
    """What gives the order instead."""
    generator: Any = None
    """The DataLoader's own."""
    is_batched: bool = False
    """Whether each item of the dataset is a batch already."""
    is_data_loader: bool = False
    worker_settings: dict[str, Any] = dataclasses.field(default_factory=dict)


def loading_of(given: Any, name: str, collate: Collate | None, context: Context) -> Loading:
    """`name` is `train`, `val` or `test`."""
    if isinstance(given, data.DataLoader):
        return _of_data_loader(given, name, collate, context)
    settings, trains = context.settings["data"], name == "train"
    if collate is None and _is_unformatted(given):
        # `default_collate` would turn a column of lists into a list of columns.
        given = given.with_format("torch")
    return Loading(
        given,
        _is_stream(given, name),
        collate,
        settings["batch_size"],
        settings["num_workers"] or 0,
        drop_last=trains and settings["drop_last"],
        shuffle=trains and settings["shuffle"],
        worker_settings={"pin_memory": context.device.type == "cuda"},
    )


def _is_unformatted(dataset: Any) -> bool:
    """Whether it is a Hugging Face dataset that gives plain Python lists."""
    datasets = sys.modules.get("datasets")
    if isinstance(dataset, getattr(datasets, "Dataset", ())):
        return getattr(dataset, "format", {}).get("type") is None
    is_stream = isinstance(dataset, getattr(datasets, "IterableDataset", ()))
    return is_stream and not getattr(dataset, "_formatting", None)


def _is_stream(dataset: Any, name: str) -> bool:
    kind = type(dataset).__name__
    if isinstance(dataset, Iterator) and not isinstance(dataset, data.IterableDataset):
        raise SettingsError(
            f"{name} is a {kind}, which can be read only once; give an IterableDataset whose "
            "__iter__ makes it"
        )
    if isinstance(dataset, Mapping | str):
        raise SettingsError(
            f"{name} is a {kind}; give one dataset, such as a TensorDataset or one split of a "
            "DatasetDict. Files go in the settings, under data"
        )
    has_length = hasattr(dataset, "__len__") and hasattr(dataset, "__getitem__")
    if not has_length and not isinstance(dataset, Iterable):
        raise SettingsError(
            f"{name} is a {kind}, which has neither __len__ and __getitem__ nor __iter__; give a "
            "Dataset, an IterableDataset or a DataLoader"
        )
    return isinstance(dataset, data.IterableDataset) or not has_length


def _of_data_loader(loader: Any, name: str, collate: Collate | None, context: Context) -> Loading:
    def refuse(what: str, fix: str) -> SettingsError:
        return SettingsError(f"the DataLoader of {name} has {what}, which is not supported; {fix}")

    if type(loader).__iter__ is not data.DataLoader.__iter__:
        raise refuse(f"its own __iter__ ({type(loader).__name__})", "pass a plain DataLoader")
    if not loader.in_order:
        raise refuse("in_order=False", "remove it, since an exact resume needs the order")
    if loader.pin_memory_device:
        raise refuse("a pin_memory_device", "remove it; each rank uses its own device")
    batcher = loader.batch_sampler
    if batcher is not None and type(batcher) is not data.BatchSampler:
        raise refuse(
            f"a batch_sampler ({type(batcher).__name__})",
            "give a sampler and a batch_size, or an IterableDataset of batches with batch_size=None",
        )
    is_default = loader.collate_fn is data.default_collate
    if collate is not None and not is_default and collate is not loader.collate_fn:
        raise SettingsError(f"the DataLoader of {name} has a collate_fn too; keep one of the two")
    loading = Loading(
        loader.dataset,
        isinstance(loader.dataset, data.IterableDataset),
        collate if is_default else loader.collate_fn,
        (batcher.batch_size if batcher is not None else 1) * context.seat.ranks,
        loader.num_workers,
        drop_last=batcher is not None and batcher.drop_last,
        generator=loader.generator,
        is_batched=batcher is None,
        is_data_loader=True,
        worker_settings={key: getattr(loader, key) for key in _WORKER_SETTINGS},
    )
    loading.worker_settings["pin_memory"] &= context.device.type == "cuda"
    if not loading.is_stream:
        _choose_order(loading, loader.sampler if batcher is None else batcher.sampler, name)
    return loading


def _choose_order(loading: Loading, sampler: Any, name: str) -> None:
    if type(sampler) is data.DistributedSampler:
        # The same order, before it is divided: the host divides each batch, and pads none.
        sampler = data.DistributedSampler(loading.dataset, 1, 0, sampler.shuffle, sampler.seed)
    is_whole = getattr(sampler, "data_source", None) is loading.dataset
    if type(sampler) is data.SequentialSampler and is_whole:
        return
    is_shuffle = (
        type(sampler) is data.RandomSampler
        and is_whole
        and not sampler.replacement
        and sampler.generator is None
        and sampler.num_samples == len(loading.dataset)
    )
    if is_shuffle and name == "train":
        loading.shuffle = True
    elif hasattr(sampler, "__len__"):
        loading.sampler = sampler
    else:
        raise SettingsError(
            f"the DataLoader of {name} has a sampler without __len__ ({type(sampler).__name__}); "
            "give it one, or use an IterableDataset"
        )
