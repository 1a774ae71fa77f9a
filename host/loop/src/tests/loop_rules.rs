//! Faults that other trainers' loops have, each with the right result.

use std::sync::atomic::Ordering::Relaxed;

use super::rig::{Rig, asking, is_at, scalars, scratch};
use roundpen_core::plugin::{EventKind, Requests, Response};
use roundpen_core::run::Status;

fn halvings(counts: &[i32]) -> Vec<f64> {
    counts.iter().map(|count| 0.5f64.powi(count + 1)).collect()
}

#[test]
fn reported_metrics_are_reduced_by_name() {
    let rig = Rig::new("trainer.max_steps = 1", 2, 64).with_script(|event, rank| {
        let mut response = Response::default();
        if event.kind == EventKind::BatchEnd {
            let reports = [[("a", 1.0), ("b", 10.0)], [("c", 5.0), ("a", 3.0)]];
            reports[rank].iter().for_each(|(name, value)| response.metrics.add(name, *value, 1.0));
        }
        response
    });
    let metrics = rig.agreed().summary.metrics;
    assert_eq!(["a", "b", "c"].map(|name| metrics[name]), [2.0, 10.0, 5.0]);
}

#[test]
fn means_cover_each_row_once_even_where_a_rank_has_none() {
    let settings = "data.batch_size = 2\ntrainer.max_epochs = 1";
    let metrics = Rig { val_rows: vec![5, 1], ..Rig::new(settings, 2, 5) }.agreed().summary.metrics;
    assert_eq!(
        ["val/loss", "val/1/loss", "train/x_epoch"].map(|name| metrics[name]),
        [2.0, 0.0, 2.0]
    );
}

#[test]
fn a_logged_step_covers_the_batches_since_the_last_one() {
    for (subscribed, stalls) in [(EventKind::ALL, 10), (&[], 3)] {
        let out = scratch();
        let settings = "data = { batch_size = 2, shuffle = false }\ntrainer = { max_epochs = 1, log_every_n_steps = 4 }";
        let outcome = Rig {
            subscribed: subscribed.into(),
            ..Rig::new(settings, 2, 20).writing_to(out.path())
        }
        .agreed();
        let logged = |name: &str| -> Vec<_> {
            scalars(out.path())
                .iter()
                .filter_map(|(step, values)| Some((*step, *values.get(name)?)))
                .collect()
        };
        assert_eq!(
            (logged("train/x"), logged("train/x_epoch")),
            (vec![(4, 3.5), (8, 11.5)], vec![(10, 9.5)])
        );
        // Without a hook, a device runs dry only at the two logged steps and at the end of the epoch.
        assert_eq!(outcome.engine.stalls.load(Relaxed), stalls);
    }
}

#[test]
fn validation_inside_a_step_changes_no_weight() {
    let settings = "data.batch_size = 2\ntrainer = { max_epochs = 2, accumulate_grad_batches = 4, val_check_interval = 3 }";
    let plain = Rig::new(settings, 2, 20);
    assert_eq!(
        Rig { val_rows: vec![4], ..plain.clone() }.agreed().engine.weight,
        plain.agreed().engine.weight
    );
}

#[test]
fn rates_depend_on_updates_alone() {
    for (ranks, accumulate) in [(1, 1), (2, 1), (1, 4), (2, 4)] {
        let settings = format!(
            "data.batch_size = 2\nscheduler.use = 'halve'\ntrainer = {{ max_steps = 10, accumulate_grad_batches = {accumulate} }}"
        );
        assert_eq!(
            Rig::new(&settings, ranks, 14).agreed().rates(),
            halvings(&[0, 1, 2, 3, 4, 5, 6, 7, 8, 9])
        );
    }
}

#[test]
fn a_plateau_counts_validations_but_no_sanity_pass() {
    let settings = "trainer.max_epochs = 5\n[scheduler]\nuse = 'halve'\ninterval = 'validation'\nmonitor = 'val/loss'\nconfig.patience = 2";
    for ranks in [1, 2, 3] {
        assert_eq!(
            Rig { val_rows: vec![5], ..Rig::new(settings, ranks, 64) }.agreed().rates(),
            halvings(&[0, 0, 0, 0, 1])
        );
    }
}

#[test]
fn frequency_counts_updates_over_the_whole_run() {
    for (frequency, accumulate, expected) in
        [(2, 2, [0, 0, 1, 1, 2, 2, 3, 3, 4]), (4, 1, [0, 0, 0, 0, 1, 1, 1, 1, 2])]
    {
        let settings = format!(
            "data.batch_size = 2\nscheduler = {{ use = 'halve', frequency = {frequency} }}\n\
             trainer = {{ max_steps = 9, accumulate_grad_batches = {accumulate} }}"
        );
        assert_eq!(Rig::new(&settings, 2, 6).agreed().rates(), halvings(&expected));
    }
}

#[test]
fn a_missing_monitor_fails_unless_it_is_not_strict() {
    let settings = "trainer.max_steps = 2\n[scheduler]\nuse = 'halve'\nmonitor = 'train/los'\n";
    let error = Rig::new(settings, 1, 64).run().remove(0).summary.error.unwrap();
    assert!(
        error.contains("no metric \"train/los\"") && error.contains("train/loss, train/x"),
        "{error}"
    );
    assert_eq!(Rig::new(&format!("{settings}strict = false"), 1, 64).agreed().rates(), [0.5, 0.5]);
}

