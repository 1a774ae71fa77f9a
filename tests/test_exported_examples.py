"""The examples that export a model, run by the commands in their READMEs."""

import gzip
import runpy
import shutil
import struct

import numpy as np
import pytest
import torch
from readme_commands import Example
from safetensors.torch import load_file
from sklearn.datasets import load_digits
from sklearn.neighbors import KNeighborsClassifier

FASHION_MNIST = "/usr/share/datasets/fashion-mnist"
SHORT = ["trainer.max_steps=4", "trainer.val_check_interval=2", "trainer.limit_val_batches=1"]
SHORT += ["data.batch_size=1", "data.train.text.max_length=32", "data.shuffle=false"]
SHORT += ["trainer.log_every_n_steps=1"]
SIZES = [pytest.param(SHORT, id="short"), pytest.param([], id="full", marks=pytest.mark.slow)]


def write_idx(path, array):
    header = struct.pack(f">{1 + array.ndim}I", 0x800 + array.ndim, *array.shape)
    path.write_bytes(gzip.compress(header + array.astype(np.uint8).tobytes(), 1))


def test_cnn_learns_digits_in_the_files_of_fashion_mnist(tmp_path):
    digits = load_digits()
    images = np.pad(np.kron(digits.images * 15, np.ones((3, 3))), [(0, 0), (2, 2), (2, 2)])
    for name, part in [("train", slice(1400)), ("t10k", slice(1400, None))]:
        write_idx(tmp_path / f"{name}-images-idx3-ubyte.gz", images[part])
        write_idx(tmp_path / f"{name}-labels-idx1-ubyte.gz", digits.target[part])
    example = Example(tmp_path, "cnn", replace=(FASHION_MNIST, "."))
    assert example.values("val/acc")[-1] > 0.85


@pytest.mark.slow
@pytest.mark.timeout(1800)
def test_cnn_reaches_its_accuracy_on_fashion_mnist(tmp_path):
    assert Example(tmp_path, "cnn").values("val/acc")[-1] >= 0.91


def test_gan_draws_every_digit(tmp_path):
    example = Example(tmp_path, "gan")
    assert "█" in example.printed
    gan = runpy.run_path(str(example.folder / "gan.py"))["Gan"]()
    gan.load_state_dict(load_file(example.out / "model.safetensors"))
    torch.manual_seed(0)
    drawn, digits = gan.draw(500).detach().numpy(), load_digits()
    nearest = KNeighborsClassifier(1).fit(digits.data / 16, digits.target)
    assert len(set(nearest.predict(drawn))) >= 9
    # A real digit lies 1.0 from the nearest other, and an untrained generator's output 3.
    assert nearest.kneighbors(drawn)[0].mean() < 1.7


def loss_on_first_block(model, text_file, length):
    """transformers' own loss, which shifts the labels once."""
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_file(str(text_file.with_name("tokenizer.json")))
    ids = torch.tensor([tokenizer.encode(text_file.read_text(encoding="utf-8")).ids[:length]])
    with torch.no_grad():
        return model.eval()(input_ids=ids, labels=ids).loss.item()


@pytest.mark.timeout(1800)
@pytest.mark.parametrize("settings", SIZES)
def test_gpt2_lowers_the_validation_loss_that_transformers_computes(tmp_path, settings):
    from transformers import AutoModelForCausalLM

    example = Example(tmp_path, "gpt2", settings)
    losses = example.values("val/loss")
    assert losses[-1] < losses[0] and example.printed.startswith("The")
    if settings:
        model = AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")
        model.load_state_dict(load_file(example.out / "model.safetensors"))
        loss = loss_on_first_block(model, example.folder / "data/val.txt", 32)
        assert losses[-1] == pytest.approx(loss, abs=1e-4)
    shutil.rmtree(example.folder)
