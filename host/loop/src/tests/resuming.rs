//! A resumed run equals the straight one.

use std::path::Path;
use std::sync::Arc;

use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::rig::{Rig, asking, is_at, scalars, scratch};
use roundpen_core::plugin::{EventKind, Requests, Response};
use roundpen_core::ranks::Alone;
use roundpen_core::run::Status;

fn checkpoint_names(out: &Path) -> Vec<String> {
    let entries = std::fs::read_dir(out.join("checkpoints")).unwrap();
    let mut names: Vec<_> =
        entries.map(|entry| entry.unwrap().file_name().into_string().unwrap()).collect();
    names.sort();
    names
}

prop_compose! {
    /// A run file, in which `LOG_EVERY` is yet to be replaced.
    pub(super) fn settings()(
        batch_size in 1..6usize,
        accumulate in 1..4u64,
        limit in prop_oneof![(1..4u64).prop_map(|n| format!("max_epochs = {n}")), (1..14u64).prop_map(|n| format!("max_steps = {n}"))],
        validation in prop::sample::select(vec!["", "val_check_interval = 0.5", "check_val_every_n_epoch = 2", "check_val_every_n_epoch = 0\nval_check_interval = 3"]),
        drop_last in any::<bool>(),
        interval in prop::sample::select(vec!["step", "epoch", "validation"]),
        frequency in 1..3u64,
        monitor in prop::sample::select(vec!["", "monitor = 'val/error'", "monitor = 'train/loss'"]),
        saving in prop::sample::select(vec!["", "every_n_steps = 2"]),
    ) -> String {
        format!(
            "[data]\nbatch_size = {batch_size}\ndrop_last = {drop_last}\n[checkpoint]\n{saving}\n\
             [trainer]\n{limit}\n{validation}\naccumulate_grad_batches = {accumulate}\nlog_every_n_steps = LOG_EVERY\n\
             [scheduler]\nuse = 'halve'\ninterval = '{interval}'\nfrequency = {frequency}\nstrict = false\n{monitor}"
        )
    }
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 150, rng_seed: RngSeed::Fixed(7), failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn an_interrupted_run_resumes_to_the_straight_one(
        settings in settings(),
        log_every in 1..4u64,
        ranks in 1..4usize,
        rows in 5..20usize,
        streaming in prop::bool::weighted(0.2),
        request in prop::sample::select(vec![Requests::empty(), Requests::STOP, Requests::END_EPOCH, Requests::VALIDATE]),
        request_at in 1..10u64,
        signal_at in 1..50usize,
    ) {
        let settings = settings.replace("LOG_EVERY", &log_every.to_string());
        let streaming = streaming && !settings.contains("0.5");
        let streams = (0..ranks).filter(|_| streaming).map(|rank| vec![2; rows / 3 + rank]).collect();
        let rig = Rig { val_rows: vec![4], streams, ..Rig::new(&settings, ranks, rows) }
            .with_script(move |event, _| asking(request, is_at(event, EventKind::BatchEnd, request_at)));
        let [one, other] = [(); 2].map(|()| scratch());
        let straight = rig.writing_to(one.path()).agreed();
        let first = Rig { signal_at: Some(signal_at), ..rig.writing_to(other.path()) }.agreed();
        let second = rig.writing_to(other.path()).agreed();

        prop_assert_eq!(second.engine.weight.to_bits(), straight.engine.weight.to_bits());
        prop_assert_eq!([first.rates(), second.rates()].concat(), straight.rates());
        // A step is taken again if a validation inside it was cut short.
        let (early, late) = (&first.engine.seen, &second.engine.seen);
        let repeated = (early.len() + late.len()).checked_sub(straight.engine.seen.len()).unwrap();
        prop_assert!(repeated == 0 || settings.contains("val_check_interval"));
        prop_assert_eq!([&early[..], &late[repeated..]].concat(), straight.engine.seen);
        prop_assert_eq!(scalars(other.path()), scalars(one.path()));
        prop_assert_eq!((second.summary.status, second.summary.metrics), (straight.summary.status, straight.summary.metrics));
    }
}

