"""The examples on images and on text, run by the commands in their READMEs."""

import json

import numpy as np
import pytest
from readme_commands import Example
from sklearn.datasets import load_digits
from test_exported_examples import FASHION_MNIST, write_idx


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("ROUNDPEN_CACHE", str(tmp_path / "cache"))


def test_resnet_learns_digits_written_out_as_files(tmp_path):
    digits = load_digits()
    images = np.pad(np.kron(digits.images * 15, np.ones((3, 3))), [(0, 0), (2, 2), (2, 2)])
    for name, part in [("train", slice(900)), ("t10k", slice(900, 1100))]:
        write_idx(tmp_path / f"{name}-images-idx3-ubyte.gz", images[part])
        write_idx(tmp_path / f"{name}-labels-idx1-ubyte.gz", digits.target[part])
    example = Example(tmp_path, "resnet", replace=(FASHION_MNIST, "."))
    assert example.values("val/accuracy")[-1] > 0.7
    lines = (example.folder / "runs/val.csv").read_text().splitlines()
    assert lines[0].startswith("logits_ankle-boot,logits_bag,") and len(lines) == 201


@pytest.mark.slow
@pytest.mark.timeout(1800)
def test_resnet_reaches_its_accuracy_on_fashion_mnist(tmp_path):
    assert Example(tmp_path, "resnet").values("val/accuracy")[-1] > 0.82


def test_distilbert_reports_f1(tmp_path):
    short = ["trainer.max_epochs=1", "trainer.limit_train_batches=2", "trainer.limit_val_batches=2"]
    example = Example(tmp_path, "distilbert", short)
    table = next(r for r in example.journal() if r.get("name") == "val/confusion")
    counts = np.array([row[1:] for row in table["rows"]])
    assert counts.sum() == 32
    sizes = counts.sum(0) + counts.sum(1)
    f1 = np.mean(2 * counts.diagonal()[sizes > 0] / sizes[sizes > 0])
    assert example.values("val/f1") == [pytest.approx(f1)]
    classes = json.loads((example.out / "classes.json").read_text())
    assert classes == ["asyncio", "email", "logging", "xml"]


@pytest.mark.slow
@pytest.mark.timeout(1800)
def test_distilbert_reaches_its_f1(tmp_path):
    assert max(Example(tmp_path, "distilbert").values("val/f1")) > 0.7
