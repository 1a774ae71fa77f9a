//! Where records go: the terminal, this rank's log file, and the queue for rank order.

use std::fmt::{self, Write as _};
use std::fs::{self, File};
use std::io::Write as _;
use std::path::Path;
use std::sync::{LazyLock, Mutex, MutexGuard, PoisonError};
use std::time::SystemTime;

use anyhow::{Context as _, Result};
use tracing::field::{Field, Visit};
use tracing::level_filters::LevelFilter;
use tracing::{Event, Level, Metadata, Subscriber};
use tracing_subscriber::layer::{Context, Layer, SubscriberExt};

use super::audience::Audience;
use super::filter::Filter;
use super::stderr::print;

/// Lines held for a file that is not open yet, or until the ranks next exchange them.
const MAX_BUFFERED_LINES: usize = 10_000;

type Terminal = Box<dyn Fn(&str) + Send>;

#[derive(Default)]
struct Output {
    rank: usize,
    ranks: usize,
    quiet: bool,
    terminal: Option<Terminal>,
    file: Option<File>,
    for_file: Vec<String>,
    ordered: Vec<String>,
}

fn output() -> MutexGuard<'static, Output> {
    static OUTPUT: LazyLock<Mutex<Output>> = LazyLock::new(Mutex::default);
    OUTPUT.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Makes this module the process's `tracing` subscriber, unless it has one. `audience` is that of
/// the records that name none.
pub fn install(filter: Filter, audience: Audience) {
    let subscriber = tracing_subscriber::registry().with(RankLayer { filter, audience });
    // A program that has its own subscriber keeps it.
    tracing::subscriber::set_global_default(subscriber).ok();
}

/// Says which rank this process is.
pub fn set_rank(rank: usize, ranks: usize) {
    let mut output = output();
    (output.rank, output.ranks) = (rank, ranks);
}

/// Keeps all but errors from the terminal, while a rank repeats what its launcher has checked.
pub fn set_quiet(quiet: bool) {
    output().quiet = quiet;
}

/// Prints through `terminal`, such as around a progress bar, or else straight to standard error.
pub fn set_terminal(terminal: Option<Terminal>) {
    output().terminal = terminal;
}

/// Appends this rank's records, those so far included, to `logs/rank-N.log` in `out`.
pub fn open_file(out: &Path) -> Result<()> {
    let mut output = output();
    let path = out.join(format!("logs/rank-{}.log", output.rank));
    let mut file = fs::create_dir_all(out.join("logs"))
        .and_then(|()| File::options().create(true).append(true).open(&path))
        .with_context(|| format!("cannot open {}", path.display()))?;
    file.write_all(std::mem::take(&mut output.for_file).concat().as_bytes())?;
    output.file = Some(file);
    Ok(())
}

/// Closes this rank's log file.
pub fn close_file() {
    output().file = None;
}

/// Whether lines wait to be shown in rank order.
pub fn has_ordered() -> bool {
    !output().ordered.is_empty()
}

/// Takes the lines that wait to be shown in rank order.
pub fn take_ordered() -> Vec<String> {
    std::mem::take(&mut output().ordered)
}

/// Shows lines that were taken from any rank.
pub fn show(lines: &[String]) {
    let output = output();
    lines.iter().for_each(|line| output.show(line));
}

impl Output {
    fn show(&self, line: &str) {
        match &self.terminal {
            Some(terminal) => terminal(line),
            None => print(line),
        }
    }

    fn record(&mut self, level: Level, audience: Audience, text: &str) {
        let time = humantime::format_rfc3339_millis(SystemTime::now());
        let entry = format!("{time} {level:5} {text}\n");
        match &mut self.file {
            Some(file) => drop(file.write_all(entry.as_bytes())),
            None if self.for_file.len() < MAX_BUFFERED_LINES => self.for_file.push(entry),
            None => {}
        }

        let is_error = level == Level::ERROR;
        let audience = if is_error { Audience::All } else { audience };
        if (self.quiet && !is_error) || (audience == Audience::Main && self.rank != 0) {
            return;
        }
        let tagged = self.ranks > 1 && audience != Audience::Main;
        let rank = if tagged { format!("[rank {}] ", self.rank) } else { String::new() };
        let level = match level {
            Level::ERROR => "error: ",
            Level::WARN => "warning: ",
            Level::INFO => "",
            Level::DEBUG => "debug: ",
            Level::TRACE => "trace: ",
        };
        let line = format!("{rank}{level}{text}");
        if tagged && audience == Audience::Ordered && self.ordered.len() < MAX_BUFFERED_LINES {
            self.ordered.push(line);
        } else {
            self.show(&line);
        }
    }
}

struct RankLayer {
    filter: Filter,
    audience: Audience,
}

impl<S: Subscriber> Layer<S> for RankLayer {
    fn enabled(&self, metadata: &Metadata<'_>, _: Context<'_, S>) -> bool {
        let ours = metadata.target().starts_with("roundpen") || metadata.target() == "plugin";
        metadata.is_event() && (ours || *metadata.level() <= Level::INFO)
    }

    fn max_level_hint(&self) -> Option<LevelFilter> {
        Some(self.filter.max_level())
    }

    fn on_event(&self, event: &Event<'_>, _: Context<'_, S>) {
        let mut fields = Fields::default();
        event.record(&mut fields);
        let level = *event.metadata().level();
        if !self.filter.passes(event.metadata().target(), fields.plugin.as_deref(), level) {
            return;
        }
        let audience = fields.audience.filter(|&a| a != Audience::Main).unwrap_or(self.audience);
        let source = fields.plugin.map(|name| format!("{name}: ")).unwrap_or_default();
        // A plugin must not be able to send escape sequences to the terminal.
        let text = format!("{source}{}{}", fields.message, fields.others)
            .replace(|c: char| c.is_control() && !matches!(c, '\n' | '\t'), "\u{FFFD}");
        output().record(level, audience, &text);
    }
}

#[derive(Default)]
struct Fields {
    message: String,
    others: String,
    plugin: Option<String>,
    audience: Option<Audience>,
}

impl Visit for Fields {
    fn record_str(&mut self, field: &Field, value: &str) {
        self.record_debug(field, &format_args!("{value}"));
    }

    fn record_debug(&mut self, field: &Field, value: &dyn fmt::Debug) {
        match field.name() {
            "message" => self.message = format!("{value:?}"),
            "plugin" => self.plugin = Some(format!("{value:?}")),
            "audience" => self.audience = format!("{value:?}").parse().ok(),
            name => drop(write!(self.others, " {name}={value:?}")),
        }
    }
}
