"""Optimizers, groups, freezing, clipping and sharding on the built-in MLP, against PyTorch."""

import re
import tomllib

import numpy as np
import pytest
import torch
from harness import ROOT, Run, assert_same_weights
from roundpen import export
from safetensors.numpy import load_file, save_file
from torch.nn import functional as F

TORCH = {"sgd": torch.optim.SGD, "adam": torch.optim.Adam, "adamw": torch.optim.AdamW}
SHAPES = {
    "layers.0.weight": (16, 8),
    "layers.0.bias": (16,),
    "layers.1.weight": (3, 16),
    "layers.1.bias": (3,),
}


def starting_weights():
    random = np.random.default_rng(0)
    return {name: random.normal(0, 0.3, shape).astype(np.float32) for name, shape in SHAPES.items()}


def make(folder, optimizer, model=None, **trainer):
    """Eight updates on rows in order, from known weights."""
    run = Run(
        folder,
        model={"mlp": {"hidden": [16]}, "weights": "start.safetensors", **(model or {})},
        data={"shuffle": False, "val": None},
        trainer=trainer,
        optimizer=[optimizer],
    )
    save_file(starting_weights(), run.folder / "start.safetensors")
    return run


def assert_like_pytorch(run, optimizer_of, clip=lambda parameters: None, rows=12):
    data = load_file(run.folder / "blobs-train.safetensors")
    x, y = torch.tensor(data["x"]), torch.tensor(data["y"])
    x = (x - x.mean(0)) / x.std(0, correction=0)
    weights = {k: torch.tensor(v, requires_grad=True) for k, v in starting_weights().items()}
    w0, b0, w1, b1 = weights.values()
    optimizer, losses = optimizer_of(weights), []
    for batch in 2 * torch.arange(48).split(rows):
        loss = F.cross_entropy(F.linear(F.linear(x[batch], w0, b0).relu(), w1, b1), y[batch])
        optimizer.zero_grad()
        loss.backward()
        clip(list(weights.values()))
        optimizer.step()
        losses.append(loss.item())
    np.testing.assert_allclose(run.values("train/loss"), losses, rtol=1e-5, atol=1e-6)
    for name, weight in weights.items():
        np.testing.assert_allclose(run.weights()[name], weight.detach(), atol=1e-5, err_msg=name)


@pytest.mark.parametrize(
    ("kind", "arguments", "ranks"),
    [
        ("sgd", {}, 1),
        ("sgd", {"lr": 0.1, "momentum": 0.9, "dampening": 0.3, "weight_decay": 0.1}, 1),
        ("sgd", {"lr": 0.01, "momentum": 0.8, "nesterov": True, "maximize": True}, 2),
        ("adam", {}, 1),
        ("adam", {"lr": 0.02, "betas": [0.5, 0.6], "weight_decay": 0.1, "amsgrad": True}, 2),
        ("adamw", {"lr": 0.05}, 1),
        ("adamw", {"lr": 0.01, "eps": 1e-2, "weight_decay": 0.5, "maximize": True}, 3),
    ],
)
def test_each_optimizer_matches_pytorch_and_resumes_exactly(tmp_path, kind, arguments, ranks):
    straight = make(tmp_path / "straight", {"kind": kind, **arguments}, ranks=ranks)
    straight.train()
    assert_like_pytorch(straight, lambda weights: TORCH[kind](weights.values(), **arguments))

    resumed = make(tmp_path / "resumed", {"kind": kind, **arguments}, ranks=ranks)
    resumed.train("--set", "trainer.max_steps=3")
    resumed.train("--resume")
    assert_same_weights(resumed.weights(), straight.weights())


@pytest.mark.parametrize("algorithm", ["norm", "value"])
def test_clipping_acts_on_the_mean_gradient_of_a_window(tmp_path, algorithm):
    clipping = {"gradient_clip_val": 0.1, "gradient_clip_algorithm": algorithm}
    run = make(tmp_path, {"kind": "sgd", "lr": 0.5}, ranks=2, accumulate_grad_batches=2, **clipping)
    run.train()
    clip = getattr(torch.nn.utils, f"clip_grad_{algorithm}_")
    assert_like_pytorch(run, lambda w: TORCH["sgd"](w.values(), 0.5), lambda p: clip(p, 0.1), 24)


