//! [`Live`] with a service that posts each step to the fake host.

use std::cell::Cell;
use std::rc::Rc;

use roundpen_sdk::fake::{self, FakeTracker};

use super::*;

const URL: &str = "https://service.test";

#[derive(Default, Serialize, Deserialize)]
struct Poster {
    steps: Outbox<3, 1000>,
}

fn post(path: &str) -> Result {
    http::post(&format!("{URL}/{path}")).send()?.require_success().map(drop)
}

impl Service for Poster {
    fn connect(&mut self, _: At) -> Result {
        Ok(())
    }

    fn take(&mut self, &Record { at, ref body }: &Record) -> Result<Vec<Upload>> {
        if let Body::Text(text) = body {
            return Ok(vec![Upload::of_bytes(at, Kind::Text, "", text.name.clone(), &*text.text)]);
        } else if let Body::Scalars(_) = body {
            self.steps.push(at.step);
        }
        Ok(Vec::new())
    }

    fn discard(&mut self) {
        self.steps.clear();
    }

    fn is_full(&self) -> bool {
        self.steps.is_full()
    }

    fn flush(&mut self, _: bool) -> Result {
        self.steps.send(|steps| post(&steps.join("+")))
    }

    fn resume(&mut self, _: At, _: u64) -> Result<bool> {
        post("resume").map(|()| false)
    }

    fn finish(&mut self, _: At, status: Status) -> Result {
        post(status.name())
    }

    fn upload(&mut self, upload: &Upload) -> Result<http::Request> {
        Ok(upload.set_body(http::put(&format!("{URL}/{}", upload.path))))
    }

    fn flush_interval(&self) -> Duration {
        Duration::from_secs(2)
    }
}

#[derive(Deserialize)]
struct Subject {
    #[serde(skip)]
    live: Live<Poster>,
}

impl Tracker for Subject {
    fn start(&mut self, _: &Run) -> Result {
        self.live.start(URL.into())
    }

    crate::live_tracker!(live);
}

/// A tracker, and the status with which its service answers for the file `bad`.
fn start() -> (FakeTracker<Subject>, Rc<Cell<u16>>) {
    let status = Rc::new(Cell::new(200));
    let for_bad = status.clone();
    fake::serve(URL, move |sent| {
        Some(http::Response::new(if sent.url.ends_with("bad") { for_bad.get() } else { 200 }, ""))
    });
    (FakeTracker::start(json!({})).unwrap(), status)
}

fn sent() -> String {
    let paths = fake::sent().into_iter().map(|sent| sent.url[URL.len() + 1..].to_owned());
    paths.collect::<Vec<_>>().join(" ")
}

fn text(name: &str) -> Body {
    Body::Text(Text::new(name, "content"))
}

#[test]
fn records_wait_for_a_full_request_or_their_time_and_survive_a_restart() {
    let (mut tracker, _) = start();
    (1..=6).for_each(|step| tracker.scalars(step, &[]).unwrap());
    tracker.heartbeat().unwrap();
    assert_eq!(sent(), "1 2+3+4");
    tracker.restart().unwrap();
    tracker.heartbeat().unwrap();
    assert_eq!(sent(), "1 2+3+4 5+6");
}

#[test]
fn a_crash_repeats_no_request() {
    let (mut tracker, _) = start();
    let saved = tracker.save().unwrap();
    let bodies = [Body::Scalars(Vec::new()), text("file"), Body::Finish(Status::Failed)];
    let records = (1..).zip(bodies).map(|(seq, body)| {
        let mut at = At::default();
        at.seq = seq;
        Record { at, body }
    });
    let records: Vec<Record> = records.collect();
    tracker.plugin.write(&records).unwrap();
    tracker.restart_from(&saved).unwrap();
    records.chunks(1).for_each(|batch| tracker.plugin.write(batch).unwrap());
    tracker.close().unwrap();
    assert_eq!(sent(), "0 file failed");
}

#[test]
fn a_file_waits_out_an_outage_in_later_instances_too() {
    let (mut tracker, status) = start();
    status.set(503);
    tracker.write(1, [text("bad"), text("good"), Body::Finish(Status::Finished)]).unwrap();
    assert!(sent().starts_with("bad good finished"), "{}", sent());
    for _ in 0..5 {
        assert!(Retry::of(&tracker.close().unwrap_err()).is_some());
    }
    status.set(200);
    tracker.restart().unwrap();
    tracker.close().unwrap();
    assert!(sent().ends_with("bad bad finished"), "{}", sent());
    assert_eq!(files::list("uploads").unwrap(), [""; 0]);
}

#[test]
fn a_void_file_is_given_up() {
    let (mut tracker, status) = start();
    status.set(503);
    tracker.write(1, [text("bad")]).unwrap();
    tracker.write(0, [Body::Rewind { kept_seq: 0 }]).unwrap();
    tracker.close().unwrap();
    assert_eq!(sent(), "bad resume");
}
