//! A hook that writes a line and sends a message after each epoch, rightly unless `fault` names a
//! mistake.

use roundpen_sdk::prelude::*;

const FILE: &str = "epochs.txt";

#[derive(Default, Deserialize)]
#[serde(default)]
struct Talking {
    url: String,
    /// Whether each rank sends messages of its own.
    each_rank: bool,
    /// Whether lines hold the time, so that no two runs are alike.
    timed: bool,
    fault: String,
    #[serde(skip)]
    rank: u32,
    #[serde(skip)]
    length: u64,
}

impl Talking {
    fn write(&mut self, line: &str) -> Result {
        let time = if self.timed { system::now().to_string() } else { String::new() };
        let line = format!("{time} {line}\n");
        match self.fault.as_str() {
            "keeps-void-lines" | "empties-at-start" => files::append(FILE, line)?,
            _ => self.length = output::append_at(FILE, self.length, line)?,
        }
        Ok(())
    }

    fn send(&self, text: &str) -> Result {
        if self.rank > 0 && !self.each_rank && self.fault != "every-rank" {
            return Ok(());
        }
        let message = json!({ "text": text, "rank": self.each_rank.then_some(self.rank) });
        let sent = http::post(&self.url).json(&message).send();
        let sent = if self.fault == "dies-when-unreachable" { Ok(sent?) } else { sent };
        match (sent.and_then(http::Response::require_success), self.fault.as_str()) {
            (Err(error), "dies-when-down") => Err(error),
            (Err(error), "dies-when-busy") if error.to_string().contains(" 503") => Err(error),
            (Err(error), "dies-at-failure") if text == "failed" => Err(error),
            (Err(error), _) => {
                log::WARN.once(format!("a message is lost: {error}"));
                Ok(())
            }
            (Ok(_), _) => Ok(()),
        }
    }
}

impl Hook for Talking {
    fn describe(about: About) -> About {
        about.example(json!({ "url": "https://example.org/messages" }))
    }

    fn state(&mut self) -> Option<&mut dyn State> {
        Some(&mut self.length)
    }

    fn subscriptions(&self) -> Vec<Subscription> {
        vec![On::EpochEnd.into(), On::Failure.into()]
    }

    fn start(&mut self, run: &Run) -> Result {
        self.rank = run.rank;
        if self.fault == "empties-at-start" { files::remove(FILE) } else { Ok(()) }
    }

    fn on_event(&mut self, event: &Event) -> Result {
        ensure!(self.fault != "always-fails", "the sum is wrong");
        if event.kind() == On::Failure {
            return self.send("failed");
        }
        let text = format!("epoch {} has ended", event.epoch());
        self.write(&text).and_then(|()| self.send(&text))
    }
}

export_hook!(Talking);