def test_groups_have_their_own_settings_and_frozen_parameters_stay(tmp_path):
    groups = [
        {"name": "biases", "params": "*.bias", "weight_decay": 0, "lr": 0.05},
        {"params": ["layers.1.*"], "betas": [0.5, 0.9]},
    ]
    optimizer = {"kind": "adamw", "lr": 0.01, "weight_decay": 0.3, "group": groups}
    run = make(tmp_path, optimizer, model={"freeze": ["layers.0.*", "!*.weight"]})
    run.train()

    def optimizer_of(weights):
        groups = [
            {"params": [weights["layers.0.weight"]]},
            {"params": [weights["layers.1.bias"]], "weight_decay": 0, "lr": 0.05},
            {"params": [weights["layers.1.weight"]], "betas": (0.5, 0.9)},
        ]
        return torch.optim.AdamW(groups, lr=0.01, weight_decay=0.3)

    assert_like_pytorch(run, optimizer_of)
    rates = {name: run.values(f"lr/{name}")[0] for name in ["adamw", "biases", "adamw-2"]}
    assert rates == {"adamw": 0.01, "biases": 0.05, "adamw-2": 0.01}


@pytest.mark.parametrize(
    ("optimizer", "model", "message"),
    [
        ({"kind": "adam", "momentum": 0.9}, {}, "is no argument of adam"),
        ({"group": [{"params": ["bias"]}]}, {}, 'did you mean "*bias"?'),
        ({"loss": "los"}, {}, 'did you mean "loss"?'),
        ({}, {"freeze": ["layers.0"]}, 'did you mean "layers.0.*"?'),
        ({}, {"freeze": "*"}, "no parameter to train"),
        ({}, {"weights": "blobs-train.safetensors"}, "no name matches: it has x, y"),
        ({}, {"weights": "run.toml"}, "no whole safetensors file"),
        ({}, {"mlp": {"hidden": [4]}}, "layers.0.bias has shape [16], but [4] in the model"),
        ({}, {"mlp": {"hidden": [16, 3]}}, "the file lacks layers.2.weight, layers.2.bias"),
    ],
)
def test_a_mistake_is_refused_before_training(tmp_path, optimizer, model, message):
    run = make(tmp_path, optimizer, model)
    assert message in run.train(status=2).stderr
    assert not run.out.exists()


def test_partial_weights_load_what_fits(tmp_path):
    model = {"mlp": {"hidden": [16, 3]}, "partial_weights": True, "freeze": "layers.0.*"}
    run = make(tmp_path, {}, {**model, "save_trained_only": True})
    run.train()
    assert {name.split(".")[1] for name in run.weights()} == {"1", "2"}
    saved = run.weights(f"checkpoints/{run.checkpoints()[-1]}/model.safetensors")
    np.testing.assert_array_equal(saved["layers.0.weight"], starting_weights()["layers.0.weight"])


def test_a_short_last_window_applies_the_mean_gradient(tmp_path):
    """Five batches of one gradient, accumulating four: both updates are the same size."""
    data = {"x": np.zeros((10, 1), np.float32), "y": np.full((10, 1), 1000, np.float32)}
    save_file(data, tmp_path / "same.safetensors")
    start = {"layers.0.weight": np.zeros((1, 1), "f4"), "layers.0.bias": np.zeros(1, "f4")}
    save_file(start, tmp_path / "zero.safetensors")
    run = Run(
        tmp_path,
        model={"mlp": {"hidden": []}, "weights": "zero.safetensors"},
        data={"batch_size": 2, "train": {"file": "same.safetensors"}, "val": None},
        trainer={"max_epochs": 1, "accumulate_grad_batches": 4, "ranks": 2},
        optimizer={"kind": "sgd", "lr": 1e-8},
    )
    run.train()
    assert run.summary()["step"] == 2
    assert run.weights()["layers.0.bias"][0] == pytest.approx(2 * 2000 * 1e-8, rel=1e-6)


