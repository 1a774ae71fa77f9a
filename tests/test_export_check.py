"""What a graph would lose is kept, or is reported with its line and the way out."""

import copy
import itertools
import random
import time
import warnings

import models
import numpy as np
import pytest
import roundpen
import torch
from harness import Run
from roundpen import _progress
from safetensors.torch import load_file, save_file
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

pytestmark = pytest.mark.filterwarnings("error::roundpen.ExportWarning")

GENERATOR = torch.Generator().manual_seed(0)
X, Y = torch.randn(24, 4, generator=GENERATOR), torch.randint(3, (24,), generator=GENERATOR)
ZEROS = {"x": torch.zeros(2, 4), "y": torch.zeros(2, dtype=torch.long)}
CALLS = 0


class Net(nn.Module):
    """Two layers with `middle(self, h)` between them, and any loss, attributes and buffers."""

    def __init__(self, middle=lambda self, h: h, loss=F.cross_entropy, buffers=(), **attributes):
        super().__init__()
        torch.manual_seed(0)
        self.first, self.head = nn.Linear(4, 4), nn.Linear(4, 3)
        self.middle, self.loss = middle, loss
        for name, value in attributes.items():
            setattr(self, name, value)
        for name, value in dict(buffers).items():
            self.register_buffer(name, value)

    def forward(self, x, y):
        result = self.loss(self.head(self.middle(self, self.first(x)).tanh()), y)
        return result if isinstance(result, dict) else {"loss": result}


def caveats(model, folder, batch=ZEROS, **options):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        roundpen.export(model, batch, folder / "model.pt2", **options)
    return [str(w.message) for w in caught if w.category is roundpen.ExportWarning]


def run_of(folder, data, **trainer):
    folder.mkdir(exist_ok=True)
    save_file(data, folder / "train.safetensors")
    return Run(
        folder,
        model={"file": "model.pt2"},
        data={
            "batch_size": 8,
            "shuffle": False,
            "train": {"file": "train.safetensors"},
            "val": None,
        },
        trainer=trainer,
        optimizer={"kind": "sgd", "lr": 0.1},
    )


def assert_trains_as_eager(model, folder, data=None, example=None, **trainer):
    """Two epochs of three batches, against a plain loop over the model as it is."""
    data = data or {"x": X, "y": Y}
    roundpen.export(model, example or {k: v[:2] for k, v in data.items()}, folder / "model.pt2")
    run = run_of(folder, data, **trainer)
    assert "warning" not in run.train().stderr.lower()
    optimizer, losses = torch.optim.SGD(model.parameters(), lr=0.1), []
    for start in [0, 8, 16] * 2:
        optimizer.zero_grad()
        loss = model(**{name: t[start : start + 8] for name, t in data.items()})["loss"]
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    assert run.values("train/loss") == pytest.approx(losses, abs=1e-5)
    torch.testing.assert_close(load_file(run.out / "model.safetensors"), dict(model.state_dict()))
    return run


def updates_buffers(self, h):
    # The backward pass of this product needs the buffer's old value.
    h = h * self.scale - self.centre + self.queue.mean(0) + self.teacher(h).detach()
    if self.training:
        self.scale = 0.5 * self.scale + h.detach().abs().mean(0).tanh()
        self.centre.data = 0.5 * self.centre.data + h.mean(0)
        self.queue = torch.cat([h.detach(), self.queue])[:12]
        self.steps = self.steps + 1
        self.decay.data.mul_(0.9).add_(h.data.mean())
        for ours, theirs in zip(self.teacher.parameters(), self.first.parameters(), strict=True):
            ours.data = 0.9 * ours.data + 0.1 * theirs.data
        self.first.weight.data.clamp_(-0.3, 0.3)
    return h * self.decay / (self.steps + 1)


def test_buffers_and_data_that_forward_assigns_move_as_in_eager(tmp_path):
    buffers = {"scale": torch.ones(4), "centre": torch.zeros(4), "queue": torch.zeros(12, 4)}
    buffers |= {"steps": torch.tensor(0), "decay": torch.ones(())}
    model = Net(updates_buffers, buffers=buffers, teacher=nn.Linear(4, 4).requires_grad_(False))
    run = assert_trains_as_eager(model, tmp_path)
    assert run.weights()["steps"] == 6
    stderr = run.change(out="two", trainer={"ranks": 2}).train().stderr
    assert 'changes the parameter "first.weight" on each rank alone' in stderr


