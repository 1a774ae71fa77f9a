"""Compares a graph with the eager model, and finds the cause of a difference."""

import functools
import math
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor
from torch.export import ExportedProgram
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from roundpen import _diagnosis, _source, _state, _tracing
from roundpen._batch import Example, by_rows
from roundpen._call import Call
from roundpen._modes import Modes
from roundpen._state import Snapshot, Variable
from roundpen._steps import Batch, Digest, Step, Stepper

_SAMPLES = 4
_MAX_VARIABLES = 5
"""Every layer of a model may have the same counter, and a few messages say enough."""
_STEP_NAMES = ("in the first step", "once the parameters have changed", "for a single sample")


class Check:
    """Checks one mode. The model's own code may raise anything, so every exception is caught."""

    def __init__(
        self, call: Call, modes: Modes, program: ExportedProgram, example: Example, backward: bool
    ) -> None:
        self.call = call
        self.example = example
        self.program = program
        self.caveats = call.settings.caveats
        self.mode = "training" if call.training else "evaluation"
        self.new_stepper = functools.partial(Stepper, call, modes, backward)
        is_coarse = any(w.is_floating_point() and w.itemsize < 4 for w in call.parameters())
        self.tolerance = 0.1 if is_coarse else 1e-3

    def run(self) -> None:
        """Adds a caveat for each difference."""
        stepper = self.new_stepper()
        for batches in self._plans():
            with stepper.model_restored():
                expected, error = _until_error(stepper.eager_steps(batches))
                changed = stepper.state.changed_in(Snapshot(self.call.model))
            if expected:
                break
        if error and not expected:
            _diagnosis.check_types(error, self.example, self.call)
            self.caveats.add_plain(
                f"the graph is not checked, because the model fails on the example batch in "
                f"{self.mode} mode. Give real samples, or pass check=False.",
                _source.raising(error),
                _diagnosis.first_line(error),
            )
            return
        if changed:
            self._report_persistent_state(stepper, batches[0])
        if not self.caveats.explain_differences:
            found, error = _until_error(stepper.graph_steps(self.program, batches[: len(expected)]))
            del stepper
            self._compare(batches, expected, found, error, changed)

    def _plans(self) -> Iterator[list[Batch]]:
        """Batches for the steps. Examples are often zeros, which hide much, so noise is tried first."""
        tensors = self.example.tensors
        few = by_rows(tensors, lambda tensor: tensor[:_SAMPLES])
        batch = few if _tracing.holds_for(self.program, few) else tensors
        for first, second in [(_noisy(batch, 1), _noisy(batch, 2)), (batch, batch)]:
            second = by_rows(second, lambda tensor: tensor.roll(1, 0))
            single = by_rows(first, lambda tensor: tensor[:1])
            # Tracing assumes two samples or more, and so hides a branch on whether there is one.
            yield [first, second, single][: 2 if _tracing.branches_on_sizes(self.program) else 3]

    def _report_persistent_state(self, stepper: Stepper, batch: Batch) -> None:
        """Reports the state that one call hands to the next.

        A cache, or a result that is kept for inspection, is the same after the same call again.
        """
        persistent: list[Variable] = []
        lines: dict[str, _source.Line | None] = {}
        with stepper.model_restored(), suppress(Exception):
            snapshots = []
            for _ in range(2):
                stepper.eager_forward(batch)
                stepper.reset_weights()
                snapshots.append(Snapshot(self.call.model))
            persistent = snapshots[0].changed_in(snapshots[1])
            persistent = sorted(persistent, key=lambda v: not v.is_generator)[:_MAX_VARIABLES]
            if persistent:
                lines = _state.writers(persistent, lambda: stepper.eager_forward(batch))
        reported = set()
        for variable in persistent:
            line = lines.get(variable.name)
            if line is None or line not in reported:
                reported.add(line)
                self.caveats.add(_persistent_state_message(variable), line, changes_results=True)

    def _compare(
        self,
        batches: list[Batch],
        expected: list[Step],
        found: list[Step],
        error: Exception | None,
        changed: list[Variable],
    ) -> None:
        for index, steps in enumerate(zip(expected, found, strict=False)):
            if difference := self._difference(*steps):
                text = (
                    f"in {self.mode} mode the graph differs from the model {_STEP_NAMES[index]}: "
                    f"{difference}. {_likely_cause(changed, index)}"
                )
                lines = self._locate(batches[: index + 1], changed)
                return self.caveats.add(text, *lines, changes_results=True)
        # A run would fail as loudly on a single sample, which most runs never see.
        if error and len(found) < 2:
            text = f"in {self.mode} mode the graph fails where the model does not"
            self.caveats.add(text, _diagnosis.first_line(error), changes_results=True)

    def _difference(self, model: Step, graph: Step) -> str | None:
        for name, ours in graph.outputs.items():
            if (theirs := model.outputs.get(name)) and not self._agree(theirs, ours, floor=0.01):
                if ours.shape == theirs.shape == ():
                    return f'"{name}" is {float(ours.sample):.6g}, not {float(theirs.sample):.6g}'
                return f'the output "{name}" has other values'
        for name, ours in graph.weights.items():
            theirs = model.weights.get(name)
            if theirs and theirs.shape == ours.shape and not self._agree(theirs, ours, floor=0):
                return f'"{name}" has other values afterwards'
        # A gradient that is 0 in theory, as that of a bias before batch norm, is only rounding.
        sizes = [digest.root_mean_square for digest in model.gradients.values()]
        floor = 0.01 * max(filter(math.isfinite, sizes), default=0)
        for name in model.gradients | graph.gradients:
            if not self._agree(model.gradients.get(name), graph.gradients.get(name), floor):
                return f'"{name}" gets another gradient'
        return None

    def _agree(self, theirs: Digest | None, ours: Digest | None, floor: float) -> bool:
        if theirs is None or ours is None:
            return not any(d.root_mean_square > self.tolerance * floor for d in (theirs, ours) if d)
        if theirs.shape != ours.shape:
            return False
        finite = theirs.sample.isfinite()
        if not torch.equal(finite, ours.sample.isfinite()):
            return False
        gap = (theirs.sample - ours.sample)[finite].norm()
        scale = theirs.sample[finite].norm() + floor * theirs.sample.numel() ** 0.5
        sizes = (theirs.root_mean_square, ours.root_mean_square)
        is_larger = abs(sizes[0] - sizes[1]) > self.tolerance * (sizes[0] + floor)
        return not (is_larger or gap > self.tolerance * scale)

    def _locate(self, batches: list[Batch], changed: list[Variable]) -> list[_source.Line | None]:
        """The lines that change Python state, and the first whose result the graph never has."""
        stepper, calls, results = self.new_stepper(), _Calls(), defaultdict(list)
        lines: dict[str, _source.Line | None] = {}
        with stepper.model_restored(), suppress(Exception):
            now = stepper.state.variables
            watched = [now[v.name] for v in changed if v.name in now][:_MAX_VARIABLES]
            lines = _state.writers(watched, lambda: stepper.eager_forward(batches[0]))
        with stepper.model_restored():
            _until_error(stepper.eager_steps(batches, calls))

        def note(result: Any) -> None:
            for count, total in _totals(result):
                results[count].append(total)

        _until_error(stepper.graph_steps(self.program, batches, note))
        missing = (
            line
            for line, count, total in calls.results
            if not any(math.isclose(total, other, rel_tol=1e-5) for other in results[count])
        )
        first = next(missing, None) or _source.definition(self.call.model.forward)
        return list(dict.fromkeys([*lines.values(), first]))


