"""Models in shards, against one process."""

import json
import os
import random
import shutil
import signal
import time

import eager_loop
import psutil
import pytest
import roundpen
import sharded
import torch
import torch.distributed.checkpoint as dcp
import transformers as T
from eager_loop import assert_close, points, settings
from harness import ROOT, Run, finish, is_gone, wait_for
from harness import roundpen as command
from python_models import Plain
from python_runs import run_script, script_started
from safetensors.torch import load_file

CASES = list(sharded.cases(None))
ON_THREE_RANKS = ["llama", "clipped", "loaded on meta"]


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    """A folder with `1/CASE` from one process, and `2/CASE` and `3/CASE` from sharded runs."""
    folder = tmp_path_factory.mktemp("sharded")
    pretrained = sharded.llama()
    for parameter in pretrained.parameters():
        parameter.data += 0.01
    pretrained.save_pretrained(folder / "pretrained", max_shard_size="4KB")
    for name, case in sharded.cases(folder / "pretrained").items():
        sharded.fit(folder / "1" / name, case)
    start = """
        import sharded
        cases, ranks = sharded.cases("../pretrained"), int(os.environ["RANKS"])
    """
    two = """
        for name, case in cases.items():
            sharded.fit(name, case, ranks)
            sharded.fit(f"{name} resumed", case, ranks, f"{name}/checkpoints/step-00000002")
        sharded.fit("from one", cases["llama"], ranks, "../1/llama/checkpoints/step-00000002")
        sharded.fit("in pieces", cases["tied"], ranks, checkpoint={"max_shard_size": "4KB"})
        for precision in ["bf16-mixed", "16-mixed"]:
            sharded.fit(precision, cases["llama"], ranks, trainer={"precision": precision})
            whole = {"precision": precision, "strategy": "ddp"}
            sharded.fit(f"{precision} unsharded", cases["llama"], ranks, trainer=whole)
        half = {"trainer": {"precision": "bf16-mixed"}, "fsdp": {"param_dtype": "bfloat16"}}
        sharded.fit("gathered in bfloat16", cases["llama"], ranks, **half)

        def by_hand(make):
            from torch.distributed.fsdp import fully_shard
            model = make()
            for unit in [*model.model.layers, model]:
                fully_shard(unit)
            return model

        sharded.fit("by hand", (lambda: by_hand(sharded.llama), sharded.texts, {}), ranks)
        _, data, tables = cases["loaded on meta"]
        sharded.fit("by hand on meta", (lambda: by_hand(sharded.on_meta), data, tables), ranks)

        trainer = roundpen.Trainer(settings("again", batch_size=6, trainer={"strategy": "fsdp"}))
        model = sharded.llama()
        model.after_validation = lambda: {"generated": model.generate(torch.tensor([[3]]), max_new_tokens=2).numel()}
        metrics = trainer.fit(model, sharded.texts(), val=sharded.texts())["metrics"]
        assert trainer.validate(model, sharded.texts()) == {n: metrics[n] for n in ["val/loss", "val/generated"]}
        assert len(trainer.predict(model, sharded.texts())["logits"]) == 13
    """
    three = f"""
        for name in {ON_THREE_RANKS}:
            sharded.fit(name, cases[name], ranks)
        sharded.fit("from two", cases["steered"], ranks, "../2/steered/checkpoints/step-00000002")
        sharded.fit("lightning from two", cases["lightning"], ranks, "../2/lightning/checkpoints/step-00000002")
    """
    run_script(folder / "2", start + two, ranks=2, deadline=500)
    run_script(folder / "3", start + three, ranks=3, deadline=500)
    return folder


def results(folder):
    found = {
        f"{file.stem}.{name}": own
        for file in folder.glob("*.safetensors")
        for name, own in load_file(file).items()
    }
    metrics = json.loads((folder / "summary.json").read_text())["metrics"]
    assert found
    return found | {name: torch.tensor(metrics[name]) for name in ["val/loss", "test/loss"]}


def test_one_process_equals_eager_pytorch(runs):
    model = sharded.llama()
    optimizer = torch.optim.AdamW(model.parameters(), 0.01, eps=1e-3)
    eager_loop.train(model, sharded.texts(), 6, optimizer=optimizer)
    assert_close(load_file(runs / "1/llama/model.safetensors"), model)


@pytest.mark.parametrize(
    ("ranks", "name"), [*((2, n) for n in CASES), *((3, n) for n in ON_THREE_RANKS)]
)
def test_shards_equal_one_process(runs, ranks, name):
    assert_close(results(runs / str(ranks) / name), results(runs / "1" / name))


@pytest.mark.parametrize("name", CASES)
def test_a_resume_on_the_same_ranks_is_exact(runs, name):
    assert_close(results(runs / "2" / f"{name} resumed"), results(runs / "2" / name), 0)