#[test]
fn a_step_that_a_hook_cuts_short_is_applied() {
    let settings = "data.batch_size = 2\nscheduler.use = 'halve'\ntrainer = { max_epochs = 1, accumulate_grad_batches = 4 }";
    for (request, kind, batch, updates) in [
        (Requests::STOP, EventKind::BatchEnd, 6, &[(0.5, 8.0), (0.25, 4.0)][..]),
        (Requests::END_EPOCH, EventKind::BatchEnd, 6, &[(0.5, 8.0), (0.25, 4.0)]),
        (Requests::END_EPOCH, EventKind::BatchStart, 6, &[(0.5, 8.0), (0.25, 2.0)]),
        (Requests::END_EPOCH, EventKind::BatchStart, 5, &[(0.5, 8.0)]),
        (Requests::SKIP_UPDATE, EventKind::BeforeUpdate, 4, &[(0.5, 8.0), (0.25, 4.0)]),
    ] {
        let rig = Rig::new(settings, 2, 20).with_script(move |event, rank| {
            if event.kind == EventKind::FitEnd {
                assert_eq!(event.progress.scheduler_steps.total.completed, updates.len() as u64);
            }
            asking(request, rank == 1 && is_at(event, kind, batch))
        });
        assert_eq!(rig.agreed().engine.updates, updates, "{request:?} at {kind:?} {batch}");
    }
}

#[test]
fn a_hook_can_ask_for_a_validation() {
    let rig = Rig {
        val_rows: vec![1],
        ..Rig::new("trainer = { max_steps = 3, num_sanity_val_steps = 0 }", 2, 640)
    };
    let events = rig
        .with_script(|e, rank| {
            asking(Requests::VALIDATE, rank == 1 && is_at(e, EventKind::BatchEnd, 2))
        })
        .agreed()
        .events;
    let validations: Vec<_> =
        events.windows(2).filter(|pair| pair[1] == "validation-start").collect();
    assert_eq!(validations, [["batch-end 0 1", "validation-start"]]);
}

#[test]
fn a_fractional_limit_is_taken_as_written() {
    let settings = "data.batch_size = 2\ntrainer = { max_epochs = 1, limit_train_batches = 0.29 }";
    assert_eq!(Rig::new(settings, 2, 200).agreed().summary.step, 29);
}

#[test]
fn an_epoch_of_streams_lasts_until_the_longest_ends() {
    let streams = vec![vec![2, 2, 0, 2, 2, 2], vec![1, 1, 1]];
    let outcome =
        Rig { streams, val_rows: vec![3], ..Rig::new("trainer.max_epochs = 1", 2, 0) }.agreed();
    assert_eq!(
        outcome.engine.updates.iter().map(|(_, rows)| *rows).collect::<Vec<_>>(),
        [3.0, 3.0, 3.0, 2.0, 2.0]
    );
    assert_eq!(outcome.summary.metrics["val/loss"], 1.0);
}

#[test]
fn max_time_ends_all_ranks_together_but_not_before_the_minimum() {
    let summary = Rig::new("trainer = { max_time = 0, min_steps = 3 }", 2, 640).agreed().summary;
    assert_eq!((summary.status, summary.step), (Status::Finished, 3));
}

#[test]
fn hooks_read_each_stage_of_progress() {
    let rig = Rig::new("trainer.max_epochs = 2", 1, 128).with_script(|event, _| {
        let stages = |scope| {
            ["ready", "started", "processed", "completed"]
                .map(|stage| event.progress.get(&format!("batches.{scope}.{stage}")).unwrap())
        };
        match event.kind {
            EventKind::BatchStart if event.progress.step == 3 => {
                assert_eq!([stages("epoch"), stages("total")], [[2, 1, 1, 1], [4, 3, 3, 3]])
            }
            EventKind::BatchEnd if event.progress.step == 4 => {
                assert_eq!([stages("epoch"), stages("total")], [[2, 2, 2, 1], [4, 4, 4, 3]])
            }
            _ => {}
        }
        Response::default()
    });
    assert_eq!(rig.agreed().summary.step, 4);
}

#[test]
fn a_request_that_an_event_does_not_allow_fails_the_run() {
    let rig = Rig::new("trainer.max_steps = 1", 1, 64)
        .with_script(|e, _| asking(Requests::SKIP_UPDATE, e.kind == EventKind::BatchEnd));
    let error = rig.run().remove(0).summary.error.unwrap();
    assert!(
        error.starts_with("hook \"recorder\", rank 0, step 1: asked for skip-update at batch-end"),
        "{error}"
    );
}

#[test]
fn a_run_that_can_learn_from_no_step_fails() {
    for (settings, first_weighted_row, poisoned_row, step, cause) in [
        ("max_epochs = 5", 99, None, 4, "all labels are masked"),
        ("max_steps = 2", 99, None, 2, "all labels are masked"),
        ("max_steps = 1, on_non_finite = 'skip'", 0, Some(0), 1, "finite loss"),
    ] {
        let settings =
            format!("data = {{ batch_size = 2, shuffle = false }}\ntrainer = {{ {settings} }}");
        let rig = Rig { first_weighted_row, poisoned_row, ..Rig::new(&settings, 2, 8) };
        let summary = rig.run().remove(0).summary;
        assert_eq!((summary.status, summary.step), (Status::Failed, step));
        assert!(summary.error.unwrap().contains(cause));
    }
    let rig = Rig::new("data = { batch_size = 2, shuffle = false }\ntrainer.max_epochs = 2", 2, 8);
    assert_eq!(Rig { first_weighted_row: 7, ..rig }.agreed().engine.updates.len(), 2);
}