#[test]
fn another_rank_count_sees_each_remaining_row_once() {
    for ranks in [1, 3] {
        let out = scratch();
        let rig = |steps, ranks| {
            Rig::new(&format!("data.batch_size = 4\ntrainer.max_steps = {steps}"), ranks, 22)
                .writing_to(out.path())
        };
        let outcomes = rig(2, 2).run().into_iter().chain(rig(6, ranks).run());
        let mut seen: Vec<_> = outcomes.flat_map(|outcome| outcome.engine.seen).collect();
        seen.sort();
        assert_eq!(seen, (0..22).collect::<Vec<_>>());
    }
}

#[test]
fn half_the_batch_goes_on_but_another_update_size_is_refused() {
    let out = scratch();
    let rig = |steps, size, accumulate| {
        let settings = format!(
            "data.batch_size = {size}\ntrainer = {{ max_steps = {steps}, accumulate_grad_batches = {accumulate} }}"
        );
        Rig::new(&settings, 1, 22).writing_to(out.path())
    };
    let first = rig(2, 4, 1).agreed();
    let error = rig(9, 2, 1).run_rank(Arc::new(Alone)).err().unwrap().to_string();
    assert!(error.contains("data.batch_size was 4 and is now 2"), "{error}");
    let second = rig(9, 2, 2).agreed();
    assert_eq!(
        [first.engine.seen, second.engine.seen].concat(),
        Rig { out: None, ..rig(9, 4, 1) }.agreed().engine.seen
    );
}

#[test]
fn a_new_scheduler_joins_as_if_it_had_been_there() {
    let out = scratch();
    Rig::new("trainer.max_steps = 2", 1, 640).writing_to(out.path()).agreed();
    let resumed = Rig::new("trainer.max_steps = 4\nscheduler.use = 'halve'", 1, 640)
        .writing_to(out.path())
        .agreed();
    assert_eq!(resumed.rates(), [0.125, 0.0625]);
}

#[test]
fn a_stopped_run_stays_stopped_until_a_limit_changes() {
    let out = scratch();
    let rig = |steps| {
        let rig = Rig::new(&format!("trainer.max_steps = {steps}"), 1, 640).writing_to(out.path());
        let summary = rig
            .with_script(|e, _| asking(Requests::STOP, is_at(e, EventKind::BatchEnd, 2)))
            .agreed()
            .summary;
        (summary.status, summary.step)
    };
    assert_eq!(
        [rig(5), rig(5), rig(6)],
        [(Status::Stopped, 2), (Status::Stopped, 2), (Status::Finished, 6)]
    );
}

#[test]
fn a_damaged_checkpoint_is_set_aside_for_the_one_before() {
    for file in ["model.safetensors", "state.json", "manifest.json"] {
        let out = scratch();
        let rig = Rig::new("trainer.max_steps = 6\ncheckpoint.every_n_steps = 2", 1, 640)
            .writing_to(out.path());
        let straight = rig.agreed();
        let path = out.path().join("checkpoints/step-00000006").join(file);
        let mut bytes = std::fs::read(&path).unwrap();
        *bytes.last_mut().unwrap() ^= 1;
        std::fs::write(path, bytes).unwrap();
        let resumed = rig.agreed();
        assert_eq!(
            (resumed.engine.updates.len(), resumed.engine.weight),
            (2, straight.engine.weight)
        );
        assert!(out.path().join("checkpoints/set-aside/step-00000006.1").exists());
    }
}

#[test]
fn what_a_hook_pins_stays_even_from_inside_a_step() {
    let out = scratch();
    let settings = "data.batch_size = 1\ncheckpoint = { every_n_steps = 1, keep = 1 }\n\
                    trainer = { max_epochs = 1, accumulate_grad_batches = 2, val_check_interval = 1, num_sanity_val_steps = 0 }";
    let rig = Rig { val_rows: vec![1], ..Rig::new(settings, 2, 8).writing_to(out.path()) }
        .with_script(|event, _| {
            let names = match (event.kind, event.progress.validations) {
                (EventKind::ValidationEnd, 1 | 2) => vec![],
                (EventKind::ValidationEnd, 5) => vec!["step-00000001".to_owned()],
                _ => return Response::default(),
            };
            Response {
                keep: Some([names, vec![event.details.checkpoint.unwrap().into()]].concat()),
                ..Response::default()
            }
        });
    rig.agreed();
    assert_eq!(
        checkpoint_names(out.path()),
        ["step-00000001", "step-00000004", "weights-00000002-1"]
    );
}

