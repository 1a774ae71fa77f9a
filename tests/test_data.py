"""Tensor files and tables, as NumPy, pyarrow and spreadsheets write them."""

import gzip
import json
import os
import re
import struct
import time
import zipfile
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from echo import echo_run, predict, seen
from harness import BINARY, Run, assert_same_weights, finish, wait_for
from numpy.testing import assert_array_equal
from PIL import Image
from safetensors.numpy import load_file, save_file

X = (np.arange(35).reshape(7, 5) * 1.25 - 9).astype(np.float32)
Y = np.arange(7) % 3
WORDS = np.array(["ant", "bée", "cat"])


def cached(folder):
    return {"ROUNDPEN_CACHE": str(folder / "cache")}


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_npz_in_fortran_order_and_big_endian(tmp_path, save):
    save(tmp_path / "a.npz", x=np.asfortranarray(X.astype(">f8")), y=Y.astype(">u2"))
    batch = seen(tmp_path, "table", {"file": "a.npz"})
    assert_array_equal(batch["x"], X)
    assert_array_equal(batch["y"], Y)


def test_npy_beside_gzipped_idx(tmp_path):
    with open(tmp_path / "x.npy", "wb") as file:
        np.lib.format.write_array(file, X.astype(np.float16), version=(3, 0))
    labels = struct.pack(">II", 0x801, 7) + Y.astype(np.uint8).tobytes()
    (tmp_path / "y-idx1-ubyte.gz").write_bytes(gzip.compress(labels))
    batch = seen(tmp_path, "table", {"tensors": {"x": "x.npy", "y": "y-idx1-ubyte.gz"}})
    assert_array_equal(batch["x"], X)
    assert_array_equal(batch["y"], Y)


def test_tokens_are_shifted_once(tmp_path):
    ids = np.arange(65_500, 65_536, dtype=np.uint16)
    ids.tofile(tmp_path / "a.bin")
    batch = seen(tmp_path, "tokens", {"tokens": {"file": "a.bin", "dtype": "uint16", "length": 8}})
    assert_array_equal(batch["x"], ids[:32].reshape(4, 8))
    assert_array_equal(batch["y"], ids[1:33].reshape(4, 8))


@pytest.mark.parametrize("compression", ["snappy", "zstd", "gzip"])
def test_parquet_is_a_table_whose_columns_match_a_csv_by_name(tmp_path, compression):
    columns = {"Kind": WORDS[Y], "notes": [[1]] * 7, **{f"c{i}": X[:, i] for i in range(4, -1, -1)}}
    pq.write_table(pa.table(columns), tmp_path / "a.parquet", 3, compression=compression)
    (tmp_path / "a.csv").write_text(clean_csv(), encoding="utf-8")
    train = {"csv": {"file": "a.csv", "target": "kind"}}
    batch = seen(tmp_path, "table", train, {"parquet": {"file": "a.parquet"}})
    assert_array_equal(batch["x"], X)
    assert_array_equal(batch["y"], Y)


def clean_csv():
    rows = [",".join([*map(str, x), word]) for x, word in zip(X, WORDS[Y], strict=True)]
    return "\n".join(["c0,c1,c2,c3,c4,kind", *rows, ""])


def test_a_spreadsheets_csv_trains_as_a_clean_one_does(tmp_path):
    saved = clean_csv().replace(",", " ; ").replace(".", ",").replace("kind", '"KIND"')
    saved = ("Animals, 2026;;;;;\n;;;;;\n" + saved + "\n;;;;;\n").replace("\n", "\r\n")
    files = [clean_csv().encode(), saved.encode("utf-16"), saved.encode("cp1252")]
    runs = []
    for number, content in enumerate(files):
        source = {"csv": {"file": "a.csv", "target": "kind"}}
        run = Run(tmp_path / str(number), data={"train": source, "val": source})
        (run.folder / "a.csv").write_bytes(content)
        run.train(env=cached(tmp_path))
        assert json.loads((run.out / "classes.json").read_text()) == list(WORDS)
        runs.append(run.weights())
    assert_same_weights(runs[0], runs[1])
    assert_same_weights(runs[0], runs[2])


