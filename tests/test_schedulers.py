"""The bundled schedulers, through the real sandbox, against PyTorch and transformers."""

import json

import pytest
import torch
from cues import cue, scripted
from harness import ROOT, Run
from test_optimizers import TORCH, assert_like_pytorch, make

TRACES = json.loads((ROOT / "tests/traces/lr.json").read_text())
STEPS = 40


def train(folder, scheduler, optimizer, **tables):
    trainer = {"max_epochs": None, "max_steps": STEPS, "num_sanity_val_steps": 0}
    trainer |= tables.pop("trainer", {})
    run = Run(folder, scheduler=scheduler, optimizer=optimizer, trainer=trainer, **tables)
    run.change(checkpoint={"every_n_steps": 1000}).train()
    return run


def torch_lr(kind, **arguments):
    return {"use": "torch-lr", "config": {"kind": kind, **arguments}}


def rates(optimizer, scheduler):
    found = []
    for _ in range(STEPS):
        found.append(optimizer.param_groups[0]["lr"])
        optimizer.step()
        scheduler.step()
    return found


def sgd(lr):
    return torch.optim.SGD([torch.zeros(1, requires_grad=True)], lr=lr)


@pytest.mark.parametrize("trace", TRACES, ids=lambda trace: trace["scheduler"])
def test_each_recorded_trace_matches(tmp_path, trace):
    scheduler, tables = torch_lr(trace["scheduler"], **trace["params"]), {}
    if "metrics" in trace:
        scheduler["monitor"] = "scripted"
        values = [*trace["metrics"], 0.0]
        hook = scripted(cue("validation-end", "report-in-turn", name="scripted", values=values))
        tables = {"hook": hook, "trainer": {"val_check_interval": 1}}
    # Adam's steps stay finite at the traces' large rates.
    run = train(tmp_path, scheduler, {"kind": "adam", "lr": trace["base_lr"]}, **tables)
    assert run.values("lr") == pytest.approx(trace["lrs"], rel=1e-9, abs=0)


CYCLES = [
    ("OneCycleLR", {"max_lr": [0.1, 0.03], "total_steps": 8}),
    ("OneCycleLR", {"max_lr": 0.1, "total_steps": 8, "three_phase": True, "pct_start": 0.4}),
    ("CyclicLR", {"base_lr": 0.01, "max_lr": 0.1, "step_size_up": 2, "step_size_down": 3}),
    ("CyclicLR", {"base_lr": 0.01, "max_lr": 0.1, "step_size_up": 2, "mode": "triangular2"}),
]


@pytest.mark.parametrize(("kind", "arguments"), CYCLES)
@pytest.mark.parametrize("algorithm", ["sgd", "adam"])
def test_cycled_momentum_trains_as_in_pytorch(tmp_path, algorithm, kind, arguments):
    biases = {"name": "biases", "params": "*.bias"}
    run = make(tmp_path, {"kind": algorithm, "group": [biases]})
    run.change(scheduler=torch_lr(kind, **arguments)).train()

    def optimizer_of(weights):
        named = [[w for name, w in weights.items() if end in name] for end in ["weight", "bias"]]
        optimizer = TORCH[algorithm]([{"params": group} for group in named])
        scheduler = getattr(torch.optim.lr_scheduler, kind)(optimizer, **arguments)
        optimizer.register_step_post_hook(lambda *_: scheduler.step())
        return optimizer

    assert_like_pytorch(run, optimizer_of)


@pytest.mark.parametrize(
    "chain",
    [
        [("CosineAnnealingLR", {"T_max": 9, "eta_min": 0.001})],
        [("CosineAnnealingWarmRestarts", {"T_0": 3, "T_mult": 2, "eta_min": 0.001})],
        [("ConstantLR", {}), ("ExponentialLR", {"gamma": 0.95}), ("LinearLR", {"total_iters": 9})],
        [("LinearLR", {"start_factor": 0.01}), ("CosineAnnealingWarmRestarts", {"T_0": 7})],
        [("LinearLR", {"start_factor": 0.01}), ("CosineAnnealingLR", {"T_max": 9})],
    ],
)
def test_restarts_and_chains_match_pytorch(tmp_path, chain):
    run = train(tmp_path, [torch_lr(kind, **given) for kind, given in chain], {"lr": 0.05})
    optimizer, kinds = sgd(0.05), torch.optim.lr_scheduler
    chained = kinds.ChainedScheduler([getattr(kinds, k)(optimizer, **given) for k, given in chain])
    expected = rates(optimizer, chained)
    assert run.values("lr") == pytest.approx(expected, rel=1e-9)


