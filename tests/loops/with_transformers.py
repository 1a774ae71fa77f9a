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
from transformers import Trainer, TrainerCallback, TrainingArguments


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.net, self.config = network(), None

    def forward(self, x, return_loss=True):
        return {"loss": loss_of(self.net, x)}


class Pictures(TrainerCallback):
    def __init__(self, callback, crashes):
        self.callback, self.crashes = callback, crashes

    def on_step_end(self, args, state, control, **kwargs):
        if self.crashes and state.global_step == CRASHES_AT:
            raise Crash
        self.run_id = self.callback.run.run_id
        self.callback.run.log_scalars({"rank": args.process_index}, step=state.global_step)
        self.callback.run.log_image("picture", picture(args.process_index), step=state.global_step)


def train(folder, tracks=True, crashes=False, resumes=False):
    arguments = TrainingArguments(
        folder,
        use_cpu=True,
        ddp_backend="gloo",
        max_steps=STEPS,
        per_device_train_batch_size=2,
        learning_rate=0.1,
        logging_steps=1,
        save_steps=SAVES_EVERY,
        eval_strategy="epoch",
        disable_tqdm=True,
        report_to="none",
    )
    callback = roundpen.transformers.Callback("out", config={"width": 4}, **OPTIONS)
    pictures, data = Pictures(callback, crashes), [{"x": x} for x in samples()]
    callbacks = [callback, pictures] if tracks else []
    trainer = Trainer(
        Model(), arguments, train_dataset=data, eval_dataset=data, callbacks=callbacks
    )
    trainer.train(resume_from_checkpoint=resumes)
    if tracks:
        trainer.evaluate(metric_key_prefix="test")
        try:
            trainer.accelerator.wait_for_everyone()
            Trainer(
                Model(),
                arguments,
                train_dataset=data,
                eval_dataset=data,
                callbacks=[roundpen.transformers.Callback("out")],
            ).train()
            raise AssertionError("it replaced a finished run")
        except roundpen.SettingsError as error:
            assert "holds a finished run" in str(error)
    return trainer.model.state_dict(), tracks and pictures.run_id


compare(train)
