import pandas
import roundpen
import torch
from accelerate import Accelerator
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


def train(folder, tracks=True, crashes=False, resumes=False):
    tracker = roundpen.accelerate.Tracker("out", **OPTIONS) if tracks else None
    accelerator = Accelerator(cpu=True, log_with=tracker)
    accelerator.init_trackers("project", config={"width": 4})
    model = network()
    model, optimizer = accelerator.prepare(model, torch.optim.Adam(model.parameters(), 0.1))
    rank, batches = accelerator.process_index, torch.stack(samples()).view(4, 2, 2, 3)
    if resumes:
        accelerator.load_state(folder)
    for step in range(SAVES_EVERY + 1 if resumes else 1, STEPS + 1):
        if crashes and step == CRASHES_AT:
            raise Crash
        optimizer.zero_grad()
        accelerator.backward(loss := loss_of(model, batches[step % 4, rank]))
        optimizer.step()
        accelerator.log({"train": {"loss": loss}}, step=step)
        if tracks:
            own = accelerator.get_tracker("roundpen")
            own.log({"rank": rank}, step=step)
            own.log_images({"picture": [picture(rank)]}, step=step)
        if step == SAVES_EVERY:
            accelerator.save_state(folder)
            accelerator.wait_for_everyone()
    if not tracks:
        return model.state_dict(), None
    own.log_table("words", dataframe=pandas.DataFrame({"word": ["a"], "count": [2]}))
    own.log_images({"batch": torch.zeros(2, 3, 5, 5)})
    accelerator.log({"note": "done"})
    run_id = accelerator.get_tracker("roundpen", unwrap=True).run_id
    accelerator.end_training()
    return model.state_dict(), run_id


compare(train)
