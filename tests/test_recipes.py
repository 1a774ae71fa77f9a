"""Weight averaging, freezing, scheduled values, Muon, truncated backpropagation and manual optimization."""

import json

import eager_loop
import pytest
import recipes
import roundpen
import torch
from components import component
from eager_loop import assert_close, points, settings
from harness import Run, contents
from harness import roundpen as command
from python_models import Plain
from python_runs import run_script
from safetensors.torch import load_file, save_file
from torch import nn
from torch.optim import swa_utils

KINDS = [
    (name, kind)
    for name, recipe in recipes.recipes().items()
    for kind in ["python", "exported"][: 1 + recipe.exports]
]


@pytest.fixture(scope="module")
def plugins():
    return [str(component(name)) for name in ["steering-hook", "values-scheduler"]]


@pytest.fixture(scope="module")
def archives(tmp_path_factory):
    folder = tmp_path_factory.mktemp("archives")
    for model in {recipe.model for recipe in recipes.recipes().values() if recipe.exports}:
        recipes.export(model, folder / f"{model.__name__}.pt2")
    return folder


@pytest.fixture(scope="module")
def two_ranks(tmp_path_factory, plugins, archives):
    folder = tmp_path_factory.mktemp("two-ranks")
    code = f"""
        import pathlib, recipes
        all, results = recipes.recipes(*{plugins}), {{}}
        for name, kind in {KINDS}:
            file = kind == "exported" and f"{archives}/{{all[name].model.__name__}}.pt2"
            results[name, kind] = recipes.train(all[name], pathlib.Path(name, kind), file, ranks=2)
        torch.save(results, f"results-{{os.environ['RANK']}}.pt")
    """
    run_script(folder, code, ranks=2, deadline=550)
    return torch.load(folder / "results-0.pt")


@pytest.mark.parametrize(("name", "kind"), KINDS)
def test_a_recipe_equals_pytorch_and_resumes_from_every_checkpoint(
    tmp_path, plugins, archives, name, kind
):
    recipe = recipes.recipes(*plugins)[name]
    # On one rank the gradients have the reference's very bits.
    recipe.tolerance = 1e-5
    file = kind == "exported" and archives / f"{recipe.model.__name__}.pt2"
    recipes.check(recipe, recipes.train(recipe, tmp_path, file))


@pytest.mark.parametrize(("name", "kind"), KINDS)
def test_it_does_so_on_two_ranks(two_ranks, name, kind):
    recipes.check(recipes.recipes()[name], two_ranks[name, kind])


def loss(model, data):
    return model.eval()(*data.tensors)["loss"].item()


class Normalized(Plain):
    def __init__(self):
        super().__init__()
        self.norm = nn.BatchNorm1d(8)

    def features(self, x):
        return self.norm(super().features(x))


@pytest.mark.parametrize("use_buffers", [False, True])
def test_the_average_is_what_is_validated_and_tested(tmp_path, use_buffers):
    data, model, reference = points(12), Normalized(), Normalized()
    update = swa_utils.get_ema_multi_avg_fn(0.8)
    average = swa_utils.AveragedModel(reference, multi_avg_fn=update, use_buffers=use_buffers)
    optimizer = torch.optim.SGD(reference.parameters(), eager_loop.LR)
    optimizer.register_step_post_hook(lambda *_: average.update_parameters(reference))
    eager_loop.train(reference, data, optimizer=optimizer)

    trainer = roundpen.Trainer(settings(tmp_path, ema={"decay": 0.8, "use_buffers": use_buffers}))
    metrics = trainer.fit(model, data, val=data, test=data)["metrics"]
    assert_close(model, reference)
    expected = loss(average.module, data)
    assert abs(expected - loss(reference, data)) > 1e-3
    assert [metrics["val/loss"], metrics["test/loss"]] == pytest.approx([expected] * 2, abs=1e-5)


def test_a_skipped_update_leaves_the_average_alone(tmp_path):
    x, y = points(12).tensors
    poisoned = torch.utils.data.TensorDataset(
        torch.cat([x[:4] * torch.nan, x]), torch.cat([y[:4], y])
    )
    for name, data in [("clean", points(12)), ("poisoned", poisoned)]:
        own = settings(tmp_path / name, ema={"decay": 0.8}, trainer={"on_non_finite": "skip"})
        roundpen.Trainer(own).fit(Plain(), data)
    assert_close(*(load_file(tmp_path / n / "ema.safetensors") for n in ["clean", "poisoned"]), 0)


