"""Roundpen's trackers under Lightning's own Trainer, or under Fabric."""

import os
import sys
import weakref
from collections.abc import Iterable, Mapping
from typing import Any

try:
    from lightning.pytorch.loggers import Logger as _Base
    from lightning.pytorch.utilities import rank_zero_only
except ModuleNotFoundError as missing:
    try:
        from pytorch_lightning.loggers import Logger as _Base
        from pytorch_lightning.utilities import rank_zero_only
    except ModuleNotFoundError:
        raise missing from None

from roundpen._adapter import LazyRun, log_images, log_values, table_parts
from roundpen._track import Run, Status, TrackerEntries
from roundpen._trackers import as_scalars


class Logger(_Base):
    """For `Trainer(logger=…)` and `Fabric(loggers=…)`. Every method works on every rank.

    A run that is in `out` goes on, and `fit(ckpt_path=…)` takes its trackers back to the checkpoint.
    Fitting from the start is refused where a run has finished, unless `resume` is True; False
    refuses any used folder. The other arguments are those of `roundpen.track`.
    """

    def __init__(
        self,
        out: str | os.PathLike[str],
        trackers: TrackerEntries = (),
        *,
        resume: bool | None = None,
        **options: Any,
    ) -> None:
        super().__init__()
        self._run = LazyRun(out, trackers, resume, options)
        self._trainer: weakref.ref[Any] | None = None
        self._waiting_hyperparameters: list[Any] = []

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_trainer": None}

    @property
    def name(self) -> str:
        return self._run.name

    @property
    def version(self) -> str:
        """The run's id."""
        return self._run.run_id(rank_zero_only.rank)

    @property
    def save_dir(self) -> str:
        return str(self._run.out)

    root_dir = log_dir = save_dir

    @property
    def experiment(self) -> Run:
        """The whole tracker handle."""
        run = self._run.current or self._run.open(rank_zero_only.rank, _world_size())
        while self._waiting_hyperparameters:
            run.log_config(self._waiting_hyperparameters.pop(0))
        return run

    def log_hyperparams(self, params: Any, *_: Any, **__: Any) -> None:
        # Before `fit` this may be a process that only starts the ranks, and must not take the folder.
        self._waiting_hyperparameters.append({} if params is None else params)
        if self._run.current or self._trainer:
            self.experiment  # noqa: B018

    def log_graph(self, model: Any, input_array: Any = None) -> None:
        """Logs nothing. It is the one call in which a logger gets to see its Trainer."""
        trainer = getattr(model, "_trainer", None)
        if trainer is None:
            return
        self._trainer = weakref.ref(trainer)
        if trainer.state.fn != "fit":
            # A new Trainer validates and tests at step 0, whichever checkpoint it has loaded.
            self.experiment._attempt.keep_history()
        elif trainer.ckpt_path is None and trainer.global_step == 0:
            self._run.refuse_to_start_over("pass ckpt_path to fit")

    def log_metrics(self, metrics: Mapping[str, Any], step: int | None = None) -> None:
        values, run = dict(metrics), self.experiment
        epoch = values.pop("epoch") if type(values.get("epoch")) is int else None
        trainer = self._trainer and self._trainer()
        if trainer and trainer.evaluating and epoch is None and step is not None:
            # With `on_step=True` the step counts evaluation batches, from 0 in each process.
            at = run._steps.apply(run._handle, step, trainer.current_epoch, is_side_count=True)
            at.log_scalars(as_scalars(values))
        else:
            log_values(run, values, *self._step_and_epoch(step, epoch))

    def log_image(self, key: str, images: Any, step: int | None = None, **_captions: Any) -> None:
        """Logs an image, a list of images or of their files, or a batch."""
        log_images(self.experiment, key, images, *self._step_and_epoch(step))

    def log_text(self, key: str, text: str, step: int | None = None) -> None:
        self.experiment.log_text(key, text, *self._step_and_epoch(step))

    def log_table(
        self,
        key: str,
        columns: Iterable[str] | None = None,
        data: Any = None,
        dataframe: Any = None,
        step: int | None = None,
    ) -> None:
        """Logs `columns` and the rows in `data`, or a pandas `dataframe`."""
        columns, rows = table_parts(columns, data, dataframe)
        self.experiment.log_table(key, columns, rows, *self._step_and_epoch(step))

    def after_save_checkpoint(self, checkpoint_callback: Any) -> None:
        self.experiment.sync()

    def finalize(self, status: str) -> None:
        if self._waiting_hyperparameters and status == "success":
            self.experiment  # noqa: B018
        self._run.finish(_status(status))

    def _step_and_epoch(
        self, step: int | None, epoch: int | None = None
    ) -> tuple[int | None, int | None]:
        """Those that are left out are the ones that the Trainer gives its own metrics."""
        if trainer := self._trainer and self._trainer():
            step = trainer.fit_loop.epoch_loop._batches_that_stepped if step is None else step
            epoch = trainer.current_epoch if epoch is None else epoch
        return step, epoch


def _world_size() -> int | None:
    from torch import distributed

    is_ready = distributed.is_available() and distributed.is_initialized()
    return distributed.get_world_size() if is_ready else None


def _status(word: str) -> Status:
    if word == "success":
        return "finished"
    # Lightning says "failed" after Ctrl-C and SIGTERM too, and "finished" when SLURM requeues a job.
    error = sys.exc_info()[1]
    by_signal = isinstance(error, KeyboardInterrupt) or type(error).__name__ == "SIGTERMException"
    is_requeued = word == "finished" and "SLURM_JOB_ID" in os.environ
    if by_signal or is_requeued or word == "aborted":
        return "interrupted"
    return "finished" if word == "finished" else "failed"
