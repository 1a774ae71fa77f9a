//! Watching a run changes nothing in it.

use std::sync::{Arc, Mutex};

use proptest::prelude::*;
use proptest::sample::{select, subsequence};
use proptest::test_runner::RngSeed;
use roundpen_core::plugin::{EventKind, Response};

use super::resuming::settings;
use super::rig::Rig;

proptest! {
    #![proptest_config(ProptestConfig { cases: 300, rng_seed: RngSeed::Fixed(11), failure_persistence: None, ..ProptestConfig::default() })]

    /// The reference logs every step and has a hook on every event.
    #[test]
    fn no_logging_interval_or_subscriber_changes_a_weight_a_rate_or_what_hooks_see(
        settings in settings(),
        log_every in 1..12u64,
        subscribed in subsequence(EventKind::ALL, 0..5),
        on_non_finite in select(vec!["skip", "fail"]),
        poisoned_row in prop::option::of(0..20usize),
        first_weighted_row in 0..6usize,
        ranks in 1..4usize,
        rows in 5..20usize,
    ) {
        let run = |log_every: u64, own_events: &[EventKind]| {
            let more = format!("{log_every}\non_non_finite = '{on_non_finite}'");
            let (seen, compared) = (Arc::new(Mutex::new(Vec::new())), subscribed.clone());
            let sink = seen.clone();
            let rig = Rig::new(&settings.replace("LOG_EVERY", &more), ranks, rows).with_script(move |event, rank| {
                if rank == 0 && compared.contains(&event.kind) {
                    let view = (event.kind, event.details, event.progress, event.metrics, event.groups);
                    sink.lock().unwrap().push(format!("{view:?}"));
                }
                Response::default()
            });
            let rig = Rig { val_rows: vec![4], subscribed: own_events.into(), poisoned_row, first_weighted_row, ..rig };
            let outcome = rig.run().remove(0);
            let ending = (outcome.summary.status, outcome.summary.step, outcome.summary.error);
            (outcome.engine.weight.to_bits(), outcome.engine.updates, ending, seen.lock().unwrap().clone())
        };
        prop_assert_eq!(run(log_every, &subscribed), run(1, EventKind::ALL));
    }
}