def test_warm_restarts_after_a_warm_up_from_zero_start_from_the_optimizers_rate(tmp_path):
    from transformers.optimization import get_wsd_schedule

    chain = [{"use": "warmup-decay"}, torch_lr("CosineAnnealingWarmRestarts", T_0=7)]
    optimizer, kinds = sgd(0.05), torch.optim.lr_scheduler
    both = [get_wsd_schedule(optimizer, 2, 38, num_stable_steps=0)]
    both.append(kinds.CosineAnnealingWarmRestarts(optimizer, 7))
    expected = rates(optimizer, kinds.ChainedScheduler(both))
    assert train(tmp_path, chain, {"lr": 0.05}).values("lr") == pytest.approx(expected, rel=1e-9)


@pytest.mark.parametrize(("eta_min", "with_plateau"), [(0.001, False), (0, True)])
def test_an_extended_chain_goes_on_as_the_longer_one_in_pytorch(tmp_path, eta_min, with_plateau):
    warm_up = {"start_factor": 0.01, "total_iters": 15}
    chain = [torch_lr("LinearLR", **warm_up), torch_lr("CosineAnnealingLR", eta_min=eta_min)]
    # The host cannot replay the steps of a chain that follows a metric, so the cosine must adjust.
    chain += [torch_lr("ReduceLROnPlateau", patience=99)] * with_plateau
    run = train(tmp_path, chain, {"lr": 0.05}, trainer={"max_steps": 10})
    run.train("--resume", "--set", f"trainer.max_steps={STEPS}")
    optimizer, kinds = sgd(0.05), torch.optim.lr_scheduler
    both = [
        kinds.LinearLR(optimizer, **warm_up),
        kinds.CosineAnnealingLR(optimizer, STEPS, eta_min),
    ]
    expected = rates(optimizer, kinds.ChainedScheduler(both))
    assert run.values("lr")[10:] == pytest.approx(expected[10:], rel=1e-9)


@pytest.mark.parametrize("order", [1, -1])
def test_two_warm_ups_that_would_distort_each_other_are_refused(tmp_path, order):
    run = Run(tmp_path, scheduler=[{"use": "warmup-decay"}, torch_lr("LinearLR")][::order])
    assert "use one warm-up" in run.train(status=1).stderr


@pytest.mark.parametrize("decay", ["cosine", "linear"])
def test_warmup_decay_matches_transformers_over_the_runs_own_length(tmp_path, decay):
    from transformers.optimization import get_wsd_schedule

    config = {"warmup": 0.1, "hold": 6, "decay": decay, "min_ratio": 0.1 * (decay == "cosine")}
    run = train(tmp_path, {"use": "warmup-decay", "config": config}, {"lr": 0.05})
    optimizer = sgd(0.05)
    scheduler = get_wsd_schedule(
        optimizer, 4, 30, num_stable_steps=6, decay_type=decay, min_lr_ratio=config["min_ratio"]
    )
    expected = rates(optimizer, scheduler)
    # With a floor, transformers also warms up from it; ours starts at 0.
    first = 4 if config["min_ratio"] else 0
    assert run.values("lr")[first:] == pytest.approx(expected[first:], rel=1e-9)


def test_a_wrong_argument_is_refused_before_training(tmp_path):
    run = Run(tmp_path, scheduler=torch_lr("StepLR", step_size=3, T_max=5))
    assert 'StepLR: unknown key "T_max"; known: step_size, gamma' in run.train(status=2).stderr
    assert not run.out.exists()
