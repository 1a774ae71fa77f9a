//! Requests to one W&B server, and its rules of what to retry.

use std::time::Duration;

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use roundpen_sdk::prelude::*;
use roundpen_support::live::base_url;

#[derive(Default)]
pub struct Server {
    pub url: String,
    authorization: String,
    /// The time between two requests that spreads the remaining rate limit until its reset.
    pub pace: Duration,
}

impl Server {
    pub fn new(url: Option<String>, key: &str) -> Result<Self> {
        let url = base_url("url", url.as_deref().unwrap_or("https://api.wandb.ai"))?;
        let authorization = format!("Basic {}", STANDARD.encode(format!("api:{key}")));
        Ok(Self { url, authorization, pace: Duration::ZERO })
    }

    fn post(&self, path: &str, body: &Value) -> Result<http::Response> {
        let request = http::post(&format!("{}/{path}", self.url));
        let answer = request.header("Authorization", &self.authorization).json(body).send()?;
        ensure!(answer.status != 401, "W&B refuses the key in WANDB_API_KEY");
        Ok(answer)
    }

    /// Returns the `data` of the answer.
    pub fn graphql(&self, query: &str, variables: Value) -> Result<Value> {
        let answer = self.post("graphql", &json!({"query": query, "variables": variables}))?;
        // Two runs that make one project at the same time get a conflict.
        let may_conflict = query.contains("upsertBucket");
        let is_retried = |status| is_retried(status) || (status == 409 && may_conflict);
        let mut answer: Value = answer.require_success_or_retry(is_retried)?.json()?;
        if let Some(error) = answer["errors"].get(0) {
            bail!("W&B answered: {}", error.get("message").unwrap_or(error));
        }
        Ok(answer.get_mut("data").map(Value::take).unwrap_or_default())
    }

    /// Posts to the file stream of the run at `path`.
    pub fn stream(&mut self, path: &str, body: &Value) -> Result {
        let answer = self.post(&format!("files/{path}/file_stream"), body)?;
        let number = |name| answer.header(name).and_then(|text| text.trim().parse::<f64>().ok());
        let limit = number("ratelimit-reset").zip(number("ratelimit-remaining"));
        let pace = limit.map(|(reset, remaining)| (reset / remaining.max(1.0)).min(3600.0));
        self.pace = Duration::try_from_secs_f64(pace.unwrap_or(0.0)).unwrap_or_default();
        let answer: Value = answer.require_success_or_retry(is_retried)?.json().unwrap_or_default();
        if answer["stopped"] == true {
            log::WARN.once("someone pressed Stop in W&B, but a tracker cannot stop training");
        }
        Ok(())
    }
}

pub fn is_retried(status: u16) -> bool {
    status >= 400 && !matches!(status, 400 | 401 | 403 | 404 | 409 | 410 | 413 | 422 | 501)
}
