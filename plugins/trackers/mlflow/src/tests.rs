//! What a real server cannot be made to do on cue. The end-to-end tests have a real one.

use std::time::Duration;

use roundpen_sdk::fake::{self, FakeTracker};

use super::*;
use crate::keys::Keys;

const URL: &str = "https://mlflow.invalid";

/// A tracker whose server is busy for the `busy`th request of metrics.
fn start(busy: usize) -> FakeTracker<Mlflow> {
    let mut batches = 0;
    fake::serve(URL, move |sent| {
        batches += usize::from(sent.url.ends_with("log-batch"));
        if batches == busy {
            let mut response = http::Response::new(429, "");
            response.headers.push(("retry-after".into(), "7".into()));
            return Some(response);
        }
        Some(http::Response::new(200, r#"{"run": {"info": {"run_id": "r"}}}"#))
    });
    FakeTracker::start(json!({"url": URL, "run_id": "r"})).unwrap()
}

#[test]
fn a_busy_server_gets_its_pause_and_then_the_rest_alone() {
    let mut tracker = start(2);
    let batch = || (0..2500).map(|i| Body::Scalars(vec![("a".into(), f64::from(i))]));
    let error = tracker.write(1, batch()).unwrap_err();
    assert_eq!(Retry::of(&error).unwrap().pause(), Some(Duration::from_secs(7)));
    tracker.write(1, batch()).unwrap();
    let bodies = fake::sent().into_iter().skip(1).map(|sent| String::from_utf8(sent.body).unwrap());
    let sizes: Vec<usize> = bodies.map(|body| body.matches("key").count()).collect();
    assert_eq!(sizes, [1000, 1000, 1000, 500]);
}

#[test]
fn a_login_wins_over_a_token() {
    let authorization = || {
        start(usize::MAX).scalars(1, &[("a", 1.0)]).unwrap();
        let headers = fake::sent().pop().unwrap().headers;
        headers.into_iter().find(|(name, _)| name.eq_ignore_ascii_case("authorization")).unwrap().1
    };
    fake::grant_env("MLFLOW_TRACKING_TOKEN", "token");
    assert_eq!(authorization(), "Bearer token");
    fake::grant_env("MLFLOW_TRACKING_USERNAME", "user");
    fake::grant_env("MLFLOW_TRACKING_PASSWORD", "word");
    assert_eq!(authorization(), "Basic dXNlcjp3b3Jk");
}

#[test]
fn a_valid_name_keeps_its_key() {
    let keys = Keys::default().of(["acc@1", "acc_1", "../a//b/", "größe"].into_iter());
    assert_eq!(keys, ["acc_1_2", "acc_1", "_/a/_/b/_", "größe"]);
}

#[test]
fn the_tag_of_a_changed_param_follows_it_back() {
    let mut tracker = start(usize::MAX);
    let config = |steps| Body::Config(Settings::from_iter([("steps".into(), json!(steps))]));
    tracker.write(0, [5, 5, 10, 5].map(config)).unwrap();
    let bodies = fake::sent().into_iter().skip(1).map(|sent| String::from_utf8(sent.body).unwrap());
    let expected = [("params", 5), ("tags", 10), ("tags", 5)].map(|(field, steps)| {
        format!(r#"{{"run_id":"r","{field}":[{{"key":"steps","value":"{steps}"}}]}}"#)
    });
    assert_eq!(bodies.collect::<Vec<_>>(), expected);
}
