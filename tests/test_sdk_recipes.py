"""Freezing, sums, reading checkpoints and scheduled values, from compiled Python and JavaScript."""

import json

import pytest
import recipes
from harness import contents
from scaffolds import build, scaffold

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1200)]

HOOKS = {
    "python": """
import json

from roundpen_sdk import Hook, export, files

@export
class Steering(Hook):
    def subscriptions(self):
        return {"batch-end": ["freeze"], "epoch-end": ["sum"], "checkpoint-saved": []}

    def on_event(self, event):
        if event.kind == "batch-end":
            event.add_to_sum("steps", [1, event.step])
            if event.step == 2:
                event.freeze("backbone")
            for group in event.frozen_groups() if event.step == 5 else []:
                event.unfreeze(group)
        elif event.kind == "epoch-end":
            files.replace("sums.json", json.dumps([event.sum("steps"), event.sum("absent")]))
        else:
            name = event.checkpoint
            for file, size in event.checkpoint_files(name).items():
                files.replace(f"copies/{name}/{file}", event.read_checkpoint(name, file, 1, size))
""",
    "js": """
import { Hook, files } from "./roundpen-sdk/hook.js";

export default class extends Hook {
  subscriptions() {
    return { "batch-end": ["freeze"], "epoch-end": ["sum"], "checkpoint-saved": [] };
  }
  onEvent(event) {
    if (event.kind === "batch-end") {
      event.addToSum("steps", [1, event.step]);
      if (event.step === 2) event.freeze("backbone");
      if (event.step === 5) for (const group of event.frozenGroups()) event.unfreeze(group);
    } else if (event.kind === "epoch-end") {
      files.replace("sums.json", JSON.stringify([[...event.sum("steps")], event.sum("absent")]));
    } else {
      const name = event.checkpoint;
      for (const [file, size] of Object.entries(event.checkpointFiles(name))) {
        files.replace(`copies/${name}/${file}`, event.readCheckpoint(name, file, 1, size));
      }
    }
  }
}
""",
}

SCHEDULERS = {
    "python": """
from roundpen_sdk import Scheduler, export

@export
class Values(Scheduler):
    all_values = True

    def step(self, metric, groups):
        for group in groups:
            group.values["weight_decay"] /= 2
        groups[0].values["penalty"] -= 0.25
""",
    "js": """
import { Scheduler } from "./roundpen-sdk/scheduler.js";

export default class extends Scheduler {
  static allValues = true;

  step(metric, groups) {
    for (const group of groups) group.weight_decay /= 2;
    groups[0].penalty -= 0.25;
  }
}
""",
}


@pytest.mark.parametrize("language", HOOKS)
def test_a_hook_freezes_sums_and_reads_checkpoints(tmp_path, language):
    hook = build(scaffold(tmp_path, "hook", language, HOOKS[language]))
    recipe = recipes.recipes()["freeze"]
    recipe.tables["hook"] = {"use": str(hook), "grant": {"checkpoints": True}}
    recipes.check(recipe, recipes.train(recipe, tmp_path))

    own, saved = (tmp_path / "straight" / name for name in [f"plugins/{hook.stem}", "checkpoints"])
    assert json.loads((own / "sums.json").read_text()) == [[4, 5 + 6 + 7 + 8], None]
    copies = {path.relative_to(own / "copies"): c for path, c in contents(own / "copies").items()}
    assert copies == {path.relative_to(saved): c[1:] for path, c in contents(saved).items()}


@pytest.mark.parametrize("language", SCHEDULERS)
def test_a_scheduler_sets_weight_decay_and_a_named_value(tmp_path, language):
    scheduler = build(scaffold(tmp_path, "scheduler", language, SCHEDULERS[language]))
    recipe = recipes.recipes("", scheduler)["all values"]
    recipes.check(recipe, recipes.train(recipe, tmp_path))