#[test]
fn a_signal_cuts_a_validation_short_and_the_resumed_run_makes_it_in_full() {
    for (ranks, accumulate) in [(1, 1), (2, 1), (2, 3)] {
        let settings = format!(
            "data.batch_size = 2\nscheduler = {{ use = 'halve', monitor = 'val/error', strict = false }}\n\
             [trainer]\nmax_epochs = 2\nval_check_interval = 4\nnum_sanity_val_steps = 0\n\
             log_every_n_steps = 1\naccumulate_grad_batches = {accumulate}"
        );
        let subscribed = vec![EventKind::ValidationBatch];
        let rig = Rig { val_rows: vec![400], subscribed, ..Rig::new(&settings, ranks, 16) };
        let [one, other] = [(); 2].map(|()| scratch());
        let straight = rig.writing_to(one.path()).agreed();
        let first = Rig { signal_at: Some(5), ..rig.writing_to(other.path()) }.agreed();
        assert_eq!(first.summary.status, Status::Interrupted);
        assert!(first.events.len() < 10, "{} batches were validated", first.events.len());
        let second = rig.writing_to(other.path()).agreed();
        assert_eq!(
            (second.engine.weight, second.events),
            (straight.engine.weight, straight.events)
        );
        assert_eq!(scalars(other.path()), scalars(one.path()));
    }
}

#[test]
fn a_checkpoint_that_cannot_be_read_just_now_is_not_taken_for_damaged() {
    for spoilt in
        ["checkpoints", "checkpoints/step-00000004", "checkpoints/step-00000004/state.json"]
    {
        // A link to itself fails as a disk does, and one to nowhere stands for a disk that is not mounted.
        for target in [Path::new(spoilt).file_name().unwrap(), "/nowhere".as_ref()] {
            let out = scratch();
            let rig = Rig::new("trainer.max_steps = 4\ncheckpoint.every_n_steps = 2", 1, 640)
                .writing_to(out.path());
            rig.agreed();
            let (path, away) = (out.path().join(spoilt), out.path().join("away"));
            std::fs::rename(&path, &away).unwrap();
            std::os::unix::fs::symlink(target, &path).unwrap();
            let error = format!("{:#}", rig.run_rank(Arc::new(Alone)).err().unwrap());
            assert!(error.starts_with("cannot read") && !error.contains("damaged"), "{error}");
            std::fs::remove_file(&path).unwrap();
            std::fs::rename(&away, &path).unwrap();
            assert!(rig.agreed().engine.updates.is_empty());
        }
    }
}

#[test]
fn final_weights_are_kept_when_others_replace_them() {
    let out = scratch();
    let weights_after = |steps| {
        Rig::new(&format!("trainer.max_steps = {steps}"), 1, 640).writing_to(out.path()).agreed();
        std::fs::read(out.path().join("model.safetensors")).unwrap()
    };
    let first = weights_after(2);
    assert_eq!(weights_after(2), first);
    assert!(!out.path().join("earlier").exists());
    assert_ne!(weights_after(4), first);
    assert_eq!(std::fs::read(out.path().join("earlier/1-model.safetensors")).unwrap(), first);
}

#[test]
fn a_run_keeps_its_id_when_its_journal_is_moved_away() {
    let out = scratch();
    let rig =
        |steps| Rig::new(&format!("trainer.max_steps = {steps}"), 1, 640).writing_to(out.path());
    let id = rig(2).agreed().summary.run_id;
    std::fs::remove_file(out.path().join("journal.jsonl")).unwrap();
    // It fails before it has saved a checkpoint of its own.
    let failing = rig(4).with_script(|e, _| asking(Requests::KEEP, e.kind == EventKind::BatchEnd));
    let failed = failing.run().remove(0).summary;
    let resumed = rig(4).agreed();
    assert_eq!((failed.status, &failed.run_id), (Status::Failed, &id));
    assert_eq!((resumed.summary.run_id, resumed.engine.updates.len()), (id, 2));
}