class _Calls(TorchFunctionMode):
    """Notes what each line of the eager model computes."""

    def __init__(self) -> None:
        super().__init__()
        self.results: list[tuple[_source.Line | None, int, float]] = []

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        # What is made from no tensor may be a constant in the graph, and so no node's result.
        if any(map(torch.is_tensor, tree_leaves((args, kwargs)))):
            self.results += [(_source.running(), *total) for total in _totals(result)]
        return result


def _totals(result: Any) -> list[tuple[int, float]]:
    """The size of each floating-point tensor, and a sum that tells it from others."""
    tensors = [t for t in tree_leaves(result) if torch.is_tensor(t) and t.is_floating_point()]
    return [(t.numel(), float(t.detach().float().nan_to_num(0, 0, 0).abs().sum())) for t in tensors]


def runs_in_python(call: Call, modes: Modes, example: Example) -> bool:
    """Whether the eager model takes a few samples of the example."""
    stepper = Stepper(call, modes, backward=False)
    with stepper.model_restored(), suppress(Exception):
        stepper.eager_forward(by_rows(example.tensors, lambda tensor: tensor[:_SAMPLES]))
        return True
    return False


def _until_error(steps: Iterator[Step]) -> tuple[list[Step], Exception | None]:
    done = []
    try:
        while step := next(steps, None):
            done.append(step)
    except Exception as error:  # noqa: BLE001 (the model's own code may raise anything)
        return done, error
    return done, None


def _noisy(batch: Batch, seed: int) -> Batch:
    """The batch with other floating-point values, which stay positive or within [0, 1] if they were."""
    generator = torch.Generator().manual_seed(seed)

    def mixed(tensor: Tensor) -> Tensor:
        return tensor.lerp(
            torch.rand(tensor.shape, generator=generator, device="cpu").to(tensor), 0.5
        )

    return {name: mixed(t) if t.is_floating_point() else t for name, t in batch.items()}


def _persistent_state_message(variable: Variable) -> str:
    if variable.is_generator:
        return (
            f"forward draws from {variable.name}, and the graph repeats one draw in every step. Draw "
            "with torch.rand or torch.distributions, and choose with torch.where"
        )
    return (
        f"forward changes {variable.name} in each call, and the graph keeps no state in Python. Keep "
        "it in a buffer, with register_buffer, and choose by it with torch.where"
    )


def _likely_cause(changed: list[Variable], step: int) -> str:
    if changed:
        names = ", ".join(variable.name for variable in changed[:_MAX_VARIABLES])
        return f"forward changes {names}, and the graph keeps no state in Python; use buffers"
    return [
        "A graph repeats what Python did once, while tracing; compute from tensors alone",
        "What Python took from the parameters beforehand is fixed; compute it in each call",
        "The graph takes the path for several samples; write the branch with torch.where",
    ][step]
