"""Models train on the GPU as they do there in eager PyTorch."""

import eager
import pytest
from gpu_runs import PRECISIONS

SIGNIFICANT_BITS = {"32": 24, "bf16-mixed": 8, "16-mixed": 11}


@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize("name", ["cnn", "attention", "rnn", "llama", "padded_llama"])
def test_losses_and_weights_are_eager_pytorchs(machine, new_run, exported, name, precision):
    case = exported(name)
    run = eager.same_run(new_run, case, precision)
    run.train()
    expected = eager.train(case, machine.device, precision)
    eager.assert_close_losses(run, expected)
    eager.assert_close_weights(run, expected)
    # Full precision would be within the tolerances too.
    if "llama" not in name:
        bits = run.values("train/significant_bits")
        assert bits == pytest.approx([SIGNIFICANT_BITS[precision]] * len(expected.losses))


def test_float16_overflows_lower_the_loss_scale_as_gradscaler_does(machine, new_run, exported):
    case = exported("overflowing")
    run = eager.same_run(new_run, case, "16-mixed")
    run.train()
    expected = eager.train(case, machine.device, "16-mixed")
    assert run.values("perf/loss_scale")[-1] == expected.loss_scale < 65536
    eager.assert_close_weights(run, expected)


def test_an_rnn_with_dropout_repeats_no_warning(new_run, exported):
    run = new_run(**exported("rnn", dropout=0.2).tables(), trainer={"max_epochs": 10})
    warnings = [line for line in run.train().stderr.splitlines() if "warn" in line.lower()]
    # The model has two recurrent layers, and takes 40 steps.
    assert len(warnings) <= 2, warnings
    assert not any("contiguous chunk" in line for line in warnings), "weights were not flattened"
    losses = run.values("val/loss")
    assert losses[-1] < 0.8 * losses[0]


def test_an_rnn_draws_new_dropout_masks_for_each_batch(new_run, exported):
    case = exported("rnn", dropout=0.5)
    tables = case.tables(batch_size=len(case.data["y"]), shuffle=False)
    run = new_run(**tables, trainer={"max_epochs": 6}, optimizer={"lr": 0})
    run.train()
    # Every step has the same batch and the same weights.
    assert len(set(run.values("train/loss"))) >= 5
    assert run.values("val/loss") == pytest.approx(run.values("val/loss")[:1] * 6, rel=1e-6)
