//! Requests to one server, with its credentials.

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use roundpen_sdk::prelude::*;
use roundpen_sdk::system::env_if_granted;

#[derive(Default)]
pub struct Server {
    pub url: String,
    headers: Vec<(&'static str, String)>,
}

impl Server {
    pub fn new(url: &str) -> Result<Self> {
        ensure!(
            url.starts_with("http://") || url.starts_with("https://"),
            "url must begin with http:// or https://; for a local database, put `mlflow server` in front of it"
        );
        ensure!(
            !url.split('/').nth(2).is_some_and(|host| host.contains('@')),
            "url holds a password, which would be saved with the run; grant MLFLOW_TRACKING_USERNAME and MLFLOW_TRACKING_PASSWORD instead"
        );
        system::require_http(url)?;
        let login = env_if_granted("MLFLOW_TRACKING_USERNAME")
            .zip(env_if_granted("MLFLOW_TRACKING_PASSWORD"));
        let basic = login.map(|(user, password)| {
            format!("Basic {}", STANDARD.encode(format!("{user}:{password}")))
        });
        let bearer = || Some(format!("Bearer {}", env_if_granted("MLFLOW_TRACKING_TOKEN")?));
        let headers = [
            ("Authorization", basic.or_else(bearer)),
            ("X-MLFLOW-WORKSPACE", env_if_granted("MLFLOW_WORKSPACE")),
        ];
        let headers = headers.into_iter().filter_map(|(name, value)| Some((name, value?)));
        Ok(Self { url: url.trim_end_matches('/').into(), headers: headers.collect() })
    }

    /// A request with the server's credentials.
    pub fn authorized(&self, method: &str, url: &str) -> http::Request {
        let request = http::Request::new(method, url);
        self.headers.iter().fold(request, |request, (name, value)| request.header(name, value))
    }

    /// A request for a `path` under the API's root.
    fn request(&self, method: &str, path: &str) -> http::Request {
        self.authorized(method, &format!("{}/api/2.0/{path}", self.url))
    }

    /// The address under which a run's files are put; `None` for a store such as S3 or a disk.
    pub fn artifact_root(&self, artifact_uri: &str) -> Option<String> {
        if artifact_uri.starts_with("http://") || artifact_uri.starts_with("https://") {
            return Some(artifact_uri.trim_end_matches('/').into());
        }
        /// Splits `HOST/PATH` before the `/`.
        fn split(rest: &str) -> (&str, &str) {
            rest.split_at(rest.find('/').unwrap_or(rest.len()))
        }
        let rest = artifact_uri.strip_prefix("mlflow-artifacts:")?;
        let (host, root) = rest.strip_prefix("//").map_or(("", rest), split);
        let (scheme, own) = self.url.split_once("://")?;
        let (own_host, prefix) = split(own);
        let (host, root) = (if host.is_empty() { own_host } else { host }, root.trim_matches('/'));
        Some(format!("{scheme}://{host}{prefix}/api/2.0/mlflow-artifacts/artifacts/{root}"))
    }

    /// `None` where the server has no such thing.
    pub fn get(&self, call: &str, key: &str, value: &str) -> Result<Option<Value>> {
        let path = format!("mlflow/{call}?{key}={}", http::encode(value));
        let response = self.request("GET", &path).send()?;
        if response.status == 404 && response.text().contains("RESOURCE_DOES_NOT_EXIST") {
            return Ok(None);
        }
        checked(response)?.json().map(Some)
    }

    pub fn post(&self, call: &str, body: impl ToString) -> Result<Value> {
        let request = self.request("POST", &format!("mlflow/{call}"));
        checked(request.header("Content-Type", "application/json").body(body.to_string()).send()?)?
            .json()
    }
}

pub fn checked(response: http::Response) -> Result<http::Response> {
    match response.status {
        401 => response.require_success().context(
            "the server wants credentials; set and grant MLFLOW_TRACKING_TOKEN, or MLFLOW_TRACKING_USERNAME and MLFLOW_TRACKING_PASSWORD",
        ),
        _ => response.require_success(),
    }
}
