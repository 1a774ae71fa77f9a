import sys

import lightning
import roundpen
import torch
from common import (
    CRASHES_AT,
    OPTIONS,
    SAVES_EVERY,
    STEPS,
    Crash,
    compare,
    loss_of,
    network,
    picture,
    samples,
)
from lightning.pytorch.callbacks import ModelCheckpoint
from torch.utils.data import DataLoader


class Module(lightning.LightningModule):
    def __init__(self, width=4, crashes=False):
        super().__init__()
        self.save_hyperparameters("width")
        self.net, self.crashes = network(), crashes

    def training_step(self, x, _):
        if self.crashes and self.global_step + 1 == CRASHES_AT:
            raise Crash
        loss = loss_of(self.net, x)
        self.log_dict({"train/loss": loss, "rank": float(self.global_rank)})
        if self.logger:
            self.logger.log_image("picture", [picture(self.global_rank)])
        return loss

    def validation_step(self, x, _):
        self.log("val/loss", loss_of(self.net, x), on_step=True, on_epoch=True, sync_dist=True)

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), 0.1)


def trainer_for(logger, **options):
    options = {"devices": 1, "log_every_n_steps": 1, "max_steps": STEPS, **options}
    quiet = {"enable_progress_bar": False, "enable_model_summary": False, "num_sanity_val_steps": 0}
    return lightning.Trainer(accelerator="cpu", logger=logger, **quiet, **options)


def loaders():
    """There are more validation batches than steps."""
    return DataLoader(samples(), 2), DataLoader(samples() * 2, 1)


def train(folder, tracks=True, crashes=False, resumes=False, strategy="ddp"):
    logger = tracks and roundpen.lightning.Logger("out", **OPTIONS)
    saving = ModelCheckpoint(every_n_train_steps=SAVES_EVERY, save_last=True)
    trainer = trainer_for(logger, devices=2, strategy=strategy, callbacks=saving)
    model = Module(crashes=crashes)
    trainer.fit(model, *loaders(), ckpt_path="last" if resumes else None)
    return model.state_dict(), tracks and logger.version


if __name__ == "__main__":
    if sys.argv[2:]:
        train("tracked", strategy=sys.argv[2])
    else:
        compare(train)