def normed():
    return nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Dropout(0.5))


def test_frozen_parts_and_single_layers_stay_in_evaluation_mode(tmp_path):
    parts = {"backbone": normed().requires_grad_(False).eval(), "moving": nn.BatchNorm1d(4)}
    parts |= {"norm": nn.BatchNorm1d(4).eval(), "dropout": nn.Dropout(0.5).eval()}
    model = Net(lambda self, h: self.moving(self.dropout(self.norm(self.backbone(h)))), **parts)
    weights = assert_trains_as_eager(model, tmp_path).weights()
    assert not weights["backbone.1.running_mean"].any() and weights["moving.running_mean"].any()


def test_evaluation_mode_that_may_or_may_not_be_meant_is_a_warning(tmp_path):
    model = Net(lambda self, h: self.backbone(h), backbone=normed().eval())
    (trainable,) = caveats(model, tmp_path)
    assert '"backbone" is in evaluation mode but has parameters that train' in trainable
    assert not caveats(model.eval(), tmp_path)
    model.backbone.requires_grad_(False)
    (frozen,) = caveats(model, tmp_path)
    assert '"backbone.1" is frozen' in frozen and "call model.train() and then eval()" in frozen


def masked_mean(logits, y):
    mask = (y > 0).float()
    losses = F.cross_entropy(logits, y, reduction="none")
    return (losses * mask).sum() / mask.sum().clamp(min=1)


CLASS_WEIGHTS = torch.tensor([1.0, 3.0, 20.0])
MEANS = {
    "class weights": nn.CrossEntropyLoss(CLASS_WEIGHTS, ignore_index=1, label_smoothing=0.1),
    "ignored labels": lambda z, y: 2 * F.nll_loss(z.log_softmax(1), y, ignore_index=0) + 1,
    "tokens": lambda z, y: F.cross_entropy(z.repeat(2, 1), torch.cat([y, y.where(y > 0, -100)])),
    "mask": masked_mean,
    "selection": lambda z, y: z[y > 0].square().mean(),
}


@pytest.mark.parametrize("name", MEANS)
def test_a_mean_that_is_not_over_samples_trains_on_two_ranks_as_on_one(tmp_path, name):
    # The second rank's share of the first batch has nothing but class 0.
    data = {"x": X, "y": Y.index_fill(0, torch.arange(4, 8), 0)}
    assert_trains_as_eager(Net(loss=MEANS[name]), tmp_path, data, ranks=2)


def with_accuracy(logits, y):
    loss = F.cross_entropy(logits, y, CLASS_WEIGHTS)
    return {"loss": loss, "acc": (logits.argmax(1) == y).float().mean()}


def with_another_term(logits, y):
    return F.cross_entropy(logits, y, ignore_index=0) + logits.square().mean()


@pytest.mark.parametrize(
    ("loss", "cause", "line"),
    [
        (with_accuracy, "a mean over the class weights", "loss = F.cross_entropy(logits, y, CLASS"),
        (with_another_term, "a term of the loss", "return F.cross_entropy(logits, y, ignore_index"),
    ],
)
def test_a_loss_that_no_single_weight_suits_is_a_warning(tmp_path, loss, cause, line):
    (said,) = caveats(Net(loss=loss), tmp_path)
    assert cause in said and line in said and 'output "weight"' in said


def test_ignored_labels_that_only_the_data_has_are_a_warning_of_the_run(tmp_path):
    data = {"x": X, "y": Y.where(Y > 0, -100)}
    roundpen.export(Net(), ZEROS, tmp_path / "model.pt2")
    run = run_of(tmp_path, data)
    assert "warning" not in run.train().stderr.lower()
    stderr = run.change(out="accumulated", trainer={"accumulate_grad_batches": 2}).train().stderr
    assert stderr.count("is a mean over the labels other than -100") == 1
    assert_trains_as_eager(Net(), tmp_path / "shown", data, example=data, ranks=2)


