"""`[[metric]]` against scikit-learn and PyTorch, and `roundpen predict`."""

import csv
import json

import numpy as np
import pytest
import torch
from harness import Run, blobs, roundpen
from numpy.testing import assert_allclose, assert_array_equal
from roundpen import export
from safetensors.numpy import load_file, save_file
from scipy.special import softmax
from sklearn import metrics as sk


class Given(torch.nn.Module):
    """Its logits are its input, so that the scores are known exactly."""

    def __init__(self):
        super().__init__()
        self.idle = torch.nn.Parameter(torch.zeros(()))

    def forward(self, x, y):
        return {"loss": self.idle**2, "logits": x.clone(), "guess": x.argmax(-1)}


@pytest.fixture(scope="module")
def given(tmp_path_factory):
    batch = {"x": torch.zeros(2, 4), "y": torch.zeros(2, dtype=torch.long)}
    return export(Given(), batch, tmp_path_factory.mktemp("given") / "model.pt2", {"x": 1})


def train_on(folder, model, tensors, metric, ranks=1):
    save_file(tensors, folder / "a.safetensors")
    source = {"file": "a.safetensors"}
    data = {"train": source, "val": source, "test": source, "batch_size": 10}
    run = Run(folder, model={"file": model}, data=data, metric=metric, trainer={"max_epochs": 1})
    run.train("--ranks", ranks)
    return run


def scored_rows(classes):
    """101 rows of uneven classes, a third of them with the scores of another."""
    random = np.random.default_rng(0)
    y = np.minimum(random.geometric(0.45, 101) - 1, classes - 1)
    x = (random.normal(size=(101, classes)) + np.eye(classes)[y]).astype(np.float32)
    x[:33] = x[33:66]
    return x, y


@pytest.mark.parametrize("ranks", [1, 2, 3])
def test_m2_metrics_are_those_of_the_whole_set(tmp_path, given, ranks):
    x, y = scored_rows(4)
    guess, chances = x.argmax(1), softmax(x.astype(np.float64), axis=1)
    weighted = {"average": "weighted"}
    table = {
        "accuracy": ({}, sk.accuracy_score(y, guess)),
        "top-k": ({"k": 2}, sk.top_k_accuracy_score(y, x, k=2)),
        "precision": (weighted, sk.precision_score(y, guess, **weighted)),
        "recall": ({"output": "guess"}, sk.recall_score(y, guess, average="macro")),
        "f1": ({"average": "macro"}, sk.f1_score(y, guess, average="macro")),
        "auc": ({}, sk.roc_auc_score(y, chances, multi_class="ovr")),
        "perplexity": ({}, np.exp(sk.log_loss(y, chances))),
    }
    metric = [{"kind": kind, "name": kind, **settings} for kind, (settings, _) in table.items()]
    run = train_on(tmp_path, given, {"x": x, "y": y}, [*metric, {"kind": "confusion"}], ranks)
    for kind, (_, expected) in table.items():
        for split in ("val", "test"):
            assert run.values(f"{split}/{kind}") == [pytest.approx(expected, rel=1e-10)], kind
    (confusion,) = (r for r in run.journal() if r.get("name") == "val/confusion")
    assert [row[1:] for row in confusion["rows"]] == sk.confusion_matrix(y, guess).tolist()


def test_two_classes_are_scored_as_binary(tmp_path, given):
    x, y = scored_rows(2)
    guess = x.argmax(1)
    metric = [{"kind": "f1"}, {"kind": "auc"}, {"kind": "precision", "positive": 0}]
    run = train_on(tmp_path, given, {"x": x, "y": y}, metric, ranks=2)
    expected = {
        "f1": sk.f1_score(y, guess),
        "auc": sk.roc_auc_score(y, x[:, 1].astype(np.float64) - x[:, 0]),
        "precision": sk.precision_score(y, guess, pos_label=0),
    }
    assert {name: run.values(f"val/{name}")[0] for name in expected} == pytest.approx(expected)


def test_perplexity_shifts_labels_and_leaves_out_padding(tmp_path):
    class Tokens(Given):
        def forward(self, x, labels):
            return super().forward(x, labels)

    x = torch.randn(13, 6, 9, generator=torch.Generator().manual_seed(0))
    labels = torch.arange(78).reshape(13, 6) % 9
    labels[::2, 3:] = -100
    model = export(Tokens(), {"x": x, "labels": labels}, tmp_path / "model.pt2")
    tensors = {"x": x.numpy(), "labels": labels.numpy()}
    run = train_on(tmp_path, model, tensors, [{"kind": "perplexity"}], ranks=2)
    loss = torch.nn.functional.cross_entropy(x[:, :-1].double().transpose(1, 2), labels[:, 1:])
    assert run.values("val/perplexity") == [pytest.approx(loss.exp().item(), rel=1e-10)]
    assert "shift = true is a guess" in (run.out / "logs/rank-0.log").read_text()


