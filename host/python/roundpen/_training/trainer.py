"""The front end: it hands Python's objects to the native loop, and gives back how that ended."""

import copy
import itertools
import json
import os
import signal
import threading
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch

from roundpen._current import Current
from roundpen._errors import RunError, SettingsError, describe
from roundpen._native import native
from roundpen._settings import plain
from roundpen._training import distributed
from roundpen._training.batches import Collate
from roundpen._training.context import Context, Seat
from roundpen._training.job import Job
from roundpen._training.process import catching_signals
from roundpen._training.ranks import RANKS

_INTERRUPTED = 75
# Runs share the process's generators and its log, so those on several threads take turns.
_ONE_AT_A_TIME = threading.Lock()
_running_on: int | None = None


class Trainer:
    """Trains, evaluates and runs PyTorch models in Roundpen's native loop.

    `settings` is a dict with the keys of a run file, or a run file's path. With `trainer.ranks`
    above 1 and no launcher, this process becomes rank 0 and starts the others as copies of the
    script. Every rank runs the whole script, and must make the same calls.

    A dataset is a map-style `Dataset`, an `IterableDataset`, a Hugging Face dataset or a
    `DataLoader`. A model or a dataset that is left out comes from the settings.
    """

    rank: int
    """This process's rank, from 0."""
    ranks: int
    """How many ranks there are on all nodes."""

    def __init__(self, settings: Mapping[str, Any] | str | os.PathLike[str] | None = None) -> None:
        host = native()
        try:
            if isinstance(settings, str | os.PathLike):
                self._settings = host.Settings.read(settings)
            else:
                text = json.dumps(plain(settings or {}, "settings"), allow_nan=False)
                self._settings = host.Settings.from_json(text)
            table = json.loads(self._settings.json())["trainer"]
            self.rank, self.ranks = RANKS.resolve(self._settings, table["ranks"])
        except ValueError as error:
            raise SettingsError(str(error)) from None
        if table.get("strategy") == "fsdp":
            # The program may call fully_shard before it calls fit.
            rank = RANKS.join(self._settings, self.ranks)
            context = Context(Seat(**rank.seat()), {}, Current(), rank.peers())
            distributed.connect_until_exit(context, self._settings.timeout())

    def fit(
        self,
        model: torch.nn.Module | None = None,
        train: Any = None,
        val: Any = None,
        test: Any = None,
        collate_fn: Collate | None = None,
        optimizer: Any = None,
        resume: bool | str | os.PathLike[str] = False,
    ) -> dict[str, Any]:
        """Trains `model` in place, then evaluates `test`, and gives the run's `summary.json`.

        `val` may be several datasets, as a list or as a dict by name. `optimizer` is one of
        `torch.optim`, or anything that Lightning's `configure_optimizers` may return. `resume` is
        True for the newest checkpoint in the run folder, if there is one, or a checkpoint's path.

        After Ctrl-C it saves and raises KeyboardInterrupt. After SIGTERM, SIGHUP or SIGUSR1 it saves
        and raises SystemExit(75).
        """
        given = {"model": model, "train": train, "val": val, "test": test, "optimizer": optimizer}
        job, interrupt = Job("fit", given, collate_fn), native().Interrupt()
        checkpoint = None if isinstance(resume, bool | None) else os.path.abspath(resume)
        received: list[int] = []

        def fit(rank: Any) -> Any:
            with catching_signals(interrupt.set) as signals:
                ending = rank.fit(self._settings, job, interrupt, bool(resume), checkpoint)
            received.extend(signals)
            return ending

        summary = self._run(job, fit)
        received = [number for signals in job.context.all_gather(received) for number in signals]
        if received:
            RANKS.was_aborted = True
            raise KeyboardInterrupt if signal.SIGINT in received else SystemExit(_INTERRUPTED)
        return summary

    def find_lr(
        self,
        model: torch.nn.Module | None = None,
        train: Any = None,
        collate_fn: Collate | None = None,
        optimizer: Callable[..., Any] | None = None,
        min_lr: float = 1e-8,
        max_lr: float = 1.0,
        steps: int = 100,
    ) -> float | None:
        """Trains a copy of `model` at rising learning rates, and suggests the one at which the loss
        falls fastest. The curve is in the report in a new folder beside the run's.

        `optimizer` is a function from parameters to an optimizer, since the copy has its own.
        """
        if optimizer is not None and not callable(optimizer):
            raise SettingsError("find_lr takes the optimizer as a function of the parameters")
        job = Job(
            "fit",
            {"model": copy.deepcopy(model), "train": train, "optimizer": optimizer},
            collate_fn,
        )

        def sweep(rank: Any) -> Any:
            out = json.loads(self._settings.json())["out"]
            folders = (f"{out}-lr-finder-{number}" for number in itertools.count(1))
            free = next(folder for folder in folders if not os.path.exists(folder))
            agreed = os.fsdecode(rank.peers().all_gather(os.fsencode(free))[0])
            try:
                settings = self._settings.sweeping(min_lr, max_lr, steps, agreed)
            except ValueError as error:
                raise SettingsError(str(error)) from None
            return rank.fit(settings, job, native().Interrupt(), False, None)

        return self._run(job, sweep)["metrics"].get("lr_finder/suggestion")

    def validate(
        self,
        model: torch.nn.Module | None = None,
        data: Any = None,
        collate_fn: Collate | None = None,
    ) -> dict[str, float]:
        """Evaluates `model` without plugins or files, and gives its `val/` metrics."""
        job = Job("validate", {"model": model, "val": data}, collate_fn)
        return self._run(job, lambda rank: rank.evaluate(self._settings, job, False))["metrics"]

    def test(
        self,
        model: torch.nn.Module | None = None,
        data: Any = None,
        collate_fn: Collate | None = None,
    ) -> dict[str, float]:
        """Evaluates `model` without plugins or files, and gives its `test/` metrics."""
        job = Job("test", {"model": model, "test": data}, collate_fn)
        return self._run(job, lambda rank: rank.evaluate(self._settings, job, True))["metrics"]

    def predict(
        self,
        model: torch.nn.Module | None = None,
        data: Any = None,
        collate_fn: Collate | None = None,
        outputs: Iterable[str] = (),
    ) -> dict[str, Any]:
        """Gives the model's outputs for every sample, in order and on every rank.

        Each is one tensor, or a list with a tensor for each sample where their shapes differ. By
        default they are all that have a value for each sample. A bare tensor is called `output`.
        """
        job = Job("predict", {"model": model, "test": data}, collate_fn)
        names, parts = [outputs] if isinstance(outputs, str) else list(outputs), list[Any]()
        self._run(job, lambda rank: rank.predict(self._settings, job, names, parts.append))
        joined = {name: _join([part[name] for part in parts]) for name in (parts or [{}])[0]}
        return job.context.all_gather(joined)[0]

    def _run(self, job: Job, start: Callable[[Any], Any]) -> dict[str, Any]:
        global _running_on
        if _running_on == threading.get_ident():
            raise RunError("a run cannot start another from inside its model or its data")
        with _ONE_AT_A_TIME, job:
            try:
                _running_on, rank = threading.get_ident(), RANKS.join(self._settings, self.ranks)
                job.peers = rank.peers()
                how, text, exception = start(rank)
            finally:
                _running_on = None
        summary = json.loads(text) if how == "ended" else {"error": text}
        if (cause := summary.get("error")) is None:
            # JSON holds NaN and the infinities as their names.
            summary["metrics"] = {name: float(value) for name, value in summary["metrics"].items()}
            return summary
        RANKS.was_aborted |= how != "refused"
        # An exception may be only the consequence of another rank's failure.
        if exception is not None and _is_root_cause(exception, cause):
            raise exception
        if how == "refused":
            raise SettingsError(_for_python(cause)) from exception
        raise RunError(cause) from exception


def _is_root_cause(exception: BaseException, cause: str) -> bool:
    """Whether `cause` describes it. From a backward pass, the host gets only its message."""
    if "gloo/transport" in str(exception):
        return False
    return (
        describe(exception).splitlines()[-1] in cause
        or bool(str(exception))
        and str(exception) in cause
    )


def _for_python(message: str) -> str:
    for flag, argument in [("add --resume", "pass resume=True"), ("--out", '"out"')]:
        message = message.replace(flag, argument)
    return message


def _join(parts: list[torch.Tensor]) -> torch.Tensor | list[torch.Tensor]:
    if len({part.shape[1:] for part in parts}) == 1:
        return torch.cat(parts)
    return [sample for part in parts for sample in part]
