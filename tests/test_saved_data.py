"""A run keeps its columns, classes and tokenizer, whatever becomes of its training set."""

import json
import shutil

import numpy as np
import pandas as pd
import pytest
from echo import echo_run
from harness import Run, assert_same_weights, roundpen
from numpy.testing import assert_allclose, assert_array_equal
from PIL import Image
from safetensors.numpy import load_file
from tokenizers import Tokenizer, models, pre_tokenizers

KINDS = ["ant", "bee", "cat"]


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("ROUNDPEN_CACHE", str(tmp_path / "cache"))


def animals(rows, seed):
    y = np.arange(rows) % 3
    x = np.eye(3)[y] * [4, 40, 400] + np.random.default_rng(seed).normal(size=(rows, 3))
    return pd.DataFrame(x, columns=["a", "b", "c"]).assign(kind=np.array(KINDS)[y])


def table_run(folder, train=None, val=None, **keys):
    source = {"csv": {"file": "train.csv", "target": "kind", **keys}}
    run = Run(folder, data={"train": source, "val": {"csv": {"file": "val.csv"}}})
    (animals(48, 0) if train is None else train).to_csv(folder / "train.csv", index=False)
    (animals(21, 1) if val is None else val).to_csv(folder / "val.csv", index=False)
    return run


def evaluate(run, checkpoint, *args):
    done = roundpen("eval", run.file, "--checkpoint", checkpoint, "--json", *args)
    return json.loads(done.stdout)


def predict(run, name, *args, file=None, **options):
    arguments = ["--checkpoint", run.out, "--output", run.folder / name, *args]
    return roundpen("predict", file or run.file, *arguments, **options)


def test_eval_uses_the_saved_columns_and_classes(tmp_path):
    run = table_run(tmp_path)
    run.train()
    loss = pytest.approx(run.summary()["metrics"]["val/loss"], abs=1e-6)
    changed = animals(48, 0)[["c", "kind", "a", "b"]].replace("ant", "zebra")
    changed.to_csv(tmp_path / "train.csv", index=False)
    checkpoint = run.out / "checkpoints" / run.checkpoints()[-1]
    copy = shutil.copy(run.out / "model.safetensors", tmp_path)
    for weights in [run.out, checkpoint / "model.safetensors", copy]:
        assert evaluate(run, weights)["val/loss"] == loss
    assert evaluate(run, checkpoint, "--input", tmp_path / "val.csv")["test/loss"] == loss

    flags = ["--checkpoint", copy, "--ranks", 2, "--set", 'data.train.csv.ignore=["a"]']
    stderr = roundpen("eval", run.file, *flags).stderr
    assert stderr.count("lies in no run folder") == stderr.count("data.train has changed") == 1

    (run.out / "data-schema.json").write_text("{")
    stderr = roundpen("eval", run.file, "--checkpoint", run.out, status=2).stderr
    assert "data-schema.json is damaged" in stderr


def test_a_resume_keeps_the_columns_and_says_that_the_data_changed(tmp_path):
    straight, run = table_run(tmp_path / "straight"), table_run(tmp_path / "resumed")
    assert straight.train().stderr.count('from the columns "a", "b", "c"') == 1
    # The first run has filled the cache, and the guess is said all the same.
    stderr = run.train("--set", "trainer.max_epochs=1").stderr
    assert stderr.count('from the columns "a", "b", "c"') == stderr.count("3 classes") == 1

    changed = animals(48, 0)[["c", "kind", "a", "b"]]
    changed.replace("ant", "zebra").to_csv(run.folder / "train.csv", index=False)
    stderr = run.train("--resume", status=2).stderr
    assert "data has changed" in stderr and '"zebra" is no class' in stderr

    renamed = ["--set", 'data.train.csv.classes=["zebra", "bee", "cat"]']
    stderr = run.train("--resume", *renamed).stderr
    assert stderr.count("data has changed") == 1 and "data.train.csv.file" in stderr
    assert "from the columns" not in stderr
    assert_same_weights(run.weights(), straight.weights())
    assert json.loads((run.out / "classes.json").read_text()) == KINDS
    assert "data has changed" not in run.train("--resume", *renamed).stderr


def test_the_run_folder_suffices_to_predict_a_new_file(tmp_path):
    train = animals(48, 0).assign(home=["sea", "air"] * 24)
    train.loc[3, "a"] = None
    run = table_run(tmp_path / "here", train, train, categorical=["home"], missing="mean")
    run.train("--ranks", 2)
    predict(run, "val-scores.csv")
    expected = pd.read_csv(run.folder / "val-scores.csv")
    assert list(expected.columns) == [f"logits_{kind}" for kind in KINDS]

    run.out = shutil.move(run.out, tmp_path / "elsewhere")
    shutil.rmtree(run.folder)
    run.folder = tmp_path
    train[["home", "c", "b", "a"]].to_csv(tmp_path / "new.csv", sep=";", index=False)
    options = {"file": run.out / "run.toml", "cwd": tmp_path}
    predict(run, "scores.csv", "--input", "new.csv", "--ranks", 2, **options)
    assert_allclose(pd.read_csv(tmp_path / "scores.csv"), expected, atol=1e-5)
    refused = predict(run, "new.csv", "--input", "new.csv", status=2, **options)
    assert "own files" in refused.stderr


