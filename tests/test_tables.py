"""Tables as Python's `csv`, pandas and pyarrow write them, and their limits."""

import csv
import gzip
import json
import random

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from echo import echo_run, predict, seen
from harness import BINARY, Run
from numpy.testing import assert_allclose, assert_array_equal
from safetensors.numpy import load_file

NAMES = ["top speed", "größe, m²", 'the "z"; |']
CLASSES = ["ant", "b,e;e", 'c "a" t', '"dog', "é\tel", "two\nlines", "5'|"]


def random_frame(rng):
    """Numbers of every size, a column of awkward text that is not read, and a class."""
    rows = rng.randint(1, 12)

    def number():
        return rng.choice([rng.gauss(0, 1) * 10 ** rng.randint(-20, 20), rng.randint(-999, 999)])

    def note():
        return "".join(rng.choices("ab \"',;\t|\n\\é#", k=rng.randint(0, 8)))

    columns = {name: [float(number()) for _ in range(rows)] for name in NAMES}
    columns |= {"note": [note() for _ in range(rows)], "kind": rng.choices(CLASSES, k=rows)}
    return pd.DataFrame(columns)[rng.sample(list(columns), len(columns))]


def with_csv(frame, path, rng):
    encoding = rng.choice(["utf-8", "utf-8-sig", "utf-16"])
    with open(path.with_suffix(".csv"), "w", newline="", encoding=encoding) as file:
        writer = csv.writer(
            file,
            delimiter=rng.choice(",;\t|"),
            quoting=rng.choice([csv.QUOTE_MINIMAL, csv.QUOTE_ALL, csv.QUOTE_NONNUMERIC]),
            lineterminator=rng.choice(["\r\n", "\n"]),
        )
        writer.writerows([frame.columns, *frame.itertuples(index=False)])
    return path.with_suffix(".csv")


def with_pandas(frame, path, rng):
    path = path.with_suffix(rng.choice([".csv", ".tsv", ".csv.gz", ".csv.bz2"]))
    sep, decimal = ("\t", ".") if path.suffix == ".tsv" else rng.choice([",.", ";,", ";."])
    frame.to_csv(path, sep=sep, decimal=decimal, index=rng.random() < 0.5)
    return path


def with_pyarrow_csv(frame, path, rng):
    from pyarrow.csv import write_csv

    path = path.with_suffix(rng.choice([".csv", ".csv.zst"]))
    with pa.output_stream(path) as stream:
        write_csv(pa.Table.from_pandas(frame), stream)
    return path


def with_parquet(frame, path, rng):
    frame = frame.astype({"kind": rng.choice(["category", "str"])})
    frame.set_axis(rng.sample(range(99), len(frame))).to_parquet(
        path.with_suffix(".parquet"),
        compression=rng.choice([None, "snappy", "gzip", "zstd", "lz4"]),
        row_group_size=rng.randint(1, 9),
        data_page_version=rng.choice(["1.0", "2.0"]),
    )
    return path.with_suffix(".parquet")


def with_json(frame, path, rng):
    rows = frame.to_dict("records")
    text = rng.choice(["\n".join(map(json.dumps, rows)), json.dumps(rows, indent=1)])
    path.with_suffix(".jsonl").write_text(text)
    return path.with_suffix(".jsonl")


def test_random_tables_give_back_the_rows_that_were_written(tmp_path, seed=0, count=200):
    rng = random.Random(seed)
    writers = [with_csv, with_pandas, with_pyarrow_csv, with_parquet, with_json]
    frames = [random_frame(rng) for _ in range(count)]
    files = [writers[i % 5](frame, tmp_path / str(i), rng) for i, frame in enumerate(frames)]
    train = {"file": files[0], "target": "kind", "features": NAMES, "classes": CLASSES}
    batch = seen(tmp_path, "table", {"csv": train}, [{"csv": {"file": file}} for file in files])
    whole = pd.concat(frames)
    assert_array_equal(batch["x"], whole[NAMES].to_numpy(np.float32))
    assert_array_equal(batch["y"], whole["kind"].map(CLASSES.index))


