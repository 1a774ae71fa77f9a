"""LightningModules, against Lightning itself."""

import lightning as L
import pytest
import recipes
import roundpen
import torch
import torchmetrics
from eager_loop import assert_close, points, settings
from python_models import Plain
from torch.utils.data import DataLoader


class Classifier(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.net, self.losses, self.calls = Plain(), [], []
        self.accuracy = torchmetrics.Accuracy("multiclass", num_classes=3)

    def forward(self, x):
        return self.net.last(self.net.features(x))

    def training_step(self, batch, batch_idx):
        self.calls.append((self.current_epoch, self.global_step, batch_idx))
        loss = self.net(*batch)["loss"]
        self.log("train_loss", loss, prog_bar=True)
        return loss

    def validation_step(self, batch, batch_idx):
        outputs = self.net(*batch)
        self.accuracy(outputs["logits"], batch[1])
        self.losses.append(outputs["loss"])
        self.log_dict({"val_loss": outputs["loss"], "val_acc": self.accuracy}, sync_dist=True)

    def on_validation_epoch_end(self):
        self.log("val_worst", max(self.losses))
        self.losses.clear()

    def test_step(self, batch):
        self.log("test_loss", self.net(*batch)["loss"])

    def predict_step(self, batch):
        return self(batch[0]).argmax(1)

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters(), 0.05)
        return [optimizer], [torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)]


class OneCycle(Classifier):
    def configure_optimizers(self):
        optimizer = torch.optim.SGD(self.parameters(), 0.1, momentum=0.9)
        steps = self.trainer.estimated_stepping_batches
        scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.3, total_steps=steps)
        return {
            "optimizer": optimizer,
            "lr_scheduler": {"scheduler": scheduler, "interval": "step"},
        }


class Plateau(Classifier):
    def configure_optimizers(self):
        optimizer = torch.optim.Adam(self.parameters(), 0.05)
        scheduler = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, "max", patience=0)
        return {"optimizer": optimizer, "lr_scheduler": scheduler, "monitor": "val_loss"}


class Skipping(Classifier):
    def training_step(self, batch, batch_idx):
        return None if batch_idx == 1 else self.net(*batch)["loss"]


class Data(L.LightningDataModule):
    def setup(self, stage):
        self.train, self.val = points(), points(seed=1)

    def train_dataloader(self):
        return DataLoader(self.train, 4)

    def val_dataloader(self):
        return DataLoader(self.val, 5)

    def test_dataloader(self):
        return DataLoader(self.val, 6)


def trainer(out, **table):
    own = settings(out, None, optimizer=None, trainer={"max_epochs": 4, **table})
    return roundpen.Trainer(own)


@pytest.mark.parametrize("make", [Classifier, OneCycle, Plateau, Skipping])
@pytest.mark.filterwarnings("ignore")
def test_a_module_trains_as_in_lightning_and_resumes_exactly(tmp_path, make):
    ours, theirs, resumed = make(), make(), make()
    metrics = trainer(tmp_path / "straight").fit(ours, Data())["metrics"]
    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    lightning = L.Trainer(max_epochs=4, accelerator="cpu", **quiet)
    lightning.fit(theirs, datamodule=Data())
    assert_close(ours, theirs)
    assert ours.calls == theirs.calls
    for name in ["loss", "acc", "worst"]:
        expected = lightning.callback_metrics[f"val_{name}"].item()
        assert metrics[f"val/{name}"] == pytest.approx(expected, abs=1e-5)

    class Failing(make):
        def training_step(self, batch, batch_idx):
            assert self.global_step < 9
            return super().training_step(batch, batch_idx)

    with pytest.raises(AssertionError):
        trainer(tmp_path / "out").fit(Failing(), Data())
    trainer(tmp_path / "out").fit(resumed, Data(), resume=True)
    assert_close(resumed, ours, 0)


def test_it_is_tested_and_predicts_and_is_left_as_it_was(tmp_path):
    model, (x, y) = Classifier(), points(seed=1).tensors
    attributes = set(vars(model))
    expected = {"test/loss": model.net(x, y)["loss"].item()}
    assert trainer(tmp_path).test(model, Data()) == pytest.approx(expected)
    assert trainer(tmp_path).predict(model, points(seed=1))["output"].equal(model(x).argmax(1))
    assert set(vars(model)) == attributes and model._trainer is None


def with_method(name, method):
    return type("Custom", (Classifier,), {name: method})()


class Manual(Classifier):
    def __init__(self):
        super().__init__()
        self.automatic_optimization = False

    def configure_optimizers(self):
        parts = [self.net.first, self.net.last]
        optimizers = [torch.optim.Adam(part.parameters(), 0.05) for part in parts]
        return optimizers, [torch.optim.lr_scheduler.StepLR(optimizers[1], 1, 0.5)]

    def training_step(self, batch):
        for optimizer in self.optimizers():
            self.toggle_optimizer(optimizer)
            optimizer.zero_grad()
            self.manual_backward(self.net(*batch)["loss"])
            self.clip_gradients(optimizer, gradient_clip_val=0.1, gradient_clip_algorithm="norm")
            optimizer.step()
            self.untoggle_optimizer(optimizer)

    def on_train_epoch_end(self):
        self.lr_schedulers().step()


def test_manual_optimization_trains_as_in_lightning(tmp_path):
    ours, theirs = Manual(), Manual()
    options = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    L.Trainer(max_epochs=4, accelerator="cpu", **options).fit(theirs, datamodule=Data())
    assert trainer(tmp_path).fit(ours, Data())["metrics"]["lr/adam-1"] == 0.05 / 8
    assert_close(ours, theirs)


class Truncated(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = recipes.Recurrent()

    def training_step(self, batch, batch_idx, hiddens):
        return self.net(*batch, hiddens)


def test_training_step_takes_and_returns_hiddens(tmp_path):
    model, own = Truncated(), settings(tmp_path, trainer={"truncated_bptt_steps": recipes.SPLIT})
    roundpen.Trainer(own).fit(model, recipes.sequences())
    assert_close(model.net, recipes.truncated(recipes.SAMPLES, False)(recipes.Recurrent()))


@pytest.mark.parametrize(
    ("make", "name"),
    [
        (lambda: with_method("on_after_backward", lambda self: None), "on_after_backward"),
        (lambda: with_method("optimizer_step", lambda self: None), "optimizer_step"),
        (lambda: with_method("configure_callbacks", lambda self: []), "configure_callbacks"),
        (
            lambda: with_method("validation_step", L.LightningModule.validation_step),
            "validation_step",
        ),
        (lambda: with_method("on_train_start", lambda self: self.logger.experiment), "self.logger"),
        (
            lambda: with_method("on_train_start", lambda self: self.trainer.strategy),
            "trainer.strategy",
        ),
        (
            lambda: with_method(
                "on_train_start", lambda self: setattr(self.trainer, "should_stop", 1)
            ),
            "should_stop",
        ),
        (
            lambda: with_method("on_train_start", lambda self: self.log("a", 1, reduce_fx="max")),
            "reduce_fx",
        ),
    ],
)
def test_what_is_not_supported_is_refused_by_name(tmp_path, make, name):
    with pytest.raises((roundpen.SettingsError, AttributeError), match=name):
        trainer(tmp_path).fit(make(), Data())
