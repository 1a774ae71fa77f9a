use std::path::Path;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use anyhow::{Result, anyhow};
use tempfile::tempdir;
use tracing_subscriber::layer::{Context, Layer, SubscriberExt};

use super::{LONG, journal, log_steps, outline, run};
use crate::run::{RunInfo, Status};
use crate::tracking::{
    Delivery, Feeds, Mark, Record, ReplayRequest, Tracker, TrackerEntry, TrackerError,
    TrackerFactory, Tracking, journal_path,
};

type Script = fn(usize) -> Result<(), TrackerError>;

/// Keeps the records it takes; its state is how many those are. The script gets each call's number.
#[derive(Clone)]
struct Fake {
    taken: Arc<Mutex<Vec<Record>>>,
    calls: Arc<AtomicUsize>,
    opened: Arc<AtomicUsize>,
    script: Script,
}

impl Fake {
    fn new(script: Script) -> Self {
        Self { taken: Arc::default(), calls: Arc::default(), opened: Arc::default(), script }
    }

    fn entry(&self, name: &str) -> TrackerEntry {
        TrackerEntry { name: name.into(), all_ranks: false, factory: Box::new(self.clone()) }
    }

    fn outline(&self) -> String {
        outline(&self.taken.lock().unwrap())
    }

    fn train(&self, out: &Path, steps: u64, wait: Duration) -> Delivery {
        let tracking =
            Tracking::open(out, &run(0), vec![self.entry("fake")], Mark::default()).unwrap();
        log_steps(&tracking, 1..=steps);
        tracking.finish(Status::Finished, wait).unwrap().remove(0)
    }

    fn replay(&self, out: &Path) -> Delivery {
        let feeds = Feeds::start(out, &run(0), vec![self.entry("fake")]).unwrap();
        feeds.finish_patiently(Duration::from_millis(200)).unwrap().remove(0)
    }
}

impl TrackerFactory for Fake {
    fn open(
        &self,
        _: &RunInfo,
        _: &Path,
        state: Option<&[u8]>,
        _: &ReplayRequest,
    ) -> Result<Box<dyn Tracker>, TrackerError> {
        let count = state.map_or(0, |state| serde_json::from_slice(state).unwrap());
        self.taken.lock().unwrap().truncate(count);
        self.opened.fetch_add(1, SeqCst);
        Ok(Box::new(self.clone()))
    }
}

impl Tracker for Fake {
    fn write(&mut self, records: &[Record]) -> Result<(), TrackerError> {
        let outcome = (self.script)(self.calls.fetch_add(1, SeqCst));
        if !matches!(outcome, Err(TrackerError::Retry { .. })) {
            self.taken.lock().unwrap().extend_from_slice(records);
        }
        outcome
    }

    fn save(&mut self) -> Result<Vec<u8>> {
        Ok(self.taken.lock().unwrap().len().to_string().into())
    }
}

fn later() -> Result<(), TrackerError> {
    Err(TrackerError::Retry { cause: "server down".into(), after: Some(Duration::ZERO) })
}

#[derive(Clone, Default)]
struct Warnings(Arc<Mutex<Vec<String>>>);

impl<S: tracing::Subscriber> Layer<S> for Warnings {
    fn on_event(&self, event: &tracing::Event<'_>, _: Context<'_, S>) {
        if *event.metadata().level() == tracing::Level::WARN {
            self.0.lock().unwrap().push(format!("{event:?}"));
        }
    }
}

fn with_warnings<T>(work: impl FnOnce() -> T) -> (T, Vec<String>) {
    // With a single subscriber, tracing lets a thread that has none switch a call site off for all.
    let _second = tracing::Dispatch::new(tracing_subscriber::registry());
    let warnings = Warnings::default();
    let subscriber = tracing_subscriber::registry().with(warnings.clone());
    let result = tracing::subscriber::with_default(subscriber, work);
    (result, warnings.0.lock().unwrap().clone())
}

