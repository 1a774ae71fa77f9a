"""Datasets, streams and DataLoaders."""

import json
import random

import datasets
import eager_loop
import numpy as np
import pytest
import roundpen
import torch
from eager_loop import assert_close, points, settings
from python_models import Augmented, Plain, StatefulStream, Stream
from python_runs import run_script
from torch.utils import data as D


class Recording(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.weight, self.batches = torch.nn.Parameter(torch.zeros(())), []

    def forward(self, x, y=None):
        if self.training:
            self.batches.append(x.tolist())
        return self.weight * 1


def batches_of(out, dataset, resume=False, **tables):
    model = Recording()
    roundpen.Trainer(settings(out, **tables)).fit(model, dataset, resume=resume)
    return model.batches


def eager_batches(loader):
    return [batch.tolist() for _ in range(eager_loop.EPOCHS) for batch in loader]


class Rarely(D.Dataset):
    """Most samples draw nothing, and no sample draws from all generators."""

    def __len__(self):
        return 24

    def __getitem__(self, index):
        draw = {
            9: random.random,
            14: np.random.normal,
            15: np.random.normal,
            21: torch.rand(()).item,
        }
        return torch.tensor([index, draw.get(index, float)()], dtype=torch.float64)


def together():
    table = datasets.Dataset.from_dict({"x": list(range(24))})
    return table.with_transform(lambda rows: {"x": [x + random.random() for x in rows["x"]]})


@pytest.mark.parametrize("make", [lambda: Augmented(points(24)), Rarely, together])
def test_a_samples_randomness_follows_from_the_seed_the_epoch_and_its_index(tmp_path, make):
    def samples(name, seed=0, **data):
        found = batches_of(tmp_path / name, make(), seed=seed, data=data)
        return [sample for batch in found for sample in batch]

    plain = samples("plain")
    assert samples("workers", batch_size=7, num_workers=2) == plain
    assert sorted(samples("shuffled", batch_size=24, shuffle=True)[:24]) == sorted(plain[:24])
    assert plain[:24] != plain[24:] and samples("other", seed=1) != plain


def test_each_sample_is_read_once_an_epoch(tmp_path):
    read = []

    class Counting(Augmented):
        def __getitem__(self, index):
            read.append(index)
            return super().__getitem__(index)

    batches_of(tmp_path, D.Subset(Counting(points()), [5, 1, 8, 9, 2]))
    assert read == [5, 1, 8, 9, 2] * 2


def test_hugging_face_datasets_need_no_format(tmp_path):
    x, y = points().tensors
    table = datasets.Dataset.from_dict({"x": x.tolist(), "y": y.tolist()})
    for name, dataset in [("table", table), ("stream", table.to_iterable_dataset())]:
        model = Plain()
        roundpen.Trainer(settings(tmp_path / name)).fit(model, dataset)
        assert_close(model, eager_loop.train(Plain(), points()))


def test_a_batch_may_hold_any_objects(tmp_path):
    class Spelling(Plain):
        def forward(self, words, lengths):
            assert isinstance(words, set)
            return super().forward(torch.ones(1, 4) * sum(lengths), torch.tensor([len(words) % 3]))

    def collate(words):
        return {"words": set(words), "lengths": [len(word) for word in words]}

    model, words = Spelling(), ["a", "bb", "a", "ccc", "dd"]
    roundpen.Trainer(settings(tmp_path, data={"num_workers": 1})).fit(
        model, words, collate_fn=collate
    )
    assert_close(model, eager_loop.train(Spelling(), words, collate=collate))


def seeded():
    return torch.Generator().manual_seed(3)


NUMBERS = torch.arange(10)
LOADERS = {
    "in order": lambda: D.DataLoader(NUMBERS, 3),
    "drop_last": lambda: D.DataLoader(NUMBERS, 3, drop_last=True),
    "generator": lambda: D.DataLoader(NUMBERS, 3, shuffle=True, generator=seeded()),
    "sampler": lambda: D.DataLoader(NUMBERS, 2, sampler=[7, 7, 1]),
    "weighted": lambda: D.DataLoader(
        NUMBERS, 4, sampler=D.WeightedRandomSampler(NUMBERS.float(), 14, generator=seeded())
    ),
    "batch_sampler": lambda: D.DataLoader(
        NUMBERS, batch_sampler=D.BatchSampler([4, 2, 0], 2, False)
    ),
    "collate_fn": lambda: D.DataLoader(NUMBERS, 4, collate_fn=lambda own: torch.stack(own) * 2),
    "batched": lambda: D.DataLoader(NUMBERS.split(4), None),
    "workers": lambda: D.DataLoader(
        NUMBERS, 3, num_workers=2, persistent_workers=True, prefetch_factor=1
    ),
    "stream": lambda: D.DataLoader(Stream(NUMBERS), 3, drop_last=True),
    "batched stream": lambda: D.DataLoader(Stream(NUMBERS.split(4)), None),
    "stream in workers": lambda: D.DataLoader(Stream(torch.arange(11), True), 2, num_workers=3),
}


@pytest.mark.parametrize("name", LOADERS)
def test_a_data_loader_gives_its_own_batches_through_a_resume(tmp_path, name):
    expected = eager_batches(LOADERS[name]())
    first = batches_of(
        tmp_path, LOADERS[name](), batch_size=None, trainer={"max_steps": len(expected) - 1}
    )
    assert first + batches_of(tmp_path, LOADERS[name](), True, batch_size=None) == expected


def test_a_data_loader_shuffles_and_starts_its_workers_as_it_was_told(tmp_path):
    class Offset(D.Dataset):
        offset = 0

        def __len__(self):
            return 12

        def __getitem__(self, index):
            return index + self.offset

    def begin(_):
        D.get_worker_info().dataset.offset = 100

    loader = D.DataLoader(Offset(), 12, shuffle=True, num_workers=1, worker_init_fn=begin)
    first, second = batches_of(tmp_path, loader)
    assert first != second and sorted(first) == sorted(second) == list(range(100, 112))


def test_validation_sets_have_their_own_names_and_batches(tmp_path):
    class Sizing(Plain):
        def forward(self, x, y):
            return {**super().forward(x, y), "size": len(x)}

    val = {"small": D.DataLoader(points(), 3, drop_last=True), "plain": points(8)}
    metrics = roundpen.Trainer(settings(tmp_path)).fit(Sizing(), points(), val, Stream(points(2)))[
        "metrics"
    ]
    assert [metrics[f"{name}/size"] for name in ["val/small", "val/plain", "test"]] == [3, 4, 2]


@pytest.mark.parametrize(
    ("dataset", "cause"),
    [
        (D.DataLoader(NUMBERS, batch_sampler=[[0], [1, 2]]), "a batch_sampler"),
        (D.DataLoader(NUMBERS, in_order=False), "in_order=False"),
        (D.DataLoader(NUMBERS, sampler=iter([1])), "a sampler without __len__"),
        (iter(NUMBERS), "can be read only once"),
        ({"x": NUMBERS}, "give one dataset"),
        (3, "has neither __len__"),
        ([], "has no rows"),
        (None, "no training set"),
    ],
)
def test_data_that_cannot_be_honoured_is_refused(tmp_path, dataset, cause):
    with pytest.raises(roundpen.SettingsError, match=cause):
        batches_of(tmp_path / "out", dataset)
    assert not (tmp_path / "out").exists()


class Pending(D.IterableDataset):
    """As in Hugging Face's streams, a loaded state counts for the next pass alone."""

    start = given = 0

    def __init__(self, length=12):
        self.length = length

    def __iter__(self):
        self.given, self.start = self.start, 0
        while self.given < self.length:
            self.given += 1
            yield self.given

    def state_dict(self):
        return {"given": self.given}

    def load_state_dict(self, state):
        self.start = state["given"]


def shuffled_stream():
    table = datasets.Dataset.from_dict({"x": list(range(14))})
    return table.to_iterable_dataset(num_shards=2)


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize(
    ("make", "limit"),
    [
        (lambda: Stream(Augmented(points())), None),
        (lambda: StatefulStream(torch.arange(14)), None),
        (lambda: StatefulStream(torch.arange(14), divides=True), 3),
        (lambda: StatefulStream(torch.arange(16), divides=True), None),
        (Pending, None),
        (shuffled_stream, None),
    ],
)
def test_a_stream_resumes_exactly_from_every_step(tmp_path, make, limit, workers):
    def batches(name, steps=-1):
        trainer = {"max_steps": steps, "max_epochs": 3, "limit_train_batches": limit}
        return batches_of(
            tmp_path / name, make(), True, trainer=trainer, data={"num_workers": workers}
        )

    straight = batches("straight")
    assert len(straight) >= 7
    assert [batches("stopped", step + 1)[0] for step in range(len(straight))] == straight


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("length", [2, 4, 6])
@pytest.mark.parametrize("make", [Pending, lambda n: StatefulStream(torch.arange(n) + 1)])
def test_a_stream_with_at_most_one_batch_for_a_worker_is_whole_in_every_epoch(
    tmp_path, make, length, workers
):
    def batches(name, steps=-1):
        trainer = {"max_steps": steps, "max_epochs": 2}
        data = {"num_workers": workers, "batch_size": 4}
        return batches_of(tmp_path / name, make(length), True, trainer=trainer, data=data)

    straight = batches("straight")
    assert sorted(x for batch in straight for x in batch) == sorted([*range(1, length + 1)] * 2)
    assert [batches("stopped", step + 1)[0] for step in range(len(straight))] == straight


def test_workers_change_nothing_in_a_stream_that_does_not_divide_itself(tmp_path):
    found = [
        batches_of(tmp_path / str(n), StatefulStream(Augmented(points())), data={"num_workers": n})
        for n in [0, 1, 3]
    ]
    assert found[0] == found[1] == found[2] and len(found[0]) == 8


def test_two_ranks_use_each_sample_once(tmp_path):
    code = """
        import json
        from torch.utils import data as D

        class Recording(nn.Module):
            def __init__(self):
                super().__init__()
                self.weight, self.seen = nn.Parameter(torch.zeros(())), []

            def forward(self, x):
                dist.all_reduce(torch.zeros(()))
                self.seen.append(x.tolist() if roundpen.current().samples else [])
                return {"loss": self.weight * 1, "x": x}

        class OnRankOne(Stream):
            def indices(self):
                return super().indices() if roundpen.current().rank == 1 else []

        numbers, found = torch.arange(9), {}
        for name, dataset in {
            "loader": D.DataLoader(numbers, 3),
            "distributed": D.DataLoader(numbers, 3, sampler=D.DistributedSampler(numbers, 2, int(os.environ.get("RANK", 0)), False)),
            "whole": Stream(numbers),
            "divided": Stream(numbers, divides=True),
            "one empty": OnRankOne(numbers[:3]),
        }.items():
            model, trainer = Recording(), roundpen.Trainer(settings(name, trainer={"max_epochs": 1}))
            trainer.fit(model, dataset)
            found[name] = model.seen
        found["predicted"] = trainer.predict(Recording(), numbers)["x"].tolist()
        try:
            own = D.DataLoader(numbers, sampler=[trainer.rank])
            roundpen.Trainer(settings("sampler")).fit(Recording(), own)
        except roundpen.SettingsError as error:
            found["refused"] = "gives each rank another order" in str(error)
        json.dump(found, open(f"{trainer.rank}.json", "w"))
    """
    said = run_script(tmp_path, code, ranks=2).stderr
    first, second = (json.loads((tmp_path / f"{rank}.json").read_text()) for rank in range(2))
    by_loader = ([[0, 1, 2], [6, 7]], [[3, 4, 5], [8]])
    assert {name: (first[name], second[name]) for name in first} == {
        "loader": by_loader,
        "distributed": by_loader,
        "whole": ([[0, 1], [4, 5], [8]], [[2, 3], [6, 7], []]),
        "divided": ([[0, 3], [6], []], [[1, 2], [4, 5], [7, 8]]),
        "one empty": ([[], []], [[0, 1], [2]]),
        "predicted": (list(range(9)),) * 2,
        "refused": (True, True),
    }
    assert said.count("gives every rank the same samples") == 1
