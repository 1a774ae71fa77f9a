"""Models that live in Python, against eager PyTorch."""

import copy
import json

import eager_loop
import pytest
import roundpen
import stock_models
import torch
from eager_loop import assert_close, points, settings
from harness import Run
from python_models import MODELS, Centred, Noisy, Plain, Wgan
from python_runs import run_script
from safetensors.torch import load_file
from torch import nn

# Language models are weighted by their tokens, and so equal one process on any number of ranks.
BY_TOKENS = {"mixtral", "mamba", "m2m100", "llama", "lora"}
ON_TWO_RANKS = ["mixtral", "mamba", "wav2vec2", "detr", "m2m100", "lora"]


def stock_reference(name, ranks=1):
    model, data = stock_models.make(name)
    arguments = {"return_loss": True} if name == "clip" else {}
    ranks = 1 if name in BY_TOKENS else ranks
    return eager_loop.train(model.train(), data, 3, ranks, stock_models.collate, **arguments)


def wgan_reference():
    model, data = Wgan(), points()
    optimizers = model.optimizers()
    for rows in [*torch.arange(len(data)).split(4)] * eager_loop.EPOCHS:
        for optimizer, table in zip(optimizers, Wgan.OPTIMIZERS, strict=True):
            model.zero_grad()
            model(*data[rows])[table["loss"]].backward()
            optimizer.step()
    return model


@pytest.fixture(scope="module")
def two_ranks(tmp_path_factory):
    """Each model's weights on each of two ranks, all trained by one script."""
    folder = tmp_path_factory.mktemp("two-ranks")
    code = f"""
        import stock_models
        trained = {{}}
        for name, model in MODELS.items():
            trained[name] = model = model()
            # With 13 samples, rank 1 has none in each epoch's last batch.
            data = eager_loop.points(12 if name == "Contrastive" else 13)
            roundpen.Trainer(settings(name)).fit(model, data, val=data)
        for name in {ON_TWO_RANKS}:
            trained[name], data = stock_models.make(name)
            trainer = roundpen.Trainer(settings(name, batch_size=3))
            trainer.fit(trained[name], data, collate_fn=stock_models.collate)
        trained["wgan"] = model = Wgan()
        trainer = roundpen.Trainer(settings("wgan", optimizer=Wgan.OPTIMIZERS))
        trainer.fit(model, eager_loop.points(), optimizer=model.optimizers())
        trained["lbfgs"] = model = Plain()
        optimizer = torch.optim.LBFGS(model.parameters(), 0.1, max_iter=2)
        roundpen.Trainer(settings("lbfgs", optimizer=None)).fit(model, eager_loop.points(13), optimizer=optimizer)
        torch.save({{name: own.state_dict() for name, own in trained.items()}}, f"{{trainer.rank}}.pt")
    """
    run_script(folder, code, ranks=2)
    return [torch.load(folder / f"{rank}.pt") for rank in range(2)]


@pytest.mark.parametrize("name", MODELS)
def test_a_model_equals_eager_pytorch(tmp_path, name):
    model, data = MODELS[name](), points()
    summary = roundpen.Trainer(settings(tmp_path)).fit(model, data, val=data)
    expected = eager_loop.train(MODELS[name](), data)
    assert_close(model, expected)
    assert_close(load_file(tmp_path / "model.safetensors"), expected)
    assert summary == json.loads((tmp_path / "summary.json").read_text())


@pytest.mark.parametrize("name", [name for name in MODELS if name != "Centred"])
def test_a_model_equals_eager_pytorch_on_two_ranks(two_ranks, name):
    data = points(12 if name == "Contrastive" else 13)
    expected = eager_loop.train(MODELS[name](), data, ranks=2 if name == "Branching" else 1)
    for weights in two_ranks:
        assert_close(weights[name], expected)


def test_ranks_share_a_buffer_that_is_assigned_anew(two_ranks):
    first, second = (weights["Centred"]["centre"] for weights in two_ranks)
    assert first.equal(second) and not first.equal(Centred().centre)


@pytest.mark.parametrize("name", stock_models.MODELS)
def test_a_stock_model_equals_eager_pytorch(tmp_path, name):
    model, data = stock_models.make(name)
    start = copy.deepcopy(model.state_dict())
    roundpen.Trainer(settings(tmp_path, 3)).fit(model, data, collate_fn=stock_models.collate)
    assert_close(model, stock_reference(name))
    assert any((start[key] - own).abs().max() > 1e-4 for key, own in model.state_dict().items())


