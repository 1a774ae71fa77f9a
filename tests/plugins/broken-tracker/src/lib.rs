//! A sound tracker, but for one common fault: that which the rule named by `breaks` must find.

use std::time::Duration;

use roundpen_sdk::prelude::*;

#[derive(Default, Deserialize)]
#[serde(default)]
struct Broken {
    breaks: String,
    url: Option<String>,
    every: Option<u64>,
    #[serde(skip)]
    last_step: Option<u64>,
    #[serde(skip)]
    hoard: Vec<Vec<u8>>,
    #[serde(skip)]
    run_key: String,
}

impl Broken {
    fn emit(&self, at: At, line: String) -> Result {
        let Some(url) = &self.url else { return output::append("log.txt", at, line) };
        let answer = http::post(&format!("{url}/{}", self.run_key)).body(line).send()?;
        if self.breaks == "server-down" { Ok(()) } else { answer.require_success().map(drop) }
    }
}

impl Tracker for Broken {
    fn configure(&mut self) -> Result {
        mischief::configure_badly(&self.breaks, self.every)
    }

    fn state(&mut self) -> Option<&mut dyn State> {
        if self.breaks == "call-order" {
            self.last_step.expect("nothing was written");
        }
        Some(&mut self.last_step)
    }

    fn start(&mut self, run: &Run) -> Result {
        self.run_key = output::run_key(run);
        match self.breaks.as_str() {
            "state" => files::replace("log.txt", "")?,
            "grants" => drop(files::append("../shared.txt", "mine")),
            "deadline" => system::sleep(Duration::from_secs(3600)),
            _ => {}
        }
        Ok(())
    }

    fn scalars(&mut self, at: At, values: &[(String, f64)]) -> Result {
        match self.breaks.as_str() {
            "non-finite" => ensure!(values.iter().all(|(_, v)| v.is_finite()), "not a JSON number"),
            "unicode" => values.iter().for_each(|(name, _)| log::trace(&name[..1])),
            "long-names" => values.iter().try_for_each(|(name, _)| files::append(name, "1"))?,
            "many-keys" => ensure!(values.len() <= 1000, "the service takes 1,000 metrics"),
            "rewind" if self.last_step > Some(at.step) => return Ok(()),
            "limits" => self.hoard.push(vec![1; 1 << 16]),
            _ => {}
        }
        self.emit(at, format!("{} {} {values:?}\n", at.seq, at.step))?;
        self.last_step = Some(at.step);
        Ok(())
    }

    fn rewind(&mut self, at: At, kept_seq: u64) -> Result {
        match self.url {
            Some(_) => self.emit(at, format!("void after {kept_seq}")),
            None => output::rewind(kept_seq),
        }
    }

    fn table(&mut self, _: At, _: &Table) -> Result {
        ensure!(self.breaks != "record-kinds", "tables are not supported");
        Ok(())
    }

    fn finish(&mut self, _: At, status: Status) -> Result {
        match self.breaks.as_str() {
            "empty-run" => log::debug(self.last_step.context("there is no last step")?),
            "failed-run" if status == Status::Failed => files::remove("log.txt")?,
            _ => {}
        }
        Ok(())
    }
}

export_tracker!(Broken);
