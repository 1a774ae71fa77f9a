"""The records source, against what json, pandas and pyarrow wrote and what PyTorch pads."""

import gzip
import json
import random

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import torch
from echo import seen
from harness import Run
from numpy.testing import assert_array_equal
from roundpen import export
from torch.nn import functional as F
from torch.nn.utils.rnn import pad_sequence


def random_row(rng):
    length, bits = rng.randint(1, 9), rng.choice([3, 15, 31])
    return {
        "ids": [rng.randrange(2**bits) for _ in range(length)],
        "labels": [rng.choice([-100, 0, 127, 128, 2**62]) for _ in range(length)],
        "boxes": [
            [rng.choice([0.0, 2.0, rng.gauss(0, 1), rng.gauss(0, 1e20)]) for _ in range(4)]
            for _ in range(rng.randint(0, 3))
        ],
        "flag": rng.random() < 0.5,
        "score": rng.choice([1.0, -0.25, rng.random()]),
        "note": rng.choice(["true", "12", 'a "b"\n', None]),
    }


def write_with_pyarrow(path, rows, rng):
    of = rng.choice([pa.list_, pa.large_list])
    types = {
        "ids": of(rng.choice([pa.int32(), pa.uint32(), pa.int64()])),
        "labels": of(pa.int64()),
        "boxes": of(rng.choice([pa.list_(pa.float32(), 4), of(pa.float64())])),
        "flag": pa.bool_(),
        "score": pa.float64(),
        "note": pa.string(),
    }
    pq.write_table(
        pa.Table.from_pylist(rows, pa.schema(rng.sample(list(types.items()), len(types)))),
        path.with_suffix(".parquet"),
        compression=rng.choice(["none", "snappy", "zstd", "gzip"]),
        row_group_size=rng.randint(1, 5),
        data_page_version=rng.choice(["1.0", "2.0"]),
        use_compliant_nested_type=rng.random() < 0.5,
    )


def write_with_pandas(path, rows, rng):
    index = rng.sample(range(100), len(rows))
    pd.DataFrame(rows, index=index).to_parquet(path.with_suffix(".parquet"))


def write_with_json(path, rows, rng):
    rows = [dict(rng.sample(list(row.items()), len(row))) for row in rows]
    if rng.random() < 0.3:
        path.with_suffix(".json").write_text(json.dumps(rows, indent=2))
        return
    text = "".join(json.dumps(row) + rng.choice(["\n", "\r\n", "\n\n"]) for row in rows)
    if rng.random() < 0.5:
        path.with_suffix(".jsonl").write_text(text, encoding=rng.choice(["utf-8-sig", "utf-16"]))
    else:
        path.with_suffix(".jsonl.gz").write_bytes(gzip.compress(text.encode()))


def test_random_records_come_back_as_pad_sequence_pads_them(tmp_path):
    rng, rows = random.Random(16), []
    for number in range(90):
        shard = [random_row(rng) for _ in range(rng.randint(1, 12))]
        write = [write_with_pyarrow, write_with_pandas, write_with_json][number % 3]
        write(tmp_path / f"part-{number:02}", shard, rng)
        rows += shard
    pq.write_table(pq.read_table(tmp_path / "part-00.parquet")[:0], tmp_path / "part-99.parquet")
    source = {"records": {"file": "part-*", "pad": {"ids": 7, "boxes": -1.5}}}
    batch = seen(tmp_path, "records", source, batch_size=len(rows))

    for name, pad in [("ids", 7), ("labels", -100)]:
        lists = [torch.tensor(row[name]) for row in rows]
        assert_array_equal(batch[name], pad_sequence(lists, True, pad))
    boxes = [torch.tensor(row["boxes"]).reshape(-1, 4) for row in rows]
    assert_array_equal(batch["boxes"], pad_sequence(boxes, True, -1.5))
    assert_array_equal(batch["flag"], [row["flag"] for row in rows])
    assert_array_equal(batch["score"], np.float32([row["score"] for row in rows]))


class Tagger(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = torch.nn.Embedding(20, 3)

    def forward(self, input_ids, labels):
        # The width of the batch shows in the loss, so padding to any other length would too.
        logits = self.embed(input_ids) + self.embed(input_ids).mean(1, keepdim=True)
        return F.cross_entropy(logits.transpose(1, 2), labels)


def test_data_tokenized_elsewhere_trains_as_in_eager_pytorch(tmp_path):
    torch.manual_seed(0)
    ids = [torch.randint(20, (int(length),)) for length in torch.randint(2, 12, (12,))]
    for name, part in [("a", ids[:5]), ("b", ids[5:])]:
        columns = {
            "input_ids": [i.tolist() for i in part],
            "labels": [(i % 3).tolist() for i in part],
        }
        pq.write_table(pa.table(columns), tmp_path / f"train-{name}.parquet")
    model, example = Tagger(), torch.zeros(2, 5, dtype=torch.long)
    export(model, {"input_ids": example, "labels": example.clone()}, tmp_path / "m.pt2", dynamic=1)
    records = {"file": "train-*.parquet", "pad": {"labels": -100}}
    run = Run(
        tmp_path,
        model={"file": "m.pt2"},
        data={"train": {"records": records}, "val": None, "batch_size": 4, "shuffle": False},
        optimizer={"kind": "sgd", "lr": 0.5},
        trainer={"max_epochs": 1},
    )
    run.train()

    optimizer = torch.optim.SGD(model.parameters(), lr=0.5)
    for start in range(0, 12, 4):
        part = ids[start : start + 4]
        optimizer.zero_grad()
        model(pad_sequence(part, True), pad_sequence([i % 3 for i in part], True, -100)).backward()
        optimizer.step()
    torch.testing.assert_close(torch.tensor(run.weights()["embed.weight"]), model.embed.weight)
