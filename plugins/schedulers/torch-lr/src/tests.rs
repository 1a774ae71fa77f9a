use roundpen_sdk::fake::FakeScheduler;
use roundpen_sdk::prelude::*;
use roundpen_sdk::serde_json;

use super::TorchLr;

type Fake = FakeScheduler<TorchLr>;

#[derive(Deserialize)]
struct Trace {
    scheduler: String,
    params: Settings,
    base_lr: f64,
    #[serde(default)]
    metrics: Vec<f64>,
    lrs: Vec<f64>,
}

#[test]
fn gives_the_rates_that_pytorch_gave_though_it_resumes_at_every_step() -> Result {
    let traces: Vec<Trace> =
        serde_json::from_str(include_str!("../../../../tests/traces/lr.json"))?;
    assert_eq!(traces.len(), 19);
    for Trace { scheduler, mut params, base_lr, metrics, lrs } in traces {
        params.insert("kind".into(), scheduler.as_str().into());
        let mut fake = Fake::start(params.into(), 1000, base_lr)?;
        for (step, expected) in lrs.into_iter().enumerate() {
            let lr = fake.lr();
            assert!((lr - expected).abs() <= 1e-9 * expected, "{scheduler} at {step}: {lr}");
            fake.step(metrics.get(step).copied())?;
            fake.restart(1000)?;
        }
    }
    Ok(())
}

#[test]
fn a_length_defaults_to_the_plan_and_follows_it_on_resume() -> Result {
    for config in [json!({"kind": "CosineAnnealingLR"}), json!({"kind": "OneCycleLR", "max_lr": 1})]
    {
        let mut extended = Fake::start(config.clone(), 10, 0.1)?;
        let mut straight = Fake::start(config, 20, 0.1)?;
        for _ in 0..10 {
            extended.step(None)?;
            straight.step(None)?;
        }
        assert!(extended.lr() < 1e-5);
        extended.restart(20)?;
        for _ in 0..10 {
            assert!((extended.lr() - straight.lr()).abs() < 1e-12);
            extended.step(None)?;
            straight.step(None)?;
        }
    }
    Ok(())
}

#[test]
fn one_cycle_stays_finite_in_short_runs_and_past_its_end() -> Result {
    for steps in 1..12 {
        for pct_start in [0.0, 0.1, 0.25, 0.5, 1.0] {
            for three_phase in [false, true] {
                let config = json!({"kind": "OneCycleLR", "max_lr": 1, "pct_start": pct_start,
                    "three_phase": three_phase, "anneal_strategy": "linear"});
                let mut fake = Fake::start(config, steps, 0.1)?;
                for _ in 0..steps + 3 {
                    assert!(fake.step(None)? <= 1.0);
                }
            }
        }
    }
    Ok(())
}

#[test]
fn bad_arguments_name_the_key_and_the_fix() {
    for (config, message) in [
        (json!({}), "set kind to one of StepLR"),
        (json!({"kind": "CosineAnnealing"}), "did you mean \"CosineAnnealingLR\""),
        (json!({"kind": "StepLR"}), "StepLR: the key \"step_size\" is missing"),
        (json!({"kind": "StepLR", "step_size": 0}), "step_size is 0; give 1 or more"),
        (json!({"kind": "CosineAnnealingLR", "t_max": 5}), "did you mean \"T_max\""),
        (json!({"kind": "ReduceLROnPlateau", "factor": 1}), "give less than 1"),
        (json!({"kind": "OneCycleLR", "max_lr": [1, 2]}), "max_lr has 2 values"),
        (json!({"kind": "OneCycleLR", "max_lr": "1"}), "max_lr: expected a number"),
    ] {
        let error = format!("{:#}", Fake::start(config, 10, 0.1).err().unwrap());
        assert!(error.contains(message), "{error}");
    }
    let endless = Fake::start_with(json!({"kind": "CosineAnnealingLR"}), Plan::default(), vec![]);
    assert!(endless.err().unwrap().to_string().contains("set T_max"));
}
