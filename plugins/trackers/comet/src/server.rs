//! Requests to one Comet server, and its rules of what to retry.

use std::time::Duration;

use base64::Engine;
use base64::engine::general_purpose::STANDARD_NO_PAD;
use roundpen_sdk::prelude::*;
use roundpen_sdk::serde_json;
use roundpen_support::live::base_url;

#[derive(Default)]
pub struct Server {
    pub url: String,
    pub key: String,
}

impl Server {
    pub fn new(url: Option<String>, key: String) -> Result<Self> {
        let url = url.or_else(|| url_in_key(&key)).unwrap_or("https://www.comet.com".into());
        let url = base_url("url", &url)?;
        Ok(Self { url: url.trim_end_matches("/clientlib").into(), key })
    }

    pub fn request(&self, path: &str) -> http::Request {
        http::post(&format!("{}/{path}", self.url)).header("Authorization", &self.key)
    }

    pub fn post(&self, path: &str, body: impl ToString) -> Result<http::Response> {
        let request = self.request(path).header("Content-Type", "application/json;charset=utf-8");
        checked(request.body(body.to_string()).send()?)
    }
}

/// The key of a private installation ends in `*` and that installation's address.
fn url_in_key(key: &str) -> Option<String> {
    let attributes = STANDARD_NO_PAD.decode(key.split_once('*')?.1.trim_end_matches('=')).ok()?;
    Some(serde_json::from_slice::<Value>(&attributes).ok()?["baseUrl"].as_str()?.into())
}

pub fn checked(response: http::Response) -> Result<http::Response> {
    if response.status == 429 {
        let seconds = response.header("retry-after-custom").and_then(|text| text.parse().ok());
        let pause = seconds.and_then(|seconds| Duration::try_from_secs_f64(seconds).ok());
        let pause = pause.or(response.retry_after()).unwrap_or(Duration::from_secs(60));
        return Err(Retry::new("Comet answered 429, for too many requests").after(pause).into());
    }
    let status = response.status;
    let checked = response.require_success_or_retry(|status| matches!(status, 500 | 502..=504));
    if status == 401 { checked.context("Comet refuses the key in COMET_API_KEY") } else { checked }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_key_may_name_its_server() {
        let key = "abc*eyJiYXNlVXJsIjoiaHR0cHM6Ly9jb21ldC50ZXN0In0";
        assert_eq!(url_in_key(key).as_deref(), Some("https://comet.test"));
        assert_eq!(url_in_key(&format!("{key}=")), url_in_key(key));
        assert_eq!(url_in_key("abc").or(url_in_key("abc*?")), None);
    }

    #[test]
    fn too_many_requests_wait_as_long_as_comet_says() {
        let pause = |headers: &[(&str, &str)]| {
            let mut response = http::Response::new(429, "");
            response.headers = headers.iter().map(|&(k, v)| (k.into(), v.into())).collect();
            Retry::of(&checked(response).unwrap_err()).unwrap().pause().unwrap().as_secs()
        };
        assert_eq!(pause(&[("retry-after", "1"), ("retry-after-custom", "7")]), 7);
        assert_eq!(pause(&[]), 60);
    }
}