def test_a_guessed_encoding_is_logged_once_and_a_given_one_never(tmp_path):
    text = clean_csv().replace("bée", "собака").replace("cat", "кошка")
    for warnings, keys in [(1, {}), (0, {"encoding": "windows-1251"})]:
        source = {"csv": {"file": "a.csv", "target": "kind", **keys}}
        run = Run(tmp_path / str(warnings), data={"train": source, "val": None})
        (run.folder / "a.csv").write_text(text, encoding="cp1251")
        stderr = run.train("--ranks", 2, env=cached(tmp_path)).stderr
        assert stderr.count("read as windows-1251; set encoding") == warnings, stderr
        assert json.loads((run.out / "classes.json").read_text()) == ["ant", "кошка", "собака"]


def test_the_cache_follows_the_content_and_serves_all_ranks(tmp_path):
    source = {"csv": {"file": "a.csv", "target": "kind"}}
    for first in (1.5, 2.5):
        (tmp_path / "a.csv").write_text(clean_csv().replace("-9.0", str(first)), encoding="utf-8")
        assert seen(tmp_path, "table", source, source, "--ranks", 2)["x"][0, 0] == first
    assert not list(tmp_path.glob("cache/data/*.draft*"))


def test_the_cache_keeps_within_its_bound_but_spares_a_live_run(tmp_path):
    env = {**cached(tmp_path), "ROUNDPEN_DATA_CACHE_SIZE": "0"}

    def run_of(first):
        source = {"csv": {"file": "a.csv", "target": "kind"}}
        run = Run(tmp_path / first, data={"train": source, "val": None})
        (run.folder / "a.csv").write_text(clean_csv().replace("-9.0", first), encoding="utf-8")
        return run

    def entries():
        return set(tmp_path.glob("cache/data/table-*"))

    live = run_of("1").change(trainer={"max_epochs": 10**6}, checkpoint={"every_n_steps": 10**9})
    with live.start(env=env):
        wait_for(lambda: live.values("train/loss"))
        in_use = entries()
        run_of("2").train("--ranks", 2, env=env)
        assert len(in_use) == 1 and in_use < entries()
    earlier = entries()
    run_of("3").train(env=env)
    assert len(entries()) == 1 and not entries() & earlier

    refusal = run_of("4").train(status=2, env={**env, "ROUNDPEN_DATA_CACHE_SIZE": "lots"})
    assert 'ROUNDPEN_DATA_CACHE_SIZE: "lots" is no size' in refusal.stderr


def npy_header(shape):
    text = f"{{'descr': '<f4', 'fortran_order': False, 'shape': {shape}}}\n".encode()
    return b"\x93NUMPY\x01\x00" + struct.pack("<H", len(text)) + text