@pytest.mark.parametrize("shift", [False, True])
def test_perplexity_shifts_as_the_models_loss_does(tmp_path, shift):
    def cross_entropy(x, labels):
        x, labels = (x[:, :-1], labels[:, 1:]) if shift else (x, labels)
        return torch.nn.functional.cross_entropy(x.transpose(1, 2), labels)

    class Tokens(Given):
        def forward(self, x, labels):
            return {"loss": cross_entropy(x, labels) + self.idle**2, "logits": x.clone()}

    x = torch.randn(13, 6, 9, generator=torch.Generator().manual_seed(0))
    labels = torch.arange(78).reshape(13, 6) % 9
    labels[::2, 3:] = -100
    model = export(Tokens(), {"x": x, "labels": labels}, tmp_path / "model.pt2")
    tensors = {"x": x.numpy(), "labels": labels.numpy()}
    run = train_on(tmp_path, model, tensors, [{"kind": "perplexity"}], ranks=2)
    expected = cross_entropy(x.double(), labels).exp().item()
    assert run.values("val/perplexity") == [pytest.approx(expected, rel=1e-10)]
    said = f"shift = {str(shift).lower()}, as the model's loss shows"
    assert (run.out / "logs/rank-0.log").read_text().count(said) == 1


def test_hooks_and_schedulers_monitor_a_metric(tmp_path):
    watch = {"monitor": "val/f1", "mode": "max", "patience": 2, "min_delta": 2}
    plateau = {"kind": "ReduceLROnPlateau", "mode": "max", "patience": 0, "threshold": 9}
    run = Run(
        tmp_path,
        trainer={"max_epochs": 9},
        metric=[{"kind": "f1"}],
        hook={"use": "early-stopping", "config": watch},
        scheduler={
            "use": "torch-lr",
            "interval": "validation",
            "monitor": "val/f1",
            "config": plateau,
        },
    )
    run.train()
    assert run.summary()["status"] == "stopped" and len(run.values("val/f1")) == 3
    assert run.values("lr")[-1] == pytest.approx(0.001)


def test_a_misspelt_output_shows_before_the_first_step(tmp_path):
    run = Run(tmp_path, metric=[{"kind": "f1", "output": "logit"}])
    done = run.train(status=None)
    assert done.returncode != 0 and 'metric "f1"' in done.stderr and '"logits"' in done.stderr
    assert not run.values("train/loss")


def predict(run, name, *args, **options):
    arguments = ["--checkpoint", run.out, "--output", run.folder / name, *args]
    env = {"ROUNDPEN_CACHE": str(run.folder / "cache")}
    return roundpen("predict", run.file, *arguments, env=env, **options)


def read_csv(path):
    with open(path, newline="") as file:
        header, *rows = csv.reader(file)
    return header, np.array(rows, dtype=np.float32)


def test_predictions_keep_the_order_of_the_input_on_any_ranks(tmp_path, given):
    x, y = scored_rows(3)
    run = train_on(tmp_path, given, {"x": x, "y": y}, [])
    for ranks in (1, 2, 3):
        predict(run, f"{ranks}.safetensors", "--ranks", ranks, "--split", "test")
        written = load_file(tmp_path / f"{ranks}.safetensors")
        assert written.keys() == {"logits", "guess"}
        assert_array_equal(written["logits"], x)
        assert_array_equal(written["guess"], x.argmax(1))
    predict(run, "a.csv", "--ranks", 3, "--select", "guess,logits")
    header, rows = read_csv(tmp_path / "a.csv")
    assert header == ["guess", "logits_0", "logits_1", "logits_2"]
    assert_array_equal(rows, np.column_stack([x.argmax(1), x]))


def test_rows_without_labels_are_predicted_under_the_class_names(tmp_path):
    x, y = (load_file(blobs(tmp_path / "b.safetensors", 30, features=2))[name] for name in "xy")
    kinds = np.array(["ant", "bee", "cat"])[y]
    labelled = "".join(f"{a},{b},{kind}\n" for (a, b), kind in zip(x, kinds, strict=True))
    (tmp_path / "a.csv").write_text("a,b,kind\n" + labelled)
    (tmp_path / "new.csv").write_text("b,a\n" + "".join(f"{b},{a}\n" for a, b in x))
    source = {"csv": {"file": "a.csv", "target": "kind"}}
    run = Run(tmp_path, data={"train": source, "val": source}, metric=[{"kind": "confusion"}])
    run.train(env={"ROUNDPEN_CACHE": str(tmp_path / "cache")})
    classes = json.loads((run.out / "classes.json").read_text())
    table = next(r for r in run.journal() if r.get("name") == "val/confusion")
    assert classes == table["columns"][1:] == ["ant", "bee", "cat"]

    predict(run, "val.csv")
    run.change(data={"test": {"csv": {"file": "new.csv"}}})
    predict(run, "test.csv", "--split", "test")
    header, rows = read_csv(tmp_path / "test.csv")
    assert header == ["logits_ant", "logits_bee", "logits_cat"]
    assert_allclose(rows, read_csv(tmp_path / "val.csv")[1])
    assert np.mean(rows.argmax(1) == y) == pytest.approx(run.values("val/acc")[-1])


def test_predict_refuses_a_bad_output_and_replaces_nothing(tmp_path):
    run = Run(tmp_path)
    run.train()
    causes = {
        "a.json": ".safetensors or .csv",
        "nowhere/a.csv": "cannot write",
        "blobs-val.safetensors": "own files",
        "out/model.safetensors": "own files",
        "out/checkpoints/step-00000004/model.safetensors": "own files",
    }
    for name, cause in causes.items():
        assert cause in predict(run, name, status=2).stderr
    (tmp_path / "a.csv").write_text("earlier")
    done = predict(run, "a.csv", "--select", "logit", status=None)
    assert done.returncode != 0 and "logits" in done.stderr
    assert (tmp_path / "a.csv").read_text() == "earlier"
