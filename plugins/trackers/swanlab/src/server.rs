//! Requests to one SwanLab server, with its session and its rules of what to retry.

use roundpen_sdk::prelude::*;
use roundpen_support::live::{absolute, base_url};

/// The client whose requests these follow.
const CLIENT_VERSION: &str = "0.10.7";

#[derive(Default)]
pub struct Server {
    pub url: String,
    key: String,
    /// Empty until it has logged in.
    session: String,
}

impl Server {
    pub fn new(url: Option<String>, key: String) -> Result<Self> {
        let url = base_url("url", url.as_deref().unwrap_or("https://api.swanlab.cn"))?;
        let url = absolute(&url, "/api");
        Ok(Self { url, key, session: String::new() })
    }

    fn request(&self, method: &str, path: &str) -> http::Request {
        let request = http::Request::new(method, &format!("{}{path}", self.url));
        request.header("X-SwanLab-SDK-Version", CLIENT_VERSION)
    }

    /// Starts a session, and returns the user's name.
    pub fn log_in(&mut self) -> Result<String> {
        let answer =
            self.request("POST", "/login/api_key").header("Authorization", &self.key).send()?;
        ensure!(!matches!(answer.status, 401 | 403), "SwanLab refuses the key in SWANLAB_API_KEY");
        let login: Value = checked(answer)?.json()?;
        let (session, user) = (login["sid"].as_str())
            .zip(login["userInfo"]["username"].as_str())
            .context("the login gave no session; is url a SwanLab server?")?;
        self.session = session.into();
        Ok(user.into())
    }

    /// Returns the answer, whatever its status. An empty `body` is none.
    pub fn send(&mut self, method: &str, path: &str, body: &str) -> Result<http::Response> {
        let send = |server: &Self| {
            let cookie = format!("sid={}", server.session);
            let request = server.request(method, path).header("Cookie", &cookie);
            match body {
                "" => request.send(),
                _ => request.header("Content-Type", "application/json").body(body).send(),
            }
        };
        let answer = send(self)?;
        if answer.status != 401 {
            return Ok(answer);
        }
        self.log_in()?;
        send(self)
    }

    pub fn call(
        &mut self,
        method: &str,
        path: &str,
        body: impl ToString,
    ) -> Result<http::Response> {
        checked(self.send(method, path, &body.to_string())?)
    }
}

pub fn checked(answer: http::Response) -> Result<http::Response> {
    answer.require_success_or_retry(|status| matches!(status, 429 | 500..))
}