def test_a_checkpoint_loads_on_any_ranks_with_or_without_sharding(runs, tmp_path):
    cases = sharded.cases(None)
    for name in ["steered", "lightning"]:
        sharded.fit(
            tmp_path / name, cases[name], resume=runs / "2" / name / "checkpoints/step-00000002"
        )
    for found, name in [
        (runs / "3/from two", "steered"),
        (runs / "3/lightning from two", "lightning"),
        (tmp_path / "steered", "steered"),
        (tmp_path / "lightning", "lightning"),
        (runs / "2/from one", "llama"),
    ]:
        assert_close(results(found), results(runs / "1" / name))


def test_a_model_that_the_program_sharded_is_taken_as_it_is(runs):
    assert_close(results(runs / "2/by hand"), results(runs / "1/llama"))
    assert_close(results(runs / "2/by hand on meta"), results(runs / "1/loaded on meta"))


def test_a_model_on_the_meta_device_equals_the_one_that_was_saved(runs):
    model = T.LlamaForCausalLM.from_pretrained(runs / "pretrained")
    model.model.embed_tokens.requires_grad_(False)
    optimizer = torch.optim.AdamW(model.parameters(), 0.01, eps=1e-3)
    eager_loop.train(model, sharded.texts(), 6, optimizer=optimizer)
    assert_close(load_file(runs / "2/loaded on meta/model.safetensors"), model)


@pytest.mark.parametrize(
    ("name", "precision"),
    [
        ("bf16-mixed", "bf16-mixed"),
        ("16-mixed", "16-mixed"),
        ("gathered in bfloat16", "bf16-mixed"),
    ],
)
def test_mixed_precision_stays_near_the_unsharded_run(runs, name, precision):
    # On the same ranks, since a rank's share of a batch decides at which step float16 overflows.
    found = results(runs / "2" / name)
    assert_close(found, results(runs / "2" / f"{precision} unsharded"), 1e-2)
    assert not found["val/loss"].equal(results(runs / "2/llama")["val/loss"])


@pytest.mark.slow
def test_two_replicas_of_two_shards_equal_one_process(tmp_path):
    code = """
        import sharded
        sharded.fit("out", sharded.cases(None)["clipped"], 4, fsdp={"shard_ranks": 2})
    """
    assert "over 2 ranks, in 2 replicas" in run_script(tmp_path, code, ranks=4).stderr
    sharded.fit(tmp_path / "alone", sharded.cases(None)["clipped"])
    assert_close(results(tmp_path / "out"), results(tmp_path / "alone"))


@pytest.mark.parametrize(
    "fault", ["os.kill(os.getpid(), 19)", pytest.param("time.sleep(600)", marks=pytest.mark.slow)]
)
def test_a_rank_that_stands_still_ends_the_run(tmp_path, fault):
    code = f"""
        class Stuck(Plain):
            def features(self, x):
                if (roundpen.current().rank, roundpen.current().step) == (1, 2):
                    {fault}
                return super().features(x)

        own = settings(trainer={{"strategy": "fsdp", "timeout": 15}}, fsdp={{"units": "Linear"}})
        roundpen.Trainer(own).fit(Stuck(), eager_loop.points())
    """
    run_script(tmp_path, code, ranks=2, status=1, deadline=150)
    assert "rank 1" in Run(tmp_path).summary()["error"]


def test_transformers_loads_the_final_weights(runs):
    pieces, whole = runs / "2/in pieces", runs / "2/tied"
    assert (
        len(list(pieces.glob("model-*-of-*.safetensors"))) > 2
        and not (pieces / "model.safetensors").exists()
    )
    for folder in [pieces, whole]:
        assert_close(
            T.AutoModelForCausalLM.from_pretrained(folder),
            load_file(whole / "model.safetensors"),
            0,
        )


def test_each_rank_writes_a_part_that_pytorch_reads(runs):
    folder, expected = (
        runs / "3/llama/checkpoints/step-00000006/model",
        load_file(runs / "3/llama/model.safetensors"),
    )
    sizes = [
        sum(own.numel() for own in load_file(file).values()) for file in sorted(folder.iterdir())
    ]
    assert len(sizes) == 3 and max(sizes) < 0.4 * sum(sizes)
    found = {name: torch.zeros_like(own) for name, own in expected.items()}
    dcp.load(found, storage_reader=dcp.HuggingFaceStorageReader(str(folder)), no_dist=True)
    assert_close(found, expected, 0)


def test_a_checkpoint_with_a_damaged_shard_is_passed_over(runs, tmp_path):
    out = shutil.copytree(runs / "2/llama", tmp_path / "out")
    (out / "checkpoints/step-00000006/optimizer/shard-00001.safetensors").unlink()
    sharded.fit(out, sharded.cases(None)["llama"], resume=True)
    assert "step-00000005 at step 5" in (out / "logs/rank-0.log").read_text()
    assert_close(results(out), results(runs / "1/llama"))


def test_the_stored_checkpoint_of_format_2_resumes(tmp_path):
    model = Plain()
    trainer = roundpen.Trainer(settings(tmp_path, optimizer={"momentum": 0.9}))
    trainer.fit(model, points(), resume=ROOT / "tests/formats/checkpoint-2")
    reference = Plain()
    optimizer = torch.optim.SGD(reference.parameters(), eager_loop.LR, momentum=0.9)
    assert_close(model, eager_loop.train(reference, points(), optimizer=optimizer))