def mixup(self, h):
    share = np.random.beta(0.4, 0.4)
    return share * h + (1 - share) * h.flip(0)


def layer_drop(self, h):
    if self.training and random.random() < 1e-9:
        return h
    return h.tanh()


def own_generator(self, h):
    return h * self.generator.uniform()


def new_generator(self, h):
    return h if np.random.default_rng().random() < 1e-9 else h.tanh()


def new_python_generator(self, h):
    return h if random.Random().random() < 1e-9 else h.tanh()


def fixed_noise(self, h):
    torch.manual_seed(0)
    return h + torch.randn_like(h)


def warm_up(self, h):
    self.steps += 1
    return h * 2 if self.steps > 1000 else h


def nested_counter(self, h):
    self.state["seen"][0] += 1
    return h


def global_counter(self, h):
    global CALLS
    CALLS += 1
    return h


def iterator(self, h):
    return h * (next(self.counter) < 1000)


def recurrent_state(self, h):
    h = h + self.h
    self.h = h.detach().mean(0)
    return h


def previous_batch(self, h):
    result = h if self.previous is None else h - self.previous
    self.previous = h.detach().mean(0)
    return result


def growing_buffer(self, h):
    self.memory = torch.cat([self.memory, h.detach()])
    return h


def clock(self, h):
    return h * (time.perf_counter_ns() % 99991 / 99991)


def other_when_exported(self, h):
    return h.detach() if torch.compiler.is_exporting() else h


def lone_sample(self, h):
    return h - h.mean(0) if h.shape[0] > 1 else h.exp()


def tensor_hook(self, h):
    if h.requires_grad:
        h.register_hook(lambda gradient: gradient.clamp(-99, 99))
    return h


def hooked(register):
    model = Net()
    register(model)
    return model


def reverse(module, gradients, _):
    return tuple(-gradient for gradient in gradients)


def collective(self, h):
    if torch.distributed.is_initialized():
        torch.distributed.all_reduce(h)
    return h


def aliased():
    model = Net(lambda self, h: h @ self.alias)
    model.alias = model.first.weight.detach()
    return model


class Merging(nn.Linear):
    """Adds its bias to its weight for evaluation, as some implementations of LoRA merge theirs."""

    def train(self, mode=True):
        if mode != self.training:
            self.weight.data += (-1 if mode else 1) * self.bias.data
        return super().train(mode)


def layer(self, h):
    return self.layer(h)


# The model, what the warning says, and the code of the line that it names.
LOST = {
    "numpy": (lambda: Net(mixup), "draws from numpy.random", "np.random.beta"),
    "random": (lambda: Net(layer_drop), "Python's random module", "random.random() < 1e-9"),
    "generator": (
        lambda: Net(own_generator, generator=np.random.default_rng(0)),
        "draws from self.generator",
        "self.generator.uniform()",
    ),
    "new generator": (lambda: Net(new_generator), "a new generator", "default_rng()"),
    "new Random": (lambda: Net(new_python_generator), "a new generator", "random.Random()"),
    "seed": (lambda: Net(fixed_noise), "seeds PyTorch's generator", "torch.manual_seed(0)"),
    "counter": (lambda: Net(warm_up, steps=0), "changes self.steps", "self.steps += 1"),
    "nested": (lambda: Net(nested_counter, state={"seen": [0]}), "state['seen'][0]", "[0] += 1"),
    "global": (lambda: Net(global_counter), "CALLS in each call", "CALLS += 1"),
    "iterator": (lambda: Net(iterator, counter=itertools.count()), "self.counter", "next(self"),
    "state": (
        lambda: Net(recurrent_state, h=torch.zeros(4)),
        "changes self.h",
        "self.h = h.detach",
    ),
    "previous": (lambda: Net(previous_batch, previous=None), "self.previous", "self.previous = h"),
    "growing": (
        lambda: Net(growing_buffer, buffers={"memory": torch.zeros(0, 4)}),
        'buffer "memory" another shape',
        "self.memory = torch.cat",
    ),
    "clock": (lambda: Net(clock), 'in the first step: "loss" is', "time.perf_counter_ns()"),
    "gradient": (lambda: Net(other_when_exported), '"first.weight" gets another', "def forward"),
    "lone sample": (lambda: Net(lone_sample), "for a single sample", "else h.exp()"),
    "alias": (aliased, "once the parameters have changed", "h @ self.alias"),
    "merging": (lambda: Net(layer, layer=Merging(4, 4)), "in evaluation mode", "self.layer(h)"),
    "tensor hook": (lambda: Net(tensor_hook), "backward hook", "h.register_hook"),
    "module hook": (
        lambda: hooked(lambda model: model.head.register_full_backward_hook(reverse)),
        'backward hook of "head"',
        "def reverse",
    ),
    "parameter hook": (
        lambda: hooked(lambda model: model.head.bias.register_hook(lambda g: g * 0)),
        'backward hook of "head.bias"',
        "lambda g: g * 0",
    ),
    "SyncBatchNorm": (lambda: Net(layer, layer=nn.SyncBatchNorm(4)), "SyncBatch", "self.layer(h)"),
    "collective": (lambda: Net(collective), "several ranks", "is_initialized()"),
}