def test_a_nan_on_one_rank_fails_or_is_skipped_on_all(tmp_path):
    def poisoned(name, **trainer):
        run = make(tmp_path / name, {"lr": 0.01}, ranks=2, max_epochs=1, **trainer)
        data = load_file(run.folder / "blobs-train.safetensors")
        data["x"][47, 0] = np.nan
        save_file(data, run.folder / "poisoned.safetensors")
        train = {"file": "poisoned.safetensors"}
        return run.change(data={"train": train}, checkpoint={"every_n_steps": 1})

    failed, skipped = poisoned("failed"), poisoned("skipped", on_non_finite="skip")
    assert "NaN" in failed.train(status=1).stderr
    skipped.train()
    assert failed.checkpoints()[-1] == "step-00000003"
    before = failed.weights("checkpoints/step-00000003/model.safetensors")
    assert all(np.isfinite(weight).all() for weight in before.values())
    assert_same_weights(skipped.weights(), before)


@pytest.mark.parametrize("optimizer", [{"amsgrad": True}, {"kind": "sgd", "momentum": 0.9}])
def test_sharding_halves_the_state_and_its_checkpoints_load_on_any_rank_count(tmp_path, optimizer):
    def wide(name, **trainer):
        trainer = {"ranks": 2, **trainer}
        return Run(tmp_path / name, model={"mlp": {"hidden": [100]}}, trainer=trainer).change(
            optimizer=optimizer
        )

    def assert_close(run, name="model.safetensors"):
        assert run.weights(name).keys() == plain.weights(name).keys()
        for key, value in plain.weights(name).items():
            np.testing.assert_allclose(run.weights(name)[key], value, atol=1e-6, err_msg=key)

    plain, sharded = wide("plain"), wide("sharded", shard_optimizer=True)
    plain.train()
    sharded.train()
    state = "checkpoints/step-00000008/optimizer.safetensors"
    assert_close(sharded)
    assert_close(sharded, state)
    whole = sum(tensor.nbytes for tensor in plain.weights(state).values()) / 2**20
    assert sharded.values("perf/optimizer_state_mib")[-1] == pytest.approx(whole / 2, rel=0.1)

    moved = wide("moved", shard_optimizer=True)
    moved.train("--set", "trainer.max_steps=3")
    moved.change(trainer={"ranks": 3}).train("--resume", "--set", "trainer.max_steps=6")
    moved.change(trainer={"ranks": 1}).train("--resume")
    assert_close(moved)


def test_a_model_of_several_buckets_trains_the_same_on_one_rank_and_sharded_on_two(tmp_path):
    def weights(ranks):
        trainer = {"ranks": ranks, "max_steps": 2, "shard_optimizer": True}
        model, optimizer = {"mlp": {"hidden": [2600, 2600]}}, {"kind": "sgd", "lr": 0.01}
        run = Run(tmp_path / str(ranks), model=model, trainer=trainer, optimizer=optimizer)
        run.train()
        return run.weights()

    one, two = weights(1), weights(2)
    for name in one:
        np.testing.assert_allclose(two[name], one[name], atol=1e-6, err_msg=name)


def test_the_mlp_standardises_by_the_training_set(tmp_path):
    x = np.random.default_rng(0).normal(size=(300, 30, 30)) * 3 + 1e5
    x[:, 0, 0] = 0.1
    save_file({"x": x, "y": np.arange(300, dtype=np.int32) % 2}, tmp_path / "wide.safetensors")
    data = {"train": {"file": "wide.safetensors"}, "val": None}
    run = Run(tmp_path, data=data, trainer={"max_steps": 1})
    run.train()
    x = x.astype(np.float32).astype(np.float64).reshape(300, -1)
    np.testing.assert_allclose(run.weights()["mean"], x.mean(0), rtol=1e-6)
    np.testing.assert_allclose(run.weights()["std"], [1, *x.std(0)[1:]], rtol=1e-6)