@pytest.mark.parametrize("ema", [None, {"decay": 0.5}])
@pytest.mark.parametrize(("ranks", "accumulate"), [(1, 1), (2, 2)])
def test_the_best_weights_can_be_tested_and_evaluated(tmp_path, ema, ranks, accumulate):
    # The worst checkpoint counts as the best, so that it is not the last.
    hook = {"use": "best-checkpoint", "config": {"mode": "max"}}
    trainer = {"val_check_interval": 3, "accumulate_grad_batches": accumulate, "ranks": ranks}
    run = Run(tmp_path, hook=hook, trainer=trainer, **({"ema": ema} if ema else {}))
    run.change(data={"test": run.settings["data"]["val"]})
    assert "the test uses the last" in run.train("--out", tmp_path / "last").stderr
    said = run.change(trainer={"test_weights": "best"}).train().stderr
    (best,) = json.loads((run.out / "plugins/best-checkpoint/best.json").read_text())["best"]
    assert f"of checkpoint {best['checkpoint']}" in said
    assert run.values("test/loss") == [max(run.values("val/loss"))] != run.values("val/loss")[-1:]
    assert (run.out / "model.safetensors").read_bytes() == (
        tmp_path / "last/model.safetensors"
    ).read_bytes()
    checkpoint = run.out / "checkpoints" / best["checkpoint"]
    printed = command(
        "eval", run.file, "--checkpoint", checkpoint, "--split", "val", "--json"
    ).stdout
    assert json.loads(printed)["val/loss"] == pytest.approx(best["value"])


def test_testing_the_best_weights_leaves_the_last_in_the_model(tmp_path):
    hook, model = {"use": "best-checkpoint", "config": {"mode": "max"}}, Plain()
    trainer = roundpen.Trainer(settings(tmp_path, hook=hook, trainer={"test_weights": "best"}))
    metrics = trainer.fit(model, points(), val=points(), test=points())["metrics"]
    assert metrics["test/loss"] > metrics["val/loss"]
    assert_close(model, eager_loop.train(Plain(), points()))


def test_validation_can_count_updates_across_epochs(tmp_path):
    trainer = {"val_every_n_steps": 3, "accumulate_grad_batches": 2, "max_epochs": 5}
    run = Run(tmp_path, trainer=trainer)
    run.train()
    assert [step for step, _ in run.scalars("val/loss")] == [3, 6, 9]


def test_a_hook_sums_a_confusion_matrix_over_ranks_and_through_a_resume(tmp_path, plugins):
    hook = {"use": plugins[0], "config": {"classes": 3}, "grant": {"tensors": True}}
    run = Run(tmp_path, hook=hook, checkpoint={"every_n_steps": 1}, trainer={"max_epochs": 1})
    run.train("--ranks", 2)
    folder = run.out / "plugins/steering-hook"
    sums = json.loads((folder / "confusion.json").read_text())
    assert (sum(sums["train"]), sum(sums["val"])) == (48, 20)
    assert sums["val"][::4] != [0] * 3 and sums == json.loads(
        (folder / "rank-1/confusion.json").read_text()
    )
    for ranks in [1, 3]:
        out = tmp_path / f"on-{ranks}"
        run.train(
            "--resume-from", run.out / "checkpoints/step-00000002", "--out", out, "--ranks", ranks
        )
        assert json.loads((out / "plugins/steering-hook/confusion.json").read_text()) == sums


def test_a_hook_reads_checkpoints_only_with_a_grant(tmp_path, plugins):
    hook = {"use": plugins[0], "config": {"copy_checkpoints": True}}
    run = Run(tmp_path, hook=hook)
    assert "checkpoints = true" in run.train("--out", tmp_path / "refused", status=1).stderr
    run.change(hook={"grant": {"checkpoints": True}}).train("--ranks", 2)
    copied, saved = (
        {path.relative_to(folder): own for path, own in contents(folder).items()}
        for folder in [run.out / "plugins/steering-hook", run.out / "checkpoints"]
    )
    assert copied == saved and len(saved) == 8


@pytest.mark.parametrize(("choice", "steps"), [("final", []), ("best", [8]), ("all", [4, 8])])
def test_weights_go_to_the_trackers_as_artifacts(tmp_path, choice, steps):
    run = Run(tmp_path, checkpoint={"log_model": choice}, hook={"use": "best-checkpoint"}, ema={})
    run.train()
    logged = {r["name"]: r["file"] for r in run.journal() if r["kind"] == "artifact"}
    folders = [f"checkpoints/step-{step:08}/" for step in steps]
    weights = {
        f"{folder}{name}.safetensors" for folder in ["", *folders] for name in ["model", "ema"]
    }
    assert weights <= logged.keys() and len(logged) == 2 + 5 * len(steps)
    assert all(
        (run.out / name).read_bytes() == (run.out / path).read_bytes()
        for name, path in logged.items()
    )


def test_the_finder_suggests_a_rate_that_trains_well(tmp_path):
    run = Run(tmp_path, optimizer={"kind": "sgd"}, scheduler={"use": "warmup-decay"})
    said = run.train("--find-lr", "--max-lr", 1000, "--ranks", 2).stderr
    assert not run.out.exists()
    run.out = tmp_path / "out-lr-finder"
    rates, suggestion = run.values("lr"), run.summary()["metrics"]["lr_finder/suggestion"]
    assert rates[:2] == pytest.approx([1e-8, 1e-8 * 1e11 ** (1 / 99)]) and len(rates) < 100
    assert 0.01 < suggestion < 2 and "fell fastest at a learning rate of" in said
    assert "lr_finder/loss_by_learning_rate" in (run.out / "plugins/report/report.html").read_text()