#[test]
fn retrying_never_disables_and_warns_once() {
    let (out, fake) =
        (tempdir().unwrap(), Fake::new(|call| if call < 10 { later() } else { Ok(()) }));
    let (delivery, warnings) = with_warnings(|| fake.train(out.path(), 3, LONG));
    assert!(delivery.is_complete());
    assert_eq!(fake.outline(), journal(out.path()));
    assert_eq!((warnings.len(), fake.opened.load(SeqCst)), (1, 1));
}

#[test]
fn a_failed_tracker_restarts_from_its_saved_position() {
    let fake = Fake::new(|call| match call {
        1 => Err(anyhow!("trap").into()),
        3 => panic!("a native tracker's bug"),
        _ => Ok(()),
    });
    let out = tempdir().unwrap();
    let (delivery, warnings) = with_warnings(|| fake.train(out.path(), 1000, LONG));
    assert_eq!((delivery.is_complete(), delivery.restarts, warnings.len()), (true, 2, 0));
    assert_eq!(fake.outline(), journal(out.path()));
}

#[test]
fn a_tracker_that_keeps_failing_is_disabled_and_can_be_replayed() {
    let (out, fake) = (tempdir().unwrap(), Fake::new(|_| Err(anyhow!("trap").into())));
    let (delivery, warnings) = with_warnings(|| fake.train(out.path(), 3, LONG));
    assert_eq!((delivery.disabled, delivery.undelivered), (true, 5));
    assert_eq!(delivery.cause.as_deref(), Some("trap"));
    assert_eq!(warnings.len(), 1);
    assert!(warnings[0].contains(r#"tracker "fake", rank 0, step 0: trap"#), "{warnings:?}");

    let mended = Fake::new(|_| Ok(()));
    for _ in 0..2 {
        assert!(mended.replay(out.path()).is_complete());
        assert_eq!((mended.outline(), mended.opened.load(SeqCst)), (journal(out.path()), 1));
    }
}

#[test]
fn the_wait_ends_though_a_tracker_never_returns() {
    let fake = Fake::new(|_| {
        loop {
            std::thread::park();
        }
    });
    let out = tempdir().unwrap();
    let (delivery, warnings) =
        with_warnings(|| fake.train(out.path(), 3, Duration::from_millis(50)));
    assert_eq!((delivery.undelivered, delivery.undelivered_from_step), (5, Some(0)));
    assert!(warnings[0].contains("roundpen replay"), "{warnings:?}");
}

#[test]
fn a_tracker_has_one_feed_at_a_time() {
    let (out, fake) = (tempdir().unwrap(), Fake::new(|_| later()));
    let entries = vec![fake.entry("fake")];
    let _running = Tracking::open(out.path(), &run(0), entries, Mark::default()).unwrap();
    while fake.calls.load(SeqCst) == 0 {
        std::thread::sleep(Duration::from_millis(1));
    }
    let second = Fake::new(|_| Ok(())).replay(out.path());
    assert_eq!(second.cause.as_deref(), Some("another process is feeding it"));
}

#[test]
fn a_tracker_ahead_of_the_cut_gets_the_rewind_next() {
    let (out, fake) = (tempdir().unwrap(), Fake::new(|_| Ok(())));
    fake.train(out.path(), 2, LONG);
    let from = Mark { seq: 2, step: 1, epoch: 0 };
    let resumed = Tracking::open(out.path(), &run(0), vec![fake.entry("fake")], from).unwrap();
    log_steps(&resumed, [2]);
    resumed.finish(Status::Finished, LONG).unwrap();
    let first = "1:start@0 2:scalars@1 3:scalars@2 4:finish@2";
    assert_eq!(fake.outline(), format!("{first} 5:rewind@1 6:scalars@2 7:finish@2"));
}

#[test]
fn records_that_the_file_lost_keep_their_seq() {
    let (out, fake) = (tempdir().unwrap(), Fake::new(|_| Ok(())));
    fake.train(out.path(), 2, LONG);
    let path = journal_path(out.path(), 0);
    let text = std::fs::read_to_string(&path).unwrap();
    std::fs::write(&path, text.split_inclusive('\n').next().unwrap()).unwrap();
    fake.train(out.path(), 0, LONG);
    assert_eq!(journal(out.path()), "1:start@0 5:rewind@0 6:finish@0");
}

#[test]
fn other_ranks_feed_only_trackers_with_all_ranks() {
    let out = tempdir().unwrap();
    let (main, every) = (Fake::new(|_| Ok(())), Fake::new(|_| Ok(())));
    let open = |entries| Tracking::open(out.path(), &run(1), entries, Mark::default()).unwrap();
    assert!(!open(vec![main.entry("main")]).handle().is_active());
    assert_eq!(std::fs::read_dir(out.path()).unwrap().count(), 0);

    let tracking =
        open(vec![main.entry("main"), TrackerEntry { all_ranks: true, ..every.entry("every") }]);
    log_steps(&tracking, [1]);
    tracking.handle().named("main").unwrap().log_text("note", "dropped").unwrap();
    tracking.finish(Status::Finished, LONG).unwrap();
    assert_eq!(
        (main.outline(), every.outline()),
        ("".into(), "1:start@0 2:scalars@1 3:finish@1".into())
    );
    assert!(journal_path(out.path(), 1).exists());
}

#[test]
fn a_record_for_one_tracker_reaches_no_other() {
    let (out, one, two) = (tempdir().unwrap(), Fake::new(|_| Ok(())), Fake::new(|_| Ok(())));
    let entries = vec![one.entry("one"), two.entry("two")];
    let tracking = Tracking::open(out.path(), &run(0), entries, Mark::default()).unwrap();
    tracking.handle().named("one").unwrap().log_text("note", "hello").unwrap();
    tracking.finish(Status::Stopped, LONG).unwrap();
    assert_eq!(one.outline(), "1:start@0 2:text@0 3:finish@0");
    assert_eq!(two.outline(), "1:start@0 3:finish@0");
}

/// Its first heartbeat is to be retried, and its second fails. It counts them all.
#[derive(Clone, Default)]
struct Beating(Arc<AtomicUsize>);

impl TrackerFactory for Beating {
    fn open(
        &self,
        _: &RunInfo,
        _: &Path,
        _: Option<&[u8]>,
        _: &ReplayRequest,
    ) -> Result<Box<dyn Tracker>, TrackerError> {
        Ok(Box::new(self.clone()))
    }
}

impl Tracker for Beating {
    fn write(&mut self, _: &[Record]) -> Result<(), TrackerError> {
        Ok(())
    }

    fn heartbeat_interval(&mut self) -> Option<Duration> {
        Some(Duration::from_millis(1))
    }

    fn heartbeat(&mut self) -> Result<(), TrackerError> {
        match self.0.fetch_add(1, SeqCst) {
            0 => later(),
            1 => Err(anyhow!("broken").into()),
            _ => Ok(()),
        }
    }
}

#[test]
fn heartbeats_go_on_without_records_through_a_retry_and_a_restart() {
    let (out, beating) = (tempdir().unwrap(), Beating::default());
    let factory = Box::new(beating.clone());
    let entries = vec![TrackerEntry { name: "beating".into(), all_ranks: false, factory }];
    let tracking = Tracking::open(out.path(), &run(0), entries, Mark::default()).unwrap();
    let began = std::time::Instant::now();
    while beating.0.load(SeqCst) < 3 {
        assert!(began.elapsed() < LONG);
        std::thread::sleep(Duration::from_millis(10));
    }
    let delivery = tracking.finish(Status::Finished, LONG).unwrap().remove(0);
    assert_eq!((delivery.is_complete(), delivery.restarts), (true, 1));
}