def bad_files(folder):
    """Each file's name, with the words that its refusal must have."""

    def cut(name):
        (folder / name).write_bytes((folder / name).read_bytes()[:-30])

    save_file({"x": X, "y": Y}, folder / "cut.safetensors")
    np.savez_compressed(folder / "cut.npz", x=X, y=Y)
    np.save(folder / "cut.npy", X)
    (folder / "cut.npy.gz").write_bytes(gzip.compress((folder / "cut.npy").read_bytes()))
    pq.write_table(pa.table({"a": X[:, 0], "y": Y}), folder / "cut.parquet")
    for name in ["cut.safetensors", "cut.npz", "cut.npy", "cut.npy.gz", "cut.parquet"]:
        cut(name)
        yield name, "truncated"

    entry = {"x": {"dtype": "F32", "shape": [2**38], "data_offsets": [0, 2**40]}}
    header = json.dumps(entry).encode()
    idx = struct.pack(">IIII", 0x803, 2**31, 2**10, 2**10)
    absurd = {
        "huge.safetensors": struct.pack("<Q", len(header)) + header,
        "header.safetensors": struct.pack("<Q", 2**62) + header,
        "huge.npy": npy_header((2**40, 4)),
        "header.npy": b"\x93NUMPY\x02\x00\xff\xff\xff\xff",
        "huge-idx": idx,
        "huge-idx.gz": gzip.compress(idx + bytes(1000)),
        "huge.parquet": b"PAR1" + bytes(100) + struct.pack("<I", 2**31 - 1) + b"PAR1",
    }
    for name, content in absurd.items():
        (folder / name).write_bytes(content)
        yield name, "header|damaged"
    with zipfile.ZipFile(folder / "huge.npz", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("x.npy", npy_header((2**40, 4)))
    yield "huge.npz", "header is wrong"
    np.save(folder / "objects.npy", np.array([{}], dtype=object))
    yield "objects.npy", "pickled"

    for name, at, size in [("png", b"IHDR", 50_000), ("jpg", b"\xff\xc0", 12_000)]:
        path = folder / f"huge-{name}" / "class" / f"a.{name}"
        path.parent.mkdir(parents=True)
        Image.new("RGB", (8, 8)).save(path)
        content = bytearray(path.read_bytes())
        start = content.index(at)
        if name == "png":
            struct.pack_into(">II", content, start + 4, size, size)
            struct.pack_into(">I", content, start + 17, zipfile.crc32(content[start : start + 17]))
        else:
            struct.pack_into(">HH", content, start + 5, size, size)
        path.write_bytes(content)
        yield f"huge-{name}", f"claims {size} x {size} pixels"


def test_truncated_files_and_absurd_headers_are_refused_under_a_memory_cap(tmp_path):
    capped = ("bash", "-c", 'ulimit -d 400000 && exec "$0" "$@"', BINARY)
    for name, cause in bad_files(tmp_path):
        if name.endswith("parquet"):
            source = {"parquet": {"file": name, "target": "y"}}
        elif (tmp_path / name).is_dir():
            source = {"images": {"folder": name, "resize": [4, 4]}}
        else:
            source = {"tensors": {"x": name}}
        run = Run(tmp_path, data={"train": source})
        stderr = run.train(status=2, program=capped, env=cached(tmp_path), deadline=60).stderr
        assert re.search(f"{name}.*({cause})", stderr), stderr
        assert not run.out.exists()


def peak_private_memory(folder, source):
    run = Run(folder, data={"train": source, "val": None, "batch_size": 64})
    run.change(trainer={"max_epochs": 100_000, "log_every_n_steps": 50})
    run.change(checkpoint={"every_n_steps": 10**9})
    peak = 0
    with run.start(env=cached(folder)) as process:

        def sample():
            nonlocal peak
            assert process.poll() is None, process.stderr.read()
            status = Path(f"/proc/{process.pid}/status").read_text()
            peak = max(peak, int(re.search(r"RssAnon:\s+(\d+)", status)[1]) * 1024)
            time.sleep(0.01)
            return len(run.values("train/loss")) >= 4

        wait_for(sample)
    return peak


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_ten_times_the_data_costs_no_more_private_memory(tmp_path, save):
    peaks = []
    for rows in (1_000, 10_000):
        folder = tmp_path / str(rows)
        folder.mkdir()
        save(folder / "a.npz", x=np.zeros((rows, 2048), np.float32), y=np.arange(rows) % 2)
        peaks.append(peak_private_memory(folder, {"file": "a.npz"}))
    more_data = 9_000 * 2048 * 4
    assert peaks[1] - peaks[0] < more_data / 3, peaks


def test_a_file_that_is_truncated_during_a_run_is_named(tmp_path):
    np.save(tmp_path / "x.npy", np.ones((4096, 64), np.float32))
    np.save(tmp_path / "y.npy", np.arange(4096) % 2)
    run = Run(tmp_path, data={"train": {"tensors": {"x": "x.npy", "y": "y.npy"}}, "val": None})
    with run.change(trainer={"max_epochs": 100_000}).start() as process:
        wait_for(lambda: run.values("train/loss"))
        os.truncate(tmp_path / "x.npy", 1000)
        assert "x.npy was truncated" in finish(process, status=1).stderr


def test_more_compressed_shards_than_files_may_be_open(tmp_path):
    folder = tmp_path / "data [v2]"
    folder.mkdir()
    x, y = np.arange(900, dtype=np.float32).reshape(300, 3), np.arange(300)
    for row in range(300):
        np.savez_compressed(folder / f"{row:03}.npz", x=x[row : row + 1], y=y[row : row + 1])
    run = echo_run(folder, "table", {"file": ["000.npz"]}, {"file": "*.npz"})
    predict(run, program=("bash", "-c", 'ulimit -n 512 && exec "$0" "$@"', BINARY))
    batch = load_file(folder / "seen.safetensors")
    assert_array_equal(batch["x"], x)
    assert_array_equal(batch["y"], y)
