"""Models that do what only Python can. Each takes `eager_loop.points`."""

import random

import numpy as np
import roundpen
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.nn.functional import all_gather, all_reduce
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint


class Plain(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.first, self.middle, self.last = nn.Linear(4, 8), nn.Linear(8, 8), nn.Linear(8, 3)

    def features(self, x):
        return self.middle(self.first(x).tanh())

    def forward(self, x, y):
        logits = self.last(self.features(x))
        return {"loss": F.cross_entropy(logits, y), "logits": logits}


class Branching(Plain):
    """Ranks take different branches, and in some steps none uses the middle layer."""

    def features(self, x):
        hidden = self.first(x)
        return self.middle(hidden) if x[0, 0].item() > 0 else hidden


class Reverse(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        return x.view_as(x)

    @staticmethod
    def backward(context, gradient):
        return -0.5 * gradient


@torch.library.custom_op("roundpen_tests::sine", mutates_args=())
def sine(x: torch.Tensor) -> torch.Tensor:
    return torch.from_numpy(np.sin(x.numpy(force=True)))


sine.register_autograd(
    lambda context, gradient: gradient * context.saved_tensors[0].cos(),
    setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs),
)


class Custom(Plain):
    def features(self, x):
        return self.middle(Reverse.apply(sine(self.first(x))))


class Checkpointed(Plain):
    """It uses one layer in two segments, which DDP cannot reduce when they are reentrant."""

    reentrant = False

    def features(self, x):
        hidden = self.first(x)
        for _ in range(2):
            hidden = checkpoint(self.middle, hidden, use_reentrant=self.reentrant).tanh()
        return hidden


class Reentrant(Checkpointed):
    reentrant = True


class Hooked(Plain):
    """The host's own hooks, which a `weight` output brings, must leave this one in place."""

    def __init__(self):
        super().__init__()
        self.first.weight.register_hook(lambda gradient: gradient * 3)

    def forward(self, x, y):
        return {**super().forward(x, y), "weight": torch.tensor(len(x))}


class Sparse(Plain):
    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(20, 8, sparse=True)

    def features(self, x):
        return super().features(x) + self.table((x[:, 0].abs() * 5).long())


class Centred(Plain):
    """Its backward pass needs the value that a buffer had before it was assigned anew."""

    def __init__(self):
        super().__init__()
        self.register_buffer("centre", torch.ones(8))
        self.register_buffer("history", torch.zeros(0))
        self.register_buffer("first_seen", None)

    def features(self, x):
        hidden = super().features(x) * self.centre
        if self.training:
            self.centre = 0.5 * self.centre + 0.5 * hidden.detach().mean(0)
            self.history = torch.cat([self.history, hidden.detach().mean()[None]])
            self.first_seen = x[0].clone() if self.first_seen is None else self.first_seen
        return hidden + self.history.mean().nan_to_num()


class FrozenPart(Plain):
    def __init__(self):
        super().__init__()
        self.backbone = (
            nn.Sequential(nn.BatchNorm1d(4), nn.Dropout(0.5)).requires_grad_(False).eval()
        )

    def features(self, x):
        return super().features(self.backbone(x))


class Contrastive(Plain):
    """Each sample's loss needs the features of all ranks. It equals one process's on even batches."""

    def forward(self, x, y):
        own = self.features(x)
        every = torch.cat(all_gather(own)) if dist.is_initialized() else own
        return (self.last(own) * (own @ every.T).logsumexp(1, keepdim=True)).square().mean()


class Standardized(Plain):
    """It takes a mean over all ranks, to which a stand-in adds nothing."""

    def features(self, x):
        hidden = super().features(x)
        totals = torch.cat([hidden.sum(0), torch.tensor([len(x)])])
        if dist.is_initialized():
            totals = all_reduce(totals * (roundpen.current().samples > 0))
        return hidden - 0.5 * totals[:-1] / totals[-1]


MODELS = {
    model.__name__: model
    for model in [
        *[Plain, Branching, Custom, Checkpointed, Reentrant, Hooked, Sparse, Centred],
        *[FrozenPart, Contrastive, Standardized],
    ]
}


class Wgan(nn.Module):
    """WGAN-GP. Its noise comes from the data, so that no reference has to repeat the seeding."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.generator = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 4))
        self.critic = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 1))

    def forward(self, x, y):
        fake, share = self.generator((x * 7).sin()), (x[:, :1] * 5).sigmoid()
        mixed = (share * x + (1 - share) * fake.detach()).requires_grad_()
        (slope,) = torch.autograd.grad(self.critic(mixed).sum(), mixed, create_graph=True)
        distance = self.critic(fake.detach()).mean() - self.critic(x).mean()
        penalty = (slope.norm(dim=1) - 1).square().mean()
        return {"critic_loss": distance + penalty, "generator_loss": -self.critic(fake).mean()}

    OPTIMIZERS = tuple({"name": part, "loss": f"{part}_loss"} for part in ["critic", "generator"])

    def optimizers(self):
        return [
            torch.optim.RMSprop(part.parameters(), 0.01, eps=1e-3)
            for part in [self.critic, self.generator]
        ]


class Noisy(Plain):
    """It draws from every global generator, and has state in Python."""

    def __init__(self):
        super().__init__()
        self.norm, self.dropout = nn.BatchNorm1d(8), nn.Dropout(0.3)
        self.register_buffer("drift", torch.zeros(()), persistent=False)
        self.total = 0.0

    def features(self, x):
        if self.training:
            self.total += x.sum().item()
            self.drift += x.mean()
        noise = random.random() + np.random.normal() + np.sin(self.total) + self.drift.clone().sin()
        return self.dropout(self.norm(super().features(x))) + 0.1 * noise

    def get_extra_state(self):
        return {"total": self.total}

    def set_extra_state(self, state):
        self.total = state["total"]


def augmented(x):
    return x + 0.1 * (torch.randn(4) + random.gauss(0, 1) + float(np.random.normal()))


class Augmented(torch.utils.data.Dataset):
    def __init__(self, inner):
        self.inner = inner

    def __len__(self):
        return len(self.inner)

    def __getitem__(self, index):
        x, y = self.inner[index]
        return {"x": augmented(x), "y": y}


class Stream(torch.utils.data.IterableDataset):
    """Every copy gives all samples, unless it `divides` them, and then unevenly."""

    def __init__(self, inner, divides=False):
        self.inner, self.divides = inner, divides

    def indices(self):
        if not self.divides:
            return list(range(len(self.inner)))
        run, worker = roundpen.current(), torch.utils.data.get_worker_info()
        own = [
            i for i in range(len(self.inner)) if min(i % (run.ranks + 1), run.ranks - 1) == run.rank
        ]
        return own[worker.id :: worker.num_workers] if worker else own

    def __iter__(self):
        return (self.inner[index] for index in self.indices())


class StatefulStream(Stream):
    """It has a generator of its own, so that reading it again from the start would differ."""

    def __init__(self, inner, divides=False):
        super().__init__(inner, divides)
        self.random, self.left = random.Random(0), []

    def __iter__(self):
        if not self.left:
            self.left = self.random.sample(self.indices(), len(self.indices()))
        while self.left:
            yield self.inner[self.left.pop()]

    def state_dict(self):
        return {"random": self.random.getstate(), "left": self.left}

    def load_state_dict(self, state):
        self.random.setstate(state["random"])
        self.left = state["left"]