@pytest.mark.parametrize("name", ON_TWO_RANKS)
def test_a_stock_model_equals_eager_pytorch_on_two_ranks(two_ranks, name):
    assert_close(two_ranks[1][name], stock_reference(name, ranks=2))


def test_a_gradient_penalty_equals_eager_pytorch_on_one_and_two_ranks(tmp_path, two_ranks):
    model = Wgan()
    trainer = roundpen.Trainer(settings(tmp_path, optimizer=Wgan.OPTIMIZERS))
    trainer.fit(model, points(), optimizer=model.optimizers())
    for weights in [model, two_ranks[0]["wgan"]]:
        assert_close(weights, wgan_reference())


def test_lbfgs_on_two_ranks_equals_one_process(two_ranks):
    model = Plain()
    optimizer = torch.optim.LBFGS(model.parameters(), 0.1, max_iter=2)
    assert_close(
        two_ranks[1]["lbfgs"], eager_loop.train(model, points(13), optimizer=optimizer), 1e-4
    )


def test_accumulation_weights_a_language_model_by_its_tokens(tmp_path):
    model, data = stock_models.make("llama")
    trainer = roundpen.Trainer(settings(tmp_path, 1, trainer={"accumulate_grad_batches": 3}))
    trainer.fit(model, data)
    assert_close(model, stock_reference("llama"))


def test_a_compiled_model_equals_eager_pytorch_and_keeps_its_names(tmp_path):
    class Watched(Plain):
        def features(self, x):
            return super().features(x) * (1 if torch.compiler.is_compiling() else 0)

    data = points(12)
    for name, model, table in [
        ("by us", Watched(), {"compile": True}),
        ("by the user", torch.compile(Watched(), backend="aot_eager"), {}),
    ]:
        roundpen.Trainer(settings(tmp_path / name, model=table)).fit(model, data)
        weights = load_file(tmp_path / name / "model.safetensors")
        assert_close(weights, eager_loop.train(Plain(), data))


def test_mixed_precision_equals_autocast(tmp_path):
    class Mixed(Plain):
        def forward(self, x, y):
            with torch.autocast("cpu", torch.bfloat16):
                return super().forward(x, y)

    model = Plain()
    roundpen.Trainer(settings(tmp_path, trainer={"precision": "bf16-mixed"})).fit(model, points())
    assert_close(model, eager_loop.train(Mixed(), points()), 1e-6)


@pytest.mark.parametrize("reentrant", [False, True])
def test_activation_checkpointing_saves_as_much_memory_as_in_eager_pytorch(tmp_path, reentrant):
    code = """
        import json, re
        from torch.utils.checkpoint import checkpoint

        class Deep(nn.Module):
            def __init__(self, checkpoints):
                super().__init__()
                self.checkpoints, self.scale = checkpoints, nn.Parameter(torch.ones(()))

            def block(self, hidden):
                for _ in range(6):
                    hidden = (hidden * self.scale).sin()
                return hidden

            def forward(self, x, y):
                hidden = self.scale * x.sum() + torch.ones(2**20)
                for _ in range(8):
                    inner = lambda h: checkpoint(self.block, h, use_reentrant=sys.argv[1] == "True")
                    hidden = (inner if self.checkpoints else self.block)(hidden)
                return hidden.mean()

        def growth(work):
            size = lambda key: int(re.search(key + r":\\s+(\\d+)", open("/proc/self/status").read())[1])
            with open("/proc/self/clear_refs", "w") as file:
                file.write("5")
            before = size("VmRSS")
            work()
            return (size("VmHWM") - before) / 1024

        data, runs = eager_loop.points(4), iter(range(9))
        eager = lambda on: eager_loop.train(Deep(on), data)
        ours = lambda on: roundpen.Trainer(settings(f"out-{next(runs)}")).fit(Deep(on), data)
        eager(True), ours(True)
        print(json.dumps([growth(lambda: train(on)) for train in [eager, ours] for on in [False, True]]))
    """
    # Large blocks go back to the system at once, so that its peak is that of the tensors.
    result = run_script(tmp_path, code, reentrant, env={"MALLOC_MMAP_THRESHOLD_": "65536"})
    eager_without, eager_with, without, ours = json.loads(result.stdout)
    assert eager_with < 0.4 * eager_without
    assert ours < 1.1 * eager_with + 10 and without - ours > 0.9 * (eager_without - eager_with)