def test_the_finder_leaves_a_python_model_as_it_was(tmp_path):
    model, trainer = Plain(), roundpen.Trainer(settings(tmp_path / "out", batch_size=32))
    make = lambda parameters: torch.optim.NAdam(parameters)
    assert 1e-3 < trainer.find_lr(model, points(256), optimizer=make) < 1
    assert 1e-2 < trainer.find_lr(model, points(256), min_lr=1e-4, max_lr=100, steps=50) < 10
    assert_close(model, Plain(), 0)


def test_hooks_and_schedulers_see_each_split(tmp_path, archives):
    x, y = recipes.sequences(8).tensors
    save_file({"x": x, "y": y}, tmp_path / "sequences.safetensors")
    data = {"file": tmp_path / "sequences.safetensors"}
    run = Run(
        tmp_path,
        model={"file": archives / "Recurrent.pt2"},
        data={"train": data, "val": data, "batch_size": 4},
        trainer={"truncated_bptt_steps": 3, "val_check_interval": 1, "max_epochs": 1},
        scheduler={"use": "warmup-decay", "config": {"warmup": 0, "decay": "linear"}},
        hook={"use": "event-log"},
    )
    run.train()
    assert run.values("lr") == pytest.approx([0.01 * (1 - step / 6) for step in range(6)])
    assert [step for step, _ in run.scalars("val/loss")] == [3, 6]
    assert (run.out / "plugins/event-log/events.txt").read_text().count("split=2") == 2 * 2


def test_a_stream_of_sequences_of_any_length_resumes_inside_a_batch(tmp_path):
    code = """
        import pathlib, recipes
        def cut(samples):
            x, y = torch.utils.data.default_collate(samples)
            length = 4 + int(x[0, 0, 0].abs() * 100) % 5
            return x[:, :length], y[:, :length]

        def fit(out, resume=False):
            tables = {"trainer": {"truncated_bptt_steps": 3}, "checkpoint": {"every_n_steps": 1, "keep": -1}}
            model, data = recipes.Recurrent(), StatefulStream(recipes.sequences(), divides=True)
            roundpen.Trainer(settings(out, **tables)).fit(model, data, collate_fn=cut, resume=resume)
            return model

        straight = fit("straight")
        checkpoints = sorted(pathlib.Path("straight/checkpoints").iterdir())
        assert len(checkpoints) > 16
        for checkpoint in checkpoints:
            eager_loop.assert_close(fit(checkpoint.name, checkpoint), straight, 0)
    """
    run_script(tmp_path, code, ranks=2)


def test_manual_optimization_scales_losses_and_skips_what_is_not_finite(tmp_path):
    def fit(name, data, **trainer):
        model = recipes.Sam()
        roundpen.Trainer(settings(tmp_path / name, optimizer=None, trainer=trainer)).fit(
            model, data
        )
        return model

    data = points(recipes.SAMPLES)
    assert_close(fit("half", data, precision="16-mixed"), recipes.manually(recipes.Sam()), 5e-2)
    assert_close(fit("bfloat", data, precision="bf16-mixed"), recipes.manually(recipes.Sam()), 1e-2)
    data.tensors[0][5] = torch.nan
    with pytest.raises(roundpen.RunError, match="step 2: the loss or a gradient is NaN"):
        fit("fails", data)


class CallsBackward(recipes.Sam):
    def forward(self, x, y):
        Plain.forward(self, x, y)["loss"].backward()


@pytest.mark.parametrize(
    ("model", "tables", "cause"),
    [
        (Plain, {"optimizer": {"kind": "muon"}}, "takes only matrices.*first.bias"),
        (
            Plain,
            {"hook": {"use": "unfreeze", "config": {"at_step": {"head": 1}}}},
            'no parameter group "head"',
        ),
        (
            Plain,
            {"hook": {"use": "unfreeze", "config": {"at_step": {"sgd": 1}}}},
            "nothing to train",
        ),
        (Plain, {"scheduler": recipes.exponential("beta", 0.5)}, r"entry in \[values\]"),
        (Plain, {"trainer": {"test_weights": "best"}}, "best-checkpoint"),
        (Plain, {"trainer": {"val_every_n_steps": 2, "val_check_interval": 2}}, "remove those"),
        (Plain, {"ema": {"decay": 1}}, "ema.decay"),
        (
            Plain,
            {"trainer": {"truncated_bptt_steps": 2, "truncated_bptt_inputs": "z"}},
            'no tensor "z"',
        ),
        (CallsBackward, {"optimizer": None}, r"current\(\).backward"),
        (recipes.Sam, {"optimizer": None, "hook": {"use": "spike-guard"}}, "before-update"),
        (
            recipes.Sam,
            {"optimizer": None, "trainer": {"accumulate_grad_batches": 2}},
            "when to step",
        ),
    ],
)
def test_what_cannot_work_is_refused_by_its_cause(tmp_path, model, tables, cause):
    with pytest.raises((roundpen.SettingsError, roundpen.RunError), match=cause):
        roundpen.Trainer(settings(tmp_path, **tables)).fit(model(), points())
