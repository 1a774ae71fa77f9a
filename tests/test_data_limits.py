"""Data past a limit of the manual is refused in a few words, within 4 GiB of address space."""

import json
import struct
import zlib

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from test_tables import refusal

MIB = 1 << 20


def zstd_file(path, start, piece, mebibytes):
    def frame(content):
        return pa.compress(content, "zstd", asbytes=True)

    path.write_bytes(frame(start) + frame(piece * (MIB // len(piece))) * mebibytes)
    return path.name


def text(folder, content='{"text": "a b"}', **keys):
    model = {"type": "WordLevel", "vocab": {"?": 0, "[PAD]": 1}, "unk_token": "?"}
    (folder / "tokenizer.json").write_text(json.dumps({"model": model}))
    (folder / "a.jsonl").write_text(content)
    return {"text": {"file": "a.jsonl", "tokenizer": "tokenizer.json", **keys}}


def huge_tokenizer(folder):
    source = text(folder)
    with open(folder / "tokenizer.json", "a") as file:
        file.truncate(1024 * MIB)
    return source


def records(folder, x):
    (folder / "a.jsonl").write_text(f'{{"x": {x}, "y": 0}}')
    return {"records": {"file": "a.jsonl"}}


def parquet(folder, x, **options):
    pq.write_table(pa.table({"x": x}), folder / "a.parquet", compression="zstd", **options)
    return {"records": {"file": "a.parquet"}}


def long_list(items):
    """One list of that many items, among short ones that keep the average low."""
    ends = np.cumsum([0, *[1, 2, 0] * 20, items, 1])
    return pa.ListArray.from_arrays(ends, np.zeros(ends[-1], np.int8))


def image(folder, width, height, **keys):
    """A PNG with the pixels of its first row."""

    def chunk(content):
        return (
            struct.pack(">I", len(content) - 4) + content + struct.pack(">I", zlib.crc32(content))
        )

    header = b"IHDR" + struct.pack(">IIB4x", width, height, 8)
    chunks = map(chunk, [header, b"IDAT" + zlib.compress(bytes(width + 1)), b"IEND"])
    (folder / "images/cat").mkdir(parents=True)
    (folder / "images/cat/1.png").write_bytes(b"\x89PNG\r\n\x1a\n" + b"".join(chunks))
    return {"images": {"folder": "images", **keys}}


def tensor(folder, shape):
    header = json.dumps({"x": {"dtype": "U8", "shape": shape, "data_offsets": [0, 1]}}).encode()
    (folder / "a.safetensors").write_bytes(struct.pack("<Q", len(header)) + header + b"\0")
    return {"file": "a.safetensors"}


def shards(folder, count):
    for number in range(count):
        (folder / f"part-{number}.npz").touch()
    return {"file": "part-*.npz"}


def many_classes(folder):
    (folder / "a.csv").write_text("a,y\n" + "".join(f"1,c{n}\n" for n in range(65_537)))
    return {"csv": {"file": "a.csv", "target": "y", "task": "classification"}}


# What makes the source in a folder, and what the refusal says.
CASES = {
    "unpacked size": (
        lambda f: {"csv": {"file": zstd_file(f / "a.csv.zst", b"a,y\n", b"1", 10_000)}},
        "which is the limit for that size",
    ),
    "classes": (many_classes, "more than 65536 different labels"),
    "label of a text": (
        lambda f: text(f, json.dumps({"text": "a", "label": "x" * 20 * MIB})),
        "the limit is 4096",
    ),
    "max_length": (lambda f: text(f, max_length=2**24 + 1), "from 2 to 16777216"),
    "tokenizer": (huge_tokenizer, "larger than 128 MiB"),
    "nested lists": (lambda f: records(f, "[" * 9 + "1" + "]" * 9), "more than 8 deep"),
    "very deep lists": (lambda f: records(f, "[" * 10**6 + "]" * 10**6), "recursion limit"),
    "padded sample": (lambda f: records(f, [[0] * 5000] + [[]] * 5000), "more than 16777216"),
    "pixels": (lambda f: image(f, 20_000, 20_000), "the limit is 178956970"),
    "resized pixels": (lambda f: image(f, 60_000, 1, resize=8192), "the limit is 178956970"),
    "side": (lambda f: image(f, 1, 1, center_crop=8193), "1 to 8192 pixels"),
    "dimensions": (lambda f: tensor(f, [1] * 100_000), "the limit is 64"),
    "shards": (lambda f: shards(f, 20_001), "more than 20000 shards"),
}
SLOW_CASES = {
    "JSON list": (lambda f: records(f, "[" + "0," * 2**24 + "0]"), "more than 16777216 items"),
    "Parquet list": (lambda f: parquet(f, long_list(2**24 + 1)), "more than 16777216 items"),
    "Parquet list, version 2": (
        lambda f: parquet(f, long_list(2**24 + 1), data_page_version="2.0"),
        "more than 16777216 items",
    ),
    "Parquet cell": (lambda f: parquet(f, ["x" * 129 * MIB]), "the limit of 128 MiB"),
}


@pytest.mark.parametrize(
    "case", [*CASES, *(pytest.param(name, marks=pytest.mark.slow) for name in SLOW_CASES)]
)
def test_data_past_a_limit_is_refused(tmp_path, case):
    make, cause = (CASES | SLOW_CASES)[case]
    assert cause in refusal(tmp_path, make(tmp_path))