def test_the_model_sees_the_run_and_acts_after_validation(tmp_path):
    seen = []

    class Telling(Plain):
        def forward(self, x, y):
            if self.training:
                seen.append((roundpen.current().step, roundpen.current().epoch))
            return super().forward(x, y)

        def after_validation(self, metrics):
            assert not self.training and not torch.is_grad_enabled()
            trackers = roundpen.current().trackers
            trackers.log_text("sample", f"epoch {roundpen.current().epoch}")
            trackers.log_image("weights", self.first.weight[None].sigmoid())
            trackers.log_histogram("spread", self.first.weight)
            trackers.log_table("rows", ["a", "b"], [[torch.tensor(1), float("nan")]])
            with pytest.raises(ValueError, match='no tracker "cvs"'):
                trackers.named("cvs")
            return {"doubled": 2 * metrics["val/loss"]}

    run = Run(tmp_path)
    trainer = roundpen.Trainer(settings(run.out, tracker=[{"use": "csv"}]))
    metrics = trainer.fit(Telling(), points(8), val=points())["metrics"]
    assert seen == [(0, 0), (1, 0), (2, 1), (3, 1)]
    assert metrics["val/doubled"] == 2 * metrics["val/loss"]
    texts = [(own["step"], own["text"]) for own in run.journal() if own["kind"] == "text"]
    assert texts == [(2, "epoch 0"), (4, "epoch 1")]
    (image, _) = (own for own in run.journal() if own["kind"] == "image")
    assert (image["height"], image["width"], image["channels"]) == (8, 4, 1)
    assert "val/doubled" in (run.out / "plugins/csv/metrics.csv").read_text()
    assert not roundpen.current().trackers.is_active


def test_evaluation_and_prediction_equal_eager_pytorch_and_write_nothing(tmp_path):
    model, data = Plain().requires_grad_(False), points(13)
    metric = [{"kind": "accuracy"}]
    trainer = roundpen.Trainer(settings(tmp_path / "out", metric=metric))
    expected = model(*data.tensors)
    accuracy = (expected["logits"].argmax(1) == data.tensors[1]).double().mean().item()
    for split, evaluate in [("val", trainer.validate), ("test", trainer.test)]:
        wanted = {f"{split}/loss": expected["loss"].item(), f"{split}/accuracy": accuracy}
        assert evaluate(model, data) == pytest.approx(wanted)
    assert_close(trainer.predict(model, data), {"logits": expected["logits"]})
    x = data.tensors[0]
    assert_close(trainer.predict(model.first, x), {"output": model.first(x)})
    assert model.training and not (tmp_path / "out").exists()


def test_checkpoints_can_leave_out_frozen_weights_and_then_insist_on_them(tmp_path):
    def fit(model, steps):
        table = {"freeze": "first.*", "save_trained_only": True}
        trainer = roundpen.Trainer(settings(tmp_path, model=table, trainer={"max_steps": steps}))
        trainer.fit(model, points(), resume=True)
        return model

    fit(Plain(), 3)
    assert "first.weight" not in load_file(tmp_path / "checkpoints/step-00000003/model.safetensors")
    other = Plain()
    nn.init.zeros_(other.first.weight)
    with pytest.raises(roundpen.SettingsError, match="SHA-256"):
        fit(other, 8)
    expected = Plain()
    expected.first.requires_grad_(False)
    model = fit(Plain(), 8)
    assert_close(model, eager_loop.train(expected, points()))
    assert model.first.weight.requires_grad


@pytest.mark.parametrize("make", [Centred, Noisy])
def test_state_beyond_the_weights_resumes_exactly(tmp_path, make):
    straight, resumed = make(), make()
    roundpen.Trainer(settings(tmp_path / "straight")).fit(straight, points())
    roundpen.Trainer(settings(tmp_path / "out", trainer={"max_steps": 3})).fit(make(), points())
    roundpen.Trainer(settings(tmp_path / "out")).fit(resumed, points(), resume=True)
    assert_close(resumed, straight, 0)


def test_what_cannot_train_is_refused_by_its_cause(tmp_path):
    class Unfreezing(Plain):
        def after_validation(self):
            self.requires_grad_()

    thawing = Unfreezing()
    thawing.first.requires_grad_(False)
    for number, (model, cause) in enumerate(
        [
            (nn.LazyLinear(3), "no shape yet"),
            (nn.DataParallel(Plain()), "wrapped in DataParallel"),
            (lambda x: x, "give an nn.Module"),
            (nn.Bilinear(4, 4, 3), "a tensor that is no scalar"),
            (thawing, "first.weight was frozen when the run began"),
        ]
    ):
        data = [(torch.ones(4),) * 2] * 4 if isinstance(model, nn.Bilinear) else points()
        trainer = roundpen.Trainer(settings(tmp_path / str(number)))
        with pytest.raises((roundpen.SettingsError, roundpen.RunError), match=cause):
            trainer.fit(model, data, val=data)
