//! Calls to one ClearML server, with its login and its rules of what to retry.

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use roundpen_sdk::prelude::*;
use roundpen_support::live::base_url;

pub enum Login {
    Keys { access: String, secret: String },
    Token(String),
}

#[derive(Default)]
pub struct Server {
    pub url: String,
    pub files_url: String,
    /// The `Authorization` with which it logs in.
    login: String,
    token: Option<String>,
}

impl Server {
    pub fn new(url: Option<String>, files_url: Option<String>, login: Login) -> Result<Self> {
        let url = base_url("url", url.as_deref().unwrap_or("https://api.clear.ml"))?;
        let files_url = files_url.unwrap_or_else(|| files_url_beside(&url));
        let login = match login {
            Login::Keys { access, secret } => {
                format!("Basic {}", STANDARD.encode(format!("{access}:{secret}")))
            }
            Login::Token(token) => format!("Bearer {token}"),
        };
        Ok(Self { url, files_url: files_url.trim_end_matches('/').into(), login, token: None })
    }

    pub fn token(&mut self) -> Result<&str> {
        if self.token.is_none() {
            let request = http::post(&format!("{}/auth.login", self.url));
            let answer = request.header("Authorization", &self.login).send()?;
            ensure!(answer.status != 401, "the server refuses these ClearML credentials");
            let token = data(answer)?["token"].as_str().map(String::from);
            self.token =
                Some(token.context("the login gave no token; is url a ClearML API server?")?);
        }
        Ok(self.token.get_or_insert_default())
    }

    /// Has the next request log in again.
    pub fn forget_token(&mut self) {
        self.token = None;
    }

    /// Calls an action such as `tasks.create`, and returns the `data` of its answer.
    pub fn call(&mut self, action: &str, body: Value) -> Result<Value> {
        self.send(action, "application/json", &body.to_string())
    }

    pub fn send(&mut self, action: &str, content_type: &str, body: &str) -> Result<Value> {
        let url = format!("{}/v2.23/{action}", self.url);
        let send = |token: &str| {
            http::post(&url).bearer(token).header("Content-Type", content_type).body(body).send()
        };
        let mut answer = send(self.token()?)?;
        if answer.status == 401 {
            self.forget_token();
            answer = send(self.token()?)?;
        }
        data(answer)
    }
}

/// The `data` of a response. ClearML rejects a request with 500, so that is not retried.
fn data(answer: http::Response) -> Result<Value> {
    let reason = answer.json::<Value>().unwrap_or_default()["meta"]["result_msg"].take();
    let checked = answer.require_success_or_retry(|status| matches!(status, 429 | 502..=504 | 509));
    let checked = match reason {
        Value::String(reason) => checked.context(reason),
        _ => checked,
    };
    Ok(checked?.json::<Value>()?.get_mut("data").map(Value::take).unwrap_or_default())
}

/// Where an installation has its file server by default.
fn files_url_beside(url: &str) -> String {
    match url.strip_suffix(":8008") {
        Some(host) => format!("{host}:8081"),
        None => url.replacen("://api.", "://files.", 1),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_file_server_is_found_beside_the_api() {
        assert_eq!(files_url_beside("https://api.clear.ml"), "https://files.clear.ml");
        assert_eq!(files_url_beside("http://lab.test:8008"), "http://lab.test:8081");
    }
}