def test_each_row_has_its_output_though_one_is_empty(tmp_path):
    run = table_run(tmp_path)
    run.train()
    new = animals(21, 1).assign(kind=-1)
    new.astype(object).mask(new.index.to_series() == 2, axis=0).to_csv(
        tmp_path / "new.csv", index=False
    )
    predict(run, "val-scores.csv")
    assert "row 4" in predict(run, "scores.csv", "--input", tmp_path / "new.csv").stderr
    expected = pd.read_csv(tmp_path / "val-scores.csv")
    expected.loc[2] = None
    assert_allclose(pd.read_csv(tmp_path / "scores.csv"), expected, atol=1e-5)


def test_tensors_are_predicted_without_the_training_set(tmp_path):
    run = Run(tmp_path)
    run.train()
    predict(run, "val.safetensors")
    np.save(tmp_path / "new.npy", load_file(tmp_path / "blobs-val.safetensors")["x"])
    for name in ["train", "val"]:
        (tmp_path / f"blobs-{name}.safetensors").unlink()
    predict(run, "new.safetensors", "--input", tmp_path / "new.npy")
    assert_same_weights(*(load_file(tmp_path / f"{name}.safetensors") for name in ["val", "new"]))


def test_the_tokenizer_is_saved_with_the_run(tmp_path):
    def save_tokenizer(*words):
        vocabulary = {word: number for number, word in enumerate(["?", "[PAD]", *words])}
        tokenizer = Tokenizer(models.WordLevel(vocabulary, "?"))
        tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
        tokenizer.save(str(tmp_path / "tokenizer.json"))

    source = {"text": {"file": "a.tsv", "tokenizer": "tokenizer.json"}}
    straight = echo_run(tmp_path, "text", source, source)
    save_tokenizer("rain", "sun")
    (tmp_path / "a.tsv").write_text('label\ttext\nwet\t"rain rain\ndry\tsun "sun" sun\n')
    straight.train("--out", tmp_path / "straight")
    run = straight.change(trainer={"max_epochs": 1})
    run.train()
    save_tokenizer("sun", "rain")
    stderr = run.train("--resume", "--set", "trainer.max_epochs=2").stderr
    assert "data.train.text.tokenizer differs" in stderr
    assert_same_weights(run.weights(), load_file(tmp_path / "straight" / "model.safetensors"))

    (tmp_path / "tokenizer.json").unlink()
    (tmp_path / "a.tsv").unlink()
    (tmp_path / "new.jsonl").write_text('{"text": "rain sun"}\n{"text": "sun"}\n')
    predict(run, "seen.safetensors", "--input", tmp_path / "new.jsonl")
    assert_array_equal(load_file(tmp_path / "seen.safetensors")["input_ids"], [[2, 3], [3, 1]])


def test_image_classes_and_transforms_are_saved_with_the_run(tmp_path):
    for name in ["train/cat/1.png", "train/dog/1.png", "new/dog/1.png"]:
        (tmp_path / name).parent.mkdir(parents=True)
        Image.new("RGB", (9, 9), "white").save(tmp_path / name)
    normalize = {"mean": [0.5], "std": [0.25]}
    source = {"images": {"folder": "train", "resize": [4, 6], "normalize": normalize}}
    run = echo_run(tmp_path, "images", source)
    run.train()
    shutil.copy(tmp_path / "train/cat/1.png", tmp_path / "train/cat/2.png")
    assert "data.train.images.folder differs" in run.train("--resume").stderr
    shutil.rmtree(tmp_path / "train")
    predict(run, "seen.safetensors", "--input", tmp_path / "new")
    batch = load_file(tmp_path / "seen.safetensors")
    assert_array_equal(batch["x"], np.full((1, 3, 4, 6), 2))
    assert_array_equal(batch["y"], [1])


def test_a_run_folder_without_a_record_is_read_as_its_release_read_it(tmp_path):
    """Release 0.1 took row numbers for a feature and -1 for a class, as these keys do."""
    frame = animals(48, 0).assign(**{"kind": np.arange(48) % 4 - 1, "Unnamed: 0": range(48)})
    keys = {"features": ["a", "b", "c", "Unnamed: 0"], "classes": ["-1", "0", "1", "2"]}
    straight = table_run(tmp_path / "straight", frame, frame, **keys)
    straight.train()
    run = table_run(tmp_path / "old", frame, frame, **keys)
    run.train("--set", "trainer.max_epochs=1")
    (run.out / "data-schema.json").unlink()
    run = table_run(tmp_path / "old", frame, frame)
    assert evaluate(run, run.out)["val/loss"] == pytest.approx(run.values("val/loss")[-1])
    run.train("--resume")
    assert_same_weights(run.weights(), straight.weights())
    (run.folder / "train.csv").unlink()
    assert evaluate(run, run.out)["val/loss"] == pytest.approx(run.values("val/loss")[-1])
