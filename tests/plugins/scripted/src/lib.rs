//! A hook that does what its settings say, when and where they say.

use std::time::Duration;

use roundpen_sdk::prelude::*;

#[derive(Deserialize)]
struct Scripted {
    cues: Vec<Cue>,
    #[serde(skip)]
    rank: u64,
    /// What `count` has added up.
    #[serde(skip)]
    count: u64,
}

/// An action at an event. What is given of the other fields must match too.
#[derive(Deserialize)]
struct Cue {
    on: String,
    rank: Option<u64>,
    step: Option<u64>,
    epoch: Option<u64>,
    batch: Option<u64>,
    #[serde(flatten)]
    action: Action,
}

#[derive(Deserialize)]
#[serde(tag = "do", rename_all = "kebab-case")]
enum Action {
    Request {
        what: String,
    },
    Report {
        name: String,
        value: f64,
    },
    /// Reports the value whose position is the number of validations so far.
    ReportInTurn {
        name: String,
        values: Vec<f64>,
    },
    /// Calls every method of the tracker handle, with no look at the rank.
    LogEverything,
    /// Writes what the handle says of the run and of mistakes to `handle.json`.
    QuestionHandle,
    Log {
        text: String,
        #[serde(default)]
        how: String,
    },
    Fail,
    /// Writes `waiting`, and goes on once there is a file `go`.
    Wait,
    Sleep {
        seconds: f64,
    },
    /// Appends every weight to `weights.jsonl`.
    DumpWeights,
    /// Appends the first number of each row of the batch's `x` to `rows.txt`.
    DumpRows,
    /// Adds the rank's number plus one to the state, and writes the sum to `count.txt`.
    Count,
}

impl Hook for Scripted {
    fn state(&mut self) -> Option<&mut dyn State> {
        Some(&mut self.count)
    }

    fn subscriptions(&self) -> Vec<Subscription> {
        let needs = |cue: &Cue| match &cue.action {
            Action::Request { what } => Request::from_name(what),
            Action::Report { .. } | Action::ReportInTurn { .. } => Some(Request::Report),
            _ => None,
        };
        let subscribe = |on: &On| {
            let cues: Vec<_> = self.cues.iter().filter(|cue| cue.on == on.name()).collect();
            (!cues.is_empty()).then(|| on.may(cues.into_iter().filter_map(needs)))
        };
        On::ALL.iter().filter_map(subscribe).collect()
    }

    fn start(&mut self, run: &Run) -> Result {
        self.rank = run.rank.into();
        Ok(())
    }

    fn on_event(&mut self, event: &Event) -> Result {
        for cue in self.cues.iter().filter(|cue| cue.on == event.kind().name()) {
            let is_due = cue.rank.is_none_or(|rank| rank == self.rank)
                && cue.step.is_none_or(|step| step == event.step())
                && cue.epoch.is_none_or(|epoch| epoch == event.epoch())
                && cue.batch.is_none_or(|batch| Some(batch) == event.batch());
            if is_due && !event.is_sanity() {
                cue.action.act(event, self.rank, &mut self.count)?;
            }
        }
        Ok(())
    }
}

impl Action {
    fn act(&self, event: &Event, rank: u64, count: &mut u64) -> Result {
        match self {
            Self::Request { what } => {
                event.request(Request::from_name(what).context("no such request")?)
            }
            Self::Report { name, value } => event.report(name, *value),
            Self::ReportInTurn { name, values } => {
                event.report(name, values[event.progress("validations").unwrap_or(1) as usize - 1]);
            }
            Self::LogEverything => log_everything(rank)?,
            Self::QuestionHandle => question_handle()?,
            Self::Log { text, how } => {
                let text = text
                    .replace("{rank}", &rank.to_string())
                    .replace("{epoch}", &event.epoch().to_string());
                match how.as_str() {
                    "all" => log::INFO.all_ranks().emit(text),
                    "ordered" => log::INFO.ordered().emit(text),
                    "once" => log::WARN.once(text),
                    "on-change" => log::INFO.on_change("key", text),
                    "debug" => log::debug(text),
                    "error" => log::error(text),
                    _ => log::info(text),
                }
            }
            Self::Fail => return Err(Error::msg("the script says to fail")),
            Self::Wait => {
                files::replace("waiting", "")?;
                while files::size("go")?.is_none() {
                    system::sleep(Duration::from_millis(10));
                }
            }
            Self::Sleep { seconds } => system::sleep(Duration::from_secs_f64(*seconds)),
            Self::DumpWeights => {
                for (name, _) in event.shapes(Family::Weight)? {
                    let values = event.tensor(Family::Weight, &name)?.values;
                    files::append("weights.jsonl", format!("{}\n", json!([name, values])))?;
                }
            }
            Self::DumpRows if event.shapes(Family::Input)?.is_empty() => {}
            Self::DumpRows => {
                let x = event.tensor(Family::Input, "x")?;
                let firsts = x.values.iter().step_by(x.shape[1] as usize);
                files::append(
                    "rows.txt",
                    firsts.map(|value| format!("{} {value}\n", event.step())).collect::<String>(),
                )?;
            }
            Self::Count => {
                *count += rank + 1;
                files::replace("count.txt", count.to_string())?;
            }
        }
        Ok(())
    }
}

fn log_everything(rank: u64) -> Result {
    let trackers = trackers()?;
    trackers.log_scalars([("probe/rank", rank as f64)])?;
    trackers.log_config(&json!({ "probe": true }))?;
    trackers.log_text("probe/text", "hello")?;
    trackers.log_image("probe/image", 2, 1, 3, &[255, 0, 0, 0, 0, 255])?;
    let (edges, counts) = (vec![0.0, 1.0, 2.0], vec![1, 2]);
    trackers.log_histogram(&Histogram::new("probe/histogram", edges, counts, 3.5, 4.75))?;
    trackers.log_table(&Table::new("probe/table", vec!["a".into()], vec![vec![json!(1)]]))?;
    trackers.log_artifact("probe/file.txt", "content")
}

fn question_handle() -> Result {
    let trackers = trackers()?;
    let answers = json!({
        "active": trackers.is_active(),
        "id": trackers.run_id(),
        "folder": trackers.run_folder(),
        "misspelt": trackers.named("tensorbord").err().map(|error| error.to_string()),
        "malformed": trackers.log_image("image", 2, 2, 3, &[0]).err().map(|error| error.to_string()),
    });
    files::replace("handle.json", answers.to_string())
}

export_hook!(Scripted);
