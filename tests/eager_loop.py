"""What plain PyTorch gives, and the settings under which `roundpen.Trainer` must give the same."""

import torch
from torch.utils.data import TensorDataset, default_collate

LR, EPOCHS = 0.05, 2


def settings(out, batch_size=4, **tables):
    """Each keyword is merged into the table of its name, or replaces a list."""
    base = {
        "out": out,
        "data": {"batch_size": batch_size, "shuffle": False},
        "trainer": {"max_epochs": EPOCHS, "device": "cpu", "threads": 1, "log_every_n_steps": 1},
        "optimizer": {"kind": "sgd", "lr": LR},
    }
    for name, table in tables.items():
        base[name] = {**base.get(name, {}), **table} if isinstance(table, dict) else table
    return base


def points(samples=14, seed=0):
    random = torch.Generator().manual_seed(seed)
    x = torch.randn(samples, 4, generator=random)
    return TensorDataset(x, (x[:, 0] > 0).long() + (x[:, 1] > 0))


def loss_of(model, batch, **arguments):
    result = model(**batch, **arguments) if isinstance(batch, dict) else model(*batch)
    return result if torch.is_tensor(result) else result["loss"]


def train(model, data, batch_size=4, ranks=1, collate=default_collate, optimizer=None, **arguments):
    """With `ranks`, the loss is the mean over that many parts of each batch, by their samples."""
    optimizer = optimizer or torch.optim.SGD(model.parameters(), LR)
    for indices in [*torch.arange(len(data)).split(batch_size)] * EPOCHS:

        def closure(indices=indices):
            optimizer.zero_grad()
            parts = [part.tolist() for part in indices.tensor_split(ranks) if len(part)]
            loss = sum(
                loss_of(model, collate([data[i] for i in part]), **arguments) * len(part)
                for part in parts
            ) / len(indices)
            loss.backward()
            return loss

        optimizer.step(closure)
    return model


def assert_close(found, expected, tolerance=1e-5):
    """Each is a module or a `state_dict`."""
    found, expected = (x if isinstance(x, dict) else x.state_dict() for x in [found, expected])
    torch.testing.assert_close(dict(found), dict(expected), atol=tolerance, rtol=0)
