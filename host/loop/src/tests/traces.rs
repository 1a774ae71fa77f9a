//! The order of events, against traces recorded from Lightning.

use serde::Deserialize;
use serde_json::{Map, Value};

use super::rig::{Rig, asking, is_at};
use roundpen_core::plugin::{EventKind, Requests};

#[derive(Deserialize)]
struct Case {
    name: String,
    config: Traced,
    events: Vec<String>,
}

#[derive(Deserialize)]
struct Traced {
    train_batches: usize,
    val_batches: Vec<usize>,
    lr: f64,
    scheduler: Option<Value>,
    #[serde(default)]
    val_loss: Vec<f64>,
    stop_at_batch: Option<u64>,
    skip_epoch_at_batch: Option<(u64, u64)>,
    #[serde(flatten)]
    trainer: Map<String, Value>,
}

fn rig(traced: &Traced, ranks: usize) -> Rig {
    const BATCH_SIZE: usize = 4;
    assert_eq!(traced.lr, 0.5, "the fake model's rate");
    let mut settings = format!("data.batch_size = {BATCH_SIZE}\n");
    for (key, value) in &traced.trainer {
        settings += &format!("trainer.{key} = {}\n", value.to_string().replace("null", "0"));
    }
    if let Some(scheduler) = &traced.scheduler {
        let monitor = if scheduler["kind"] == "plateau" { "monitor = 'val/loss'" } else { "" };
        let (interval, frequency) = (&scheduler["interval"], &scheduler["frequency"]);
        settings += &format!(
            "[scheduler]\nuse = 'halve'\ninterval = {interval}\nfrequency = {frequency}\n{monitor}"
        );
    }
    let sanity_pass = (traced.trainer["num_sanity_val_steps"] != 0).then_some(0.0);
    let (stop, skip) = (traced.stop_at_batch, traced.skip_epoch_at_batch);
    let rig = Rig {
        val_rows: traced.val_batches.iter().map(|batches| batches * BATCH_SIZE).collect(),
        scripted_losses: sanity_pass.into_iter().chain(traced.val_loss.clone()).collect(),
        ..Rig::new(&settings, ranks, traced.train_batches * BATCH_SIZE)
    };
    // The last rank alone asks.
    rig.with_script(move |event, rank| match event.kind {
        _ if rank + 1 < ranks => Default::default(),
        EventKind::BatchStart => asking(
            Requests::END_EPOCH,
            skip == event.details.batch.map(|b| (event.progress.epoch, b)),
        ),
        _ => asking(
            Requests::STOP,
            stop.is_some_and(|batch| is_at(event, EventKind::BatchEnd, batch)),
        ),
    })
}

#[test]
fn every_trace_matches_event_for_event_on_one_rank_and_on_three() {
    let cases: Vec<Case> =
        serde_json::from_str(include_str!("../../../../tests/traces/loop.json")).unwrap();
    assert_eq!(cases.len(), 45);
    for case in &cases {
        for ranks in [1, 3] {
            assert_eq!(
                rig(&case.config, ranks).agreed().events,
                case.events,
                "{} on {ranks}",
                case.name
            );
        }
    }
}
