//! What the unruly and the broken plugins do.
//!
//! A run file picks an act with `act = "spin"` or `act = { sleep = 5 }`.

pub mod gzip;
pub mod picker;
pub mod wasi;

use std::hint::black_box;
use std::time::Duration;

use roundpen_sdk::bindings::roundpen::plugin::http as raw_http;
use roundpen_sdk::prelude::*;

const MIB: usize = 1 << 20;

#[derive(Default, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Act {
    #[default]
    Behave,
    Fail,
    Panic,
    Trap,
    Spin,
    Recurse,
    Sleep(f64),
    WasiSleep(f64),
    /// Leaks this many MiB.
    Leak(usize),
    FillDisk,
    MakeEmptyFiles,
    HoardHandles,
    /// Hands the host this many MiB in one call.
    HandOver(usize),
    /// Logs this many lines.
    Shout(usize),
    Print(String),
    Write(String),
    Read(String),
    Env(String),
    /// Logs a variable's value, prints it, and fails with it.
    Blurt(String),
    /// Writes what WASI shows of the world to `world.json`.
    LookAround,
    /// Writes the answer, or the error, to `answer.json`.
    Http(Call),
}

#[derive(Deserialize)]
pub struct Call {
    method: String,
    url: String,
    #[serde(default)]
    headers: Vec<(String, String)>,
    /// The body, which is streamed from a file.
    body: Option<String>,
}

impl Act {
    pub fn perform(&self) -> Result {
        match self {
            Self::Behave => {}
            Self::Fail => bail!("it was told to fail"),
            Self::Panic => panic!("it was told to panic"),
            Self::Trap => std::process::abort(),
            Self::Spin => while black_box(true) {},
            Self::Recurse => _ = black_box(recurse(0)),
            Self::Sleep(seconds) => system::sleep(Duration::from_secs_f64(*seconds)),
            Self::WasiSleep(seconds) => {
                wasi::monotonic_clock::subscribe_duration((seconds * 1e9) as u64).block();
            }
            Self::Leak(size) => _ = black_box(vec![1_u8; size * MIB].leak()),
            Self::FillDisk => loop {
                files::append("flood", vec![0; MIB / 8])?;
            },
            Self::MakeEmptyFiles => {
                (0..).try_for_each(|n: u64| files::append(&n.to_string(), ""))?
            }
            Self::HoardHandles => loop {
                std::mem::forget(raw_http::Request::new("GET", ""));
            },
            Self::HandOver(size) => files::append("large", vec![0; size * MIB])?,
            Self::Shout(lines) => (0..*lines).for_each(|_| log::info("shouting")),
            Self::Print(text) => print(text)?,
            Self::Write(path) => files::append(path, "escaped")?,
            Self::Read(path) => files::append("copy", files::read(path)?)?,
            Self::Env(name) => files::append("variable", system::env(name)?.unwrap_or_default())?,
            Self::Blurt(name) => {
                let secret = system::env(name)?.context("the variable is not set")?;
                log::warn(format!("logged {secret}"));
                print(&format!("printed {secret}\n"))?;
                bail!("failed with {secret}");
            }
            Self::LookAround => {
                let world = json!({
                    "variables": wasi::environment::get_environment(),
                    "folders": wasi::preopens::get_directories().len(),
                    "wasi_time": wasi::wall_clock::now().seconds,
                    "time": system::now(),
                    "random": [system::random_bits(), wasi::random::get_random_u64()],
                });
                files::replace("world.json", world.to_string())?;
            }
            Self::Http(call) => files::replace("answer.json", call.send()?.to_string())?,
        }
        Ok(())
    }
}

impl Call {
    fn send(&self) -> Result<Value> {
        let request = raw_http::Request::new(&self.method, &self.url);
        for (name, value) in &self.headers {
            request.header(name, value);
        }
        if let Some(body) = &self.body {
            files::replace("body", body)?;
            request.body_from_file("body");
        }
        Ok(match raw_http::send(request) {
            Ok(answer) => json!({"status": answer.status, "body": String::from_utf8(answer.body)?}),
            Err(error) => json!({"kind": error.kind, "message": error.message}),
        })
    }
}

/// Breaks one of the two rules that the check has for all kinds, if `breaks` names it.
pub fn configure_badly(breaks: &str, every: Option<u64>) -> Result {
    match breaks {
        "configure" => bail!("a licence key is missing"),
        "bad-config" => log::debug(100 / every.unwrap_or(1)),
        _ => {}
    }
    Ok(())
}

fn recurse(depth: u64) -> u64 {
    if black_box(true) { black_box(recurse(depth + 1)) + 1 } else { depth }
}

/// In two writes, as an unbuffered runtime would.
fn print(text: &str) -> Result {
    let stdout = wasi::stdout::get_stdout();
    let (head, tail) = text.as_bytes().split_at(text.len() * 3 / 4);
    for piece in [head, tail] {
        stdout.blocking_write_and_flush(piece).map_err(|_| anyhow!("cannot print"))?;
    }
    Ok(())
}