@pytest.mark.parametrize("name", LOST)
def test_what_a_graph_loses_is_reported_with_its_line_and_the_way_out(tmp_path, name):
    build, cause, line = LOST[name]
    (said,) = caveats(build(), tmp_path)
    text, *lines = said.splitlines()
    assert cause in text and text.endswith("The model trains as it is under roundpen.Trainer.")
    assert any(__file__ in each and line in each for each in lines), said


@pytest.mark.parametrize("reentrant", [False, True])
def test_activation_checkpointing_is_a_warning_and_keeps_its_gradients(tmp_path, reentrant):
    model = Net(lambda self, h: checkpoint(self.layer, h, use_reentrant=reentrant))
    model.layer = nn.Linear(4, 4)
    with pytest.warns(roundpen.ExportWarning, match="(?s)checkpointing.*Trainer.*use_reentrant"):
        assert_trains_as_eager(model, tmp_path)


def penalty(self, h):
    (gradient,) = torch.autograd.grad(h.sum(), self.first.weight, create_graph=True)
    return h + gradient.norm()


def binarized(self, h):
    h.data = h.data.sign()
    return h


def address(self, h):
    return h * h.untyped_storage().tolist()[0]


@pytest.mark.parametrize(
    ("middle", "cause"),
    [
        (penalty, "(?s)computes gradients itself.*Trainer.*autograd.grad"),
        (binarized, r"(?s)straight-through.*Trainer.*h.data.sign\(\)"),
        (address, "(?s)It runs in Python.*Trainer.*untyped_storage"),
    ],
)
def test_what_cannot_be_traced_is_refused_with_its_line_and_the_way_out(tmp_path, middle, cause):
    with pytest.raises(roundpen.ExportError, match=cause):
        roundpen.export(Net(middle), ZEROS, tmp_path / "model.pt2")


def test_layerdrop_is_refused_by_its_settings_and_prints_no_graph(tmp_path, capfd):
    from transformers import M2M100Config, M2M100ForConditionalGeneration

    sizes = {"layers": 1, "ffn_dim": 8, "attention_heads": 1}
    sizes = {f"{part}_{key}": n for part in ("encoder", "decoder") for key, n in sizes.items()}
    model = M2M100ForConditionalGeneration(M2M100Config(vocab_size=9, d_model=8, **sizes))
    tokens = torch.full((2, 5), 3)
    cause = "(?s)Set decoder_layerdrop and encoder_layerdrop to 0.*Trainer.*modeling_m2m_100.py"
    with pytest.raises(roundpen.ExportError, match=cause):
        roundpen.export(model, {"input_ids": tokens, "labels": tokens}, tmp_path / "model.pt2")
    assert "torch.ops" not in "".join(capfd.readouterr())


class Transcriber(nn.Linear):
    def forward(self, x, labels, lengths):
        scores = super().forward(x).log_softmax(-1).transpose(0, 1)
        return {"loss": F.ctc_loss(scores, labels, torch.full_like(lengths, x.shape[1]), lengths)}