def test_categories_and_missing_values_are_as_in_pandas(tmp_path):
    rng = np.random.default_rng(0)
    frame = pd.DataFrame(
        {
            "age": rng.normal(30, 9, 60),
            "fare": rng.exponential(40, 60),
            "deck": rng.choice([2, 10, 1], 60),
            "port": rng.choice(["S", "C", "Q"], 60),
        }
    ).mask(rng.random((60, 4)) < 0.2)
    frame["survived"] = rng.integers(2, size=60)
    frame[:40].to_csv(tmp_path / "a.csv", index=False, na_rep="NA")
    frame[40:].to_parquet(tmp_path / "b.parquet")
    for missing in ["mean", "median"]:
        keys = {"target": "survived", "categorical": ["deck", "port"], "missing": missing}
        val = [{"csv": {"file": "a.csv"}}, {"parquet": {"file": "b.parquet"}}]
        batch = seen(tmp_path, "table", {"csv": {"file": "a.csv", **keys}}, val)
        filled = frame.fillna(frame[:40][["age", "fare"]].agg(missing)).drop(columns="survived")
        expected = pd.get_dummies(filled, columns=["deck", "port"]).to_numpy(np.float32)
        assert_allclose(batch["x"], expected, rtol=1e-6)


def test_times_and_the_index_of_a_data_frame_are_no_features(tmp_path):
    times = pd.date_range("2024-01-01", periods=4, unit="ns")
    frame = pd.DataFrame({"at": times, "day": times.date, "a": [1.5, 2, 3, 4], "y": [0, 1, 0, 1]})
    frame.set_axis(pd.Index([9, 3, 7, 1], name="customer")).to_parquet(tmp_path / "a.parquet")
    source = {"parquet": {"file": "a.parquet", "target": "y"}}
    run = echo_run(tmp_path, "table", source, source)
    stderr = predict(run).stderr
    assert_array_equal(load_file(tmp_path / "seen.safetensors")["x"], frame[["a"]])
    for words in ['dates or times: "at", "day"', 'data frame: "customer"', 'the columns "a"\n']:
        assert stderr.count(words) == 1, stderr


def refusal(folder, source):
    capped = ("bash", "-c", 'ulimit -v 4194304 && exec "$0" "$@"', BINARY)
    run, env = Run(folder, data={"train": source, "val": None}), {"ROUNDPEN_CACHE": str(folder)}
    stderr = run.train(status=2, program=capped, env=env).stderr
    assert len(stderr) < 1000
    return stderr


def test_brotli_is_named_as_the_cause(tmp_path):
    pq.write_table(pa.table({"a": [1.5], "y": [0]}), tmp_path / "a.parquet", compression="brotli")
    stderr = refusal(tmp_path, {"parquet": {"file": "a.parquet", "target": "y"}})
    assert "compressed with Brotli" in stderr and "damaged" not in stderr


@pytest.mark.parametrize(
    ("name", "start", "piece", "megabytes", "cause"),
    [
        ("a.csv.gz", b"a,y\n1,", b"xx", 20, "the limit is 4096"),
        ("a.csv.gz", b"a,y\n", b"1,", 20, "more than 1000000 columns"),
        pytest.param("a.csv.gz", b"", b"1,", 260, "more than 1000000", marks=pytest.mark.slow),
        pytest.param("a.csv.gz", b"a,y\n", b"11", 260, "128 MiB", marks=pytest.mark.slow),
        pytest.param("a.jsonl.gz", b'{"a":[', b"1,", 260, "128 MiB", marks=pytest.mark.slow),
    ],
)
def test_a_huge_row_is_refused_under_a_memory_cap(tmp_path, name, start, piece, megabytes, cause):
    megabyte = gzip.compress(piece * 2**19)
    (tmp_path / name).write_bytes(gzip.compress(start) + megabyte * megabytes)
    assert cause in refusal(tmp_path, {"csv": {"file": name, "target": "y"}})
