//! `--profile`: where a rank's time goes, as a table and as a trace that Perfetto opens.

use std::cell::RefCell;
use std::fs::{self, File};
use std::io::{BufWriter, Write};
use std::path::{Path, PathBuf};
use std::rc::Rc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};

/// The trace ends here, at about 80 MB; the table goes on counting.
const TRACED_SPANS: u64 = 1_000_000;

/// Times named spans of the training thread. Switched off, it costs a branch.
#[derive(Clone, Default)]
pub struct Profiler(Option<Rc<RefCell<Profile>>>);

struct Profile {
    folder: PathBuf,
    rank: usize,
    start: Instant,
    trace: BufWriter<File>,
    spans: u64,
    /// Name, calls and time, in order of first use.
    totals: Vec<(String, u64, Duration)>,
}

/// Ends its span when dropped.
pub struct Span(Option<(Rc<RefCell<Profile>>, usize, Instant)>);

impl Profiler {
    /// One that is switched on, and writes to the run folder `out`.
    pub fn new(out: &Path, rank: usize) -> Result<Self> {
        let folder = out.join("profile");
        let path = folder.join(format!("trace.rank-{rank}.json"));
        let file = fs::create_dir_all(&folder).and_then(|()| File::create(&path));
        let mut trace =
            BufWriter::new(file.with_context(|| format!("cannot write {}", path.display()))?);
        let process = format!(
            r#""name":"process_name","ph":"M","pid":{rank},"args":{{"name":"rank {rank}"}}"#
        );
        write!(trace, "{{\"traceEvents\":[\n{{{process}}}")?;
        let stages = ["data", "forward", "backward", "communication", "optimizer"];
        let totals = stages.map(|name| (name.to_owned(), 0, Duration::ZERO)).into();
        let profile = Profile { folder, rank, start: Instant::now(), trace, spans: 0, totals };
        Ok(Self(Some(Rc::new(RefCell::new(profile)))))
    }

    /// Times from now until the span is dropped.
    pub fn span(&self, name: &str) -> Span {
        Span(self.0.as_ref().map(|profile| {
            let totals = &mut profile.borrow_mut().totals;
            let row = totals.iter().position(|(key, ..)| key == name).unwrap_or_else(|| {
                totals.push((name.into(), 0, Duration::ZERO));
                totals.len() - 1
            });
            (profile.clone(), row, Instant::now())
        }))
    }

    /// Ends the trace and shows the table, with `elsewhere` for work on other threads.
    pub fn finish(&self, elsewhere: &[(String, Duration)]) -> Result<()> {
        let Some(profile) = &self.0 else { return Ok(()) };
        let mut profile = profile.borrow_mut();
        profile.trace.write_all(b"\n]}\n")?;
        profile.trace.flush()?;
        let whole = profile.start.elapsed().as_secs_f64();
        let mut table =
            format!("{:<40}{:>10}{:>12}{:>12}{:>8}", "", "calls", "total s", "mean ms", "share");
        for (name, calls, time) in &profile.totals {
            let seconds = time.as_secs_f64();
            let (mean, share) = (1e3 * seconds / (*calls).max(1) as f64, 100.0 * seconds / whole);
            table += &format!("\n{name:<40}{calls:>10}{seconds:>12.3}{mean:>12.3}{share:>7.1}%");
        }
        for (name, time) in elsewhere {
            table += &format!("\n{name:<50}{:>12.3}  on its own thread", time.as_secs_f64());
        }
        table += &format!("\n{:<50}{whole:>12.3}", "whole run");
        fs::write(
            profile.folder.join(format!("table.rank-{}.txt", profile.rank)),
            table.clone() + "\n",
        )?;
        tracing::info!(
            "profile; open the traces in {} with Perfetto\n{table}",
            profile.folder.display()
        );
        Ok(())
    }
}

impl Drop for Span {
    fn drop(&mut self) {
        let Some((profile, row, begun)) = self.0.take() else { return };
        let time = begun.elapsed();
        let Profile { rank, start, trace, spans, totals, .. } = &mut *profile.borrow_mut();
        let (name, calls, total) = &mut totals[row];
        (*calls, *total, *spans) = (*calls + 1, *total + time, *spans + 1);
        if *spans <= TRACED_SPANS {
            let name = serde_json::Value::from(name.as_str());
            let [ts, dur] = [begun - *start, time].map(|d| d.as_secs_f64() * 1e6);
            // A write that fails here fails again, and is reported, when the trace is ended.
            write!(trace, ",\n{{\"name\":{name},\"ph\":\"X\",\"pid\":{rank},\"tid\":0,\"ts\":{ts:.1},\"dur\":{dur:.1}}}").ok();
        }
    }
}
