"""Texts that are tokenized in pieces, against Python's `tokenizers` on the whole."""

import json
import pydoc_data.topics
import random
import sys

import pytest
from echo import echo_run, seen
from harness import BINARY, roundpen
from huggingface_hub import hf_hub_download
from numpy.testing import assert_array_equal
from tokenizers import Regex, Tokenizer, models, normalizers, pre_tokenizers, processors, trainers

PROSE = "".join(pydoc_data.topics.topics.values())


def hard_text():
    """Prose, and stretches longer than a piece where a cut is hard to place."""
    rng = random.Random(5)
    chinese = "".join(rng.choices("的一是不了人我在有他，。", k=40_000))
    digits = "".join(rng.choices("0123456789", k=100_000))
    lines = "\n".join(PROSE[:90_000].split())
    return PROSE[:140_000] + chinese + digits + "-=" * 50_000 + lines + PROSE[:140_000]


def trained(shape):
    tokenizer = Tokenizer(models.BPE(unk_token="<unk>"))
    if shape == "llama-3":
        words = pre_tokenizers.Split(Regex(r" ?\p{L}+|\p{N}{1,3}|\s+|[^\s\p{L}\p{N}]+"), "isolated")
        bytewise = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
        tokenizer.pre_tokenizer = pre_tokenizers.Sequence([words, bytewise])
    else:
        tokenizer.pre_tokenizer = pre_tokenizers.Metaspace()
    specials = ["<unk>", "<s>", "</s>"]
    trainer = trainers.BpeTrainer(
        vocab_size=1500, special_tokens=specials, max_token_length=8, show_progress=False
    )
    text = hard_text()
    tokenizer.train_from_iterator((text[i : i + 50] for i in range(0, len(text), 200)), trainer)
    if shape == "llama-2":
        tokenizer.pre_tokenizer = None
        steps = [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
        tokenizer.normalizer = normalizers.Sequence(steps)
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    return tokenizer


def tokenizer_of(shape, folder):
    is_published = "/" in shape
    path = hf_hub_download(shape, "tokenizer.json") if is_published else None
    tokenizer = Tokenizer.from_file(path) if is_published else trained(shape)
    tokenizer.no_truncation()
    tokenizer.save(str(folder / "tokenizer.json"))
    return tokenizer


def packed(folder, file, ids):
    length = 500 if len(ids) % 500 != 1 else 501
    text = {"file": file, "tokenizer": "tokenizer.json", "max_length": length, "eos_token": "</s>"}
    batch = seen(folder, "packed", {"text": text}, batch_size=4096)
    return batch["input_ids"][batch["attention_mask"] == 1]


@pytest.mark.parametrize("shape", ["llama-2", "llama-3", "google-t5/t5-small"])
def test_long_plain_text_has_the_ids_of_the_whole(tmp_path, shape):
    text = hard_text()
    ids = tokenizer_of(shape, tmp_path).encode(text, add_special_tokens=False).ids
    (tmp_path / "a.txt").write_text(text, encoding="utf-8", newline="\r\n")
    assert_array_equal(packed(tmp_path, "a.txt", ids), ids)


def test_a_long_document_is_packed_with_its_special_tokens_once(tmp_path):
    texts = ["Short.", PROSE[:300_000], "Short again."]
    rows = tokenizer_of("llama-2", tmp_path).encode_batch(texts)
    ids = [token for row in rows for token in [*row.ids, 2]]
    (tmp_path / "a.jsonl").write_text("".join(json.dumps({"text": t}) + "\n" for t in texts))
    assert_array_equal(packed(tmp_path, "a.jsonl", ids), ids)


@pytest.mark.parametrize("side", ["right", "left"])
def test_long_pairs_are_truncated_as_tokenizers_does(tmp_path, side):
    tokenizer = tokenizer_of("distilbert/distilbert-base-uncased", tmp_path)
    sides = {"truncation_side": side, "padding_side": side}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(sides))
    long, middling = PROSE[:200_000], PROSE[1000:1400]
    pairs = [(long, "b"), ("a", long), (long, middling), (middling, long), ("a", "b")]
    pairs += [("a " * n, "b " * m) for n in (14, 15, 29, 30, 31) for m in (14, 15, 29, 30, 31)]
    rows = (json.dumps({"text": a, "other": b, "label": 0}) for a, b in pairs)
    (tmp_path / "a.jsonl").write_text("\n".join(rows))
    text = {"file": "a.jsonl", "tokenizer": "tokenizer.json", "pair": "other", "max_length": 32}
    batch = seen(tmp_path, "pairs", {"text": text}, batch_size=64)
    tokenizer.enable_truncation(32, direction=side)
    tokenizer.enable_padding(direction=side)
    expected = tokenizer.encode_batch(pairs)
    assert_array_equal(batch["input_ids"], [row.ids for row in expected])
    assert_array_equal(batch["token_type_ids"], [row.type_ids for row in expected])


def peak_mib(run):
    """The most memory that a run of one step has."""
    measure = (
        "import resource, subprocess, sys; subprocess.run(sys.argv[1:], check=True);"
        "print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)"
    )
    run.change(trainer={"max_steps": 1})
    program = (sys.executable, "-c", measure, BINARY)
    return int(roundpen("train", run.file, env=run.env, program=program).stdout.split()[-1]) / 1024


@pytest.mark.parametrize(
    ("form", "word"),
    [("text", "word "), ("text", "a"), pytest.param("packed", "word ", marks=pytest.mark.slow)],
)
def test_a_huge_document_needs_little_more_memory_than_its_size(tmp_path, form, word):
    tokenizer = hf_hub_download("distilbert/distilgpt2", "tokenizer.json")
    peaks = []
    for size in (100, 32 << 20):
        folder = tmp_path / str(size)
        source = {"text": {"file": "a.jsonl", "tokenizer": tokenizer, "max_length": 16}}
        run = echo_run(folder, form, source)
        row = {"text": word * (size // len(word))} | ({"label": 0} if form == "text" else {})
        (folder / "a.jsonl").write_text(json.dumps(row))
        peaks.append(peak_mib(run))
    assert peaks[1] - peaks[0] < 500
