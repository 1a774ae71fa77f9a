"""Text sources, against the Python `tokenizers` package."""

import csv
import json
import pydoc_data.topics

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from echo import echo_run, seen
from harness import assert_same_weights
from huggingface_hub import hf_hub_download
from numpy.testing import assert_array_equal
from tokenizers import Tokenizer

TEXTS = [
    "A short one.",
    'She said, "naïve café"; 東京 😀 — twice,\nover two lines.',
    "word " * 40 + "end",
    "1,5",
    "Tabs\tand [SEP] inside",
]
LABELS = ["yes", "no", "no", "maybe", "yes"]


@pytest.fixture(scope="module")
def bert():
    return hf_hub_download("distilbert/distilbert-base-uncased", "tokenizer.json")


@pytest.fixture(scope="module")
def gpt2():
    return hf_hub_download("distilbert/distilgpt2", "tokenizer.json")


def write(path, **columns):
    rows = [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]
    if path.suffix == ".parquet":
        pq.write_table(pa.table(columns), path)
    elif path.suffix == ".jsonl":
        path.write_text("".join(json.dumps(row) + "\r\n" for row in rows), encoding="utf-8-sig")
    else:
        with open(path, "w", encoding="utf-16", newline="") as file:
            writer = csv.DictWriter(file, list(columns), delimiter=";")
            writer.writeheader()
            writer.writerows(rows)
    return path.name


def encoded(tokenizer, inputs, length):
    reference = Tokenizer.from_file(tokenizer)
    reference.enable_truncation(length)
    reference.enable_padding()
    return reference.encode_batch(inputs)


@pytest.mark.parametrize("suffix", ["jsonl", "parquet", "csv"])
def test_rows_have_the_ids_of_tokenizers(tmp_path, bert, suffix):
    file = write(tmp_path / f"a.{suffix}", Label=LABELS, text=TEXTS)
    batch = seen(tmp_path, "text", {"text": {"file": file, "tokenizer": bert, "max_length": 30}})
    expected = encoded(bert, TEXTS, 30)
    assert_array_equal(batch["input_ids"], [row.ids for row in expected])
    assert_array_equal(batch["attention_mask"], [row.attention_mask for row in expected])
    assert_array_equal(batch["labels"], [2, 1, 1, 0, 2])


def test_pairs_are_padded_to_the_longest_row_and_no_further(tmp_path, bert):
    file = write(tmp_path / "a.jsonl", a=TEXTS, b=TEXTS[::-1], kind=LABELS)
    text = {"file": file, "tokenizer": bert, "column": "a", "pair": "b", "target": "kind"}
    batch = seen(tmp_path, "pairs", {"text": text}, {"text": {"file": file}})
    expected = encoded(bert, list(zip(TEXTS, TEXTS[::-1], strict=True)), 512)
    assert_array_equal(batch["input_ids"], [row.ids for row in expected])
    assert_array_equal(batch["token_type_ids"], [row.type_ids for row in expected])


@pytest.mark.parametrize(("max_length", "width"), [(512, 48), (45, 45)])
def test_padding_to_a_multiple_stops_at_max_length(tmp_path, bert, max_length, width):
    file = write(tmp_path / "a.jsonl", label=LABELS, text=TEXTS)
    text = {"file": file, "tokenizer": bert, "max_length": max_length, "pad_to_multiple_of": 16}
    batch = seen(tmp_path, "text", {"text": text}, {"text": {"file": file}})
    rows = encoded(bert, TEXTS, max_length)
    for row in rows:
        row.pad(width)
    assert_array_equal(batch["input_ids"], [row.ids for row in rows])
    assert_array_equal(batch["attention_mask"], [row.attention_mask for row in rows])


def assert_packed(batch, ids):
    kept = batch["attention_mask"] == 1
    assert len(ids) % kept.shape[1] != 1, "a last block of one token would be left out"
    assert kept[:-1].all()
    assert_array_equal(batch["input_ids"][kept], ids)
    assert_array_equal(batch["labels"], np.where(kept, batch["input_ids"], -100))


def test_documents_are_packed_with_an_end_token(tmp_path, gpt2):
    file = write(tmp_path / "a.jsonl", text=TEXTS)
    batch = seen(tmp_path, "packed", {"text": {"file": file, "tokenizer": gpt2, "max_length": 16}})
    documents = Tokenizer.from_file(gpt2).encode_batch(TEXTS)
    assert_packed(batch, [token for row in documents for token in [*row.ids, 50256]])


def test_long_plain_text_has_the_ids_of_the_whole_and_is_tokenized_once(tmp_path, gpt2):
    text = "".join(pydoc_data.topics.topics.values())[:350_000]
    ids = Tokenizer.from_file(gpt2).encode(text).ids
    length = 500 if len(ids) % 500 != 1 else 501
    (tmp_path / "a.txt").write_text(text, encoding="utf-8", newline="\r\n")
    source = {"text": {"file": "a.txt", "tokenizer": gpt2, "max_length": length}}
    assert_packed(seen(tmp_path, "packed", source), ids)

    (tmp_path / "a.txt").rename(tmp_path / "b.txt")
    run = echo_run(tmp_path, "packed", {"text": {**source["text"], "file": "b.txt"}})
    run.change(trainer={"max_steps": 1})
    assert "tokenizing" not in run.train(env=run.env).stderr
    (tmp_path / "b.txt").write_text("Another text.")
    assert "tokenizing b.txt" in run.change(out="other").train(env=run.env).stderr


def test_a_bad_line_is_named_before_training(tmp_path, bert):
    file = tmp_path / write(tmp_path / "a.jsonl", text=TEXTS, label=LABELS)
    file.write_bytes(file.read_bytes() + b'{"text": "cut')
    run = echo_run(tmp_path, "text", {"text": {"file": file, "tokenizer": bert}})
    assert "a.jsonl: line 6 is not valid JSON" in run.train(status=2, env=run.env).stderr
    assert not run.out.exists()


def test_resume_is_exact_with_packing_for_any_number_of_workers(tmp_path, bert):
    file = tmp_path / write(tmp_path / "a.jsonl", text=TEXTS * 2)
    source = {"text": {"file": file, "tokenizer": bert, "max_length": 8}}
    straight, resumed = (echo_run(tmp_path / n, "packed", source, batch_size=5) for n in "ab")
    for number, (run, steps) in enumerate([(straight, 9), (resumed, 3), (resumed, 9)], 1):
        run.change(data={"num_workers": number}, trainer={"max_epochs": None, "max_steps": steps})
        # Each leg tokenizes anew, on another number of threads.
        env = {"ROUNDPEN_CACHE": str(tmp_path / f"cache{number}"), "RAYON_NUM_THREADS": str(number)}
        run.train("--resume", "--ranks", 2, env=env)
    assert straight.values("train/loss") == resumed.values("train/loss")
    assert_same_weights(straight.weights(), resumed.weights())