@pytest.mark.parametrize(("split", "label"), [("train", -1), ("train", 10**12), ("val", 3)])
def test_the_mlp_refuses_a_label_out_of_range(tmp_path, split, label):
    run = Run(tmp_path)
    data = load_file(run.folder / f"blobs-{split}.safetensors")
    data["y"][5] = label
    save_file(data, tmp_path / "bad.safetensors")
    run.change(data={split: {"file": "bad.safetensors"}})
    assert f"y is {label} in row 5" in run.train(status=2).stderr


def test_the_manuals_no_decay_group_fits_llama_bert_and_distilbert(tmp_path):
    import transformers as hf

    manual = (ROOT / "docs/optimizers.md").read_text()
    optimizer = tomllib.loads(re.search(r"```toml\n(.*?)```", manual, re.DOTALL)[1])["optimizer"]
    sizes = {"vocab_size": 4, "hidden_size": 4, "num_attention_heads": 2, "num_hidden_layers": 1}
    sizes["intermediate_size"] = 4

    class Idle(torch.nn.Module):
        """Has a model's parameters with no gradient, so that weight decay alone moves them."""

        def __init__(self, model):
            super().__init__()
            self.model = model
            for parameter in model.parameters():
                torch.nn.init.ones_(parameter)

        def forward(self, x, y):
            return {"loss": 0 * sum(parameter.sum() for parameter in self.parameters())}

    for config in [hf.LlamaConfig(**sizes), hf.BertConfig(**sizes), hf.DistilBertConfig(**sizes)]:
        model = Idle(hf.AutoModel.from_config(config))
        batch = {"x": torch.zeros(2, 8), "y": torch.zeros(2, dtype=torch.long)}
        file = export(model, batch, tmp_path / f"{config.model_type}.pt2")
        run = Run(tmp_path / config.model_type, model={"file": file}, optimizer=optimizer)
        stderr, weights = run.train().stderr, run.weights()
        vectors = {name for name, parameter in model.named_parameters() if parameter.ndim == 1}
        assert {
            name for name, _ in model.named_parameters() if (weights[name] == 1).all()
        } == vectors
        assert f'group "no-decay" has {len(vectors)} tensors' in stderr


class TwoLayers(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.head = torch.nn.Linear(8, 8), torch.nn.Linear(8, 3)

    def forward(self, x, y):
        return {"loss": F.cross_entropy(self.head(self.body(x).tanh()), y)}


def test_layers_are_unfrozen_and_frozen_on_resume_as_in_pytorch(tmp_path):
    model, run = TwoLayers(), Run(tmp_path, data={"shuffle": False, "val": None})
    data = {k: torch.tensor(v) for k, v in load_file(tmp_path / "blobs-train.safetensors").items()}
    file = export(model, data, tmp_path / "model.pt2")
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    for epochs, (frozen, ranks, said) in enumerate(
        [
            ("body", 1, "no checkpoint"),
            (None, 2, "2 parameters were frozen and now train"),
            ("head", 1, "2 parameters trained and are now frozen: head.bias, head.weight"),
        ],
        1,
    ):
        settings = {"file": file, "freeze": [f"{frozen}.*"] if frozen else []}
        run.change(model=settings, trainer={"max_epochs": epochs, "ranks": ranks})
        assert said in run.train("--resume").stderr
        for name, layer in model.named_children():
            layer.requires_grad_(name != frozen)
        for x, y in zip(data["x"].split(12), data["y"].split(12), strict=True):
            optimizer.zero_grad()
            model(x, y)["loss"].backward()
            optimizer.step()
        for name, weight in model.state_dict().items():
            np.testing.assert_allclose(run.weights()[name], weight, atol=1e-5, err_msg=name)
