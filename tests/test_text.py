"""Text sources, against the Python `tokenizers` package."""

import csv
import json
import pydoc_data.topics
import random

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from echo import echo_run, seen
from harness import Run, assert_same_weights, roundpen
from huggingface_hub import hf_hub_download
from numpy.testing import assert_array_equal
from roundpen import export
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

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


def bytewise(path, *special):
    """A tokenizer with an id for each byte, so that ids show the text exactly."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({letter: i for i, letter in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(list(special))
    tokenizer.save(str(path))
    return tokenizer


def write_somehow(path, rows, rng):
    frame, kind = pd.DataFrame(rows), rng.randrange(7)
    if kind < 2:
        delimiter, suffix = rng.choice([(",", ".csv"), (";", ".csv"), ("\t", ".tsv")])
        quoting = rng.choice([csv.QUOTE_MINIMAL, csv.QUOTE_ALL])
        encoding = rng.choice(["utf-8", "utf-8-sig", "utf-16"])
        with open(path.with_suffix(suffix), "w", encoding=encoding, newline="") as file:
            names = rng.sample(["text", "label"], 2)
            writer = csv.DictWriter(file, names, delimiter=delimiter, quoting=quoting)
            writer.writeheader()
            writer.writerows(rows)
    elif kind == 2:
        frame.to_csv(path.with_suffix(rng.choice([".csv", ".csv.gz"])), index=rng.random() < 0.5)
    elif kind == 3:
        lines = rng.random() < 0.5
        frame.to_json(path.with_suffix(".json"), orient="records", lines=lines)
    elif kind == 4:
        text = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)
        path.with_suffix(".jsonl").write_text(text, encoding="utf-8")
    elif kind == 5:
        frame.to_parquet(path.with_suffix(".parquet"))
    else:
        pq.write_table(pa.Table.from_pylist(rows), path.with_suffix(".parquet"), row_group_size=2)


def test_random_texts_come_back_from_every_format(tmp_path):
    rng, rows = random.Random(16), []
    bits = [*"ab ,;|\t\n\"'\\{}[]#=é東😀\u2028\xa0", '""', "NaN", "null", "text", "1,5", "e\u0301"]
    for number in range(210):
        shard = []
        for _ in range(rng.randint(1, 6)):
            # White space around a CSV cell is padding, which is dropped.
            text = "".join(rng.choices(bits, k=rng.randint(1, 10))).strip() or "x"
            shard.append({"text": text, "label": rng.choice(["neg", "pos"])})
        write_somehow(tmp_path / f"part-{number:03}", shard, rng)
        rows += shard
    tokenizer = bytewise(tmp_path / "tokenizer.json")
    source = {"text": {"file": "part-*", "tokenizer": "tokenizer.json"}}
    batch = seen(tmp_path, "text", source, batch_size=len(rows))
    masked = zip(batch["input_ids"], batch["attention_mask"] == 1, strict=True)
    assert [tokenizer.decode(ids[mask].tolist()) for ids, mask in masked] == [
        r["text"] for r in rows
    ]
    assert_array_equal(batch["labels"], [row["label"] == "pos" for row in rows])


def test_a_decoder_classifier_is_padded_with_its_own_token(tmp_path):
    from transformers import GPT2Config, GPT2ForSequenceClassification

    tokenizer = bytewise(tmp_path / "tokenizer.json", "<pad>", "<|endoftext|>")
    torch.manual_seed(0)
    sizes = {"vocab_size": 258, "n_embd": 8, "n_layer": 1, "n_head": 1, "n_positions": 32}
    model = GPT2ForSequenceClassification(GPT2Config(**sizes, pad_token_id=257, use_cache=False))
    example = {name: torch.ones(2, 5, dtype=torch.long) for name in ("input_ids", "attention_mask")}
    export(model, {**example, "labels": torch.tensor([0, 1])}, tmp_path / "m.pt2", dynamic=1)
    save_file(model.state_dict(), tmp_path / "weights.safetensors")

    texts = ["a", "a longer one", "mid"]
    file = write(tmp_path / "a.jsonl", text=texts, label=[0, 1, 0])
    source = {"text": {"file": file, "tokenizer": "tokenizer.json"}}
    run = Run(tmp_path, model={"file": "m.pt2"}, data={"train": source, "val": source})
    files = [
        "--checkpoint",
        tmp_path / "weights.safetensors",
        "--output",
        tmp_path / "o.safetensors",
    ]
    assert "guess" not in roundpen("predict", run.file, *files).stderr
    alone = [model.eval()(torch.tensor([tokenizer.encode(text).ids])).logits for text in texts]
    torch.testing.assert_close(load_file(tmp_path / "o.safetensors")["logits"], torch.cat(alone))
