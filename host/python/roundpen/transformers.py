"""Roundpen's trackers under the Trainer of transformers."""

import math
import numbers
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from transformers import TrainerCallback
from transformers.integrations.integration_utils import rewrite_logs

from roundpen._adapter import LazyRun, log_values
from roundpen._track import Run, TrackerEntries


class Callback(TrainerCallback):
    """For `Trainer(callbacks=[…])`. It logs the settings, and all that the Trainer logs.

    A run that is in `out` goes on, and `train(resume_from_checkpoint=…)` takes its trackers back to
    the checkpoint. Training from the start is refused where a run has finished, unless `resume` is
    True; False refuses any used folder. The other arguments are those of `roundpen.track`.
    """

    def __init__(
        self,
        out: str | os.PathLike[str],
        trackers: TrackerEntries = (),
        *,
        resume: bool | None = None,
        **options: Any,
    ) -> None:
        self._run = LazyRun(out, trackers, resume, options)
        self._out, self._trials = self._run.out, 0
        self._arguments = self._run._trackers, resume, options
        self._rank_and_world_size: tuple[int | None, int | None] = None, None
        self._is_training = False

    @property
    def run(self) -> Run:
        """The whole tracker handle, which works on every rank."""
        return self._run.open(*self._rank_and_world_size)

    def on_init_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._rank_and_world_size = args.process_index, args.world_size

    def on_train_begin(
        self, args: Any, state: Any, control: Any, model: Any = None, **kwargs: Any
    ) -> None:
        self.on_init_end(args, state, control)
        if state.is_hyper_param_search:
            self._begin_trial(state.trial_name)
        if state.global_step == 0:
            self._run.refuse_to_start_over("pass resume_from_checkpoint to train")
        self.run.rewind(state.global_step)
        self.run.log_config(_settings(args, model))
        # No callback hears of an exception, so a run that is still open at exit has failed.
        self.run._status_at_exit, self._is_training = "failed", True

    def on_log(self, args: Any, state: Any, control: Any, logs: Any = None, **kwargs: Any) -> None:
        self._log(args, state, logs or {})

    def on_save(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self.run.sync()

    def on_train_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._is_training = False
        self._run.finish("finished" if state.global_step >= state.max_steps else "stopped")

    def on_evaluate(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if not self._is_training:
            self._run.finish("finished")

    def on_predict(
        self, args: Any, state: Any, control: Any, metrics: Any = None, **kwargs: Any
    ) -> None:
        self._log(args, state, metrics or {})
        self.on_evaluate(args, state, control)

    def _log(self, args: Any, state: Any, logs: Mapping[str, Any]) -> None:
        self._rank_and_world_size = args.process_index, args.world_size
        if not self._is_training:
            # A new Trainer evaluates at step 0, whichever weights its model has.
            self.run._attempt.keep_history()
        values = {name: v for name, v in rewrite_logs(logs).items() if _can_be_logged(v)}
        # The Trainer counts 1.0 at the end of the first epoch.
        epoch = max(math.ceil(state.epoch or 0) - 1, 0)
        log_values(self.run, values, state.global_step, epoch)

    def _begin_trial(self, name: str | None) -> None:
        """Each trial of a hyperparameter search is a run, in a folder of its own."""
        self._run.finish("stopped")
        self._run = LazyRun(Path(self._out, name or f"trial-{self._trials}"), *self._arguments)
        self._trials += 1


def _settings(args: Any, model: Any) -> dict[str, Any]:
    """As the Trainer's own integrations have them: its arguments, over the model's config."""
    config = getattr(model, "config", None)
    config = config.to_dict() if config is not None and hasattr(config, "to_dict") else config
    settings = {**(config if isinstance(config, Mapping) else {}), **args.to_dict()}
    if peft_config := getattr(model, "peft_config", None):
        settings["peft_config"] = peft_config
    if hasattr(model, "num_parameters"):
        settings["model/num_parameters"] = model.num_parameters()
    return settings


def _can_be_logged(value: Any) -> bool:
    """`compute_metrics` may also return lists and the like, which the Trainer only prints."""
    if isinstance(value, Mapping):
        return all(map(_can_be_logged, value.values()))
    return isinstance(value, numbers.Real | str) or getattr(value, "ndim", None) == 0
