"""Optimizers and schedulers of `torch.optim`."""

import eager_loop
import pytest
import roundpen
import torch
from eager_loop import assert_close, points, settings
from python_models import Plain, Sparse
from safetensors.torch import load_file
from torch import optim

EVERY = [
    own
    for own in vars(optim).values()
    if isinstance(own, type) and issubclass(own, optim.Optimizer) and own is not optim.Optimizer
]


def made(kind):
    model = Sparse() if kind is optim.SparseAdam else Plain()
    if kind is optim.SparseAdam:
        return model, kind(model.table.parameters())
    if kind is optim.LBFGS:
        return model, kind(model.parameters(), 0.1, max_iter=2)
    return model, kind(
        [own for own in model.parameters() if own.dim() == 2 or kind.__name__ != "Muon"]
    )


def fit(out, model, optimizer, steps=-1, **tables):
    tables["trainer"] = {"max_steps": steps, **tables.get("trainer", {})}
    trainer = roundpen.Trainer(settings(out, optimizer=None, **tables))
    return trainer.fit(model, points(), optimizer=optimizer, resume=True)


@pytest.mark.parametrize("kind", EVERY, ids=lambda kind: kind.__name__)
def test_every_optimizer_equals_eager_pytorch_and_resumes_exactly(tmp_path, kind):
    (straight, own), (resumed, other), (expected, eager) = (made(kind) for _ in range(3))
    fit(tmp_path / "straight", straight, own)
    assert_close(straight, eager_loop.train(expected, points(), optimizer=eager))
    fit(tmp_path / "out", *made(kind), steps=3)
    fit(tmp_path / "out", resumed, other)
    assert_close(resumed, straight, 0)


def grouped(model, lr=0.1, weight_decay=0.0):
    rest = [*model.middle.parameters(), *model.last.parameters()]
    groups = [{"params": rest}, {"params": model.first.parameters(), "lr": 0.02, "name": "first"}]
    return optim.RAdam(groups, lr, weight_decay=weight_decay)


def scheduled_reference(clip=None):
    model = Plain()
    optimizer = grouped(model)
    scheduler = optim.lr_scheduler.OneCycleLR(optimizer, [0.1, 0.02], total_steps=8)
    for rows in [*torch.arange(14).split(4)] * 2:
        optimizer.zero_grad()
        model(*points()[rows])["loss"].backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), clip or torch.inf)
        optimizer.step()
        scheduler.step()
    return model


def test_a_scheduler_of_torch_moves_and_resumes_with_accumulation_and_clipping(tmp_path):
    for steps in [3, -1]:
        model = Plain()
        optimizer = grouped(model)
        scheduler = optim.lr_scheduler.OneCycleLR(optimizer, [0.1, 0.02], total_steps=8)
        given = [optimizer, {"scheduler": scheduler, "interval": "step"}]
        trainer = {"accumulate_grad_batches": 2, "gradient_clip_val": 0.3}
        fit(tmp_path, model, given, steps, batch_size=2, trainer=trainer)
    assert_close(model, scheduled_reference(clip=0.3))
    assert "first.weight.exp_avg" in load_file(
        tmp_path / "checkpoints/step-00000008/optimizer.safetensors"
    )


def test_a_scheduler_plugin_sets_the_groups(tmp_path):
    model, expected = Plain(), Plain()
    plugin = [{"use": "torch-lr", "config": {"kind": "ExponentialLR", "gamma": 0.5}}]
    metrics = fit(tmp_path, model, grouped(model), scheduler=plugin)["metrics"]
    assert [metrics["lr/radam"], metrics["lr/first"]] == pytest.approx([0.1 / 128, 0.02 / 128])
    optimizer = grouped(expected)
    scheduler = optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
    optimizer.register_step_post_hook(lambda *_: scheduler.step())
    assert_close(model, eager_loop.train(expected, points(), optimizer=optimizer))


def test_changed_settings_take_effect_on_resume_and_another_algorithm_is_refused(tmp_path):
    model = Plain()
    fit(tmp_path, model, grouped(model), steps=3)
    with pytest.raises(roundpen.SettingsError, match="was RAdam and is now NAdam"):
        fit(tmp_path, model, optim.NAdam(model.parameters()))
    optimizer = grouped(model, lr=0.005, weight_decay=0.25)
    fit(tmp_path, model, optimizer)
    assert [optimizer.param_groups[0][key] for key in ["lr", "weight_decay"]] == [0.005, 0.25]
    assert optimizer.state[model.first.weight]["step"] == 8


def test_an_update_that_is_not_finite_never_reaches_the_optimizer(tmp_path):
    class Poisoned(Plain):
        def features(self, x):
            return super().features(x) * (torch.nan if roundpen.current().step == 2 else 1)

    model = Poisoned()
    optimizer = optim.NAdam(model.parameters())
    fit(tmp_path, model, optimizer, trainer={"on_non_finite": "skip"})
    assert optimizer.state[model.first.weight]["step"] == 7 and model.first.weight.isfinite().all()


def test_optimizers_that_do_not_fit_are_refused(tmp_path):
    model = Plain()
    own = optim.NAdam(model.parameters())
    for optimizer, tables, cause in [
        (optim.NAdam(Plain().parameters()), {}, "no parameter of the model"),
        ([own, own], {}, "2 optimizers in Python and 1 in the settings"),
        ("adam", {}, "the optimizer is a str"),
        (own, {"trainer": {"shard_optimizer": True}}, "cannot divide an optimizer in Python"),
        ([own, optim.lr_scheduler.ReduceLROnPlateau(own)], {}, 'needs a "monitor"'),
    ]:
        with pytest.raises(roundpen.SettingsError, match=cause):
            fit(tmp_path, model, optimizer, **tables)
