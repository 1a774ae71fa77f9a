//! The journal's records as MLflow's params, metrics, artifacts and status.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use roundpen_sdk::prelude::*;
use roundpen_support::live::{Outbox, Service, Upload};
use roundpen_support::log_unsupported;
use roundpen_support::values::{self, milliseconds};

use crate::artifacts::{self, Artifacts};
use crate::keys::Keys;
use crate::remote::{MAX_REQUEST_BYTES, RemoteRun};
use crate::server::checked;

#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
pub struct MlflowRun {
    #[serde(skip)]
    pub remote: RemoteRun,
    /// MLflow's id for the run.
    run_id: Option<String>,
    metric_keys: Keys,
    param_keys: Keys,
    /// The params whose new value has gone to a tag.
    changed_params: BTreeSet<String>,
    artifacts: Artifacts,
    /// The params of each `config` record that is not sent yet.
    params: Vec<BTreeMap<String, String>>,
    metrics: Outbox<1000, MAX_REQUEST_BYTES>,
}

impl Service for MlflowRun {
    fn connect(&mut self, began: At) -> Result {
        if self.run_id.is_some() {
            self.remote.target.run_id.clone_from(&self.run_id);
        }
        self.run_id = Some(self.remote.connect(milliseconds(began))?);
        Ok(())
    }

    fn take(&mut self, &Record { at, ref body }: &Record) -> Result<Vec<Upload>> {
        match body {
            Body::Config(settings) => {
                let flat = values::flatten(settings);
                let keys = self.param_keys.of(flat.keys().map(String::as_str));
                self.params
                    .push(keys.into_iter().zip(flat.into_values().map(values::text)).collect());
            }
            Body::Scalars(scalars) => {
                let keys = self.metric_keys.of(scalars.iter().map(|(name, _)| name.as_str()));
                let (timestamp, step) = (milliseconds(at), at.step);
                for (key, (_, value)) in keys.into_iter().zip(scalars) {
                    let (key, value) = (Value::from(key), json_number(*value));
                    self.metrics.push(format_args!(
                        r#"{{"key":{key},"value":{value},"timestamp":{timestamp},"step":{step}}}"#
                    ));
                }
            }
            _ => match artifacts::uploads(at, body) {
                Some(uploads) if self.remote.takes_files() => return Ok(uploads),
                Some(_) => {}
                None => log_unsupported(body),
            },
        }
        Ok(Vec::new())
    }

    fn discard(&mut self) {
        self.params.clear();
        self.metrics.clear();
    }

    fn is_full(&self) -> bool {
        self.metrics.is_full()
    }

    /// The server drops a point that it has already, so sending one twice does no harm.
    fn flush(&mut self, _: bool) -> Result {
        while let Some(params) = self.params.first() {
            self.remote.log_params(params.clone().into_iter(), &mut self.changed_params)?;
            self.params.remove(0);
        }
        self.metrics.send(|metrics| self.remote.log_batch("metrics", metrics))
    }

    fn resume(&mut self, at: At, _: u64) -> Result<bool> {
        self.remote.set_tag("roundpen.resumed_from_step", &at.step.to_string())?;
        self.remote.set_status(None, milliseconds(at)).map(|()| false)
    }

    fn finish(&mut self, at: At, status: Status) -> Result {
        self.remote.set_tag("roundpen.last_step", &at.step.to_string())?;
        self.remote.set_status(Some(status), milliseconds(at))
    }

    fn upload(&mut self, upload: &Upload) -> Result<http::Request> {
        Ok(upload.set_body(self.remote.upload_request(&upload.path)?))
    }

    fn check_upload(&mut self, response: http::Response) -> Result {
        checked(response).map(drop)
    }

    fn register_upload(&mut self, upload: &Upload) -> Result {
        self.artifacts.register_upload(&self.remote, upload)
    }

    fn flush_interval(&self) -> Duration {
        Duration::ZERO
    }

    fn progress(&mut self) -> Option<&mut dyn State> {
        Some(&mut self.run_id)
    }
}