KILLED = """
    class Slow(Noisy):
        def features(self, x):
            time.sleep(float(sys.argv[1]))
            return super().features(x)

    tables = {
        "trainer": {"max_epochs": -1, "max_steps": 160, "strategy": "fsdp"},
        "fsdp": {"units": "Linear"},
        "optimizer": {"kind": "adamw"},
        "checkpoint": {"every_n_steps": 1},
    }
    roundpen.Trainer(settings(**tables)).fit(Slow(), Augmented(eager_loop.points(48)), resume=True)
"""


@pytest.mark.timeout(1800)
@pytest.mark.parametrize("kills", [2, pytest.param(20, marks=pytest.mark.slow)])
def test_random_kills_change_no_weight_even_during_a_save(tmp_path, kills):
    run_script(tmp_path / "straight", KILLED, 0, ranks=2)
    run, chance, cut_saves = Run(tmp_path / "killed"), random.Random(0), 0
    unfinished_save = run.out / "checkpoints/.draft/model"
    for number in range(kills):
        before = run.checkpoints()[-1:]
        with script_started(run.folder, KILLED, 0.03, ranks=2) as process:
            wait_for(lambda before=before: run.checkpoints()[-1:] > before)
            ranks = [psutil.Process(process.pid), *psutil.Process(process.pid).children()]
            if number % 2:
                time.sleep(chance.uniform(0, 0.15))
                chance.choice(ranks).kill()
            else:
                while process.poll() is None and not unfinished_save.exists():
                    pass
                os.killpg(process.pid, signal.SIGKILL)
                cut_saves += unfinished_save.exists()
            assert finish(process, None).returncode != 0
            wait_for(lambda ranks=ranks: all(map(is_gone, ranks)), 20)
    assert kills < 20 or cut_saves > 0
    run_script(run.folder, KILLED, 0, ranks=2)
    assert_close(
        *(load_file(tmp_path / n / "out/model.safetensors") for n in ["straight", "killed"]), 0
    )


def test_the_command_shards_saves_at_a_signal_and_evaluates(tmp_path):
    (tmp_path / "net.py").write_text(
        "import os, signal, roundpen\nfrom python_models import Plain\nfrom eager_loop import points\n"
        "class Signalling(Plain):\n"
        "    def features(self, x):\n"
        "        run = roundpen.current()\n"
        "        if (run.step, run.rank, self.training) == (2, 1, True): os.kill(os.getpid(), signal.SIGTERM)\n"
        "        return super().features(x)\n"
    )
    data = {"python": "net.py:points"}
    run = Run(
        tmp_path,
        model={"python": "net.py:Signalling"},
        data={"train": data, "val": data, "batch_size": 4, "shuffle": False},
        trainer={"strategy": "fsdp", "ranks": 2},
        optimizer={"kind": "sgd", "lr": eager_loop.LR},
    )
    env = {"PYTHONPATH": f"{ROOT / 'tests'}:{ROOT / 'host/python'}"}
    assert "sharded over 2 ranks" in run.train(env=env, status=75).stderr
    run.train("--resume", env=env)
    assert_close(load_file(run.out / "model.safetensors"), eager_loop.train(Plain(), points()))
    printed = command("eval", run.file, "--checkpoint", run.out, "--json", env=env).stdout
    assert json.loads(printed)["val/loss"] == pytest.approx(run.values("val/loss")[-1])
    said = run.train(
        "--out", tmp_path / "other", "--set", "fsdp.units=blocks.*", env=env, status=2
    ).stderr
    assert '"blocks.*" matches no module' in said


def test_an_exported_model_is_refused(tmp_path):
    said = Run(tmp_path, trainer={"strategy": "fsdp"}).train(status=2).stderr
    assert "needs a model in Python" in said


class Unfilled(Plain):
    def __init__(self):
        with torch.device("meta"):
            super().__init__()
            self.scale = torch.nn.Parameter(torch.ones(3))


@pytest.mark.parametrize(
    ("model", "tables", "optimizer", "cause"),
    [
        (
            Plain,
            {"optimizer": {"kind": "muon", "group": {"kind": "sgd", "params": "*bias"}}},
            None,
            "whole matrices",
        ),
        (Plain, {"optimizer": None}, torch.optim.Adafactor, "may need whole parameters"),
        (Plain, {"optimizer": [{"params": "first.*"}, {}]}, None, "takes one optimizer"),
        (
            Plain,
            {"hook": {"use": "spike-guard", "grant": {"tensors": True}}},
            None,
            "no rank holds whole",
        ),
        (Plain, {"fsdp": {"shard_ranks": 2}}, None, "must divide"),
        (Unfilled, {}, None, "scale is on the meta device"),
    ],
)
def test_what_shards_cannot_offer_is_refused_at_the_start(
    tmp_path, model, tables, optimizer, cause
):
    trainer = roundpen.Trainer(settings(tmp_path / "out", trainer={"strategy": "fsdp"}, **tables))
    with pytest.raises(roundpen.SettingsError, match=cause):
        trainer.fit(model(), points(), optimizer=optimizer)
    assert not (tmp_path / "out").exists()