def test_ctc_loss_trains_as_in_eager(tmp_path):
    torch.manual_seed(0)
    data = {"x": torch.randn(24, 9, 4), "labels": torch.randint(1, 5, (24, 3)), "lengths": Y + 1}
    assert_trains_as_eager(Transcriber(4, 5), tmp_path, data, ranks=2)


def harmless(self, h):
    """Keeps results for inspection, fills caches, and draws from PyTorch's generator."""
    self.latest, self.samples = h.detach(), h.shape[0]
    self.features["hidden"] = h
    if self.table is None:
        self.table = torch.arange(4.0)
    if self.positions is None:
        self.positions = torch.arange(4.0).type_as(h)
    h = self.layer(h + self.table * self.positions) + torch.randn_like(h)
    return F.dropout(h, 0.5, self.training)


def test_caches_kept_results_and_dropout_are_no_warning(tmp_path):
    layers = nn.Sequential(nn.utils.spectral_norm(nn.Linear(4, 4)), nn.BatchNorm1d(4))
    model = Net(harmless, buffers={"positions": None}, features={}, table=None, layer=layers)
    assert not caveats(model, tmp_path)
    assert model.table is model.positions is None and not model.features
    assert not hasattr(model, "latest")


def test_a_pretrained_model_in_a_wrapper_trains_without_a_warning(tmp_path):
    model = Net(
        lambda self, h: self.bert(inputs_embeds=h.repeat(1, 4)[:, None]).pooler_output[:, :4]
    )
    model.bert = models.build("bert").model.bert.eval()
    assert not caveats(model, tmp_path)


def unruly(self, h):
    self.total += h.detach().mean()
    self.history.append(random.random() + np.random.rand() + self.generator.random())
    return self.norm(updates_buffers(self, global_counter(self, h))) * torch.rand(())


@pytest.mark.parametrize("check", [True, False])
def test_the_model_and_the_generators_are_left_as_they_were(tmp_path, check):
    buffers = {"scale": torch.ones(4), "centre": torch.zeros(4), "queue": torch.zeros(12, 4)}
    buffers |= {"steps": torch.tensor(0), "decay": torch.ones(())}
    parts = {"teacher": nn.Linear(4, 4).requires_grad_(False), "norm": nn.BatchNorm1d(4)}
    state = {"total": torch.zeros(()), "history": [], "generator": random.Random(0)}
    model = Net(unruly, buffers=buffers, **parts, **state)
    model.head.bias.grad = gradient = torch.ones(3)

    def observed():
        generators = (random.getstate(), np.random.get_state()[1:3], model.generator.getstate())
        tensors = model.state_dict(keep_vars=True)
        places = {name: (id(t), t.data_ptr(), t._version) for name, t in tensors.items()}
        places.pop("norm.num_batches_tracked")
        values = {name: t.tolist() for name, t in tensors.items()}
        others = (model.total.item(), model.history, CALLS, torch.get_rng_state().tolist())
        return copy.deepcopy((repr(generators), places, values, others))

    before = observed()
    assert bool(caveats(model, tmp_path, check=check)) == check
    assert observed() == before
    assert model.head.bias.grad is gradient and gradient.tolist() == [1, 1, 1]
    assert model.head.weight.grad is None


def test_an_example_that_the_model_fails_on_is_said_to_be_unchecked(tmp_path):
    batch = {"x": X, "y": Y + 7}
    said = caveats(Net(), tmp_path, batch)[0]
    assert "not checked" in said and "check=False" in said and "out of bounds" in said
    assert not caveats(Net(), tmp_path, batch, check=False)


def test_only_a_long_export_shows_progress(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(_progress, "QUIET_SECONDS", 600)
    roundpen.export(Net(), ZEROS, tmp_path / "model.pt2")
    assert capsys.readouterr() == ("", "")
    monkeypatch.setattr(_progress, "QUIET_SECONDS", 0.02)
    roundpen.export(Net(lambda self, h: time.sleep(0.1) or h), ZEROS, tmp_path / "model.pt2")
    out, err = capsys.readouterr()
    assert not out and "tracing the model for training (" in err and "check=False skips" in err
